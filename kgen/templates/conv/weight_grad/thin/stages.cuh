#pragma once
// Brings 16-bit tiles into shared memory, STAGES - 1 rounds before they are multiplied. Needs sides.cuh and STAGES.

// Copies a unit in parts of GRAIN elements, each aligned to its size. It starts at index `first` of an axis of `size`
// elements, and is zero outside the axis.
template <int GRAIN> DEVICE void copy_unit(uint4* to, const T* from, int first, int size) {
#pragma unroll
  for (int i = 0; i < UNIT; i += GRAIN) copy_async_sharing_line<2 * GRAIN>((T*)to + i, from + i, (u32)(first + i) < (u32)size);
}

// Calls fetch(stage) and multiply(stage) once for each round, in order, while there is `more()` to multiply. The last few calls
// of `fetch` are past the end. Afterwards shared memory is free. The whole block calls this.
template <class Fetch, class Multiply, class More> DEVICE void run_stages(Fetch fetch, Multiply multiply, More more) {
#pragma unroll 1
  for (int stage = 0, filled = 0; more();) {
    copy_wait<STAGES - 2>();
    __syncthreads();
    fetch(stage);
    copy_commit();
    stage = stage == STAGES - 1 ? 0 : stage + 1;
    if (filled == STAGES - 1) multiply(stage);
    else ++filled;
  }
  copy_wait<0>();
  __syncthreads();
}

// Adds each column of an operand to `sums`, by multiplying it with ones. The first two of lane i are columns i % 4 * 2 and the next.
DEVICE void add_columns(float (&sums)[4], u32 b0, u32 b1) {
  constexpr u32 ONES = is_same<T, f16> ? 0x3C003C00 : 0x3F803F80;
  const u32 ones[4] = {ONES, ONES, ONES, ONES};
  mma<T>(sums, ones, b0, b1);
}
