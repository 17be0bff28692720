#pragma once
#include "lib/vectors.cuh"
// The inputs and sums of direct_stream for a 1D layer. It needs `Filter` and the constants of stream.cu.jinja.

constexpr int BEHIND = TRANSPOSED ? (KERNEL_SIZE - 1) * DILATION / STRIDE : 0;  // inputs before a run's first column
// The most positions before the row in the window of a run that has an output inside it.
constexpr int MOST_BEFORE = TRANSPOSED ? BEHIND + (VECTOR - 1) / STRIDE + 1 : (VECTOR - 1) * STRIDE + PADDING;
constexpr int LOADS = (WINDOW + 2 * VECTOR - 2) / VECTOR;  // aligned vectors that cover a window

// The inputs of one run in one channel, from position `start`. Loads may reach past the ends of the row into its
// neighbours, unless `margin` is VECTOR - 1: then the tensor itself has a ragged end, and the edges go one by one.
struct Window {
  u32 words[4 * LOADS];
  const T* origin;  // the address of position `start`
  float at[WINDOW];

  DEVICE void fetch(const T* from, int start, int length, int margin) {
    origin = opaque(from);
    const int skew = misalignment<16>(origin), first = start - skew;
    const auto* vectors = opaque((const Vec<u32, 4>*)((u64)origin & ~15ull));
    const u32 count = max(length + VECTOR - 1 - 2 * margin, 0);
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      Vec<u32, 4> vector = {};
      if ((u32)(first + i * VECTOR + VECTOR - 1 - margin) < count) vector = load(vectors + i);
#pragma unroll
      for (int j = 0; j < 4; ++j) words[4 * i + j] = vector.at[j];
    }
  }

  DEVICE void unpack(int start, const Sizes& n, int margin) {
    realign<T>(words, misalignment<16>(origin));
#pragma unroll
    for (int i = 0; i < WINDOW; ++i) at[i] = word_float<T>(words, i);
    if (start >= margin && start + WINDOW <= n.length - margin) return;
    if (PADDING_MODE == Pad::zeros && margin == 0) {
      const int before = opaque(-start), inside = opaque(n.length - start);
#pragma unroll
      for (int i = 0; i < WINDOW; ++i) at[i] = (i >= MOST_BEFORE || i >= before) && i < inside ? at[i] : 0.0f;
    } else {
#pragma unroll
      for (int i = 0; i < WINDOW; ++i) at[i] = to_float(padded_input(origin, n, start, i));
    }
  }
};

// Runs the prologue on an unpacked window, and zeroes its padding again.
DEVICE void apply_prologue(Window& window, const Prologue& prologue, const Sizes& n, int start) {
  const Words<0> no_operands[WINDOW] = {};
  const auto results = Prologue::apply<WINDOW, 0>(&prologue, window.at, no_operands);
#pragma unroll
  for (int i = 0; i < WINDOW; ++i) window.at[i] = is_real(n, start + i) ? to_float(from_float<T>(results.at[0].at[i])) : 0.0f;
}

DEVICE void sum_run(float (&sums)[VECTOR], const Window (&windows)[GROUP_IN], const Filter<float>& filter, int phase) {
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) sums[i] = filter.bias;
#pragma unroll
  for (int in = 0; in < GROUP_IN; ++in)
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      const int reach = (slot - (OUT_STEP - 1)) * DILATION;
      const float weight = filter.slots[in][slot];
#pragma unroll
      for (int i = (reach % OUT_STEP + OUT_STEP) % OUT_STEP; i < VECTOR; i += OUT_STEP) {
        const float sum = fmaf(weight, windows[in].at[TRANSPOSED ? (i - reach) / STRIDE + BEHIND : i * STRIDE + reach], sums[i]);
        sums[i] = has_tap(slot, phase) ? sum : sums[i];
      }
    }
}
