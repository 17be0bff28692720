#pragma once
// Loads contiguous weights in whole vectors, where a chunk holds all of a filter's taps. In memory the taps are
// innermost, so a thread loads a block of vectors, and turns it in registers into as many units.

// A block is a unit's filters in one row or, if transposed, one vector of rows and taps in each of a unit's channels.
constexpr int BLOCK_VECTORS = TRANSPOSED ? UNIT : KERNEL_AREA, BLOCKS = W_GATHERED / BLOCK_VECTORS;

struct FilterBlock {
  int chunks_on, unit, first;  // the last counts through the tile's rows and taps

  // Unless its pitch is skewed, a chunk is written without bank conflicts only eight rows at a time.
  DEVICE explicit FilterBlock(u32 index) : chunks_on(WEIGHTS == Weights::direct ? 0 : index / BLOCKS) {
    constexpr int ROWS = W_PITCH % 8 ? 1 : 8;
    index -= chunks_on * BLOCKS;
    unit = TRANSPOSED ? index / (BLOCKS / UNITS) : index / ROWS % UNITS;
    first = TRANSPOSED ? index % (BLOCKS / UNITS) * UNIT : (index / (ROWS * UNITS) * ROWS + index % ROWS) * KERNEL_AREA;
  }

  DEVICE void load_vectors(u32 (&words)[4 * BLOCK_VECTORS], const T* w, const Sizes& n, const Tile& tile, int chunk, bool wanted) const {
    const int channel = weight_layout().chunk_channel(chunk + chunks_on, unit), row = tile.first_row() + (u32)first / KERNEL_AREA;
    const T* from = TRANSPOSED ? w + (tile.group() * GROUP_IN + channel) * n.w_pitch + (tile.first_row() * KERNEL_AREA + first)
                               : w + (tile.group() * GROUP_OUT + row) * n.w_pitch + channel * KERNEL_AREA;
    const bool real = wanted && row < GROUP_OUT && channel < GROUP_IN;
#pragma unroll
    for (int i = 0; i < BLOCK_VECTORS; ++i) {
      const uint4 v = real ? load_in_order((const uint4*)(from + i * (TRANSPOSED ? n.w_pitch : UNIT))) : uint4{};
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
      put_unit(to + weight_layout().slot(chunks_on, unit, tap) + slot_row, W_STAGE / PARTS, values);
    }
  }
};

// As `bring_weights`. Both ends are multiples of BLOCK_VECTORS.
template <int THREADS, int MOST>
DEVICE void gather_filters(Unit* to, const T* w, const Sizes& n, const Tile& tile, int chunk, int thread, u32 first, u32 end) {
  constexpr int COUNT = (MOST / BLOCK_VECTORS + THREADS - 1) / THREADS;
  constexpr int FITTING = (WEIGHTS == Weights::direct ? LOADS_IN_FLIGHT : 72) / (4 * BLOCK_VECTORS);
  constexpr int BATCHES = FITTING > 1 ? (COUNT + FITTING - 1) / FITTING : COUNT, BATCH = (COUNT + BATCHES - 1) / BATCHES;
#pragma unroll 1
  for (int batch = 0; batch < BATCHES; ++batch) {
    const auto index = [&](int i) { return first / BLOCK_VECTORS + (batch * BATCH + i) * THREADS + thread; };
    u32 words[BATCH][4 * BLOCK_VECTORS];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) FilterBlock(index(i)).load_vectors(words[i], w, n, tile, chunk, index(i) < end / BLOCK_VECTORS);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (index(i) < end / BLOCK_VECTORS) FilterBlock(index(i)).put_units(to, words[i]);
  }
}
