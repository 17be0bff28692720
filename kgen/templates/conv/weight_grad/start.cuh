#pragma once
#include "lib/overlap.cuh"
// How a weight gradient starts, perhaps while the launch before it still runs. Needs sides.cuh.

DEVICE i64 input_bytes(const Tensors& io, const Sizes& n) { return side_of<true>(io, n).bytes() + side_of<false>(io, n).bytes(); }

// Asks L2 for this block's share of a small tensor. That is harmless even if the tensor is still being written.
template <class Source> DEVICE void prefetch_share(const Source& side) {
#if __CUDA_ARCH__ >= 900
  const u32 units = side.bytes() / 16, share = units / gridDim.x + 1, first = blockIdx.x * share + 1;
  const uint4* start = (const uint4*)(side.data - misalignment<16>(side.data));
  if (first < units) bulk_prefetch(start + first, 16 * min(share, units - first));
#endif
}

// Comes before any read of global memory. Right after the input gradient, x and dy are known to be complete, so the kernel
// runs beside that one, and waits for it only in `Destination`.
DEVICE void await_inputs(const Tensors& io, const Sizes& n) {
  if (threadIdx.x == 0 && input_bytes(io, n) <= PREFETCHED_BYTES) prefetch_share(side_of<true>(io, n)), prefetch_share(side_of<false>(io, n));
  if (n.starts_early) forget_cached_loads(io.x);  // as the wait would
  else await_previous_launch();
  release_next_launch();
}
