#pragma once
#include "lib/tf32.cuh"
#include "conv/direct/taps.cuh"
// The operands of direct_funnel's products. Each lane loads its own part of them, since a sum may take its channels in
// any order, and a product its rows. A chunk is four units of 16 bytes of channels. Lane l has unit l % 4 of each chunk:
// at POSITIONS neighbouring positions from l / 4 * POSITIONS on, and in column l / 4 of each block of weights.

constexpr int UNIT = PER_VECTOR<T>, CHUNKS = (GROUP_IN + 4 * UNIT - 1) / (4 * UNIT), POSITIONS = 2 * TILES;
constexpr int ROW_PRODUCTS = GROUP_OUT * KERNEL_SIZE, BLOCKS = (ROW_PRODUCTS + 7) / 8;  // the columns of one filter row's product
constexpr int WEIGHT_UNITS = CHUNKS * KERNEL_HEIGHT * BLOCKS * 32;

// Shared memory holds them as [chunk][filter row][block][lane].
DEVICE void stage_weights(uint4* weights, const T* w, const Sizes& n) {
#pragma unroll 6
  for (int i = threadIdx.x; i < WEIGHT_UNITS; i += THREADS) {
    const int product = i / 32 % BLOCKS * 8 + i % 32 / 4, filter_row = i / (32 * BLOCKS) % KERNEL_HEIGHT;
    const int in = (i / (32 * BLOCKS * KERNEL_HEIGHT) * 4 + i % 4) * UNIT;
    const bool real = product < ROW_PRODUCTS && in < GROUP_IN;
    const T* first = filter_of(w, n, 0, real ? in : 0, real ? product / KERNEL_SIZE : 0) + (filter_row * KERNEL_SIZE + product % KERNEL_SIZE) * TAP_PITCH;
    const auto unit = Run<T, UNIT>::load_each(first, filter_in_pitch(n), 0, UNIT);
    weights[i] = real ? uint4{as_operand<T>(unit.words[0]), as_operand<T>(unit.words[1]), as_operand<T>(unit.words[2]), as_operand<T>(unit.words[3])} : uint4{};
  }
}

DEVICE bool inputs_are_whole(const Tensors& io, const Sizes& n) {
  constexpr int VECTOR = CHANNELS_LAST ? UNIT : ALIGNMENT;
  return Run<T, VECTOR>::is_aligned(io.x) && (n.x_batch_stride | n.x_pitch | (CHANNELS_LAST ? 0 : n.width)) % VECTOR == 0;
}

// A lane's inputs in one chunk of one row, as they lie in memory. With WHOLE, every vector is aligned, and lies all
// inside the plane or all outside.
template <bool WHOLE> struct LoadedChunk {
  static constexpr int VECTOR = CHANNELS_LAST ? UNIT : ALIGNMENT, VECTORS = UNIT * POSITIONS / VECTOR;
  Run<T, VECTOR> vectors[VECTORS];

  // `from` is the lane's first element, which lies in column `column`. `width` is 0 if all are zeros.
  DEVICE void fetch(const T* from, const Sizes& n, int column, int width) {
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      const int position = CHANNELS_LAST ? i : i * VECTOR % POSITIONS;
      if (i > 0 && (CHANNELS_LAST || position == 0)) from = opaque(from + n.x_pitch);
      const T* at = CHANNELS_LAST ? from : from + position;
      const bool real = (u32)(column + position) < (u32)width;
      if constexpr (WHOLE) vectors[i] = Run<T, VECTOR>::load_aligned_or_zero(real, at);
      else if constexpr (CHANNELS_LAST) vectors[i] = Run<T, VECTOR>::load_each(at, 1, 0, real ? UNIT : 0);
      else vectors[i] = Run<T, VECTOR>::load_each(at, 1, column + position, width);
    }
  }

  // Word `index` of the unit at one position.
  DEVICE u32 word(int position, int index) const {
    // A product needs the words of two loads side by side. Given a plain copy, the compiler would repeat it for each
    // product, so this adds a zero that it cannot see: the grid has one axis.
    if constexpr (CHANNELS_LAST && sizeof(T) == 2) return vectors[position].words[index] + blockIdx.y;
    if constexpr (CHANNELS_LAST) return as_operand<T>(vectors[position].words[index]);
    const auto of_channel = [&](int channel) {
      return vectors[(channel * POSITIONS + position) / VECTOR].words[position % VECTOR * sizeof(T) / 4];
    };
    if constexpr (sizeof(T) == 4) return as_operand<T>(of_channel(index));
    return __byte_perm(of_channel(2 * index), of_channel(2 * index + 1), position % 2 ? 0x7632 : 0x5410);
  }
};
