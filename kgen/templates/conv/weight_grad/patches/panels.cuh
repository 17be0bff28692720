#pragma once
// The two panels of a chunk, as fill.cuh sees them: where each element comes from, and where it goes.
// A panel has SHEETS sheets of slots, and up to WIDTH features in each slot. The plain side's features are its channels.
// It moves in grains of elements that are neighbours in shared memory: features if ACROSS, and otherwise slots.
// An element's `offset` in shared memory grows by a constant with every SLOT_PERIOD slots or FEATURE_PERIOD features.
// Needs chunks.cuh.

// The source of a slot's features, or of one of them.
template <class E> struct Origin {
  const E* address;
  bool real;  // else it is zero
  Place place;  // for the prologue
  int column;  // of the padded row, if features are unfolded
};

// The origin of a later channel.
template <class Source, class E> DEVICE Origin<E> channels_on(const Source& side, Origin<E> origin, int count) {
  // The step seems to depend on the slot. Else the compiler multiplies it outside the loop, and an address takes three instructions.
  const int step = Source::INTERLEAVED ? 1 : (int)side.channel_step() + ((u32)origin.place.item >> 31);
  origin.address += (i64)step * count;
  origin.place.channel += count;
  return origin;
}

// The bits that the offsets of all aligned grains in a side have clear, as far as its pointer and steps decide.
template <class Source> DEVICE u32 side_alignment(const Source& side) {
  return misalignment<16>(side.data) | side.low_offset(1, 0, 0) | side.low_offset(0, !Source::INTERLEAVED, Source::INTERLEAVED);
}

DEVICE constexpr int widest_grain(int alignment) { return (alignment | UNIT) & -(alignment | UNIT); }

struct PlainPanel {
  using Source = Plain;
  using E = Plain::Element;
  static constexpr bool ACROSS = Plain::INTERLEAVED, LANES_ACROSS = ACROSS, SWIZZLED = true, UNFOLDS = false;
  static constexpr int SHEETS = 1, SLOTS = DEPTH, WIDTH = COLUMNS, MAX_GRAIN = widest_grain(ACROSS ? PLAIN_CHANNELS : 0);
  const Plain& side;
  const Tile& tile;
  const Patch& patch;
  T* start;

  DEVICE int slots() const { return patch.steps * STEP; }
  DEVICE int features() const { return tile.columns; }

  // A patch that is as wide as its plane is one run of positions, so a grain may cross the end of a row.
  DEVICE u32 alignment() const {
    const Sizes& n = side.n;
    const u32 runs = n.patch_columns < n.plain_width ? n.patch_columns | n.plain_width : n.patch_rows * n.plain_width | n.plain_length;
    return side_alignment(side) | (ACROSS ? 0 : runs);
  }

  DEVICE Origin<E> origin(int, int slot) const {
    const Coordinates at = coordinates_of(slot, side.n.patch_rows, side.n.patch_columns);
    const bool real = patch.holds(at);
    const int t = (patch.first.row + (real ? at.row : 0)) * side.width() + patch.first.column + (real ? at.column : 0);
    const Place place = {patch.first.item + (real ? at.item : 0), tile.plain_channel, t};
    return {side.at(place.item, place.channel, t), real, place};
  }
  // These two move an origin to a thread's first feature, and then by a constant to a later one.
  DEVICE Origin<E> first_element(const Origin<E>& slot, int first) const { return channels_on(side, slot, first); }
  template <bool> DEVICE Origin<E> element(const Origin<E>& origin, int, int later) const { return channels_on(side, origin, later); }

  // Tensor cores cannot transpose float32. There each block of four slots and four channels waits for prepare.cuh in the
  // four units that it will fill, one slot in each. Their order rotates from block to block, to avoid bank conflicts.
  static DEVICE u32 untransposed_unit(u32 column, u32 slot) { return swizzled_unit(column / 4 * 4 + (slot + column / 8) % 4, slot / 4); }
  static constexpr int SLOT_PERIOD = PLAIN_TRANSPOSED ? 8 : 8 * UNIT, FEATURE_PERIOD = ACROSS ? 8 * UNIT : 8;
  static DEVICE u32 offset(int, u32 slot, u32 column) {
    if constexpr (!ACROSS) return swizzled_unit(column, slot / UNIT) * UNIT + slot % UNIT;
    else return (PLAIN_TRANSPOSED ? transposed_unit(column, slot) : untransposed_unit(column, slot)) * UNIT + column % UNIT;
  }
};

