#pragma once
#include "conv/input.cuh"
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
DEVICE const T* padded_address(const T* at, const Sizes& n, int start, int offset) {
  return at + (PADDING_MODE == Pad::zeros ? offset : (i64)source_position(start + offset, n.length) - start) * position_pitch(n);
}
template <class V = T> DEVICE V padded_input(const T* at, const Sizes& n, int start, int offset) {
  return is_real(n, start + offset) ? load((const V*)padded_address(at, n, start, offset)) : V{};
}

DEVICE float bias_of(const T* bias, int channel) { return HAS_BIAS ? to_float(load(bias + channel)) : 0.0f; }

DEVICE T* output_row(T* y, const Sizes& n, int item, int channel) {
  return y + ((i64)item * (GROUPS * GROUP_OUT) + channel) * n.out_length;
}

DEVICE u32 quotient(u32 i, const Divisor& base) { return (int)i / base; }
DEVICE u32 quotient(u32 i, int base) { return i / base; }
template <class Index> DEVICE void split_index(int* digits, Index index) { *digits = (int)index; }
template <class Index, class Base, class... Bases> DEVICE void split_index(int* digits, Index index, Base base, Bases... bases) {
  Index rest;
  if constexpr (sizeof(Index) == 4) rest = quotient(index, base);
  else rest = index / (int)base;
  *digits = (int)((u32)index - (u32)rest * (int)base);
  split_index(digits + 1, rest, bases...);
}

// The digits of an index below `count` in these bases, lowest first, then what is left of it.
template <int COUNT> struct Digits { int at[COUNT]; };
template <class... Bases> DEVICE Digits<sizeof...(Bases) + 1> digits_of(i64 index, i64 count, Bases... bases) {
  Digits<sizeof...(Bases) + 1> digits;
  if (count < (1ll << 31)) split_index(digits.at, (u32)index, bases...);
  else split_index(digits.at, (u64)index, bases...);
  return digits;
}
