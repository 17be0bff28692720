#pragma once
// Multiplies one chunk: for each tap, the weights times the input window, shifted.

// A transposed tap adds to one phase only, so no input ever meets a weight that is not there.
DEVICE int tap_phase(int tap) { return TRANSPOSED ? tap * DILATION % PHASES : 0; }
DEVICE int tap_offset(int tap) {
  if (TRANSPOSED) return HALO - tap * DILATION / PHASES;
  const int index = tap * DILATION / POSITION_STEP;
  return index % PLANES * PLANE_PITCH + index / PLANES;
}

// The same for a vertical tap, where lines are `pitch` columns apart.
DEVICE int tap_offset_h(int tap, int pitch) {
  if constexpr (!IN_LINES) return 0;
  if (TRANSPOSED) return (HALO_H - tap * (TAP_STEP_H * DILATION_H / PHASES_H)) * pitch;
  const int index = tap * DILATION_H / POSITION_STEP_H;
  return index % PLANES_H * (PLANES * PLANE_PITCH) + index / PLANES_H * pitch;
}

// Whether a tile's first product overwrites the accumulators, which then need no clearing.
constexpr bool OVERWRITES = AHEAD && WGMMA && PARTS == 1 && PHASES * PHASES_H == 1;

// The vertical taps that one call of `start_products` takes: all of the chunk's, or only tap `first`.
struct TapLines {
  static constexpr int COUNT = LOOPS_OVER_LINES ? 1 : TAPS_H;
  int first, pitch;
  bool adds;  // false if these are the first products, and overwrite
};

// Where a step's input starts in the window: at unit `unit` of part `part`, for a tap along the row and one down.
DEVICE int step_input(int part, int unit, int tap, int tap_h, int pitch) {
  const int position = tap_offset(tap) + tap_offset_h(tap_h, pitch);
  return SWIZZLED ? (unit / ROW_UNITS * X_PITCH + position) * ROW_UNITS + unit % ROW_UNITS : (part * UNITS + unit) * X_PITCH + position;
}

// Calls step(phase, weight offset, input offset) for each 32 bytes of the reduction. With two parts, the two small
// products come first, while the sum is still small enough to keep their bits.
template <int TAP_COUNT, class Step> DEVICE void for_each_step(const TapLines& lines, Step step) {
#pragma unroll
  for (int product = PARTS == 2 ? 0 : 2; product < 3; ++product)
#pragma unroll
    for (int i = 0; i < TapLines::COUNT * TAP_COUNT; ++i)
#pragma unroll
      for (int unit = 0; unit < UNITS; unit += 2) {
        const int tap = i % TAP_COUNT, tap_h = lines.first + i / TAP_COUNT;
        step(tap_phase(tap), ((((product == 0) * UNITS + unit) * TAPS_H + tap_h) * TAPS + tap) * W_PITCH, step_input(product == 1, unit, tap, tap_h, lines.pitch));
      }
}

#if WGMMA
DEVICE u64 input_descriptor(const Unit* input, int column) {
  if constexpr (SWIZZLED) return swizzled_descriptor<16 * ROW_UNITS>(input + column * ROW_UNITS);
  return matrix_descriptor(input + column, X_PITCH * 16, 128);
}

