#pragma once
#include "conv/direct/taps.cuh"
// The filters of a thread's WIDTH output channels, on their way into registers. Those channels are whole groups, or a
// part of one group. A weight row is one index of the weight's first axis.

constexpr int WEIGHT_ROWS = GROUPS * (TRANSPOSED ? GROUP_IN : GROUP_OUT), WEIGHT_ROW = (TRANSPOSED ? GROUP_OUT : GROUP_IN) * KERNEL_AREA;

DEVICE constexpr int power_of_two_in(int count) { return count & -count; }
DEVICE int first_input_of(int channel) { return channel / GROUP_OUT * GROUP_IN; }
DEVICE int first_weight_row_of(int channel) { return TRANSPOSED ? first_input_of(channel) : channel; }

// A block's weight rows in shared memory. Neighbouring lanes have different filters, so straight from global memory
// each of their loads would touch 32 cache lines.
struct StagedWeights {
  static constexpr int ALIGNED_ROWS = 8;  // the first staged row is a multiple of this, and so starts on 16 bytes
  T* room;
  int first_row;

  // The whole block starts to copy `count` rows from `first` on. The first row follows the last. They may be read after
  // copy_wait and a barrier.
  DEVICE StagedWeights(T* room, const T* w, const Sizes& n, int first, int count) : room(room) {
    constexpr i64 TOTAL = (i64)WEIGHT_ROWS * WEIGHT_ROW;
    count = min(count + first % ALIGNED_ROWS, WEIGHT_ROWS);
    first_row = count == WEIGHT_ROWS ? 0 : first - first % ALIGNED_ROWS;
    if (TOTAL % PER_VECTOR<T> == 0 && n.w_pitch == WEIGHT_ROW && misalignment<16>(w) == 0) {
#pragma unroll 1
      for (int i = threadIdx.x * PER_VECTOR<T>; i < count * WEIGHT_ROW; i += THREADS * PER_VECTOR<T>) {
        const i64 from = (i64)first_row * WEIGHT_ROW + i;
        copy_async<16>(room + i, w + (from < TOTAL ? from : from - TOTAL));
      }
    } else {
#pragma unroll 4
      for (int i = threadIdx.x; i < count * WEIGHT_ROW; i += THREADS)
        room[i] = load(w + (first_row + i / WEIGHT_ROW) % WEIGHT_ROWS * n.w_pitch + i % WEIGHT_ROW);
    }
  }

  DEVICE const T* row(int index) const { return room + (index - first_row + (index < first_row ? WEIGHT_ROWS : 0)) * WEIGHT_ROW; }
};

struct Filters {
  static constexpr int GROUP_WIDTH = WIDTH < GROUP_OUT ? WIDTH : GROUP_OUT;  // the thread's output channels in one group
  static constexpr int SECOND_AXIS = TRANSPOSED ? GROUP_WIDTH : GROUP_IN, COUNT = WIDTH * GROUP_IN * KERNEL_AREA;
  float weights[COUNT];  // a small weight tensor of its own, in the layout of the large one
  float biases[WIDTH];

  DEVICE static constexpr int index(int c, int in, int tap) {
    const int row = TRANSPOSED ? c / GROUP_WIDTH * GROUP_IN + in : c, second = TRANSPOSED ? c % GROUP_WIDTH : in;
    return row * SECOND_AXIS * KERNEL_AREA + (WEIGHTS_CHANNELS_LAST ? tap * SECOND_AXIS + second : second * KERNEL_AREA + tap);
  }
  DEVICE float at(int c, int in, int tap) const { return weights[index(c, in, tap)]; }

  // The last thread of a 1D layer may have channels past the end. They repeat the last one.
  DEVICE static int real_channel(int channel) { return OUT_CHANNELS % WIDTH ? min(channel, OUT_CHANNELS - 1) : channel; }

  DEVICE void load_biases(const Tensors& io, int channel) {
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) biases[c] = bias_of(io, real_channel(channel + c));
  }

  // For weights that are neighbours in memory. get(i) gives VECTOR of them from the i-th on.
  template <int VECTOR, class Get> DEVICE void unpack(Get get) {
#pragma unroll
    for (int first = 0; first < COUNT; first += VECTOR) {
      const Run<T, VECTOR> vector = get(first);
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) weights[first + i] = vector.value(i);
    }
  }

  DEVICE void read(const StagedWeights& staged, int channel) {
    const T* first = staged.row(first_weight_row_of(channel));
    if constexpr (TRANSPOSED && WIDTH < GROUP_OUT) {
      first += channel % GROUP_OUT * SECOND_AXIS_PITCH;
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        const int c = i % WIDTH, in = i / WIDTH % GROUP_IN, tap = i / WIDTH / GROUP_IN;
        weights[index(c, in, tap)] = to_float(first[in * WEIGHT_ROW + c * SECOND_AXIS_PITCH + tap * TAP_PITCH]);
      }
    } else {
      // A thread's first row, less the first staged one, is a multiple of this many rows.
      constexpr int ROWS = power_of_two_in((TRANSPOSED ? IN_WIDTH : WIDTH) | StagedWeights::ALIGNED_ROWS);
      constexpr int VECTOR = power_of_two_in(ROWS * WEIGHT_ROW | PER_VECTOR<T>);
      unpack<VECTOR>([&](int i) { return Run<T, VECTOR>::read(first + i); });
    }
    // Otherwise the compiler keeps bfloat16 packed, and converts each weight again in every step.
#pragma unroll
    for (float& weight : weights) pin_register(weight);
#pragma unroll
    for (float& bias : biases)
      if (HAS_BIAS) pin_register(bias);
  }

  // A 1D depthwise layer's filters are few enough to come straight from global memory.
  template <int VECTOR> DEVICE void load_depthwise(const T* w, const Sizes& n, int channel) {
    if (GROUPS % VECTOR == 0 && n.w_pitch == KERNEL_AREA && Run<T, VECTOR>::is_aligned(w)) {
      unpack<VECTOR>([&](int i) { return Run<T, VECTOR>::load_aligned(w + (i64)channel * KERNEL_AREA + i); });
    } else {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) weights[i] = to_float(load(w + real_channel(channel + i / KERNEL_AREA) * n.w_pitch + i % KERNEL_AREA));
    }
  }
};
