#pragma once
#include "conv/tensor/weight_layout.cuh"
// Which part of the output a block, a warp and an accumulator stand for.

DEVICE constexpr WeightLayout weight_layout() {
  return {GROUP_IN, GROUP_OUT, KERNEL_SIZE, ROW_PHASES, TILE_ROWS, W_PITCH, UNITS, TAPS, TAPS_H, KERNEL_HEIGHT, ROW_PHASES_H,
          PHASES_H, TAP_STEP_H, (Fold)FOLD, TRANSPOSED, WEIGHTS_CHANNELS_LAST, OUT_CHANNELS_LAST};
}

struct Tile {
  int row_tile;  // counted over all groups and vertical phases
  int item, column;  // of its first column; later ones may run on into the next batch items
  int first_chunk, end_chunk;  // its share of the reduction

  DEVICE int group() const { return row_tile / (PHASES_H * GROUP_ROW_TILES); }
  DEVICE int phase_h() const { return row_tile / GROUP_ROW_TILES % PHASES_H; }
  DEVICE int first_row() const { return row_tile % GROUP_ROW_TILES * TILE_ROWS; }
  // Which of a line's STRIDE_H rows of output a row of the product gives. Phase p starts with tap p, and the phases that
  // no tap reaches come last.
  DEVICE int output_phase_h(const ProductRow& row) const {
    if constexpr (!IN_LINES) return 0;
    return (phase_h() % TAP_STEP_H * DILATION_H % PHASES_H + phase_h() / TAP_STEP_H) * ROW_PHASES_H + row.phase_h;
  }
};

// Neighbouring blocks share their input first, then their rows of output. If PAIRED, they share their weights before
// that, and the last pair's second tile may lie past the last batch item.
DEVICE Tile locate_tile(const Sizes& n, int index) {
  const int rest = PAIRED ? index / 2 / ROW_TILES * 2 + index % 2 : index / ROW_TILES;
  if constexpr (PAIRED) index /= 2;
  const int split = SPLIT ? rest % n.splits : 0;
  const u64 column = (u64)(SPLIT ? rest / n.splits : rest) * (COLUMN_WARPS * ADVANCE);
  int item = column >> 31 ? (int)(column / (u32)n.item_columns) : (int)column / n.item_columns;
  if constexpr (PAIRED) item = min(item, n.batch - 1);
  const int chunks = PHASES_H > 1 ? weight_layout().chunks(index / GROUP_ROW_TILES % PHASES_H) : CHUNKS;
  return {index % ROW_TILES, item, (int)(column - (u64)item * (u32)n.item_columns),
          SPLIT ? split * n.split_chunks : 0, SPLIT ? min((split + 1) * n.split_chunks, chunks) : chunks};
}

// Where a column lies. IN_LINES, a plane is cut into upright strips, and each strip's lines lie end to end, `n.pitch`
// columns apart. A vertical tap is then an offset too. Otherwise a batch item is one line.
struct Spot {
  int items_on, line, column;  // the last counts from the plane's left edge
  bool in_plane;  // false for the columns that round a batch item up
  bool in_strip;  // false for the columns that only hold the halo
};

// For a column that is counted from a batch item's first.
DEVICE Spot spot_of(const Sizes& n, int column) {
  const int items_on = column / n.item_columns, in_item = column - items_on * n.item_columns;
  if constexpr (!IN_LINES) return {items_on, 0, in_item, true, true};
  const int lines = in_item / n.pitch, in_line = in_item - lines * n.pitch, strip = lines / n.strip_lines;
  return {items_on, lines - strip * n.strip_lines, strip * n.strip_columns + in_line, strip < n.strips, in_line < n.strip_columns};
}

// An output of a column that is counted from batch item `item`'s first. Its `t` is -1 if there is no such output.
DEVICE Place output_place(const Sizes& n, int item, int column, int phase, int phase_h) {
  const Spot spot = spot_of(n, column);
  const int x = spot.column * UP + phase - CROP, y = spot.line * (ROW_PHASES_H * PHASES_H) + phase_h - CROP_H;
  bool real = item + spot.items_on < n.batch && (u32)x < (u32)(IN_LINES ? n.out_width : n.out_length);
  if constexpr (IN_LINES) real = real && spot.in_strip && (u32)y < (u32)n.out_height;
  return {item + spot.items_on, 0, !real ? -1 : IN_LINES ? y * n.out_width + x : x};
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

// The row that this lane holds in one half of a block. With channels-last output, its two rows are neighbours.
DEVICE ProductRow lane_row(const Tile& tile, int warp, int repeat, int half) {
  const int in_block = threadIdx.x % 32 / 4;
  return weight_layout().product_row(tile.first_row() + warp_row(warp, repeat) + (OUT_CHANNELS_LAST ? 2 * in_block + half : half * 8 + in_block));
}

// The output of a row and a column of the tile, with its channel.
DEVICE Place output_place(const Sizes& n, const Tile& tile, const ProductRow& row, int column, int phase) {
  Place place = output_place(n, tile.item, tile.column + column, phase * ROW_PHASES + row.phase, tile.output_phase_h(row));
  return {place.item, tile.group() * GROUP_OUT + row.channel, row.real ? place.t : -1};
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
      const ProductRow row = lane_row(tile, warp, repeat, half);
      const int channel = tile.group() * GROUP_OUT + (row.real ? row.channel : 0);
      rows.biases[half] = bias_of(io, channel);
      rows.epilogues[half] = Epilogue::for_row(io, item, channel);
    }
    return rows;
  }
};

// Stores four accumulators straight from registers: those of 8 columns from `first_column` on, in one phase.
DEVICE void store_quad(const Tensors& io, const float* sums, const LaneRows& rows, const Sizes& n, const Tile& tile, int warp,
                       int repeat, int phase, int first_column) {
  constexpr bool IN_PAIRS = OUT_CHANNELS_LAST && GROUP_OUT % 2 == 0;
  const int column = warp_column(warp) + first_column + threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < (IN_PAIRS ? 2 : 4); ++i) {
    const Place place = output_place(n, tile, lane_row(tile, warp, repeat, i / 2), column + i % 2, phase);
    if (place.t < 0) continue;
    if constexpr (IN_PAIRS) {
      const float pair[2] = {sums[i] + rows.biases[0], sums[i + 2] + rows.biases[1]};
      OutputRun<2, false>::at(io, n, place).store(io, n, first_result_at(io, n, place), pair, rows.epilogues);
    } else {
      OutputRow(io, n, place, rows.epilogues[i / 2]).store(io, n, 0, sums[i] + rows.biases[i / 2]);
    }
  }
}
