#pragma once
// A convolution and a transposed one have the same weight gradient. In each group, summed over batch items and positions t,
//   dw[a][b][tap] = plain[a][t] * shifted[b][t * STRIDE + tap * DILATION - PADDING]
// where the plain side is dy and the shifted side is x, or the other way round if TRANSPOSED. In 2D, the same holds down
// the planes.
// Needs what base.cu.jinja defines.

constexpr int PLAIN_CHANNELS = TRANSPOSED ? GROUP_IN : GROUP_OUT, SHIFTED_CHANNELS = TRANSPOSED ? GROUP_OUT : GROUP_IN;
constexpr int UNIT = 16 / sizeof(T);  // elements in a unit: 16 bytes, the widest access
constexpr bool HALF = sizeof(T) == 2;

// Addresses in x or dy. INTERLEAVED means channels-last. Unless a comment says otherwise, `t` counts through a whole plane.
template <class E, bool IS_X> struct Side {
  using Element = E;
  static constexpr bool INTERLEAVED = IS_X ? CHANNELS_LAST : DY_CHANNELS_LAST, IS_SHIFTED = IS_X != TRANSPOSED, TAKES_PROLOGUE = IS_X && HAS_PROLOGUE;
  const E* data;
  const Sizes& n;

  DEVICE int length() const { return IS_SHIFTED ? n.shifted_length : n.plain_length; }
  DEVICE int height() const { return !PLANAR ? 1 : IS_SHIFTED ? n.shifted_height : n.plain_height; }
  DEVICE int width() const { return !PLANAR ? length() : IS_SHIFTED ? n.shifted_width : n.plain_width; }
  DEVICE i64 channel_step() const { return INTERLEAVED ? 1 : IS_X ? n.x_pitch : length(); }
  DEVICE i64 position_step() const { return !INTERLEAVED ? 1 : IS_X ? n.x_pitch : GROUPS * GROUP_OUT; }
  DEVICE i64 item_step() const { return IS_X ? n.x_batch_stride : (i64)GROUPS * GROUP_OUT * length(); }
  DEVICE const E* at(int item, int channel, int t) const {
    return data + (item * item_step() + channel * channel_step() + t * position_step());
  }
  // An element's offset modulo 2^32, which is enough to tell its alignment.
  DEVICE u32 low_offset(u32 item, u32 channel, u32 t) const {
    return item * (u32)item_step() + channel * (u32)channel_step() + t * (u32)position_step();
  }
  DEVICE bool has_aligned_rows() const {
    return (misalignment<16>(data) | low_offset(1, 0, 0) | low_offset(0, 1, 0) | (PLANAR ? width() : 0)) % UNIT == 0;
  }
  DEVICE bool has_whole_units() const { return (misalignment<16>(data) | misalignment<16>(end())) == 0; }
  DEVICE const E* end() const { return at(n.batch - 1, GROUPS * (IS_X ? GROUP_IN : GROUP_OUT) - 1, length() - 1) + 1; }
  DEVICE i64 bytes() const { return (end() - data) * sizeof(E); }  // with any gaps
  // Which column position t of a padded row comes from, or -1 for a zero.
  DEVICE int source(int t) const { return IS_SHIFTED ? source_position(t, width()) : t < width() ? t : -1; }
  // Which row a row of the padded plane comes from, or -1 for zeros.
  DEVICE int source_row(int row) const { return IS_SHIFTED ? ::source_row(row, height()) : row < height() ? row : -1; }
  // Position t of the padded row that starts at `row`, before the prologue.
  DEVICE E padded(const E* row, int t) const {
    const int from = source(t);
    return from >= 0 ? load(row + from * position_step()) : E{};
  }
};

template <bool IS_X> DEVICE auto side_of(const Tensors& io, const Sizes& n) {
  if constexpr (IS_X) return Side<X, true>{io.x, n};
  else return Side<T, false>{io.dy, n};
}
using Plain = decltype(side_of<TRANSPOSED>({}, {}));
using Shifted = decltype(side_of<!TRANSPOSED>({}, {}));

// A place in the reduction, which runs over all batch items in turn, each cut into `n.item_pieces` pieces. It keeps two
// counters, because one for the whole batch could overflow.
struct Cursor {
  int item = 0, piece = 0;
  DEVICE Cursor plus(const Sizes& n, int pieces) const {
    const int items = (piece + pieces) / n.item_pieces;
    return {item + items, piece + pieces - items * n.item_pieces};
  }
};

// A mask that keeps the first `count` elements of a 32-bit word. The count may be negative, or more than the word holds.
DEVICE u32 word_mask(int count) { return HALF ? __funnelshift_rc(~0u, 0, max(32 - 16 * count, 0)) : count > 0 ? ~0u : 0; }

// COUNT consecutive elements at any address, loaded as the aligned units that cover them. `align` moves them to the front.
template <int COUNT, class E = T> struct Unaligned {
  static constexpr int UNITS = (COUNT + 2 * PER_VECTOR<E> - 2) / PER_VECTOR<E>, WORDS = 4 * UNITS;
  u32 words[WORDS];

  DEVICE void set_unit(int i, const uint4& unit) {
    words[4 * i] = unit.x, words[4 * i + 1] = unit.y, words[4 * i + 2] = unit.z, words[4 * i + 3] = unit.w;
  }
  DEVICE void align(int shift) { realign<E>(words, shift); }
  DEVICE float value(int i) const { return word_float<E>(words, i); }
};
