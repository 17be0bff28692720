#pragma once
#include "lib/tf32.cuh"
#include "conv/direct/taps.cuh"
// The operands of direct_small's products. A sum may take its channels in any order, and a product its rows. So a lane has
// DEPTH neighbouring input channels and LANE_ROWS neighbouring rows, which it can load as vectors.
// A slot is one tap of a convolution, or the STRIDE taps of a transposed one that read the same input for its phases.

constexpr int SLOTS = KERNEL_SIZE / OUT_STEP, ROWS = GROUP_OUT * OUT_STEP, LANE_ROWS = 2 * ROW_TILES;
constexpr int PER_WORD = 4 / sizeof(T), DEPTH_WORDS = DEPTH / PER_WORD;

// A column of the product, and its number in its batch item.
struct Column {
  int item, number;

  DEVICE Column after(const Sizes& n, int count) const { return {item + (number + count) / n.columns, (number + count) % n.columns}; }
  // A transposed layer's columns are counted before its output is cropped.
  DEVICE int index() const { return number + (TRANSPOSED ? PADDING / STRIDE : 0); }
};

// A lane's weights, in runs that lie together in memory: all the taps of a row, or all the rows of a transposed tap.
struct LaneWeights {
  static constexpr int RUNS = TRANSPOSED ? DEPTH * SLOTS : LANE_ROWS, RUN = TRANSPOSED ? LANE_ROWS : DEPTH * SLOTS;
  Run<T, WEIGHT_VECTOR> vectors[RUNS][RUN / WEIGHT_VECTOR];

  // Calls keep(vector, address of its first weight). Rows past the end repeat the last ones.
  template <class Keep> DEVICE void for_each_vector(const T* w, const Sizes& n, int first_row, int channel, Keep keep) {
    const auto filter = [&](int row) { return opaque(filter_of(w, n, 0, channel, row / OUT_STEP) + row % OUT_STEP); };
    if constexpr (TRANSPOSED) {
#pragma unroll
      for (int i = 0; i < RUN; i += WEIGHT_VECTOR) {
        const T* from = filter(min(first_row + i, ROWS - WEIGHT_VECTOR));
#pragma unroll
        for (int in = 0; in < DEPTH; ++in, from = opaque(from + n.w_pitch))
#pragma unroll
          for (int slot = 0; slot < SLOTS; ++slot) keep(vectors[in * SLOTS + slot][i / WEIGHT_VECTOR], from + slot * STRIDE);
      }
    } else {
#pragma unroll
      for (int run = 0; run < RUNS; ++run)
#pragma unroll
        for (int i = 0; i < RUN; i += WEIGHT_VECTOR) keep(vectors[run][i / WEIGHT_VECTOR], filter(min(first_row + run, ROWS - 1)) + i);
    }
  }

  // All are zeros unless `real`.
  DEVICE void fetch(const T* w, const Sizes& n, int first_row, int channel, bool real) {
    using Vector = Run<T, WEIGHT_VECTOR>;
    if (WEIGHT_VECTOR == 1 || (Vector::is_aligned(w) && n.w_pitch % WEIGHT_VECTOR == 0))
      for_each_vector(w, n, first_row, channel, [&](Vector& to, const T* from) { to = Vector::load_aligned_or_zero(real, from); });
    else
      for_each_vector(w, n, first_row, channel, [&](Vector& to, const T* from) { to = Vector::load_each(from, 1, 0, real ? WEIGHT_VECTOR : 0); });
  }

  DEVICE u32 word(int row, int slot, int index) const {
    const auto place = [&](int in) { return TRANSPOSED ? row : in * SLOTS + slot; };
    const auto holder = [&](int in) {
      return vectors[TRANSPOSED ? in * SLOTS + slot : row][place(in) / WEIGHT_VECTOR].words[place(in) % WEIGHT_VECTOR / PER_WORD];
    };
    if constexpr (PER_WORD == 1) return as_operand<T>(holder(index));
    const auto bytes = [&](int in) { return place(in) % WEIGHT_VECTOR % 2 ? 0x32 : 0x10; };
    return __byte_perm(holder(2 * index), holder(2 * index + 1), bytes(2 * index) | (bytes(2 * index + 1) + 0x44) << 8);
  }
};

// A lane's inputs under one column.
struct LaneInputs {
  Run<T, DEPTH> slots[SLOTS];

  DEVICE u32 word(int slot, int index) const { return as_operand<T>(slots[slot].words[index]); }
};

// All are zeros unless `real`. The channels of a position are neighbours if the input is channels-last, or its rows have one element.
DEVICE void fetch_inputs(LaneInputs (&inputs)[COLUMN_TILES], const Tensors& io, const Sizes& n, const Column (&columns)[COLUMN_TILES],
                         int channel, bool real) {
  constexpr int VECTOR = Run<T, DEPTH>::ACCESS / sizeof(T);
  const auto offset = [](int slot) { return TRANSPOSED ? -slot : tap_offset(slot); };
  // Columns past the end read the last item. A pointwise 2D layer reads its plane as rows of one element.
  const auto first = [&](int j) { return Place{min(columns[j].item, n.batch - 1), real ? channel : 0, PLANAR ? columns[j].index() : 0}; };
  const auto start = [&](int j) { return PLANAR ? 0 : columns[j].index() * IN_STEP; };
  const auto at = [&](int j) { return opaque(io.x + input_offset(n, first(j).item, first(j).channel, first(j).t + start(j))); };
  if constexpr (!HAS_PROLOGUE && (CHANNELS_LAST || SLOTS == 1)) {
    const bool is_aligned = Run<X, DEPTH>::is_aligned(io.x) && (n.x_batch_stride | (CHANNELS_LAST ? n.x_pitch : 0)) % VECTOR == 0;
    if (channel_pitch(n) == 1 && is_aligned) {
#pragma unroll
      for (int i = 0; i < COLUMN_TILES * SLOTS; ++i) {
        const int j = i / SLOTS, slot = i % SLOTS;
        const T* from = (const T*)padded_address(at(j), n, start(j), offset(slot));
        inputs[j].slots[slot] = Run<T, DEPTH>::load_aligned_or_zero(real && is_real(n, start(j) + offset(slot)), from);
      }
      return;
    }
  }
#pragma unroll
  for (int j = 0; j < COLUMN_TILES; ++j) {
    inputs[j] = {};
    const X* from = at(j);
#pragma unroll
    for (int in = 0; in < DEPTH; ++in, from = opaque(from + channel_pitch(n))) {
      const InputRow row = InputRow::at(io, {first(j).item, first(j).channel + in, first(j).t});
#pragma unroll
      for (int slot = 0; slot < SLOTS; ++slot) {
        const u32 bits = bit_cast<BitsOf<sizeof(T)>::type>(row.read(io, n, from, start(j), offset(slot)));
        inputs[j].slots[slot].words[in / PER_WORD] |= (real ? bits : 0) << (in % PER_WORD * 16);
      }
    }
  }
}
