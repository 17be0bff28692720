#pragma once
// Stores a warp's accumulators where neighbouring rows are neighbours in memory, and so need no turning.

DEVICE void prepare_tile(u8*, const Tensors&, const Sizes&, const Tile&, int) {}

// The quick way for channels-last output, where the warp's columns lie in one batch item and its pairs are aligned.
DEVICE void store_pairs(const Tensors& io, const Accumulators& acc, const LaneRows (&rows)[ROW_REPEATS], const Sizes& n,
                        const Tile& tile, int warp, int item, int first_column) {
#pragma unroll
  for (int m = 0; m < ROW_REPEATS; ++m) {
    const int row = lane_row(tile, warp, m, 0);
    if (GROUP_ROWS % TILE_ROWS && row >= GROUP_ROWS) return;
    const Place first = {item, tile.group() * GROUP_OUT + row, (first_column + (int)threadIdx.x % 4 * 2) * UP - CROP};
    Y* to = opaque(first_result_at(io, n, first));
#pragma unroll
    for (int i = 0; i < COLUMNS / 4 * PHASES; ++i) {
      const int phase = i % PHASES, pair = i / PHASES, on = (pair / 2 * 8 + pair % 2) * UP + phase;
      const float* sums = acc[m][phase] + pair / 2 * 4 + pair % 2;
      const float biased[2] = {HAS_BIAS ? sums[0] + rows[m].biases[0] : sums[0], HAS_BIAS ? sums[2] + rows[m].biases[1] : sums[2]};
      if ((u32)(first.t + on) < (u32)n.out_length)
        OutputRun<2, false>::at(io, n, {item, first.channel, first.t + on}, first.channel + 2)
            .store_whole(io, to + (i64)on * OUT_CHANNELS, biased, rows[m].epilogues);
    }
  }
}

DEVICE void store_tile(u8*, const Tensors& io, const Accumulators& acc, const LaneRows (&rows)[ROW_REPEATS], const Sizes& n,
                       const Tile& tile, int warp) {
  if constexpr (PAIRED_ROWS && GROUP_OUT % 2 == 0) {
    const int items_on = (tile.column + warp_column(warp)) / n.item_columns, item = tile.item + items_on;
    const int column = tile.column + warp_column(warp) - items_on * n.item_columns;
    if (item >= n.batch) return;
    if ((column + COLUMNS <= n.item_columns || item == n.batch - 1) && results_are_aligned<2>(io))
      return store_pairs(io, acc, rows, n, tile, warp, item, column);
  }
  // Column by column, so that no column's address is kept for a later block of rows.
#pragma unroll
  for (int column = 0; column < COLUMNS; column += 8)
#pragma unroll
    for (int phase = 0; phase < PHASES; ++phase)
#pragma unroll
      for (int m = 0; m < ROW_REPEATS; ++m) store_quad(io, acc[m][phase] + column / 2, rows[m], n, tile, warp, m, phase, column);
}
