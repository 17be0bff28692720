#pragma once
// Which part of the output a block, a warp and an accumulator stand for.

struct Tile {
  int row_tile;  // counted over all groups
  int item, column;  // of its first column; later ones may run on into the next batch items
  int first_chunk, end_chunk;  // its share of the reduction

  DEVICE int group() const { return row_tile / GROUP_ROW_TILES; }
  DEVICE int first_row() const { return row_tile % GROUP_ROW_TILES * TILE_ROWS; }
};

// Neighbouring blocks share their input first, then their rows of output.
DEVICE Tile locate_tile(const Sizes& n, int index) {
  const int rest = index / ROW_TILES;
  const int split = SPLIT ? rest % n.splits : 0;
  const u64 column = (u64)(SPLIT ? rest / n.splits : rest) * (COLUMN_WARPS * ADVANCE);
  const int item = column >> 31 ? (int)(column / (u32)n.item_columns) : (int)column / n.item_columns;
  return {index % ROW_TILES, item, (int)(column - (u64)item * (u32)n.item_columns),
          SPLIT ? split * n.split_chunks : 0, SPLIT ? min((split + 1) * n.split_chunks, CHUNKS) : CHUNKS};
}

// A consumer warp has ROW_REPEATS blocks of 16 rows by COLUMNS columns for each phase. Lane l holds, of every 8
// columns, columns l % 4 * 2 and the next, in rows l / 4 and l / 4 + 8.
using Accumulators = float[ROW_REPEATS][PHASES][COLUMNS / 2];
DEVICE int warp_row(int warp, int repeat) { return (repeat * ROW_WARPS + warp % ROW_WARPS) * 16; }
DEVICE int warp_column(int warp) { return warp / ROW_WARPS * ADVANCE; }

template <class Visit> DEVICE void for_each_accumulator(Visit visit) {
#pragma unroll
  for (int m = 0; m < ROW_REPEATS; ++m)
#pragma unroll
    for (int phase = 0; phase < PHASES; ++phase)
#pragma unroll
      for (int i = 0; i < COLUMNS / 2; ++i) visit(m, phase, i);
}

// Where an output of a column, counted from a batch item's first, lies in channel 0; or -1 if it is not an output.
DEVICE i64 output_offset(const Sizes& n, int item, int column, int phase) {
  const int items_on = column / n.item_columns, t = (column - items_on * n.item_columns) * UP + phase - CROP;
  if (item + items_on >= n.batch || (u32)t >= (u32)n.out_length) return -1;
  return (i64)(item + items_on) * (GROUPS * GROUP_OUT) * n.out_length + t;
}

DEVICE float row_bias(const T* bias, int group, int row) {
  return HAS_BIAS && row < GROUP_ROWS ? to_float(load(bias + group * GROUP_OUT + row / ROW_PHASES)) : 0.0f;
}

// Stores four accumulators straight from registers: those of 8 columns from `first_column` on, in one phase.
DEVICE void store_quad(T* y, const float* sums, const float (&bias)[2], const Sizes& n, const Tile& tile, int warp, int repeat,
                       int phase, int first_column) {
  const int lane = threadIdx.x % 32, column = tile.column + warp_column(warp) + first_column + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = tile.first_row() + warp_row(warp, repeat) + lane / 4 + i / 2 * 8;
    const i64 offset = output_offset(n, tile.item, column + i % 2, phase * ROW_PHASES + row % ROW_PHASES);
    if (offset >= 0 && row < GROUP_ROWS)
      y[offset + (i64)(tile.group() * GROUP_OUT + row / ROW_PHASES) * n.out_length] = from_float<T>(sums[i] + bias[i / 2]);
  }
}
