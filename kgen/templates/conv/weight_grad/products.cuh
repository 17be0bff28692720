#pragma once
// A consumer warp's products. It holds 16 * REPEATS rows of the tile, whose operand comes from registers. The operand of
// the columns is a chunk of the plain side in shared memory: UNITS units of 16 bytes for each column and each of TERMS terms.
// Needs those constants, COLUMNS, PLAIN_TRANSPOSED and, with WGMMA, the wrapper from wgmma.jinja.

using Fragment = u32[4];
using Fragments = Fragment[REPEATS][TERMS];
using Accumulators = float[REPEATS][COLUMNS / 2];

// Where a unit of a column's positions lies. Tensor cores read this 128-byte swizzle without bank conflicts, and copies
// stay fast since each 128 bytes stay together.
DEVICE u32 swizzled_unit(u32 column, u32 unit) { return (unit / 8 * COLUMNS + column) * 8 + (unit ^ column) % 8; }
// If PLAIN_TRANSPOSED, a unit holds eight columns of one position instead.
DEVICE u32 transposed_unit(u32 column, u32 position) { return (column / 64 * (UNITS * UNIT) + position) * 8 + (column / 8 ^ position) % 8; }

template <class Visit> DEVICE void for_each_sum(Visit visit) {
#pragma unroll
  for (int repeat = 0; repeat < REPEATS; ++repeat)
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; ++i) visit(repeat, i);
}

DEVICE void pin(Accumulators& acc) {
  if constexpr (WGMMA) for_each_sum([&](int repeat, int i) { pin_register(acc[repeat][i]); });
}

// Adds term `a_term` of the fragments, times the positions of units `unit` and `unit + 1`.
DEVICE void add_product(Accumulators& acc, const Fragments& a, int a_term, const uint4* plain, u32 unit) {
#if WGMMA
  const u64 b = PLAIN_TRANSPOSED ? transposed_descriptor(plain, 128 * UNITS * UNIT) + 8 * UNIT * unit
                                 : swizzled_descriptor(plain) + (unit / 8 * 8 * COLUMNS + unit % 8);
#pragma unroll
  for (int repeat = 0; repeat < REPEATS; ++repeat) wgmma(acc[repeat], a[repeat][a_term], b, true);
#else
  const int lane = threadIdx.x % 32;
  const uint4* row = plain + swizzled_unit(lane % 8, unit + lane / 8 % 2);
#pragma unroll
  for (int column = 0; column < COLUMNS; column += 16) {
    const int own = column + (column + 8 < COLUMNS ? lane / 16 * 8 : 0);
    u32 b[4];
    load_matrices<PLAIN_TRANSPOSED>(b, PLAIN_TRANSPOSED ? plain + transposed_unit(own, lane % 16) + 8 * UNIT * unit : row + 8 * own);
#pragma unroll
    for (int repeat = 0; repeat < REPEATS; ++repeat) {
      mma<T>(acc[repeat] + column / 2, a[repeat][a_term], b[0], b[1]);
      if (column + 8 < COLUMNS) mma<T>(acc[repeat] + column / 2 + 4, a[repeat][a_term], b[2], b[3]);
    }
  }
#endif
}

// One step of the reduction. With two terms, three TF32 products stand for a float32 one: see lib/tf32.cuh.
DEVICE void add_step(Accumulators& acc, const Fragments& a, const uint4* plain, u32 unit) {
  if constexpr (TERMS == 2) {
    add_product(acc, a, 1, plain, unit);
    add_product(acc, a, 0, plain, UNITS + unit);
  }
  add_product(acc, a, 0, plain, unit);
}

// Calls add_chunk(sums) to add a chunk to `acc`. Tensor cores truncate as they add, so in full float32 each chunk is
// summed apart, and the long sum is kept outside them.
template <class AddChunk> DEVICE void accumulate(Accumulators& acc, AddChunk add_chunk) {
  if constexpr (TERMS == 2) {
    Accumulators part = {};
    add_chunk(part);
    for_each_sum([&](int repeat, int i) { acc[repeat][i] += part[repeat][i]; });
  } else {
    add_chunk(acc);
  }
}
