#pragma once
#include "pool/fusion.cuh"
// Stores the input gradient of any pool.

template <int V> struct Writer : Fused<Epilogue, V> {
  DEVICE Writer(const Tensors& io, const Sizes& n, i64 item, int channel) : Fused<Epilogue, V>(io, n, item, channel, input_volume(n)) {}
};

// Stores a run of sums at `address` in dx, through the epilogue if there is one.
template <int N, int V>
DEVICE void store_sums(const Writer<V>& to, Y* address, const float* sums, const EpilogueOperands<N>& operands) {
  if constexpr (HAS_EPILOGUE) store_fused(to, address - to.io.dx, sums, operands);
  else if constexpr (N == 1) *address = from_float<Y>(*sums);
  else Run<Y, N>::rounded(sums).write_if(true, address);  // the compiler may split a plain store into words
}
