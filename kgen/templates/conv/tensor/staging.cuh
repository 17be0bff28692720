#pragma once
#include "conv/tensor/planes.cuh"
// A consumer warp's own part of shared memory, for contiguous results. Its outputs pass through there in pieces of eight
// rows, and so do the epilogue's full-size operands. A staged row has the same address modulo 16 as the row in global
// memory, so it moves in whole vectors at any alignment.

constexpr int PIECE_CHANNELS = PIECE_ROWS, PIECE_OUTPUTS = COLUMNS * UP, PIECES = 2 * ROW_REPEATS;

// Whether a batch item's columns give its outputs in order, with no halo between the lines.
DEVICE bool outputs_are_in_order(const Sizes& n) {
  if constexpr (!IN_LINES) return true;
  return ROW_PHASES_H * PHASES_H == 1 && CROP == 0 && n.strips == 1 && n.pitch * UP == n.out_width;
}

// Where a warp's outputs start.
struct WarpStart {
  int item, column, t;
  i64 offset;  // in a contiguous result, for channel 0
  // Whether the rows are runs of one batch item, and operands are aligned as results are. Otherwise they are scattered.
  bool in_vectors;

  DEVICE WarpStart(const Tensors& io, const Sizes& n, const Tile& tile, int warp) {
    const int items_on = (tile.column + warp_column(warp)) / n.item_columns;
    item = tile.item + items_on;
    column = tile.column + warp_column(warp) - items_on * n.item_columns;
    t = column * UP - CROP;
    offset = (i64)item * OUT_CHANNELS * n.out_length + t;
    in_vectors = (column + ADVANCE <= n.item_columns || item == n.batch - 1) && outputs_are_in_order(n);
    if constexpr (HELD_PIECES > 0) in_vectors &= streams_are_aligned<16>(io);
  }
};

struct Piece {
  int index;
  int channel, channels;  // its first, and how many from there on exist
  int phase_h;

  DEVICE Piece(const Tile& tile, int warp, int index) : index(index) {
    const ProductRow row = weight_layout().product_row(tile.first_row() + warp_row(warp, index / 2) + index % 2 * 8);
    channel = tile.group() * GROUP_OUT + row.channel;
    channels = GROUP_OUT * ROW_PHASES % TILE_ROWS == 0 ? PIECE_CHANNELS : row.phase_h < ROW_PHASES_H ? GROUP_OUT - row.channel : 0;
    phase_h = tile.output_phase_h(row);
  }
  // Its first row in batch item 0 of a staged tensor.
  template <class S> DEVICE auto* rows(const S& stream, const Sizes& n) const { return stream.data + (i64)channel * n.out_length; }
};

// For a piece's row that may span lines and batch items: the offset of its output i from its channel in batch item 0, or
// -1 if there is no such output.
DEVICE i64 scattered_offset(const Sizes& n, const WarpStart& start, const Piece& piece, int i) {
  const int count = ITEMS_APART ? min(PIECE_OUTPUTS, (n.item_columns - start.column) * UP) : PIECE_OUTPUTS;
  const Place place = output_place(n, start.item, start.column + i / UP, i % UP, piece.phase_h);
  return place.t < 0 || i >= count ? -1 : (i64)place.item * OUT_CHANNELS * n.out_length + place.t;
}
