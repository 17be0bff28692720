#pragma once
#include "lib/index.cuh"
// Both ops as a walk over columns. A column is one output of a convolution, or STRIDE neighbouring outputs (its phases)
// of a transposed one. Tap k adds input `column * IN_STEP + tap_offset(k)` to output `column * OUT_STEP + tap_phase(k)`.
[[maybe_unused]] constexpr int IN_STEP = TRANSPOSED ? 1 : STRIDE, OUT_STEP = TRANSPOSED ? STRIDE : 1;

DEVICE constexpr int floor_div(int a, int b) { return a / b - (a % b < 0); }
DEVICE constexpr int tap_offset(int k) {
  return TRANSPOSED ? -floor_div(k * DILATION - PADDING, STRIDE) : k * DILATION - PADDING;
}
DEVICE constexpr int tap_phase(int k) { return TRANSPOSED ? k * DILATION - PADDING + tap_offset(k) * STRIDE : 0; }

// The filter from input channel `in` to output channel `out` of a group, and the distances to its neighbours.
DEVICE const T* filter_of(const T* w, const Sizes& n, int group, int in, int out) {
  return TRANSPOSED ? w + (group * GROUP_IN + in) * n.w_pitch + (i64)out * KERNEL_SIZE
                    : w + (group * GROUP_OUT + out) * n.w_pitch + (i64)in * KERNEL_SIZE;
}
DEVICE i64 filter_in_pitch(const Sizes& n) { return TRANSPOSED ? n.w_pitch : KERNEL_SIZE; }
DEVICE i64 filter_out_pitch(const Sizes& n) { return TRANSPOSED ? KERNEL_SIZE : n.w_pitch; }

DEVICE i64 channel_pitch(const Sizes& n) { return CHANNELS_LAST ? 1 : n.x_pitch; }
DEVICE i64 position_pitch(const Sizes& n) { return CHANNELS_LAST ? n.x_pitch : 1; }

// Whether position `t` of a padded row is an element of the input, and not a zero.
DEVICE bool is_real(const Sizes& n, int t) {
  return (u32)(PADDING_MODE == Pad::zeros ? t : source_position(t, n.length)) < (u32)n.length;
}

// Where position `start + offset` of a padded row comes from, given the address that position `start` would have.
template <class E> DEVICE const E* padded_address(const E* at, const Sizes& n, int start, int offset) {
  return at + (PADDING_MODE == Pad::zeros ? offset : (i64)source_position(start + offset, n.length) - start) * position_pitch(n);
}
// What lies there, before any prologue.
template <class V = X> DEVICE V padded_input(const X* at, const Sizes& n, int start, int offset) {
  return is_real(n, start + offset) ? load((const V*)padded_address(at, n, start, offset)) : V{};
}

// One channel of the input, padded, as the prologue gives it.
struct InputRow {
  int item, channel;
  Prologue prologue;

  DEVICE static InputRow at(const Tensors& io, int item, int channel) { return {item, channel, Prologue::for_row(io, item, channel)}; }
  DEVICE T read(const Tensors& io, const Sizes& n, const X* at, int start, int offset) const {
    if constexpr (!HAS_PROLOGUE) return padded_input<T>(at, n, start, offset);
    const bool real = is_real(n, start + offset);
    const Place place = {item, channel, source_position(start + offset, n.length)};
    return after_prologue(prologue, RawInput::load_if(real, io, n, padded_address(at, n, start, offset), place), real);
  }
};
