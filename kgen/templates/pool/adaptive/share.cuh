#pragma once
#include "pool/forward/input.cuh"
#include "pool/adaptive/results.cuh"
// A thread's share of a window, read from global memory with LOADS loads in flight.

struct Tap {
  int t;  // its position in the plane
  bool real;
};

// A load of N elements that has been issued. Nothing waits for it until `taps` is called.
template <int N> struct Pending {
  Tap tap;
  RawInput<N> raw;  // with a prologue
  Vec<T, N> plain;  // without one

  // `plane` points to position 0 of the plane.
  template <int V> DEVICE void issue(const Reader<V>& from, const X* plane, Tap wanted, const Sizes& n) {
    const X* p = plane + (u64)(u32)wanted.t * (u32)channels(n);
    tap = wanted;
    if constexpr (HAS_PROLOGUE) raw = load_raw<N>(from, p, tap.t, tap.real);
    else plain = load_or_pad<N>(from, p, tap.t, tap.real);
  }
  template <int V> DEVICE Several<Single, N> taps(const Reader<V>& from) const {
    return shifted(partials<false>(HAS_PROLOGUE ? after_prologue(from, raw, tap.real) : plain), tap.t);
  }
};

// Merges every n.parts-th of `count` loads, from number `first` on. find(i) gives the first tap of load i.
template <int N, int V, class Find>
DEVICE Several<Single, N> reduce_share(const Reader<V>& from, const X* plane, int corner, int first, int count, const Sizes& n, Find find) {
  Several<Single, N> share = empty_share<N>(corner);
#pragma unroll 1
  for (; first < count; first += LOADS * n.parts) {
    Pending<N> loads[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) loads[i].issue(from, plane, find(first + i * n.parts), n);
#pragma unroll
    for (int i = 0; i < LOADS; ++i) share = merge(share, loads[i].taps(from));
  }
  return share;
}