// A sheet is one vertical phase. Its slots count through the horizontal phases first, which is their order in memory.
struct BoxPanel {
  using Source = Shifted;
  using E = Shifted::Element;
  static constexpr bool ACROSS = FEATURE_STEP == 1, LANES_ACROSS = Shifted::INTERLEAVED || UNFOLDED, SWIZZLED = false, UNFOLDS = UNFOLDED;
  static constexpr int SHEETS = PHASES_H, SLOTS = PHASES_W * PHASE_SLOTS, WIDTH = 8 * TILE_OCTETS;
  static constexpr int MAX_GRAIN = UNFOLDED ? RUN_GRAIN : Shifted::INTERLEAVED ? widest_grain(SHIFTED_CHANNELS) : 1;
  const Shifted& side;
  const Tile& tile;
  const Patch& patch;
  T* start;

  DEVICE int slots() const { return ((patch.items - 1) * side.n.box_rows + patch.rows + halo_rows()) * side.n.box_columns * PHASES_W; }
  DEVICE int features() const { return tile.features; }

  // Unfolded features move in grains only if a row's elements are neighbours, and can be counted in 31 bits.
  DEVICE u32 alignment() const {
    if (!UNFOLDED) return side_alignment(side);
    if (side.position_step() != RUN_STEP || side.width() > (1 << 30) / RUN_STEP) return 1;
    return misalignment<16>(side.data) | side.low_offset(1, 0, 0) | side.low_offset(0, !Shifted::INTERLEAVED, 0) | side.width() * RUN_STEP;
  }

  // Whether each even slot and the next are one aligned word, of which both halves are real or neither.
  DEVICE bool has_pairs() const {
    return PAIRED && (side_alignment(side) | side.width() | side.n.patch_columns * STRIDE | side.n.box_columns * PHASES_W) % 2 == 0;
  }

  // If features are unfolded, a slot's origin is the start of its row.
  DEVICE Origin<E> origin(int row_phase, int slot) const {
    const int column_phase = (u32)slot % PHASES_W;
    const Coordinates at = coordinates_of((u32)slot / PHASES_W, side.n.box_rows, side.n.box_columns);
    const bool needed = (at.item < patch.items) & (at.row < patch.rows + halo_rows(row_phase)) &
                        (at.column < patch.columns + halo_columns(PAIRED ? 0 : column_phase));
    const int padded_column = (u32)(patch.first.column + at.column) * STRIDE + column_phase * DILATION - (PADDING + SKIPPED_TAPS);
    const int row = side.source_row((u32)(patch.first.row + at.row) * STRIDE_H + row_phase * DILATION_H - TOP_PADDING);
    const int column = UNFOLDED ? 0 : side.source(padded_column);
    const bool real = needed && (row | column) >= 0;
    const int channel = tile.group * SHIFTED_CHANNELS + (UNFOLDED ? 0 : tile.first_feature);
    const Place place = {patch.first.item + (real ? at.item : 0), channel, real ? row * side.width() + column : 0};
    return {side.at(place.item, channel, place.t), real, place, real ? padded_column : -PADDING};
  }

  DEVICE Origin<E> first_element(const Origin<E>& slot, int first) const { return UNFOLDED ? slot : channels_on(side, slot, first); }
  // IN_GRAINS promises that `alignment` allows them. A run is then part of the row as it lies in memory, fillers included.
  template <bool IN_GRAINS> DEVICE Origin<E> element(const Origin<E>& from, int first, int later) const {
    if constexpr (!UNFOLDED) return channels_on(side, from, later);
    const Feature own(tile.first_feature + first + later);
    Origin<E> origin = channels_on(side, from, own.member);
    if constexpr (IN_GRAINS) {
      const int offset = from.column * RUN_STEP + own.in_run;
      origin.address = (Shifted::INTERLEAVED ? from : origin).address + offset;
      origin.real &= (u32)offset < (u32)side.width() * RUN_STEP;
    } else {
      const int column = side.source(from.column + own.column * DILATION);
      origin.address += (i64)(int)side.position_step() * column;
      origin.real &= column >= 0;
      origin.place.t += column;
    }
    return origin;
  }

  static constexpr int SLOT_PERIOD = PHASES_W * (SWIZZLE_BITS ? 8 : 1), FEATURE_PERIOD = BLOCK_FEATURES < WIDTH || SWIZZLE_BITS ? BLOCK_FEATURES : 1;
  static DEVICE u32 offset(int row_phase, u32 slot, u32 feature) {
    const u32 elements = box_offset(row_phase, slot % PHASES_W, slot / PHASES_W, feature);
    return SWIZZLE_BITS ? swizzled_bytes(2 * elements) / 2 : elements;
  }
};
