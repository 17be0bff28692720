#pragma once
// Stores a warp's accumulators. Eight rows at a time go through the warp's own part of shared memory, laid out as in
// the output and at the same address modulo 16, so that they leave in whole vectors at any row alignment.

constexpr int PIECE_CHANNELS = 8 / ROW_PHASES, PIECE_OUTPUTS = COLUMNS * UP;
constexpr int STAGING_UNITS = PIECE_CHANNELS * OUT_PITCH / UNIT;  // for each warp

// `row` is this lane's row in the staging area.
DEVICE void stage_piece(T* row, const float (&acc)[PHASES][COLUMNS / 2], int half, float bias) {
  const int lane = threadIdx.x % 32;
  row += lane % 4 * 2 * UP + lane / 4 % ROW_PHASES;
  auto value = [&](int column, int i) {
    const float sum = acc[i % PHASES][column / 2 + half * 2 + i / PHASES];
    return HAS_BIAS ? sum + bias : sum;
  };
  if (ROW_PHASES == 1 && __all_sync(~0u, misalignment<2 * sizeof(T)>(row) == 0)) {
#pragma unroll
    for (int column = 0; column < COLUMNS; column += 8)
#pragma unroll
      for (int i = 0; i < 2 * PHASES; i += 2) {
        if constexpr (sizeof(T) == 4) *(float2*)(row + column * UP + i) = {value(column, i), value(column, i + 1)};
        else *(u32*)(row + column * UP + i) = pair_from_floats<T>(value(column, i), value(column, i + 1));
      }
  } else {
#pragma unroll
    for (int column = 0; column < COLUMNS; column += 8)
#pragma unroll
      for (int i = 0; i < 2 * PHASES; ++i) row[column * UP + i * ROW_PHASES] = from_float<T>(value(column, i));
  }
}

// Stores staged rows that lie in one batch item. `out` is where the first one starts, at position `t` of its row.
// Neighbouring warps overlap, and hand over at a multiple of SEAM bytes: a sector written in two parts costs DRAM a read.
DEVICE void store_rows(T* out, const T* staged, const Sizes& n, int t, int channels) {
  constexpr int LANES = BULK_STORES || PIECE_CHANNELS < 8 ? 32 / PIECE_CHANNELS : 8;  // for each row
  const int lane = threadIdx.x % LANES;
#pragma unroll
  for (int first = 0; first < PIECE_CHANNELS; first += 32 / LANES) {
    const int channel = first + threadIdx.x % 32 / LANES;
    T* to = out + (i64)channel * n.out_length;
    const T* from = staged + channel * OUT_PITCH + misalignment<16>(to);
    auto aligned_up = [&](int i, int elements) { return i + (-(misalignment<128>(to) + i) & (elements - 1)); };
    const int begin = t <= 0 ? -t : aligned_up(0, SEAM / sizeof(T));
    const int end = channel < channels ? min(aligned_up(ADVANCE * UP, SEAM / sizeof(T)), n.out_length - t) : 0;
    const int vectors_begin = min(aligned_up(begin, UNIT), end);
    const int vectors_end = max(aligned_up(end - UNIT + 1, UNIT), vectors_begin);
    if constexpr (BULK_STORES) {
      if (lane == 0 && vectors_begin < vectors_end)
        bulk_store(to + vectors_begin, from + vectors_begin, (vectors_end - vectors_begin) * sizeof(T));
    } else {  // from the start of a cache line, so that eight lanes fill one
      constexpr int STEPS = (PIECE_OUTPUTS / UNIT + 7) / LANES + 1;
      const int i = lane * UNIT - misalignment<128>(to);
      auto wanted = [&](int step) { return (u32)(i - vectors_begin + step * LANES * UNIT) < (u32)(vectors_end - vectors_begin); };
      const uint4* source = opaque_shared((const uint4*)(from + i));
      uint4 *target = opaque((uint4*)(to + i)), vectors[STEPS] = {};
#pragma unroll
      for (int step = 0; step < STEPS; ++step)
        if (wanted(step)) vectors[step] = source[step * LANES];
#pragma unroll
      for (int step = 0; step < STEPS; ++step)
        if (wanted(step)) target[step * LANES] = vectors[step];
    }
#pragma unroll
    for (int on = 0; on < UNIT; on += LANES) {
      const int head = begin + on + lane, tail = vectors_end + on + lane;
      if (head < vectors_begin) to[head] = from[head];
      if (tail < end) to[tail] = from[tail];
    }
  }
}

