#pragma once
#include "lib/vectors.cuh"
// Partial results of a window, and how two of them merge.
//
// A max follows PyTorch: the first of equal values wins, zeros of either sign being equal, and the last NaN beats all.
// That rule is associative, so taps may be grouped in any way that keeps their order.

constexpr u32 NOTHING = IS_MAX ? 0xFF800000 : 0;  // a float's bits
constexpr u32 NOTHING_PAIR = !IS_MAX ? 0 : is_same<T, f16> ? 0xFC00FC00 : 0xFF80FF80;

struct Single {
  float value;
  int tap;  // of the maximum
};
// The maxima of two channels of halves, and their taps, in the halves of two words.
struct Pair {
  u32 value, tap;
};
template <class P, int N> struct Several {
  P at[N];
};

template <class P> constexpr int OUTPUTS_IN = is_same<P, Pair> ? 2 : 1;
template <int N> DEVICE float value_of(const Several<Single, N>& p, int i) { return p.at[i].value; }
template <int N> DEVICE float value_of(const Several<Pair, N>& p, int i) { return word_float<T>(&p.at[i / 2].value, i % 2); }
template <int N> DEVICE int tap_of(const Several<Single, N>& p, int i) { return p.at[i].tap; }
template <int N> DEVICE int tap_of(const Several<Pair, N>& p, int i) { return p.at[i / 2].tap >> i % 2 * 16 & 0xFFFF; }

// Makes `p` the result of no taps, which is also what padding gives.
DEVICE void clear(Single& p) { p = {__uint_as_float(NOTHING), 0}; }
DEVICE void clear(Pair& p) { p = {NOTHING_PAIR, 0}; }
template <class P, int N> DEVICE void clear(Several<P, N>& p) {
#pragma unroll
  for (int i = 0; i < N; ++i) clear(p.at[i]);
}

DEVICE Single merge(const Single& first, const Single& second) {
  const float a = first.value, b = second.value;
  if (!IS_MAX) return {a + b, 0};
  if (!TRACKS_TAPS) return {a == b ? a : max_nan(a, b), 0};
  const bool later = (b > a) | (b != b);
  return {later ? b : a, later ? second.tap : first.tap};
}

// For taps that were dealt out to threads in turn, so that only their numbers say which of two results comes first.
DEVICE Single merge_any(const Single& a, const Single& b) { return !IS_MAX || a.tap < b.tap ? merge(a, b) : merge(b, a); }

DEVICE u32 blend(u32 mask, u32 set, u32 unset) { return (mask & set) | (~mask & unset); }

template <class Half = T> DEVICE Pair merge(const Pair& first, const Pair& second) {
  const u32 a = first.value, b = second.value;
  if (!TRACKS_TAPS) return {blend(pair_equal<Half>(a, b), a, pair_max_nan<Half>(a, b)), 0};
  const u32 later = pair_greater<Half>(b, a) | ~pair_equal<Half>(b, b);
  return {blend(later, b, a), blend(later, second.tap, first.tap)};
}

template <class P, int N> DEVICE Several<P, N> merge(const Several<P, N>& first, const Several<P, N>& second) {
  Several<P, N> both;
#pragma unroll
  for (int i = 0; i < N; ++i) both.at[i] = merge(first.at[i], second.at[i]);
  return both;
}

// The same result, with its taps renumbered.
DEVICE Single shifted(const Single& p, int taps) { return {p.value, p.tap + taps}; }
DEVICE Pair shifted(const Pair& p, int taps) { return {p.value, p.tap + taps * 0x10001u}; }
template <class P, int N> DEVICE Several<P, N> shifted(Several<P, N> p, int taps) {
  if constexpr (TRACKS_TAPS) {
#pragma unroll
    for (int i = 0; i < N; ++i) p.at[i] = shifted(p.at[i], taps);
  }
  return p;
}

// Each element as a result of its own. With PAIRS, halves stay packed.
template <bool PAIRS, int V> DEVICE auto partials(const Vec<T, V>& elements) {
  if constexpr (PAIRS && V > 1) {
    Several<Pair, V / 2> p;
#pragma unroll
    for (int i = 0; i < V / 2; ++i) p.at[i] = {bit_cast<Vec<u32, V / 2>>(elements).at[i], 0};
    return p;
  } else if constexpr (is_same<T, bf16> && V > 1) {  // one instruction for each, where taking the halves apart needs two
    Several<Single, V> p;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const u32 word = bit_cast<Vec<u32, V / 2>>(elements).at[i / 2];
      p.at[i] = {i % 2 ? high_bf16(word) : low_bf16(word), 0};
    }
    return p;
  } else {
    Several<Single, V> p;
#pragma unroll
    for (int i = 0; i < V; ++i) p.at[i] = {to_float(elements.at[i]), 0};
    return p;
  }
}
