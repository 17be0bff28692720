#pragma once
#include "conv/direct/floats.cuh"
// How a warp of direct_window moves one step's inputs and weights to shared memory, as floats.

constexpr int FILTERS_AT = DEPTH * WINDOW_PITCH;

struct Fetch {
  // One load of the warp takes LANE_ROWS input channels at LANE_POSITIONS positions, or LANE_TAPS taps of every filter.
  static constexpr int LANE_ROWS = CHANNELS_LAST ? DEPTH : 1, LANE_POSITIONS = 32 / LANE_ROWS, LANE_TAPS = 32 / CHANNELS;
  static constexpr int ROWS = DEPTH / LANE_ROWS, ROW_LOADS = (WINDOW + LANE_POSITIONS - 1) / LANE_POSITIONS;
  static constexpr int FILTER_LOADS = (KERNEL_SIZE + LANE_TAPS - 1) / LANE_TAPS;

  const X* rows;  // this lane's, as are the filters
  const T* filters;
  int item, channel;  // of `rows`
  int lane, position, first, slot;
  InputMove inputs[ROW_LOADS][ROWS];
  T weights[FILTER_LOADS][DEPTH];

  DEVICE Fetch(const Tensors& io, const Sizes& n, int item, int group, const T* tile_filters, int window_start) : item(item) {
    lane = threadIdx.x % 32;
    channel = group * GROUP_IN + (u32)lane % LANE_ROWS;
    position = (u32)lane / LANE_ROWS;
    first = window_start + position;
    slot = (u32)lane % LANE_ROWS * WINDOW_PITCH + position;
    rows = io.x + input_offset(n, item, group * GROUP_IN, 0) + (u32)lane % LANE_ROWS + first * position_pitch(n);
    filters = tile_filters + (u32)lane % CHANNELS * filter_out_pitch(n) + (u32)lane / CHANNELS;
  }

  DEVICE bool has_input(int i) const {
    return (32 % LANE_ROWS == 0 || position < LANE_POSITIONS) && (i < WINDOW / LANE_POSITIONS || position < WINDOW % LANE_POSITIONS);
  }
  DEVICE bool has_weight(int i) const {
    return (32 % CHANNELS == 0 || lane < LANE_TAPS * CHANNELS) &&
           (i < KERNEL_SIZE / LANE_TAPS || lane < KERNEL_SIZE % LANE_TAPS * CHANNELS);
  }
  DEVICE float* input_slots(float* buffer) const { return opaque_shared(buffer + slot); }
  DEVICE float* weight_slots(float* buffer) const { return opaque_shared(buffer + FILTERS_AT + lane); }
  DEVICE static int input_slot(int i, int row) { return row * WINDOW_PITCH + i * LANE_POSITIONS; }
  DEVICE static int weight_slot(int i, int in) { return in * FILTER_PITCH + i * LANE_TAPS * CHANNELS; }
  DEVICE bool interior(const Sizes& n) const { return first >= position && first - position + WINDOW <= n.length; }

  template <bool INTERIOR> DEVICE void start_inputs(float* slots, const Tensors& io, const Sizes& n, int first_in) {
    const X* starts[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
      starts[row] = opaque(row ? starts[row - 1] + channel_pitch(n) : rows + first_in * channel_pitch(n));
#pragma unroll
    for (int i = 0; i < ROW_LOADS; ++i) {
      const int offset = i * LANE_POSITIONS;
      const bool real = INTERIOR || is_real(n, first + offset);
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        inputs[i][row] = {};
        const X* from = INTERIOR ? starts[row] + offset * position_pitch(n) : padded_address(starts[row], n, first, offset);
        const Place place = {item, channel + first_in + row, first + offset};
        if (has_input(i)) inputs[i][row].start(slots + input_slot(i, row), io, n, from, place, real);
      }
    }
  }

  DEVICE void start(float* buffer, const Tensors& io, const Sizes& n, int first_in) {
    if (interior(n)) start_inputs<true>(input_slots(buffer), io, n, first_in);
    else start_inputs<false>(input_slots(buffer), io, n, first_in);
    float* slots = weight_slots(buffer);
    const T* filter = filters + first_in * filter_in_pitch(n);
#pragma unroll
    for (int in = 0; in < DEPTH; ++in, filter += filter_in_pitch(n)) {
      if (in == 0 || TRANSPOSED) filter = opaque(filter);
#pragma unroll
      for (int i = 0; i < FILTER_LOADS; ++i) {
        weights[i][in] = T{};
        if (has_weight(i)) start_move(slots + weight_slot(i, in), weights[i][in], filter + i * LANE_TAPS);
      }
    }
    commit_moves();
  }

  DEVICE void finish(float* buffer, const Tensors& io, const Sizes& n, int first_in) const {
    await_moves();
    float *to_inputs = input_slots(buffer), *to_weights = weight_slots(buffer);
    Prologue prologues[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) prologues[row] = Prologue::for_row(io, item, channel + first_in + row);
#pragma unroll
    for (int i = 0; i < ROW_LOADS; ++i)
#pragma unroll
      for (int row = 0; row < ROWS; ++row)
        if (has_input(i)) inputs[i][row].finish(to_inputs + input_slot(i, row), prologues[row], is_real(n, first + i * LANE_POSITIONS));
#pragma unroll
    for (int i = 0; i < FILTER_LOADS * DEPTH; ++i)
      if (has_weight(i / DEPTH)) finish_move(to_weights + weight_slot(i / DEPTH, i % DEPTH), weights[i / DEPTH][i % DEPTH]);
  }
};
