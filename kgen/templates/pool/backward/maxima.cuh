#pragma once
#include "pool/backward/tile.cuh"
// A tile of a max pool's input gradient: each window's gradient goes to the element that won it.

template <int V> using Row = Window<V>[AlongW::windows];

DEVICE bool won(u32 offset, int tap) { return ONE_HOT ? is_tap<TAPS>(offset, tap) : offset == (u32)tap; }

// Adds a row of windows to the elements that won them in one row of the tile, which the taps from `first_tap` on reach.
// An element is `started` once it has a value: that is known at compile time, and saves adding to zero.
template <int V> DEVICE void route_row(const Row<V>& row, int first_tap, float* sums, bool* started) {
#pragma unroll
  for (int j = 0; j < AlongW::windows; ++j)
#pragma unroll
    for (int v = 0; v < V; ++v)
#pragma unroll
      for (int tap = 0; tap < KERNEL_W; ++tap) {
        const int w = AlongW::element(j, tap), i = w * V + v;
        if (w < 0 || w >= TILE_W) continue;
        const float gradient = row[j].gradient[v];
        if (won(row[j].offset[v], first_tap + tap)) sums[i] = started[i] ? sums[i] + gradient : gradient;
        started[i] = true;
      }
}

// Routes row (JD, JH) of windows to each row of the tile from ROW on that it reaches.
template <int V, int JD, int JH, int ROW = 0> DEVICE void route_to_rows(const Row<V>& row, Tile<V>& sums, bool* started) {
  constexpr int TAP_D = AlongD::tap(JD, ROW / TILE_H), TAP_H = AlongH::tap(JH, ROW % TILE_H), AT = ROW * TILE_W * V;
  if constexpr (TAP_D >= 0 && TAP_H >= 0) route_row(row, (TAP_D * KERNEL_H + TAP_H) * KERNEL_W, sums + AT, started + AT);
  if constexpr (ROW + 1 < TILE_D * TILE_H) route_to_rows<V, JD, JH, ROW + 1>(row, sums, started);
}

// Routes the rows of windows from ROW on. As loops, these two would be too large to unroll before most of them fell away.
template <int V, int ROW = 0, class Read> DEVICE void route_rows(Read read, Tile<V>& sums, bool* started) {
  constexpr int JD = ROW / AlongH::windows, JH = ROW % AlongH::windows;
  const auto window = read(JD, JH);
  Row<V> row;
#pragma unroll
  for (int jw = 0; jw < AlongW::windows; ++jw) row[jw] = window(jw, false);
  route_to_rows<V, JD, JH>(row, sums, started);
  if constexpr (ROW + 1 < AlongD::windows * AlongH::windows) route_rows<V, ROW + 1>(read, sums, started);
}

// read(jd, jh)(jw, sure) gives that window of the tile; `sure` says that its column exists.
template <int V, class Read> DEVICE void gather_tile(Read read, Position, const Sizes&, Tile<V>& sums) {
  bool started[TILE_D * TILE_H * TILE_W * V];
#pragma unroll
  for (int i = 0; i < TILE_D * TILE_H * TILE_W * V; ++i) sums[i] = 0, started[i] = false;
  route_rows<V>(read, sums, started);
}