// Stores staged rows that span batch items, an element at a time. `out` is the first channel of batch item 0.
DEVICE void scatter_rows(T* out, const T* staged, const Sizes& n, int item, int column, int channels) {
#pragma unroll 2
  for (int i = threadIdx.x % 32; i < PIECE_OUTPUTS; i += 32) {
    const i64 offset = output_offset(n, item, column + i / UP, i % UP);
    T values[PIECE_CHANNELS];
#pragma unroll
    for (int c = 0; c < PIECE_CHANNELS; ++c) values[c] = staged[c * OUT_PITCH + i];
#pragma unroll
    for (int c = 0; c < PIECE_CHANNELS; ++c)
      if (offset >= 0 && c < channels) out[offset + (i64)c * n.out_length] = values[c];
  }
}

// Stores whole staged rows that start on a vector's edge.
DEVICE void store_aligned_rows(T* out, const T* staged, const Sizes& n, int channels) {
  constexpr int LANES = PIECE_CHANNELS < 8 ? 32 / PIECE_CHANNELS : 8, VECTORS = PIECE_OUTPUTS / UNIT;
  const int lane = threadIdx.x % LANES;
#pragma unroll
  for (int first = 0; first < PIECE_CHANNELS; first += 32 / LANES) {
    const int channel = first + threadIdx.x % 32 / LANES;
    const uint4* from = (const uint4*)(staged + channel * OUT_PITCH) + lane;
    uint4* to = opaque((uint4*)(out + (i64)channel * n.out_length) + lane);
#pragma unroll
    for (int i = 0; i < VECTORS; i += LANES)
      if (channel < channels && (i + LANES <= VECTORS || i + lane < VECTORS)) to[i] = from[i];
  }
}

DEVICE void store_tile(T* y, T* staged, const Accumulators& acc, const float (&bias)[ROW_REPEATS][2], const Sizes& n,
                       const Tile& tile, int warp) {
  const int items_on = (tile.column + warp_column(warp)) / n.item_columns, item = tile.item + items_on;
  if (item >= n.batch) return;
  const int column = tile.column + warp_column(warp) - items_on * n.item_columns, t = column * UP - CROP;
  const bool one_item = column + ADVANCE <= n.item_columns || item == n.batch - 1;
  const bool aligned = !BULK_STORES && ADVANCE == COLUMNS && t >= 0 && t + PIECE_OUTPUTS <= n.out_length &&
                       (misalignment<16>(y) | n.out_length | t) % UNIT == 0;
  const i64 item_offset = (i64)item * (GROUPS * GROUP_OUT) * n.out_length + t;
#pragma unroll
  for (int piece = 0; piece < 2 * ROW_REPEATS; ++piece) {
    const int channel = (tile.first_row() + warp_row(warp, piece / 2) + piece % 2 * 8) / ROW_PHASES;
    const int channels = GROUP_ROWS % TILE_ROWS ? GROUP_OUT - channel : PIECE_CHANNELS;
    if (channels <= 0) return;
    T* first_row = y + (i64)(tile.group() * GROUP_OUT + channel) * n.out_length;
    T* out = first_row + item_offset;
    const int mine = threadIdx.x % 32 / 4 / ROW_PHASES;
    const int shift = one_item ? misalignment<16>(out + (i64)mine * n.out_length) : 0;
    if constexpr (BULK_STORES) bulk_wait<0>();
    __syncwarp();
    stage_piece(staged + mine * OUT_PITCH + shift, acc[piece / 2], piece % 2, bias[piece / 2][piece % 2]);
    if constexpr (BULK_STORES) fence_async_proxy();
    __syncwarp();
    if (aligned) store_aligned_rows(out, staged, n, channels);
    else if (one_item) store_rows(out, staged, n, t, channels);
    else scatter_rows(first_row, staged, n, item, column, channels);
    if constexpr (BULK_STORES) bulk_commit();
  }
}
