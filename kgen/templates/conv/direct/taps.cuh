#pragma once
#include "lib/index.cuh"

DEVICE constexpr int floor_div(int a, int b) { return a / b - (a % b < 0); }

// An input gradient takes its blocks from last to first. The end of its input was written last, so it may still be in L2.
// And the weight gradient, which follows, begins with what this kernel read last.
DEVICE u32 block_number() { return BACKWARDS ? gridDim.x - 1 - blockIdx.x : blockIdx.x; }

// Both ops as a walk over the columns of one axis. A column is one output of a convolution, or `stride` neighbouring
// outputs (its phases) of a transposed one. Tap k adds input `column * IN_STEP + offset(k)` to output
// `column * OUT_STEP + phase(k)`.
template <int TAPS, int AXIS_STRIDE, int AXIS_DILATION, int AXIS_PADDING> struct Taps {
  static constexpr int COUNT = TAPS, IN_STEP = TRANSPOSED ? 1 : AXIS_STRIDE, OUT_STEP = TRANSPOSED ? AXIS_STRIDE : 1;

  DEVICE static constexpr int reach(int k) { return k * AXIS_DILATION - AXIS_PADDING; }
  DEVICE static constexpr int offset(int k) { return TRANSPOSED ? -floor_div(reach(k), AXIS_STRIDE) : reach(k); }
  DEVICE static constexpr int phase(int k) { return TRANSPOSED ? reach(k) + offset(k) * AXIS_STRIDE : 0; }
  DEVICE static constexpr int least_offset() { return offset(TRANSPOSED ? TAPS - 1 : 0); }
  // The same offset, counted from the least.
  DEVICE static constexpr int distance(int k) { return offset(k) - least_offset(); }
};

using VerticalTaps = Taps<KERNEL_HEIGHT, STRIDE_H, DILATION_H, TOP_PADDING>;
// Along a row.
using RowTaps = Taps<KERNEL_SIZE, STRIDE, DILATION, PADDING>;
[[maybe_unused]] constexpr int IN_STEP = RowTaps::IN_STEP, OUT_STEP = RowTaps::OUT_STEP;
DEVICE constexpr int tap_offset(int k) { return RowTaps::offset(k); }
DEVICE constexpr int tap_phase(int k) { return RowTaps::phase(k); }

// Distances in the weight: between the taps of a filter, which count row by row, and along its second axis.
[[maybe_unused]] constexpr i64 TAP_PITCH = !WEIGHTS_CHANNELS_LAST ? 1 : TRANSPOSED ? GROUP_OUT : GROUP_IN;
constexpr int SECOND_AXIS_PITCH = WEIGHTS_CHANNELS_LAST ? 1 : KERNEL_AREA;

// The filter from input channel `in` to output channel `out` of a group, and the distances to its neighbours.
DEVICE const T* filter_of(const T* w, const Sizes& n, int group, int in, int out) {
  return TRANSPOSED ? w + (group * GROUP_IN + in) * n.w_pitch + (i64)out * SECOND_AXIS_PITCH
                    : w + (group * GROUP_OUT + out) * n.w_pitch + (i64)in * SECOND_AXIS_PITCH;
}
DEVICE i64 filter_in_pitch(const Sizes& n) { return TRANSPOSED ? n.w_pitch : SECOND_AXIS_PITCH; }
DEVICE i64 filter_out_pitch(const Sizes& n) { return TRANSPOSED ? SECOND_AXIS_PITCH : n.w_pitch; }

// The length of one row. A 1D kernel reads only `length`, so that it holds one size and not two equal ones.
DEVICE int in_width(const Sizes& n) { return PLANAR ? n.width : n.length; }
DEVICE int out_width(const Sizes& n) { return PLANAR ? n.out_width : n.out_length; }

DEVICE i64 channel_pitch(const Sizes& n) { return CHANNELS_LAST ? 1 : n.x_pitch; }
DEVICE i64 position_pitch(const Sizes& n) { return CHANNELS_LAST ? n.x_pitch : 1; }

// Whether position `t` of a padded row is an element of the input, and not a zero.
DEVICE bool is_real(const Sizes& n, int t) {
  return (u32)(PADDING_MODE == Pad::zeros ? t : source_position(t, in_width(n))) < (u32)in_width(n);
}

// Every tap of a convolution's window that starts here falls before its row. This stands for a row of zeros.
[[maybe_unused]] constexpr int BEFORE_ROW = -(KERNEL_SIZE - 1) * DILATION - 1;

// Where position `start + offset` of a padded row comes from, given the address that position `start` would have.
template <class E> DEVICE const E* padded_address(const E* at, const Sizes& n, int start, int offset) {
  return at + (PADDING_MODE == Pad::zeros ? offset : (i64)source_position(start + offset, in_width(n)) - start) * position_pitch(n);
}
// What lies there, before any prologue.
template <class V = X> DEVICE V padded_input(const X* at, const Sizes& n, int start, int offset) {
  return is_real(n, start + offset) ? load((const V*)padded_address(at, n, start, offset)) : V{};
}

// One row of one channel of the input, padded, as the prologue gives it.
struct InputRow {
  Place first;
  Prologue prologue;

  DEVICE static InputRow at(const Tensors& io, const Place& first) { return {first, Prologue::for_row(io, first.item, first.channel)}; }
  DEVICE T read(const Tensors& io, const Sizes& n, const X* at, int start, int offset) const {
    if constexpr (!HAS_PROLOGUE) return padded_input<T>(at, n, start, offset);
    const bool real = is_real(n, start + offset);
    const Place place = {first.item, first.channel, first.t + source_position(start + offset, in_width(n))};
    return after_prologue(prologue, RawInput::load_if(real, io, n, padded_address(at, n, start, offset), place), real);
  }
};
