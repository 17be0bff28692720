#pragma once
// A consumer warp's own part of shared memory. Its outputs pass through there in pieces of eight rows, and so do the
// epilogue's full-size operands. A staged row has the same address modulo 16 as the row in global memory, so it moves in
// whole vectors at any alignment. A result may take the place of an operand.

constexpr int PIECE_CHANNELS = 8 / ROW_PHASES, PIECE_OUTPUTS = COLUMNS * UP, PIECES = 2 * ROW_REPEATS;
template <class E> constexpr int ROW_PITCH = ROW_PITCHES[sizeof(E) / 2];

template <class S> constexpr bool IS_RESULT = is_same<typename S::Element, ElementOf<S>>;
template <class S> constexpr Plane PLANE_OF = PLANES_OF_STREAMS[IS_RESULT<S> ? S::INDEX : Epilogue::RESULTS + S::INDEX];
template <class S> constexpr bool IS_STAGED = PLANE_OF<S>.pieces > 0;

// Where a warp's outputs start.
struct WarpStart {
  int item, column, t;
  i64 offset;  // in a contiguous result, for channel 0
  // Whether the rows lie in one batch item, and operands are aligned as results are. Otherwise they move one element
  // at a time.
  bool in_vectors;

  DEVICE WarpStart(const Tensors& io, const Sizes& n, const Tile& tile, int warp) {
    const int items_on = (tile.column + warp_column(warp)) / n.item_columns;
    item = tile.item + items_on;
    column = tile.column + warp_column(warp) - items_on * n.item_columns;
    t = column * UP - CROP;
    offset = (i64)item * OUT_CHANNELS * n.out_length + t;
    in_vectors = column + ADVANCE <= n.item_columns || item == n.batch - 1;
    if constexpr (HELD_PIECES > 0) {
      const auto require_aligned = [&](auto stream) { in_vectors &= !IS_STAGED<decltype(stream)> || (u64)stream.data % 16 == 0; };
      Epilogue::for_each_operand(io, require_aligned);
      for_each_result(io, require_aligned);
    }
  }
};

struct Piece {
  int index;
  int channel, channels;  // its first, and how many from there on exist

  DEVICE Piece(const Tile& tile, int warp, int index) : index(index) {
    const int in_group = (tile.first_row() + warp_row(warp, index / 2) + index % 2 * 8) / ROW_PHASES;
    channel = tile.group() * GROUP_OUT + in_group;
    channels = GROUP_ROWS % TILE_ROWS ? GROUP_OUT - in_group : PIECE_CHANNELS;
  }
  // Its first row in batch item 0 of a staged tensor.
  template <class S> DEVICE auto* rows(const S& stream, const Sizes& n) const { return stream.data + (i64)channel * n.out_length; }
  template <class S> DEVICE ElementOf<S>* staged(const S&, u8* staging) const {
    constexpr int START = PLANE_OF<S>.start, PLANE_PIECES = IS_STAGED<S> ? PLANE_OF<S>.pieces : 1;
    return (ElementOf<S>*)(staging + START) + index % PLANE_PIECES * (PIECE_CHANNELS * ROW_PITCH<ElementOf<S>>);
  }
};

// Calls `move(i, offset)` for this lane's share of a piece's row, where the row may span batch items. `offset` is that
// of output i from the row's channel in batch item 0, or -1 if there is no such output.
template <class Move> DEVICE void for_each_scattered(const Sizes& n, const WarpStart& start, Move move) {
  const int count = ITEMS_APART ? min(PIECE_OUTPUTS, (n.item_columns - start.column) * UP) : PIECE_OUTPUTS;
#pragma unroll 2
  for (int i = threadIdx.x % 32; i < count; i += 32) {
    const Place place = output_place(n, start.item, start.column + i / UP, i % UP);
    move(i, place.t < 0 ? -1 : (i64)place.item * OUT_CHANNELS * n.out_length + place.t);
  }
}
