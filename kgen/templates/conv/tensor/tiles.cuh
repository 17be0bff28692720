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

// With channels-last output, the rows of each block of 16 are dealt so that a lane's two rows are neighbouring channels.
constexpr bool PAIRED_ROWS = OUT_CHANNELS_LAST && ROW_PHASES == 1;
// The row of its group that this lane holds in one half of a block.
DEVICE int lane_row(const Tile& tile, int warp, int repeat, int half) {
  const int in_block = threadIdx.x % 32 / 4;
  return tile.first_row() + warp_row(warp, repeat) + (PAIRED_ROWS ? 2 * in_block + half : half * 8 + in_block);
}

// An output of a column that is counted from a batch item's first. Its `t` is -1 if there is no such output.
DEVICE Place output_place(const Sizes& n, int item, int column, int phase) {
  const int items_on = column / n.item_columns, t = (column - items_on * n.item_columns) * UP + phase - CROP;
  return {item + items_on, 0, item + items_on < n.batch && (u32)t < (u32)n.out_length ? t : -1};
}

// The bias and the epilogue of a lane's two rows in one block. An epilogue that varies with the batch item needs
// ITEMS_APART, which keeps each warp within one item.
struct LaneRows {
  float biases[2];
  Epilogue epilogues[2];

  DEVICE static LaneRows at(const Tensors& io, const Sizes& n, const Tile& tile, int warp, int repeat) {
    const int item = min(tile.item + (tile.column + warp_column(warp)) / n.item_columns, n.batch - 1);
    LaneRows rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(tile, warp, repeat, half);
      const int channel = tile.group() * GROUP_OUT + (GROUP_ROWS % TILE_ROWS ? min(row, GROUP_ROWS - 1) : row) / ROW_PHASES;
      rows.biases[half] = bias_of(io, channel);
      rows.epilogues[half] = Epilogue::for_row(io, item, channel);
    }
    return rows;
  }
};

// Stores four accumulators straight from registers: those of 8 columns from `first_column` on, in one phase.
DEVICE void store_quad(const Tensors& io, const float* sums, const LaneRows& rows, const Sizes& n, const Tile& tile, int warp,
                       int repeat, int phase, int first_column) {
  const int column = tile.column + warp_column(warp) + first_column + threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < (PAIRED_ROWS ? 2 : 4); ++i) {
    const int row = lane_row(tile, warp, repeat, i / 2);
    Place place = output_place(n, tile.item, column + i % 2, phase * ROW_PHASES + row % ROW_PHASES);
    place.channel = tile.group() * GROUP_OUT + row / ROW_PHASES;
    if (place.t < 0 || row >= GROUP_ROWS) continue;
    if constexpr (PAIRED_ROWS) {
      const float pair[2] = {sums[i] + rows.biases[0], sums[i + 2] + rows.biases[1]};
      const auto outputs = OutputRun<2, false>::at(io, n, place, (tile.group() + 1) * GROUP_OUT);
      outputs.store(io, n, first_result_at(io, n, place), pair, rows.epilogues);
    } else {
      OutputRow(io, n, place, rows.epilogues[i / 2]).store(io, n, 0, sums[i] + rows.biases[i / 2]);
    }
  }
}
