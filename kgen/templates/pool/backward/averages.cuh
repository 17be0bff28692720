#pragma once
#include "pool/backward/tile.cuh"
// A tile of an average pool's input gradient, summed one axis at a time in N independent lanes.

// sums[i * N + lane] is the sum of shares[j][lane] over the windows j that hold element i.
template <class R, int N> DEVICE void spread_unrolled(const float (&shares)[R::windows][N], float* sums) {
  constexpr int K = R::kernel;
#pragma unroll
  for (int lane = 0; lane < N; ++lane) {
    if constexpr (R::stride == 1 && K > 2) {
      // Element i takes windows i to i + K - 1. Up to K neighbours have a window in common: each adds the run that
      // ends on it to the run that follows it. Nothing is subtracted, so an infinity stays in its own windows.
#pragma unroll
      for (int first = 0; first < R::tile; first += K) {
        const int common = min(first + K, R::tile) - 1;
        float run = -0.0f;  // adding to minus zero takes no instruction
#pragma unroll
        for (int i = common; i >= first; --i) sums[i * N + lane] = run += shares[i][lane];
        run = -0.0f;
#pragma unroll
        for (int j = common + 1; j < common + K; ++j) {
          run += shares[j][lane];
          if (j - K + 1 >= first) sums[(j - K + 1) * N + lane] += run;
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < R::tile; ++i) {
        const int last = (i + R::padding) / R::stride + R::before, tap = i - R::element(last, 0);
        float sum = tap < K ? shares[last][lane] : 0.0f;
#pragma unroll
        for (int back = 1; back * R::stride < K; ++back)
          if (tap + back * R::stride < K) sum += shares[last - back][lane];
        sums[i * N + lane] = sum;
      }
    }
  }
}

// The same for a stride of 1 and a window longer than the tile. A loop sums the windows that hold the whole tile:
// only those that exist, so that it need not test them.
template <class R, int N, int UNROLL, class Share> DEVICE void spread_in_loop(Share share, int t, int outputs, float* sums) {
  float run[N] = {}, next[N];
  const auto extend = [&](int j, bool sure) {
    share(j, sure, next);
#pragma unroll
    for (int lane = 0; lane < N; ++lane) run[lane] += next[lane];
  };
  const int end = min(R::kernel, outputs - R::output(t, 0));
#pragma unroll(UNROLL)
  for (int j = max(R::tile - 1, -R::output(t, 0)); j < end; ++j) extend(j, true);
#pragma unroll
  for (int i = R::tile - 1; i >= 0; --i) {
    if (i < R::tile - 1) extend(i, false);
#pragma unroll
    for (int lane = 0; lane < N; ++lane) sums[i * N + lane] = run[lane];
  }
#pragma unroll
  for (int lane = 0; lane < N; ++lane) run[lane] = -0.0f;
#pragma unroll
  for (int i = 1; i < R::tile; ++i) {
    extend(R::kernel - 1 + i, false);
#pragma unroll
    for (int lane = 0; lane < N; ++lane) sums[i * N + lane] += run[lane];
  }
}

// One axis of tile `t`. inner(j, sure, shares) sums window `j` over the inner axes. UNROLL is 0 where there is no loop.
template <class R, int N, int UNROLL, class Inner> DEVICE void spread(int t, int size, int outputs, float* sums, Inner inner) {
  const auto share = [&](int j, bool sure, float* shares) {
    inner(j, sure, shares);
    const float weight = FIXED_DIVISOR ? 1 : axis_weight<R>(R::output(t, j), size);
#pragma unroll
    for (int lane = 0; lane < N; ++lane) shares[lane] *= weight;
  };
  if constexpr (UNROLL > 0) {
    spread_in_loop<R, N, UNROLL>(share, t, outputs, sums);
  } else {
    float shares[R::windows][N];
#pragma unroll
    for (int j = 0; j < R::windows; ++j) share(j, false, shares[j]);
    spread_unrolled<R, N>(shares, sums);
  }
}

// read(jd, jh)(jw, sure) gives that window of the tile; `sure` says that its column exists.
template <int V, class Read> DEVICE void gather_tile(Read read, Position tile, const Sizes& n, Tile<V>& sums) {
  spread<AlongD, TILE_H * TILE_W * V, UNROLL_D>(tile.d, n.depth, n.out_depth, sums, [&](int jd, bool, float* slice) {
    spread<AlongH, TILE_W * V, UNROLL_H>(tile.h, n.height, n.out_height, slice, [&](int jh, bool, float* row) {
      const auto window = read(jd, jh);
      spread<AlongW, V, UNROLL_W>(tile.w, n.width, n.out_width, row, [&](int jw, bool sure, float* channels) {
        const Window<V> one = window(jw, sure);
#pragma unroll
        for (int v = 0; v < V; ++v) channels[v] = one.gradient[v] * (FIXED_DIVISOR ? FIXED_WEIGHT : 1);
      });
    });
  });
}
