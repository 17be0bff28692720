#pragma once
// The geometry of a pool's windows. Every pool has three axes: those that its rank lacks come first, with size 1.

template <int KERNEL, int STRIDE, int PADDING, int DILATION, bool PRESENT> struct Axis {
  static constexpr int kernel = KERNEL, stride = STRIDE, padding = PADDING, dilation = DILATION;
  static constexpr int window = (KERNEL - 1) * DILATION + 1;
  static constexpr bool present = PRESENT;
  // Whether a window can reach past the input.
  static constexpr bool overhangs = PADDING > 0 || (CEIL_MODE && STRIDE > 1);

  // A run-time size, or the constant 1 for an axis that the rank lacks.
  static DEVICE int size(int given) { return PRESENT ? given : 1; }
  // The position of the first tap of output `o`. It is negative in the padding.
  static DEVICE int start(int o) { return o * STRIDE - PADDING; }
  // The first tap of output `o` that is not in the leading padding.
  static DEVICE int first_tap(int o) { return PADDING ? (max(-start(o), 0) + DILATION - 1) / DILATION : 0; }
  // This axis's factor of the divisor of output `o`. What ceil mode adds beyond the padding never counts.
  static DEVICE int counted(int o, int size) {
    if (!overhangs || (COUNT_INCLUDE_PAD && !CEIL_MODE)) return KERNEL;
    if (COUNT_INCLUDE_PAD) return min(KERNEL, size - start(o) + PADDING);
    return min(KERNEL, size - start(o)) + min(start(o), 0);
  }
};
using Depth = Axis<KERNEL_D, STRIDE_D, PADDING_D, DILATION_D, RANK >= 3>;
using Height = Axis<KERNEL_H, STRIDE_H, PADDING_H, DILATION_H, RANK >= 2>;
using Width = Axis<KERNEL_W, STRIDE_W, PADDING_W, DILATION_W, true>;

constexpr int TAPS = KERNEL_D * KERNEL_H * KERNEL_W;

// A winning tap's row-major position in its window, padding counted, as training saves it.
template <int TAP_COUNT, bool = (TAP_COUNT <= 256), bool = (TAP_COUNT <= 32768)> struct OffsetFor { using type = int; };
template <int TAP_COUNT> struct OffsetFor<TAP_COUNT, false, true> { using type = short; };
template <int TAP_COUNT> struct OffsetFor<TAP_COUNT, true, true> { using type = u8; };
using Offset = OffsetFor<TAPS>::type;

// Whether every window has the same divisor.
constexpr bool FIXED_DIVISOR = DIVISOR_OVERRIDE || (COUNT_INCLUDE_PAD && !CEIL_MODE) ||
                               !(Depth::overhangs || Height::overhangs || Width::overhangs);

// What the sum of the window of output (d, h, w) is divided by, in an input of these sizes.
DEVICE int window_divisor(int d, int h, int w, int depth, int height, int width) {
  if (DIVISOR_OVERRIDE) return DIVISOR_OVERRIDE;
  return Depth::counted(d, depth) * Height::counted(h, height) * Width::counted(w, width);
}
