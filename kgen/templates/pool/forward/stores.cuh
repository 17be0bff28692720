#pragma once
#include "pool/fusion.cuh"
#include "pool/forward/partial.cuh"
// Stores the results of any forward pool. It needs CHANNELS_APART: whether channels-last input gives contiguous output.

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
DEVICE float divided(float sum, float divisor, float inverse) {
  const float rough = fmaf(sum, inverse, 0.0f);
  const float remainder = fmaxf(fmaf(-rough, divisor, sum), -3e38f);  // an infinite sum would make it NaN
  return fmaf(remainder, inverse, rough);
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

template <int N, class Index>
DEVICE void store_plain(const Tensors& io, Index at, const Several<Single, N>& p, const Sizes& n) {
  const auto value = [&](int i) { return p.at[i].value; };
  if constexpr (CHANNELS_APART) {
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
