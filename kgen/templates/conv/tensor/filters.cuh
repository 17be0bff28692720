#pragma once
// Streams contiguous weights in whole vectors, where a chunk holds all of a filter's taps. In memory the taps are
// innermost, so a thread loads a block of vectors, and turns it in registers into as many units.

// A block is a unit's filters in one row or, if transposed, one vector of rows and taps in each of a unit's channels.
constexpr int BLOCK_VECTORS = TRANSPOSED ? UNIT : KERNEL_AREA, BLOCKS = W_GATHERED / BLOCK_VECTORS;

struct FilterBlock {
  int unit, first;  // the second counts through the tile's rows and taps

  DEVICE explicit FilterBlock(u32 index)
      : unit(TRANSPOSED ? index / (BLOCKS / UNITS) : index % UNITS),
        first(TRANSPOSED ? index % (BLOCKS / UNITS) * UNIT : index / UNITS * KERNEL_AREA) {}

  DEVICE void load_vectors(u32 (&words)[4 * BLOCK_VECTORS], const T* w, const Sizes& n, const Tile& tile, int chunk, bool wanted) const {
    const int channel = weight_layout().chunk_channel(chunk, unit), row = tile.first_row() + (u32)first / KERNEL_AREA;
    const T* from = TRANSPOSED ? w + (tile.group() * GROUP_IN + channel) * n.w_pitch + (tile.first_row() * KERNEL_AREA + first)
                               : w + (tile.group() * GROUP_OUT + row) * n.w_pitch + channel * KERNEL_AREA;
    const bool real = wanted && row < GROUP_OUT && channel < GROUP_IN;
#pragma unroll
    for (int i = 0; i < BLOCK_VECTORS; ++i) {
      const uint4 v = real ? load((const uint4*)(from + i * (TRANSPOSED ? n.w_pitch : UNIT))) : uint4{};
      words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
    }
  }

  DEVICE void put_units(Unit* to, const u32 (&words)[4 * BLOCK_VECTORS]) const {
#pragma unroll
    for (int i = 0; i < BLOCK_VECTORS; ++i) {
      Unit values;
#pragma unroll
      for (int e = 0; e < UNIT; ++e) values.at[e] = word_element<T>(words, e * BLOCK_VECTORS + i);
      const u32 row = (u32)(first + TRANSPOSED * i) / KERNEL_AREA, tap = TRANSPOSED ? (u32)(first + i) % KERNEL_AREA : i;
      const int slot_row = OUT_CHANNELS_LAST ? (row & ~15) + row % 2 * 8 + row % 16 / 2 : row;
      put_unit(to + weight_layout().slot(0, unit, tap) + slot_row, W_STAGE / PARTS, values);
    }
  }
};

// A group of 128 producer threads gathers one chunk.
DEVICE void gather_filters(Unit* to, const T* w, const Sizes& n, const Tile& tile, int chunk, int thread) {
  constexpr int COUNT = (BLOCKS + 127) / 128, FITTING = LOADS_IN_FLIGHT / (4 * BLOCK_VECTORS);
  constexpr int BATCHES = FITTING > 1 ? (COUNT + FITTING - 1) / FITTING : COUNT, BATCH = (COUNT + BATCHES - 1) / BATCHES;
#pragma unroll 1
  for (int first = thread; first < BLOCKS; first += 128 * BATCH) {
    u32 words[BATCH][4 * BLOCK_VECTORS];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) FilterBlock(first + 128 * i).load_vectors(words[i], w, n, tile, chunk, first + 128 * i < BLOCKS);
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (first + 128 * i < BLOCKS) FilterBlock(first + 128 * i).put_units(to, words[i]);
  }
}
