#pragma once
#include "pool/forward/patch.cuh"
#include "pool/forward/addresses.cuh"
#include "pool/forward/input.cuh"
// Reduces rows straight from global memory, in loads of V elements along the innermost axis.

// Whether sizes and pointers let loads, and channels-last stores, be vectors of VECTOR elements.
DEVICE bool vectors_fit(const Tensors& io, const Sizes& n) {
  return VECTOR > 1 && n.in_vectors && input_misalignment<VECTOR>(io) == 0 && (!CHANNELS_LAST || results_aligned(io));
}

// PATCH_W results from column `o` on: for V channels if channels-last. `row` points to the first window's start,
// which is position `t` of its plane. `load` takes the last three arguments of load_or_pad<V>.
template <int V, class Load> DEVICE auto reduce_global_row(Load load, const X* row, i64 t, bool real, int o, const Sizes& n) {
  const auto read = [&](int w) {
    return partials<PACKED>(load(row + (i64)w * channels(n), t + w, real & inside<Width>(o, w, n.width)));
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
