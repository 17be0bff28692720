#pragma once
#include "lib/common.cuh"

// The sum over a block of THREADS threads, in a fixed order. It takes the first float of shared memory for each warp.
template <int THREADS> DEVICE float block_sum(float value) {
  float* warp_sums = (float*)shared_memory();
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  float sum = 0.0f;
#pragma unroll
  for (int warp = 0; warp < THREADS / 32; ++warp) sum += warp_sums[warp];
  return sum;
}