// Starts the products. They are done, and their operands free, only after finish_products.
#if RAW_WEIGHTS
// Each batch of steps loads its weights into registers while the batch before it is multiplied.
template <int TAP_COUNT>
DEVICE void start_products(Accumulators& acc, const Unit* weights, const Unit* input, int warp, const TapLines& lines) {
  constexpr int AREA = TAPS_H * TAPS, STEPS = UNITS / 2 * AREA;
  const u64 b = input_descriptor(input, warp_column(warp));
#pragma unroll
  for (int first = 0; first < STEPS; first += RAW_STEPS) {
    u32 a[RAW_STEPS][ROW_REPEATS][4];
    if (first > RAW_STEPS) wgmma_wait<1>();
#pragma unroll
    for (int step = first; step < first + RAW_STEPS && step < STEPS; ++step)
#pragma unroll
      for (int m = 0; m < ROW_REPEATS; ++m) load_raw_fragment(a[step - first][m], weights, warp_row(warp, m), step / AREA * 2, step % AREA);
    wgmma_fence();
#pragma unroll
    for (int step = first; step < first + RAW_STEPS && step < STEPS; ++step) {
      const int offset = step_input(0, step / AREA * 2, step % TAPS, step % AREA / TAPS, lines.pitch);
#pragma unroll
      for (int m = 0; m < ROW_REPEATS; ++m) wgmma(acc[m][tap_phase(step % TAPS)], a[step - first][m], b + offset, step > 0 || lines.adds);
    }
    wgmma_commit();
  }
}
#else
template <int TAP_COUNT>
DEVICE void start_products(Accumulators& acc, const Unit* weights, const Unit* input, int warp, const TapLines& lines) {
  const u64 a = matrix_descriptor(weights + warp_row(warp & ~3, 0), TAPS_H * TAPS * W_PITCH * 16, 128);
  const u64 b = input_descriptor(input, warp_column(warp));
  wgmma_fence();
  for_each_step<TAP_COUNT>(lines, [&](int phase, int weight_offset, int input_offset) {
#pragma unroll
    for (int m = 0; m < ROW_REPEATS; ++m) wgmma(acc[m][phase], a + weight_offset + warp_row(0, m), b + input_offset, weight_offset > 0 || lines.adds);
  });
  wgmma_commit();
}
#endif
DEVICE void pin(Accumulators& acc) {
  for_each_accumulator([&](int m, int phase, int i) { pin_register(acc[m][phase][i]); });
}
template <int PENDING> DEVICE void finish_products() { wgmma_wait<PENDING>(); }
#else
template <int TAP_COUNT>
DEVICE void start_products(Accumulators& acc, const Unit* weights, const Unit* input, int warp, const TapLines& lines) {
  const int lane = threadIdx.x % 32;
  weights += warp_row(warp, 0) + lane % 16 + lane / 16 * (TAPS_H * TAPS * W_PITCH);
  input += warp_column(warp) + lane % 8 + lane / 16 * 8 + lane / 8 % 2 * X_PITCH;
  for_each_step<TAP_COUNT>(lines, [&](int phase, int weight_offset, int input_offset) {
    u32 a[ROW_REPEATS][4], b[4];
#pragma unroll
    for (int m = 0; m < ROW_REPEATS; ++m) load_matrices(a[m], weights + weight_offset + warp_row(0, m));
#pragma unroll
    for (int column = 0; column < COLUMNS; column += 16) {
      load_matrices(b, input + input_offset + column);
#pragma unroll
      for (int m = 0; m < ROW_REPEATS; ++m) {
        mma<T>(acc[m][phase] + column / 2, a[m], b[0], b[1]);
        mma<T>(acc[m][phase] + column / 2 + 4, a[m], b[2], b[3]);
      }
    }
  });
}
DEVICE void pin(Accumulators&) {}
template <int PENDING> DEVICE void finish_products() {}
#endif

DEVICE void start_chunk(Accumulators& acc, const Unit* weights, const Unit* input, const Sizes& n, const Tile& tile, int warp, int chunk) {
  const int taps_left = weight_layout().phase_taps_h(tile.phase_h()) - weight_layout().tap_chunk_h(chunk) * TAPS_H;
  int first = 0;
#pragma unroll 1
  do {
    const TapLines lines = {first, n.pitch, !OVERWRITES || first > 0 || chunk > tile.first_chunk};
    if (LAST_TAPS != TAPS && chunk % TAP_CHUNKS == TAP_CHUNKS - 1) start_products<LAST_TAPS>(acc, weights, input, warp, lines);
    else start_products<TAPS>(acc, weights, input, warp, lines);
  } while (LOOPS_OVER_LINES && ++first < min(TAPS_H, taps_left));
}

DEVICE void clear(Accumulators& acc) {
  for_each_accumulator([&](int m, int phase, int i) { acc[m][phase][i] = 0.0f; });
  pin(acc);
}
