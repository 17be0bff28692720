#pragma once
#include "lib/common.cuh"
#include "lib/finite.cuh"
// Where a tile hangs over the edge of a plane, the plain side is filled with zeros. For finite values that is exact, but 0 * NaN
// and 0 * infinity are NaN, which would reach taps that never meet the value. Skipping those products takes predicates, which
// are slow. So a kernel first multiplies everything. Only if one of its sums is not finite does it start again, CAREFUL this
// time. The careful loop assumes no alignment, so it can also serve misaligned calls.

template <class Part, int COUNT> DEVICE bool is_finite(const Part (&parts)[COUNT]) {
  bool finite = true;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) finite &= is_finite(parts[i]);
  return finite;
}
