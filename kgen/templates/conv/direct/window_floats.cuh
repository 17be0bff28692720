#pragma once
#include "conv/direct/floats.cuh"
// The products of direct_window, on the float32 units. A team is one warp, and each thread sums COLUMNS neighbouring
// columns of every channel. It needs the constants of window_floats.cu.jinja.

using Staged = float;
constexpr int RUN = COLUMNS * OUT_STEP;  // neighbouring outputs of a thread
using Sums = float[CHANNELS][RUN];

// Moves one step's filters to shared memory, each input channel's as [tap][output channel].
struct FilterFetch {
  static constexpr int LANE_TAPS = 32 / CHANNELS, LOADS = (KERNEL_SIZE + LANE_TAPS - 1) / LANE_TAPS;

  const int lane = team_member();
  const T* filters;  // this lane's
  T weights[LOADS][DEPTH];

  DEVICE FilterFetch(const Sizes& n, const T* first) : filters(first + (u32)lane % CHANNELS * filter_out_pitch(n) + (u32)lane / CHANNELS) {}

  DEVICE bool has_weight(int i) const {
    return (32 % CHANNELS == 0 || lane < LANE_TAPS * CHANNELS) &&
           (i < KERNEL_SIZE / LANE_TAPS || lane < KERNEL_SIZE % LANE_TAPS * CHANNELS);
  }
  DEVICE static int slot(int i, int in) { return in * FILTER_PITCH + i * LANE_TAPS * CHANNELS; }

  DEVICE void start(float* to, const Sizes& n, int first_in) {
    to = opaque_shared(to + lane);
    const T* filter = filters + first_in * filter_in_pitch(n);
#pragma unroll
    for (int in = 0; in < DEPTH; ++in, filter += filter_in_pitch(n)) {
      if (in == 0 || TRANSPOSED) filter = opaque(filter);
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        weights[i][in] = T{};
        if (has_weight(i)) start_move(to + slot(i, in), weights[i][in], filter + i * LANE_TAPS);
      }
    }
  }

  DEVICE void finish(float* to) const {
    to = opaque_shared(to + lane);
#pragma unroll
    for (int i = 0; i < LOADS * DEPTH; ++i)
      if (has_weight(i / DEPTH)) finish_move(to + slot(i / DEPTH, i % DEPTH), weights[i / DEPTH][i % DEPTH]);
  }
};

// Each step writes all that it reads.
DEVICE void prepare_buffers(float*) {}

DEVICE void start_sums(Sums& sums, const Tensors& io, const Task& task) {
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c) {
    const float start = task.slice == 0 ? bias_of(io, task.channel + c) : 0.0f;
#pragma unroll
    for (int i = 0; i < RUN; ++i) sums[c][i] = start;
  }
}

// Adds the first TAPS taps. Each input is read once, and slides past the taps in registers.
template <int TAPS> DEVICE void add_taps(Sums& sums, const float* window, const float* filter) {
  constexpr int LOW = (tap_offset(TRANSPOSED ? TAPS - 1 : 0) - LOW_OFFSET) / INPUT_VECTOR;
  constexpr int HIGH = (tap_offset(TRANSPOSED ? 0 : TAPS - 1) - LOW_OFFSET + (COLUMNS - 1) * IN_STEP) / INPUT_VECTOR;
  float inputs[(HIGH - LOW + 1) * INPUT_VECTOR], weights[(TAPS * CHANNELS + 3) / 4 * 4];
  read_floats<INPUT_VECTOR>(inputs, window + LOW * INPUT_VECTOR);
  read_floats<4>(weights, filter);
#pragma unroll
  for (int k = 0; k < TAPS; ++k) {
    const int at = tap_offset(k) - LOW_OFFSET - LOW * INPUT_VECTOR, phase = tap_phase(k);
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c)
#pragma unroll
      for (int j = 0; j < COLUMNS; ++j)
        sums[c][j * OUT_STEP + phase] = fmaf(weights[k * CHANNELS + c], inputs[at + j * IN_STEP], sums[c][j * OUT_STEP + phase]);
  }
}

// Adds one input channel. `first_input` is where the warp's first column lies in the row.
DEVICE void add_channel(Sums& sums, const float* window, const float* filter, int first_input, int length) {
  constexpr int SHIFT = tap_offset(CHUNK) - tap_offset(0);
  window += team_member() * (COLUMNS * IN_STEP);
  if constexpr (CHUNK == KERNEL_SIZE) {
    add_taps<CHUNK>(sums, window, filter);
  } else {
    int begin = 0, end = CHUNKS;
    if (PADDING_MODE == Pad::zeros) {  // chunks that meet only padding are skipped
      const int before = -(first_input + (32 * COLUMNS - 1) * IN_STEP + tap_offset(TRANSPOSED ? 0 : CHUNK - 1));
      const int inside = length - (first_input + tap_offset(TRANSPOSED ? CHUNK - 1 : 0));
      constexpr int STEP = TRANSPOSED ? -SHIFT : SHIFT;
      begin = max((TRANSPOSED ? 1 - inside : before) + STEP - 1, 0) / STEP;
      end = min(max((TRANSPOSED ? 1 - before : inside) + STEP - 1, 0) / STEP, CHUNKS);
    }
#pragma unroll 1
    for (int chunk = begin; chunk < end; ++chunk) add_taps<CHUNK>(sums, window + chunk * SHIFT, filter + chunk * CHUNK * CHANNELS);
    if constexpr (KERNEL_SIZE % CHUNK > 0)
      add_taps<KERNEL_SIZE % CHUNK>(sums, window + CHUNKS * SHIFT, filter + CHUNKS * CHUNK * CHANNELS);
  }
}

DEVICE void stage_sums(float* to, const Sums& sums, const Tensors&, const Sizes&, const Task&) {
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c) write_floats<OUTPUT_VECTOR>(to + c * SUMS_PITCH + team_member() * RUN, sums[c]);
}
