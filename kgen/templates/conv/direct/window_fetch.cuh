#pragma once
#include "conv/direct/floats.cuh"
// How a team moves one step's inputs to shared memory. It needs `Staged` and the constants of window.cu.jinja.

struct InputFetch {
  // One load of the team takes LANE_ROWS input channels at LANE_POSITIONS positions.
  static constexpr int LANE_ROWS = CHANNELS_LAST ? DEPTH : 1, LANE_POSITIONS = TEAM / LANE_ROWS;
  static constexpr int ROWS = DEPTH / LANE_ROWS, ROW_LOADS = (WINDOW + LANE_POSITIONS - 1) / LANE_POSITIONS;

  const X* rows;  // this thread's
  int item, channel;  // of `rows`
  int position, first, slot;
  InputMove inputs[ROW_LOADS][ROWS];

  DEVICE InputFetch(const Tensors& io, const Sizes& n, int item, int group, int window_start) : item(item) {
    const u32 member = team_member();
    channel = group * GROUP_IN + member % LANE_ROWS;
    position = member / LANE_ROWS;
    first = window_start + position;
    slot = member % LANE_ROWS * WINDOW_PITCH + position;
    rows = io.x + input_offset(n, item, group * GROUP_IN, 0) + member % LANE_ROWS + first * position_pitch(n);
  }

  DEVICE int skew(const Sizes&, int) const { return 0; }
  DEVICE bool has_input(int i) const {
    return (TEAM % LANE_ROWS == 0 || position < LANE_POSITIONS) && (i < WINDOW / LANE_POSITIONS || position < WINDOW % LANE_POSITIONS);
  }
  DEVICE static int input_slot(int i, int row) { return row * WINDOW_PITCH + i * LANE_POSITIONS; }
  DEVICE bool interior(const Sizes& n) const { return first >= position && first - position + WINDOW <= n.length; }

  template <bool INTERIOR> DEVICE void start_inputs(Staged* slots, const Tensors& io, const Sizes& n, int first_in) {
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

  DEVICE void start(Staged* windows, const Tensors& io, const Sizes& n, int first_in) {
    if (interior(n)) start_inputs<true>(opaque_shared(windows + slot), io, n, first_in);
    else start_inputs<false>(opaque_shared(windows + slot), io, n, first_in);
  }

  DEVICE void finish(Staged* windows, const Tensors& io, const Sizes& n, int first_in) const {
    Staged* slots = opaque_shared(windows + slot);
    Prologue prologues[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) prologues[row] = Prologue::for_row(io, item, channel + first_in + row);
#pragma unroll
    for (int i = 0; i < ROW_LOADS; ++i)
#pragma unroll
      for (int row = 0; row < ROWS; ++row)
        if (has_input(i)) inputs[i][row].finish(slots + input_slot(i, row), prologues[row], is_real(n, first + i * LANE_POSITIONS));
  }
};
