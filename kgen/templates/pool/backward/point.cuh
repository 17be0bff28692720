#pragma once
#include "pool/backward/gradient.cuh"
// The gradient of a few neighbours in a row of the input, by loops over the windows that hold them, of any size.

// Calls visit(output, tap) for each window that holds any of RUN positions from `i` on, along one axis.
// The tap is that of position `i`, so it is negative if the window starts later.
template <class A, int RUN = 1, int UNROLL = 1, class Visit> DEVICE void for_each_window(int i, int outputs, Visit visit) {
  const int padded = i + A::padding;
  if constexpr (!A::present) {
    visit(0, 0);
  } else if constexpr (A::dilation > 1) {
    static_assert(RUN == 1);
#pragma unroll 1
    for (int tap = 0; tap < A::kernel && tap * A::dilation <= padded; ++tap) {
      const u32 start = padded - tap * A::dilation;
      if (start % A::stride == 0 && start / A::stride < (u32)outputs) visit(start / A::stride, tap);
    }
  } else if constexpr (A::kernel <= A::stride && RUN == 1) {
    const int output = (u32)padded / A::stride, tap = padded - output * A::stride;
    if (output < outputs && tap < A::kernel) visit(output, tap);
  } else {
    const int first = (u32)max(padded - A::kernel + A::stride, 0) / A::stride;
    const int last = min((int)((u32)(padded + RUN - 1) / A::stride), outputs - 1);
#pragma unroll(UNROLL)
    for (int output = first; output <= last; ++output) visit(output, padded - output * A::stride);
  }
}

// `origin` is the index of the item's first output, in the first of V channels. `sums` is indexed [point][channel].
template <int V, int RUN = 1>
DEVICE void gather_points(const T* dy, const Offset* offsets, i64 origin, int channels, Position at, const Sizes& n, float* sums) {
#pragma unroll
  for (int i = 0; i < RUN * V; ++i) sums[i] = 0;
  for_each_window<Depth>(at.d, n.out_depth, [&](int d, int tap_d) {
    for_each_window<Height>(at.h, n.out_height, [&](int h, int tap_h) {
      for_each_window<Width, RUN, (KERNEL_W > 2 * STRIDE_W ? 4 : 1)>(at.w, n.out_width, [&](int w, int tap_w) {
        const int output = (d * n.out_height + h) * n.out_width + w;
        const Window<V> window = read_window<V>(dy, offsets, origin + (i64)output * channels);
        const u32 tap = (tap_d * KERNEL_H + tap_h) * KERNEL_W + tap_w;
        const float weight =
            FIXED_DIVISOR ? FIXED_WEIGHT : __fdividef(1.0f, (float)window_divisor(d, h, w, n.depth, n.height, n.width));
#pragma unroll
        for (int i = 0; i < RUN * V; ++i) {
          const int point = i / V, v = i % V;
          const bool held = RUN == 1 || (u32)(tap_w + point) < KERNEL_W;
          if (held & (!IS_MAX || window.offset[v] == tap + point)) sums[i] += window.gradient[v] * (IS_MAX ? 1 : weight);
        }
      });
    });
  });
}
