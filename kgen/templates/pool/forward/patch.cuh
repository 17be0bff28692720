#pragma once
#include "pool/forward/results.cuh"
// One thread's patch of PATCH_D x PATCH_H x PATCH_W outputs, reduced in registers one axis at a time.

// The results of N neighbouring windows along axis A. read(p) gives that of the position p after the first one's start.
//
// Windows that are CHAINS apart form a chain, in which each starts STEP taps after the last. A chain's taps are cut into
// blocks as long as a window, so that a window is the end of one block and the start of the next: at most three merges an
// output, however wide it is, and nothing is ever subtracted. Unless UNROLL is 0, a loop merges the taps that all of a
// chain's windows share, which then count as one. A tap on this axis is WEIGHT taps of the whole window.
template <class A, int N, int CHAINS, int UNROLL, int WEIGHT, class Read> DEVICE auto slide(Read read) {
  using P = decltype(read(0));
  constexpr int WINDOWS = (N + CHAINS - 1) / CHAINS, STEP = WINDOWS > 1 ? CHAINS * A::stride / A::dilation : 0;
  constexpr int LEAD = (WINDOWS - 1) * STEP, BLOCK = UNROLL ? LEAD + 1 : A::kernel, LENGTH = LEAD + BLOCK;
  Several<P, N> results;
#pragma unroll
  for (int chain = 0; chain < CHAINS; ++chain) {
    const auto tap = [&](int t) { return shifted(read(chain * A::stride + t * A::dilation), t * WEIGHT); };
    const int length = (N - 1 - chain) / CHAINS * STEP + BLOCK;
    P from_start[LENGTH], to_end[LENGTH] = {};
#pragma unroll
    for (int i = 0; i < LENGTH; ++i) {
      if (UNROLL && i == LEAD) {
        clear(to_end[i]);
        to_end[i] = shifted(to_end[i], LEAD * WEIGHT);
#pragma unroll(UNROLL ? UNROLL : 1)
        for (int t = LEAD; t < A::kernel; ++t) to_end[i] = merge(to_end[i], tap(t));
      } else if (i < length) {
        to_end[i] = tap(i < BLOCK ? i : i + A::kernel - BLOCK);
      }
      from_start[i] = i % BLOCK ? merge(from_start[i - 1], to_end[i]) : to_end[i];
    }
    if constexpr (WINDOWS > 1) {
#pragma unroll
      for (int i = LENGTH - 2; i >= 0; --i)
        if ((i + 1) % BLOCK) to_end[i] = merge(to_end[i], to_end[i + 1]);
    }
#pragma unroll
    for (int k = 0; k < WINDOWS; ++k) {
      const int first = k * STEP, last = first + BLOCK - 1;
      if (chain + k * CHAINS >= N) continue;
      const P whole = first % BLOCK           ? merge(to_end[first], from_start[last])
                      : k == 0 && WINDOWS > 1 ? to_end[0]
                                              : from_start[last];
      results.at[chain + k * CHAINS] = shifted(whole, -first * WEIGHT);
    }
  }
  return results;
}

template <class Read> DEVICE auto reduce_row(Read read) { return slide<Width, PATCH_W, CHAINS_W, UNROLL_W, 1>(read); }

// row(d, h) gives reduce_row of that row of the patch's input.
template <class Row> DEVICE auto reduce_patch(Row row) {
  return slide<Depth, PATCH_D, CHAINS_D, UNROLL_D, KERNEL_H * KERNEL_W>([&](int d) {
    return slide<Height, PATCH_H, CHAINS_H, UNROLL_H, KERNEL_W>([&](int h) { return row(d, h); });
  });
}

DEVICE bool row_inside(const Position& o, int d, int h, const Sizes& n) {
  return inside<Depth>(o.d, d, n.depth) & inside<Height>(o.h, h, n.height);
}

// Outputs past the end are finished too: that way, no branch keeps neighbours from sharing their divisors.
template <class P, int COLUMNS>
DEVICE void finish_patch(Several<Several<Several<P, COLUMNS>, PATCH_H>, PATCH_D>& patch, const Position& o, const Sizes& n) {
#pragma unroll
  for (int i = 0; i < PATCH_D * PATCH_H * COLUMNS; ++i) {
    const int d = i / (PATCH_H * COLUMNS), h = i / COLUMNS % PATCH_H, w = i % COLUMNS;
    patch.at[d].at[h].at[w] = finished(patch.at[d].at[h].at[w], {o.d + d, o.h + h, o.w + w}, n);
  }
}

// Calls visit(d, h) for each row of the patch at `o` that lies in the output.
template <class Visit> DEVICE void for_each_row(const Position& o, const Sizes& n, Visit visit) {
#pragma unroll
  for (int d = 0; d < PATCH_D; ++d) {
#pragma unroll
    for (int h = 0; h < PATCH_H; ++h)
      if ((d == 0 || d < n.out_depth - o.d) && (h == 0 || h < n.out_height - o.h)) visit(d, h);
  }
}

// Calls visit(w) for each column of the patch at `o` that lies in the output.
template <int COLUMNS = PATCH_W, class Visit> DEVICE void for_each_column(const Position& o, const Sizes& n, Visit visit) {
#pragma unroll
  for (int w = 0; w < COLUMNS; ++w)
    if (w == 0 || w < n.out_width - o.w) visit(w);
}

// Stores a row of a contiguous patch, output by output. They are `pitch` elements apart.
template <int V, class Index, class P>
DEVICE void store_row(const Writer<V>& to, Index at, Index pitch, const Several<P, PATCH_W>& row, const Position& o, const Sizes& n) {
  // All loads come first, since the compiler cannot move one past a store to shared memory.
  EpilogueOperands<1> operands[PATCH_W] = {};
  if constexpr (Epilogue::OPERANDS > 0)
    for_each_column(o, n, [&](int w) { operands[w] = load_operands<1>(to, at + w * pitch, output_number(o, n) + w); });
  for_each_column(o, n, [&](int w) { store_results(to, at + w * pitch, row.at[w], {o.d, o.h, o.w + w}, n, operands[w]); });
}
