#pragma once
#include "pool/forward/positions.cuh"
#include "pool/forward/stores.cuh"
// From the merged taps of a window to what is stored for it.

DEVICE float average(float sum, const Position& o, const Sizes& n) {
  constexpr int FIXED = DIVISOR_OVERRIDE ? DIVISOR_OVERRIDE : TAPS;
  // In two factors, which the outputs of a patch's row or column share.
  const float rows = Depth::counted(o.d, n.depth) * Height::counted(o.h, n.height), columns = Width::counted(o.w, n.width);
  const float divisor = FIXED_DIVISOR ? FIXED : rows * columns;
  const float inverse = FIXED_DIVISOR ? 1.0f / FIXED : __fdividef(1.0f, rows) * __fdividef(1.0f, columns);
  if (FIXED_DIVISOR && (FIXED & (FIXED - 1)) == 0) return fmaf(sum, inverse, 0.0f);
  return divided(sum, divisor, inverse);
}

// Turns the sums of each channel of output `o` into averages.
template <class P, int N> DEVICE Several<P, N> finished(Several<P, N> p, const Position& o, const Sizes& n) {
  if constexpr (!IS_MAX) {
#pragma unroll
    for (P& channel : p.at) channel.value = average(channel.value, o, n);
  }
  return p;
}

// Padding wins only where all is minus infinity, and then as tap 0. PyTorch names the first tap after the padding.
DEVICE int real_tap(int tap, const Position& o) {
  if (PADDING_D + PADDING_H + PADDING_W == 0) return tap;
  return max(tap, (Depth::first_tap(o.d) * KERNEL_H + Height::first_tap(o.h)) * KERNEL_W + Width::first_tap(o.w));
}

DEVICE i64 index_in_plane(u32 tap, const Position& o, const Sizes& n) {
  const i64 d = Depth::start(o.d) + (int)(tap / (KERNEL_H * KERNEL_W)) * DILATION_D;
  const int h = Height::start(o.h) + (int)(tap / KERNEL_W % KERNEL_H) * DILATION_H;
  const int w = Width::start(o.w) + (int)(tap % KERNEL_W) * DILATION_W;
  return ((Depth::present ? d * n.height : 0) + h) * n.width + w;
}

// Where the i-th of the outputs that follow `o` in memory lies: in the next channels, or further along the row.
DEVICE Position neighbour(const Position& o, int i) { return {o.d, o.h, CHANNELS_LAST ? o.w : o.w + i}; }

template <int N, class Index, class Tap>
DEVICE void store_taps(const Tensors& io, Index at, const Position& o, const Sizes& n, Tap tap) {
  static_assert(!CHANNELS_APART || !IS_MAX);
  const auto winner = [&](int i) { return real_tap(tap(i), neighbour(o, i)); };
  if constexpr (SAVES_OFFSETS) store_each<N>(io.offsets + at, winner);
  if constexpr (RETURNS_INDICES)
    store_each<N>(io.indices + at, [&](int i) { return index_in_plane(winner(i), neighbour(o, i), n); });
}

// Stores the finished outputs from `o` on, at element `at` of each result. They form a run, as pool/fusion.cuh has it.
template <int V, class Index, class P, int N, int RUN>
DEVICE void store_results(const Writer<V>& to, Index at, const Several<P, N>& p, const Position& o, const Sizes& n,
                          const EpilogueOperands<RUN>& operands) {
  static_assert(RUN == N * OUTPUTS_IN<P>);
  if constexpr (HAS_EPILOGUE) store_fused(to, at, each<RUN>([&](int i) { return value_of(p, i); }).at, operands);
  else store_plain(to.io, at, p, n);
  store_taps<RUN>(to.io, at, o, n, [&](int i) { return tap_of(p, i); });
}

// The same, where the epilogue's operands have not been loaded ahead.
template <int V, class Index, class P, int N>
DEVICE void store_results(const Writer<V>& to, Index at, const Several<P, N>& p, const Position& o, const Sizes& n) {
  store_results(to, at, p, o, n, load_operands<N * OUTPUTS_IN<P>>(to, at, output_number(o, n)));
}
