#pragma once
#include "pool/fusion.cuh"
#include "pool/forward/partial.cuh"
// From the merged taps of a window to what is stored for it.

template <int V> struct Writer : Fused<Epilogue, V> {
  DEVICE Writer(const Tensors& io, const Sizes& n, i64 item, int channel) : Fused<Epilogue, V>(io, n, item, channel, output_volume(n)) {}
};

DEVICE bool results_aligned(const Tensors& io) {
  const bool own = ((u64)io.y | (u64)io.indices | (u64)io.offsets) % 16 == 0;
  if constexpr (HAS_EPILOGUE) return own && fused_tensors_aligned<Epilogue>(io);
  else return own;
}

// Elements from one channel of a channels-last call's output to the next.
DEVICE i64 channel_pitch(const Sizes& n) { return CHANNELS_APART ? (i64)n.out_depth * n.out_height * n.out_width : 1; }

// The sum over the divisor, rounded as a division would round it: a product, corrected by its remainder.
DEVICE float average(float sum, const Position& o, const Sizes& n) {
  constexpr int FIXED = DIVISOR_OVERRIDE ? DIVISOR_OVERRIDE : TAPS;
  // In two factors, which the outputs of a patch's row or column share.
  const float rows = Depth::counted(o.d, n.depth) * Height::counted(o.h, n.height), columns = Width::counted(o.w, n.width);
  const float divisor = FIXED_DIVISOR ? FIXED : rows * columns;
  const float inverse = FIXED_DIVISOR ? 1.0f / FIXED : __fdividef(1.0f, rows) * __fdividef(1.0f, columns);
  const float rough = fmaf(sum, inverse, 0.0f);
  if (FIXED_DIVISOR && (FIXED & (FIXED - 1)) == 0) return rough;
  const float remainder = fmaxf(fmaf(-rough, divisor, sum), -3e38f);  // an infinite sum would make it NaN
  return fmaf(remainder, inverse, rough);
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

// Stores value(0) to value(N - 1) in accesses of up to 16 bytes. `to` lies a multiple of N past an aligned start.
template <int N, class E, class Value> DEVICE void store_each(E* to, Value value) {
  constexpr int WIDTH = (N & -N) * sizeof(E) < 16 ? N & -N : 16 / sizeof(E);
  using Bits = typename BitsOf<WIDTH * sizeof(E)>::type;
#pragma unroll
  for (int first = 0; first < N; first += WIDTH) {
    Vec<E, WIDTH> piece;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) piece.at[i] = (E)value(first + i);
    *(Bits*)(to + first) = bit_cast<Bits>(piece);
  }
}

// Where the i-th of the outputs that follow `o` in memory lies: in the next channels, or further along the row.
DEVICE Position neighbour(const Position& o, int i) { return {o.d, o.h, CHANNELS_LAST ? o.w : o.w + i}; }

template <int N, class Index, class Tap>
DEVICE void store_taps(const Tensors& io, Index at, const Position& o, const Sizes& n, Tap tap) {
  const auto winner = [&](int i) { return real_tap(tap(i), neighbour(o, i)); };
  if constexpr (SAVES_OFFSETS) store_each<N>(io.offsets + at, winner);
  if constexpr (RETURNS_INDICES)
    store_each<N>(io.indices + at, [&](int i) { return index_in_plane(winner(i), neighbour(o, i), n); });
}

template <int N, class Index>
DEVICE void store_plain(const Tensors& io, Index at, const Several<Single, N>& p, const Sizes& n) {
  const auto value = [&](int i) { return p.at[i].value; };
  if constexpr (CHANNELS_APART) {
    static_assert(!CHANNELS_APART || !IS_MAX);
#pragma unroll
    for (int i = 0; i < N; ++i) io.y[at + i * channel_pitch(n)] = from_float<Y>(value(i));
  } else if constexpr (sizeof(Y) == 2 && N > 1) {
    store_each<N / 2>((u32*)(io.y + at), [&](int i) { return pair_from_floats<Y>(value(2 * i), value(2 * i + 1)); });
  } else {
    store_each<N>(io.y + at, [&](int i) { return from_float<Y>(value(i)); });
  }
}
template <int N, class Index> DEVICE void store_plain(const Tensors& io, Index at, const Several<Pair, N>& p, const Sizes&) {
  store_each<N>((u32*)(io.y + at), [&](int i) { return p.at[i].value; });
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
