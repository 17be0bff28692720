#pragma once
// Which tiles and chunks a block takes, and where a chunk lies in shared memory.
// Needs sides.cuh, splits.cuh and the constants of tensor.cu.jinja.

constexpr bool PLAIN_TRANSPOSED = false;
#include "conv/weight_grad/tiles.cuh"
#include "conv/weight_grad/products.cuh"

constexpr int PIECE = UNITS * UNIT / PIECES, SLICES = UNITS / SLICE_UNITS, SLICE = SLICE_UNITS * UNIT;
constexpr int LINE_PITCH = TAP_BOXES * BOX_PITCH;  // a piece's boxes lie side by side
constexpr int BOX_WINDOW = COLUMN_BOXES > 1 ? 1 : (KERNEL_SIZE - 1) * DILATION + 1;

struct alignas(1024) Stage {
  uint4 plain[TERMS * UNITS * COLUMNS];
  uint4 spare[COPIES_PLAIN ? PIECES : 1][COLUMNS];  // an unaligned row overlaps one more unit, which goes here
  uint4 boxes[PIECES][BOX_LINES * LINE_PITCH];

  DEVICE uint4* plain_unit(u32 column, u32 unit) { return plain + swizzled_unit(column, unit); }
  DEVICE uint4* box(int piece, int tap_box) { return boxes[piece] + tap_box * BOX_PITCH; }
};

struct Shared {
  Stage stages[STAGES];
  Ring<STAGES> ring;  // from preparers to consumers, and back to copiers
  Barrier landed[STAGES];  // from copiers to preparers
  float bias_sums[BIAS_WAYS][BIAS_CHANNELS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Tile : TileIndex {
  int first_row;
  int first_member, shifted_channel, channels;  // the first one within its group and overall, and how many are real

  DEVICE explicit Tile(u32 index) : TileIndex(index) {
    first_row = row_tile * TILE_ROWS;
    first_member = (u32)first_row / KERNEL_AREA;
    shifted_channel = group * SHIFTED_CHANNELS + first_member;
    channels = ((u32)min(first_row + TILE_ROWS, (int)FILTER) - 1) / KERNEL_AREA + 1 - first_member;
  }
};

// Chunks are dealt to the splits round-robin, so that all blocks read nearby memory at the same time.
template <class Visit> DEVICE void for_each_chunk(const Sizes& n, const Tile& tile, u32& step, Visit visit) {
  Cursor chunk = Cursor{}.plus(n, tile.split * PIECES);
#pragma unroll 1
  do {
    visit(chunk);
    ++step;
    chunk = chunk.plus(n, n.splits * PIECES);
  } while (chunk.item < n.batch);
}

// PIECE_THREADS copiers work on each piece of a chunk, and as many preparers. For each piece that this thread works on,
// this calls visit(the piece's index, the thread's index among them).
constexpr int PIECE_THREADS = HELPERS / PIECES > 8 ? HELPERS / PIECES : 8;
template <class Visit> DEVICE void for_each_own_piece(u32 helper, Visit visit) {
#pragma unroll 1
  for (u32 first = 0; first < PIECES * PIECE_THREADS; first += HELPERS)
    visit(PIECES > 1 ? (first + helper) / PIECE_THREADS : 0, helper % PIECE_THREADS);
}

struct Piece {
  int item, row, column, t, count;  // `count` plain positions from `t` on are real, and `t` counts through the plane

  DEVICE Piece(const Sizes& n, Cursor chunk, int index) {
    const Cursor at = PIECES == 1 ? chunk : chunk.plus(n, index);
    item = at.item;
    row = ONE_ROW ? 0 : at.piece / n.row_pieces;
    column = (at.piece - row * n.row_pieces) * PIECE;
    t = row * n.plain_width + column;
    count = PIECES == 1 || item < n.batch ? min((ONE_ROW ? n.plain_length : n.plain_width) - column, PIECE) : 0;
  }
  // Where a box starts in the padded plane: its column, its row, and its position modulo 2^32.
  DEVICE int box_start(int tap_box) const { return column * STRIDE + (KERNEL_HEIGHT > 1 ? tap_box % COLUMN_BOXES : tap_box) * DILATION - PADDING; }
  DEVICE int box_row(int tap_box) const { return row * STRIDE_H + (KERNEL_HEIGHT > 1 ? tap_box / COLUMN_BOXES : 0) * DILATION_H - TOP_PADDING; }
  DEVICE int box_position(const Sizes& n, int tap_box) const {
    return ONE_ROW ? box_start(tap_box) : (u32)box_row(tap_box) * n.shifted_width + box_start(tap_box);
  }
  // The columns of the box's row that are no padding.
  DEVICE int real_width(const Sizes& n, int tap_box) const {
    return ONE_ROW ? n.shifted_length : (u32)box_row(tap_box) < (u32)n.shifted_height ? n.shifted_width : 0;
  }
};

// Lines are copied in aligned units, so a line starts in shared memory at an offset equal to its global misalignment.
template <class Source> DEVICE int line_shift(const Source& side, int item, int channel, int t) {
  return (misalignment<16>(side.data) + side.low_offset(item, channel, t)) % UNIT;
}

// An element's offset in its box, before its line's shift is added.
DEVICE int box_offset(int channel, int position) {
  return Shifted::INTERLEAVED ? position * (LINE_PITCH * UNIT) + channel : channel * (LINE_PITCH * UNIT) + position;
}
// How much the shift of an element's line differs from that of the box's first line, modulo UNIT.
DEVICE u32 box_skew(const Shifted& shifted, int channel, int position) {
  return Shifted::INTERLEAVED ? shifted.low_offset(0, 0, position) : shifted.low_offset(0, channel, 0);
}
