#pragma once
// The preparer warps. They turn the copied units into tensor-core operands, in place, and sum the bias gradient as they go.
// Needs chunks.cuh, apply_prologue.cuh and lib/tf32.cuh.

// Loads a slice that is not copied. It starts at position `t` of piece `index`, and may span several pieces.
template <class Source>
DEVICE void load_slice(Vec<T, UNIT> (&units)[SLICE_UNITS], const Source& plain, Cursor chunk, int index, int channel, int t, bool real) {
  u32 loaded[SLICE];  // all in flight before the first is used
#pragma unroll
  for (int i = 0; i < SLICE; ++i) {
    const Piece piece(plain.n, chunk, index + i / PIECE);
    const auto* from = plain.at(piece.item, channel, piece.t + t) + i % PIECE * plain.position_step();
    loaded[i] = Run<T, 1>::load_aligned_or_zero(real && t + i % PIECE < piece.count, from).words[0];
  }
#pragma unroll
  for (int i = 0; i < SLICE; ++i) units[i / UNIT].at[i % UNIT] = word_element<T>(loaded + i, 0);
}

// Aligns one slice of a plain row, runs the prologue, zeroes what lies past the row's end, and rounds it to TF32.
// Returns its sum if `summed`. Threads with no `real` slice still run, to reach the barrier.
DEVICE float prepare_slice(Stage& stage, const Job& job, const Tile& tile, Cursor chunk, u32 slice, int column, bool real,
                           bool summed) {
  const int t = slice * SLICE % PIECE, index = slice * SLICE / PIECE;
  Unaligned<SLICE> raw;
  bool ready = false;  // whether the copied units are usable as they are
  if constexpr (!COPIES_PLAIN) {
    Vec<T, UNIT> units[SLICE_UNITS] = {};
    if constexpr (!Plain::TAKES_PROLOGUE) load_slice(units, job.plain, chunk, index, tile.plain_channel + column, t, real);
    else if (real) load_and_apply(units, job, chunk, index, tile.plain_channel + column, t);
#pragma unroll
    for (int i = 0; i < SLICE_UNITS; ++i) raw.set_unit(i, bit_cast<uint4>(units[i]));
  } else {
    const Piece piece(job.n, chunk, index);
    const int count = piece.count - t;
    const bool aligned = job.plain.has_aligned_rows();
    ready = HALF && !Plain::TAKES_PROLOGUE && aligned && count >= SLICE;
    if (ready && !summed) return 0.0f;
#pragma unroll
    for (int i = 0; i < SLICE_UNITS; ++i) raw.set_unit(i, *stage.plain_unit(column, slice * SLICE_UNITS + i));
    if (!aligned) {
      raw.set_unit(SLICE_UNITS, t + SLICE < PIECE ? *stage.plain_unit(column, (slice + 1) * SLICE_UNITS) : stage.spare[index][column]);
      raw.align(line_shift(job.plain, piece.item, tile.plain_channel + column, piece.t - piece.column));
      if constexpr (SLICE < PIECE) sync_threads(1, HELPERS);  // that unit is the next slice's first, about to be rewritten
    }
    if constexpr (Plain::TAKES_PROLOGUE)
      if (real && count > 0) apply_to_slice(raw, job, {piece.item, tile.plain_channel + column, piece.t + t});
    if (count < SLICE) {
#pragma unroll
      for (int i = 0; i < 4 * SLICE_UNITS; ++i) raw.words[i] &= word_mask(count - i * (UNIT / 4));
    }
  }
  if (!real) return 0.0f;
#pragma unroll
  for (int i = 0; i < SLICE_UNITS; ++i) {
    if (ready) break;
    u32 terms[4][TERMS];
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      if constexpr (HALF) terms[w][0] = raw.words[4 * i + w];
      else split_tf32(terms[w], raw.value(4 * i + w));
    }
#pragma unroll
    for (int term = 0; term < TERMS; ++term)
      *stage.plain_unit(column, term * UNITS + slice * SLICE_UNITS + i) = {terms[0][term], terms[1][term], terms[2][term], terms[3][term]};
  }
  float sums[4] = {};
  if (summed) {
#pragma unroll
    for (int i = 0; i < SLICE; ++i) sums[i % 4] += raw.value(i);
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Whether this tile computes a column's bias gradient. Unless the layer is transposed, that is the sum of the plain side,
// kept as one partial sum for each slice. Tiles with the same columns share the work, 32 columns at a time.
DEVICE bool sums_plain(const Tile& tile, u32 column) {
  return HAS_BIAS && !TRANSPOSED && column / 32 % ROW_TILES * TILE_ROWS == tile.first_row;
}

DEVICE void prepare_plain(Shared& shared, Stage& stage, const Job& job, const Tile& tile, Cursor chunk, u32 thread) {
  constexpr int TASKS = SLICES * COLUMNS;
#pragma unroll 1
  for (u32 first = 0; first < TASKS; first += HELPERS) {
    const u32 task = first + thread, slice = min(task / COLUMNS, SLICES - 1u), column = task % COLUMNS;
    const bool real = (TASKS % HELPERS == 0 || task < TASKS) && column < tile.columns;
    const float sum = prepare_slice(stage, job, tile, chunk, slice, column, real, sums_plain(tile, column));
    if (real && sums_plain(tile, column)) shared.bias_sums[slice][column] += sum;
  }
}

DEVICE T& box_element(Stage& stage, const Job& job, const Tile& tile, const Piece& piece, int index, int tap_box, int channel, int position) {
  const int shift = line_shift(job.shifted, piece.item, tile.shifted_channel, piece.box_position(job.n, tap_box));
  return ((T*)stage.box(index, tap_box))[box_offset(channel, position) + (shift + box_skew(job.shifted, channel, position)) % UNIT];
}

// An element of padding that repeats a real one, after the prologue.
template <class Source> DEVICE T mapped_padding(const Source& side, const Tensors& io, const Place& place) {
  if constexpr (Source::TAKES_PROLOGUE) {
    const int t = side.source(place.t);
    return t < 0 ? T{} : word_element<T>(InputRun<1, true>::at(io, side.n, {place.item, place.channel, t}).finish().words, 0);
  } else {
    return side.padded(side.at(place.item, place.channel, 0), place.t);
  }
}

// Writes the shifted side's padding into the boxes, as far as real positions of the plain side are multiplied by it.
DEVICE void write_padding(Stage& stage, const Job& job, const Tile& tile, Cursor chunk, int index, u32 thread) {
  const Piece piece(job.n, chunk, index);
  if (piece.count == 0) return;
#pragma unroll 1
  for (int tap_box = 0; tap_box < TAP_BOXES; ++tap_box) {
    const int start = piece.box_start(tap_box), span = (piece.count - 1) * STRIDE + BOX_WINDOW;
    const int before = min(max(-start, 0), span), inside = min(max(piece.real_width(job.n, tap_box) - start, 0), span) - before;
#pragma unroll 1
    for (u32 i = thread; i < (span - inside) * TILE_CHANNELS; i += PIECE_THREADS) {
      const int channel = i % TILE_CHANNELS, nth = i / TILE_CHANNELS, position = nth < before ? nth : nth + inside;
      T value = {};
      if (PADDING_MODE != Pad::zeros && channel < tile.channels)
        value = mapped_padding(job.shifted, job.io, {piece.item, tile.shifted_channel + channel, start + position});
      box_element(stage, job, tile, piece, index, tap_box, channel, position) = value;
    }
  }
}

// A transposed layer's bias gradient is the sum of the shifted side. The COLUMN_TILES tiles that hold a channel's first tap
// share the channels round-robin. Returns the nth channel that this tile sums, counted within the tile, or -1.
DEVICE int summed_channel(const Tile& tile, int nth) {
  const int channel = nth * COLUMN_TILES + tile.column_tile;
  return channel < tile.channels && (tile.first_member + channel) * KERNEL_AREA >= tile.first_row ? channel : -1;
}

// Each piece sums its first box up to where the next piece's starts. A row's last piece sums the rest of the row. Needs ONE_ROW.
DEVICE void sum_shifted(Shared& shared, Stage& stage, const Job& job, const Tile& tile, Cursor chunk, int index, u32 thread) {
  constexpr int WAYS = TRANSPOSED && HAS_BIAS ? BIAS_WAYS / PIECES : 1;  // threads for one line of one piece
  const Piece piece(job.n, chunk, index);
  const int start = piece.box_start(0), left = job.n.shifted_length - start;
  const int end = piece.t + PIECE < job.n.plain_length ? min(left, PIECE * STRIDE) : left;
#pragma unroll 1
  for (u32 task = thread; task < BIAS_CHANNELS * WAYS; task += PIECE_THREADS) {
    const int nth = task / WAYS, way = task % WAYS, channel = summed_channel(tile, nth);
    if (channel < 0 || piece.count == 0) continue;
    const T* line = &box_element(stage, job, tile, piece, index, 0, channel, 0);
    int position = max(-start, 0) + way;
    float sum = 0.0f;
    if (start >= 0 && end == PIECE * STRIDE && PIECE * STRIDE <= 32 * WAYS) {
#pragma unroll
      for (int i = 0; i < PIECE * STRIDE; i += WAYS)
        if (i + WAYS <= PIECE * STRIDE || i + way < PIECE * STRIDE) sum += to_float(line[i + way]);
    } else {
#pragma unroll 4
      for (; position < min(end, SPAN); position += WAYS) sum += to_float(line[position]);
#pragma unroll 1
      for (; position < end; position += WAYS)
        sum += to_float(load(job.shifted.at(piece.item, tile.shifted_channel + channel, start + position)));
    }
    shared.bias_sums[index * WAYS + way][nth] += sum;
  }
}

DEVICE void put_biases(Shared& shared, const Job& job, const Tile& tile, u32 thread) {
  for (int nth = thread; nth < BIAS_CHANNELS; nth += HELPERS) {
    const int channel = TRANSPOSED ? summed_channel(tile, nth) : sums_plain(tile, nth) && nth < tile.columns ? nth : -1;
    float total = 0.0f;
#pragma unroll 8
    for (int way = 0; way < BIAS_WAYS; ++way) total += shared.bias_sums[way][nth];
    if (channel >= 0) tile.destination(job).put_bias((TRANSPOSED ? tile.shifted_channel : tile.plain_channel) + channel, total);
  }
}

DEVICE void prepare_chunks(Shared& shared, const Job& job, u32 thread) {
  constexpr bool PADDED = PADDING > 0 || RIGHT_PADDING > 0 || TOP_PADDING > 0 || BOTTOM_PADDING > 0;
  u32 step = 0;
  for_each_tile<Tile>(job.n, [&](const Tile& tile) {
    if constexpr (HAS_BIAS) {
      for (u32 i = thread; i < BIAS_WAYS * BIAS_CHANNELS; i += HELPERS) shared.bias_sums[i / BIAS_CHANNELS][i % BIAS_CHANNELS] = 0.0f;
      sync_threads(1, HELPERS);
    }
    for_each_chunk(job.n, tile, step, [&](Cursor chunk) {
      Stage& stage = shared.stages[step % STAGES];
      if constexpr (!COPIES_PLAIN) {
        shared.ring.await_empty(step);
        prepare_plain(shared, stage, job, tile, chunk, thread);
      }
      barrier_wait(shared.landed + step % STAGES, step / STAGES % 2);
      if constexpr (COPIES_PLAIN) prepare_plain(shared, stage, job, tile, chunk, thread);
      if constexpr (Shifted::TAKES_PROLOGUE) {
        for_each_own_piece(thread, [&](int index, u32 place) { apply_to_boxes(stage, job, tile, chunk, index, place); });
        if constexpr (PADDED) sync_threads(1, HELPERS);
      }
      for_each_own_piece(thread, [&](int index, u32 place) {
        if constexpr (PADDED) write_padding(stage, job, tile, chunk, index, place);
        if constexpr (HAS_BIAS && TRANSPOSED) sum_shifted(shared, stage, job, tile, chunk, index, place);
      });
      shared.ring.publish(step);
    });
    if constexpr (HAS_BIAS) {
      sync_threads(1, HELPERS);
      put_biases(shared, job, tile, thread);
      sync_threads(1, HELPERS);
    }
  });
}
