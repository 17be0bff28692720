#pragma once
// Adds up the sums of a block's threads, in a fixed order.

// A butterfly reduction in which each shuffle step halves the number of sums that a lane keeps. Afterwards the lane holds
// the totals of `count` indices from `first` on, or none if `count` is not positive.
template <int HELD, int DISTANCE, int COUNT> DEVICE void exchange_halves(float (&sums)[COUNT], int& first, int& count) {
  if constexpr (DISTANCE > 0) {
    constexpr int KEPT = (HELD + 1) / 2;
    const bool upper = threadIdx.x & DISTANCE;
#pragma unroll
    for (int i = 0; i < KEPT; ++i) {
      const float low = sums[i], high = i + KEPT < HELD ? sums[i + KEPT] : 0.0f;
      sums[i] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, DISTANCE);
    }
    first += upper ? KEPT : 0;
    count = upper ? count - KEPT : min(count, KEPT);
    exchange_halves<KEPT, DISTANCE / 2>(sums, first, count);
  }
}

// A team is LANES neighbouring threads: part of a warp, or whole warps. Calls put(index, total) once for each index, in some
// thread of the team. The whole block calls this.
template <int LANES, int COUNT, class Put> DEVICE void add_over_team(float (&sums)[COUNT], Put put) {
  constexpr int WARP_LANES = LANES < 32 ? LANES : 32, WARPS = LANES / WARP_LANES;
  float* warp_sums = (float*)shared_memory();
  int first = 0, count = COUNT;
  exchange_halves<COUNT, WARP_LANES / 2>(sums, first, count);
#pragma unroll
  for (int i = 0; i < (COUNT + WARP_LANES - 1) / WARP_LANES; ++i) {
    if (i >= count) continue;
    if constexpr (WARPS == 1) put(first + i, sums[i]);
    else warp_sums[threadIdx.x / 32 * COUNT + first + i] = sums[i];
  }
  if constexpr (WARPS > 1) {
    __syncthreads();
    for (int i = threadIdx.x % LANES; i < COUNT; i += LANES) {
      float total = 0.0f;
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) total += warp_sums[(threadIdx.x / LANES * WARPS + warp) * COUNT + i];
      put(i, total);
    }
  }
}

// Shared memory holds WAYS arrays of COUNT partial sums. Calls put(index, total) once for each index. Neighbouring threads get
// neighbouring indices, so that their stores coalesce. The whole block calls this.
template <int WAYS, int COUNT, class Put> DEVICE void add_over_ways(Put put) {
  const float* partial = (const float*)shared_memory();
  __syncthreads();
  for (int i = threadIdx.x; i < COUNT; i += blockDim.x) {
    float total = 0.0f;
#pragma unroll
    for (int way = 0; way < WAYS; ++way) total += partial[way * COUNT + i];
    put(i, total);
  }
}
