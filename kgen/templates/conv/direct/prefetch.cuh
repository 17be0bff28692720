#pragma once
#include "conv/direct/taps.cuh"
// Blocks that start together also load together, and memory then idles while they all compute. So each block asks L2 for
// the input of the block that will take its place. Blocks go through the input in order, so that is about an equal slice.

DEVICE void prefetch_slice(const X* x, const Sizes& n, i64 block) {
  const u8* from = (const u8*)x + (16 - (u64)x % 16) % 16 + block * n.slice_bytes;
  const i64 bytes = min((i64)n.slice_bytes, (i64)((const u8*)x + n.x_bytes - from)) & ~15ll;
  if (block >= 0 && bytes > 0) bulk_prefetch(from, bytes);
}

// With OWN_TOO, the first blocks also ask for their own input, which helps if they load it a row at a time.
template <bool OWN_TOO> DEVICE void prefetch_next_wave(const X* x, const Sizes& n) {
  if (threadIdx.x > 0) return;
  if (OWN_TOO && blockIdx.x < n.wave_blocks) prefetch_slice(x, n, block_number());
  prefetch_slice(x, n, (i64)block_number() + (BACKWARDS ? -n.wave_blocks : n.wave_blocks));
}
