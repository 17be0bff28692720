#pragma once
// The work of one warp of a chain: tiles of a row's interior, or outputs at the ends of rows. Needs levels.cuh.

// One lane's inputs, in loads of WIDTH elements, each of which lies wholly inside or outside the row. Nothing touches
// the loaded bits before `values`, so that the loads stay in flight until then.
template <int WIDTH> struct Inputs {
  Run<X, WIDTH> parts[X_RUN / WIDTH] = {};

  // Those outside the row keep their old values, which reach no output of the interior.
  DEVICE void load(const X* row, int first, int length) {
#pragma unroll
    for (int i = 0; i < X_RUN; i += WIDTH) {
      if ((u32)(first + i) >= (u32)length) continue;
      if constexpr (WIDTH == 1) parts[i].words[0] = load_bits(row + first + i);
      else parts[i / WIDTH] = Run<X, WIDTH>::load_aligned(row + first + i);
    }
  }
  DEVICE Floats<X_RUN> values() const {
    return each<X_RUN>([&](int i) { return parts[i / WIDTH].value(i % WIDTH); });
  }
};

DEVICE Y* output_row(const Tensors& io, const Sizes& n, int item, int channel) {
  return io.y + ((i64)item * CHANNELS + channel) * n.out_length;
}

DEVICE void store_interior(Y* row, int first, const Sizes& n, const Floats<Y_RUN>& values) {
  using Vector = Run<Y, Y_VECTOR>;
  if (first >= n.interior_begin && first <= n.interior_end - Y_RUN && Vector::is_aligned(row + first)) {
#pragma unroll
    for (int i = 0; i < Y_RUN; i += Y_VECTOR) Vector::rounded(values.at + i).write(row + first + i);
  } else {
#pragma unroll
    for (int i = 0; i < Y_RUN; ++i)
      if ((u32)(first + i - n.interior_begin) < (u32)(n.interior_end - n.interior_begin)) row[first + i] = from_float<Y>(values.at[i]);
  }
}

constexpr int X_PERIOD = X_RUN / PERIODS, Y_PERIOD = Y_RUN / PERIODS, TILE_PERIODS = STORING_LANES * PERIODS;

// Up to TILES tiles of one row, from `period` on.
template <int LOAD_WIDTH> DEVICE void walk_tiles(const Tensors& io, const Sizes& n, int item, int channel, int period, int lane) {
  const X* x = opaque(input_row(io, n, item, channel));
  Y* y = opaque(output_row(io, n, item, channel));
  int x_first = (period + lane * PERIODS) * X_PERIOD + X_START, y_first = (period + lane * PERIODS) * Y_PERIOD;
  const int tiles = min(TILES, (n.interior_end - period * Y_PERIOD + TILE_PERIODS * Y_PERIOD - 1) / (TILE_PERIODS * Y_PERIOD));
  Inputs<LOAD_WIDTH> inputs;
  inputs.load(x, x_first, n.length);
  const Level<STAGES> chain(io, n, item, channel);
#pragma unroll 1
  for (int left = tiles; left > 0; --left, y_first += TILE_PERIODS * Y_PERIOD) {
    const auto values = inputs.values();
    x_first += TILE_PERIODS * X_PERIOD;
    if (TILES > 1) inputs.load(x, x_first, left > 1 ? n.length : 0);  // the next tile's, while this one is computed
    const auto outputs = chain.run(values);
    if (lane < STORING_LANES) store_interior(y, y_first, n, outputs);
  }
}

DEVICE void compute_tiles(const Tensors& io, const Sizes& n, i64 warp, int lane) {
  const auto digits = digits_of(warp, n.tile_warps, n.row_warps, CHANNELS);
  const int channel = digits.at[1], item = digits.at[2];
  // In a misaligned row, the tiles start early by whole periods, which aligns the stores if anything can.
  const int early = misalignment<Y_VECTOR * sizeof(Y)>(output_row(io, n, item, channel)) / Y_PERIOD;
  const int period = digits.at[0] * (TILES * TILE_PERIODS) - early;
  const bool whole_vectors = (n.length | early * X_PERIOD) % X_VECTOR == 0 && Run<X, X_VECTOR>::is_aligned(input_row(io, n, item, channel));
  if (X_VECTOR == 1 || whole_vectors) walk_tiles<X_VECTOR>(io, n, item, channel, period, lane);
  else walk_tiles<1>(io, n, item, channel, period, lane);
}

DEVICE void compute_edge(const Tensors& io, const Sizes& n, i64 thread) {
  if (thread >= n.edge_threads) return;
  const auto digits = digits_of(thread, n.edge_threads, n.edges, CHANNELS);
  const int edge = digits.at[0], channel = digits.at[1], item = digits.at[2];
  const int t = edge < n.interior_begin ? edge : edge - n.interior_begin + n.interior_end;
  if (t < n.out_length) output_row(io, n, item, channel)[t] = from_float<Y>(Level<STAGES>(io, n, item, channel).at(t));
}
