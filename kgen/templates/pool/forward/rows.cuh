#pragma once
#include "pool/forward/patch.cuh"
#include "pool/forward/addresses.cuh"
// Reduces rows straight from global memory, in loads of V elements along the innermost axis.

// Whether sizes and pointers let loads, and channels-last stores, be vectors of VECTOR elements.
DEVICE bool vectors_fit(const T* x, const Results& to, const Sizes& n) {
  return VECTOR > 1 && n.in_vectors && misalignment<VECTOR * sizeof(T)>(x) == 0 && (!CHANNELS_LAST || to.aligned());
}

// PATCH_W results from column `o` on: for V channels if channels-last. `row` points to the first window's start.
template <int V> DEVICE auto reduce_global_row(const T* row, bool real, int o, const Sizes& n) {
  const auto read = [&](int w) {
    return partials<PACKED>(load_or_pad<V>(row + (i64)w * channels(n), real & inside<Width>(o, w, n.width)));
  };
  if constexpr (CHANNELS_LAST || V == 1) {
    return reduce_row(read);
  } else {
    // A vector lies wholly inside its row or wholly outside.
    constexpr int EARLY = (V - PADDING_W % V) % V;
    constexpr int VECTORS = (EARLY + (PATCH_W - 1) * STRIDE_W + Width::window + V - 1) / V;
    decltype(read(0)) vectors[VECTORS];
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) vectors[i] = read(i * V - EARLY);
    return reduce_row([&](int w) { return Several<Single, 1>{vectors[(w + EARLY) / V].at[(w + EARLY) % V]}; });
  }
}
