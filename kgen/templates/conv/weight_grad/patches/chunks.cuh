#pragma once
// What a tile's rows are, which patches it sums, and where a chunk lies in shared memory.
// Needs sides.cuh, splits.cuh and the constants of patches.cu.jinja.

constexpr int UNITS = DEPTH / UNIT, STEP = 2 * UNIT;  // a step is the positions of one product
#include "conv/weight_grad/tiles.cuh"
#include "conv/weight_grad/products.cuh"

constexpr int TAP_COLUMNS = UNFOLDED ? 1 : KERNEL_SIZE, TAPS = KERNEL_HEIGHT * TAP_COLUMNS;
constexpr int BANDS = (FEATURES + 7) / 8 * TAPS;

// How far the taps of one phase reach past the patch.
DEVICE constexpr int halo_rows(int phase = 0) { return (u32)(KERNEL_HEIGHT - 1 - phase) / PHASES_H * SHIFT_H; }
DEVICE constexpr int halo_columns(int phase = 0) { return (u32)(SKIPPED_TAPS + TAP_COLUMNS - 1 - phase) / PHASES_W * SHIFT_W; }

// Unfolded features come in runs that are neighbours in memory: the filter's columns of one channel or, if the shifted side
// is channels-last, of all channels. Fillers pad a run to whole aligned grains, and their sums are not stored.
constexpr int RUN_STEP = Shifted::INTERLEAVED ? SHIFTED_CHANNELS : 1;  // from one column to the next
struct Feature {
  int member, column;  // the channel within its group, and the column of the filter. A filler has those of a neighbour.
  int in_run;  // counted from the first feature that is no filler
  bool is_filler;

  DEVICE explicit Feature(u32 index) : member(index), column(0), in_run(0), is_filler(false) {
    if constexpr (UNFOLDED) {
      in_run = (Shifted::INTERLEAVED ? index : index % RUN_FEATURES) - RUN_FILLERS;
      const u32 nearest = min(max(in_run, 0), KERNEL_SIZE * RUN_STEP - 1);
      member = Shifted::INTERLEAVED ? nearest % RUN_STEP : index / RUN_FEATURES;
      column = nearest / RUN_STEP;
      is_filler = nearest != in_run;
    }
  }
};

struct Tile : TileIndex {
  int first_band, bands, first_feature, features;  // the first one in the group, and how many are real

  DEVICE explicit Tile(u32 index) : TileIndex(index) {
    first_band = row_tile * TILE_BANDS;
    bands = BANDS % TILE_BANDS ? min(BANDS - first_band, TILE_BANDS) : TILE_BANDS;
    first_feature = (u32)first_band / TAPS * 8;
    features = min((int)((u32)(first_band + bands - 1) / TAPS * 8 + 8), FEATURES) - first_feature;
    if (TILE_BANDS % TAPS == 0 && FEATURES % (8 * TILE_OCTETS) == 0) features = 8 * TILE_OCTETS;
  }
  // Chunks are dealt to the splits round-robin, so that all blocks read nearby memory at the same time.
  // A cursor's item stands for `n.patch_items` batch items.
  DEVICE Cursor first_chunk(const Sizes& n) const { return Cursor{}.plus(n, split); }
};

DEVICE Cursor next_chunk(const Sizes& n, Cursor chunk) { return chunk.plus(n, n.splits); }
DEVICE bool is_real(const Sizes& n, Cursor chunk) { return chunk.item * n.patch_items < n.batch; }

struct Coordinates { int item, row, column; };

// Slots count through a rectangle of positions by rows, and then through further batch items.
template <class Size> DEVICE Coordinates coordinates_of(int slot, const Size& rows, const Size& columns) {
  const int line = slot / columns, item = PLANAR ? line / rows : line;
  return {item, PLANAR ? line - item * rows : 0, slot - line * columns};
}

// A rectangle of `n.patch_rows` by `n.patch_columns` plain positions, or `n.patch_items` whole planes.
struct Patch {
  Coordinates first;
  int items, rows, columns;  // how many are real
  int steps;  // up to its last real slot

  DEVICE Patch(const Sizes& n, Cursor chunk) {
    const int strip = PLANAR ? chunk.piece / n.row_patches : 0;
    first = {chunk.item * n.patch_items, strip * n.patch_rows, (chunk.piece - strip * n.row_patches) * n.patch_columns};
    items = min(n.batch - first.item, n.patch_items);
    rows = PLANAR ? min(n.plain_height - first.row, (int)n.patch_rows) : 1;
    columns = min(n.plain_width - first.column, (int)n.patch_columns);
    steps = (u32)(((items - 1) * n.patch_rows + rows - 1) * n.patch_columns + columns + STEP - 1) / STEP;
  }
  DEVICE bool holds(const Coordinates& at) const { return at.item < items && at.row < rows && at.column < columns; }
};

struct alignas(1024) Stage {
  uint4 plain[PLAIN_TRANSPOSED ? (COLUMNS + 63) / 64 * 8 * DEPTH : TERMS * UNITS * COLUMNS];
  T box[BOX_ELEMENTS];
  // For each slot of the patch, the bytes from the start of shared memory to its first tap's first feature. Consumers
  // read one step ahead.
  u32 places[DEPTH + STEP];
  int steps;
  bool is_last;  // of its tile
};

struct Shared {
  Stage stages[STAGES];
  uint4 zeros;  // stand for the shifted side in slots that are not real, where the plain side's zeros are not enough: 0 * NaN is NaN
  Ring<STAGES> ring;
  float bias_sums[BIAS_WAYS][BIAS_CHANNELS + 4];
  float staging[STORED_COLUMNS][STAGING_PITCH];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
constexpr u32 ZEROS_PLACE = STAGES * sizeof(Stage);

// An element's offset in a box, before any swizzle. `feature` counts from the tile's first.
DEVICE u32 box_offset(u32 row_phase, u32 column_phase, u32 slot, u32 feature) {
  const u32 first = ((row_phase * PHASES_W + column_phase) * PHASE_SLOTS + slot) * SLOT_STEP;
  return first + feature / BLOCK_FEATURES * BLOCK_STEP + feature % BLOCK_FEATURES * FEATURE_STEP;
}

// A tap's offset: from the place of a slot, to what the tap meets there.
DEVICE u32 tap_bytes(const Sizes& n, u32 row, u32 column, u32 feature) {
  column += SKIPPED_TAPS;
  const u32 slot = row / PHASES_H * SHIFT_H * n.box_columns + column / PHASES_W * SHIFT_W;
  return box_offset(row % PHASES_H, column % PHASES_W, slot, feature) * sizeof(T);
}

// If a slot is an even number of units long, they are permuted so that any eight neighbouring slots lie in different banks.
constexpr u32 SWIZZLE_BITS = HALF && SLOT_STEP % 16 == 0 ? 2 * SLOT_STEP - 16 : 0;
DEVICE u32 swizzled_bytes(u32 bytes) { return bytes ^ (bytes >> 3 & SWIZZLE_BITS); }

// What a tap meets at a slot. Any tap of a slot that is not real meets the zeros, which lie after all the boxes.
DEVICE const T* box_address(u32 place, u32 tap_bytes) {
  return (const T*)(shared_memory() + min(swizzled_bytes(place + tap_bytes), ZEROS_PLACE));
}
