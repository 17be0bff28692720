#pragma once
#include "pool/backward/gradient.cuh"
// The gradient of one thread's tile of the input. A tile is whole strides long, so which tap of which window
// falls on each of its elements is known at compile time. Each window is read once.

// The windows that reach a tile along one axis, numbered from 0.
template <class A, int CELLS> struct Reach : A {
  static constexpr int tile = CELLS * A::stride;
  static constexpr int before = (A::window - 1 - A::padding) / A::stride;  // windows that belong to earlier tiles
  static constexpr int windows = before + (tile - 1 + A::padding) / A::stride + 1;

  // The output that is window `j` of tile `t`. It may not exist.
  static DEVICE int output(int t, int j) { return t * CELLS + (j - before); }
  static DEVICE bool exists(int t, int j, int outputs) { return !A::present || (u32)output(t, j) < (u32)outputs; }
  // The element that a tap of window `j` falls on. It may lie outside the tile.
  static constexpr DEVICE int element(int j, int tap) { return (j - before) * A::stride - A::padding + tap * A::dilation; }
  // The tap of window `j` that falls on element `i`, or -1.
  static constexpr DEVICE int tap(int j, int i) {
    const int distance = i - element(j, 0);
    return distance >= 0 && distance < A::window && distance % A::dilation == 0 ? distance / A::dilation : -1;
  }
  // Whether element `i` of tile `t` is inside the input. Every tile's first element is.
  static DEVICE bool inside(int t, int i, int size) { return i == 0 || i < (size % tile ? size - t * tile : tile); }
};
using AlongD = Reach<Depth, CELLS_D>;
using AlongH = Reach<Height, CELLS_H>;
using AlongW = Reach<Width, CELLS_W>;
constexpr int TILE_D = AlongD::tile, TILE_H = AlongH::tile, TILE_W = AlongW::tile;

// Sums for V channels, indexed [d][h][w][channel].
template <int V> using Tile = float[TILE_D * TILE_H * TILE_W * V];
template <int V> DEVICE int tile_row(int d, int h) { return (d * TILE_H + h) * TILE_W * V; }

// Calls visit(d, h, w) for the start of each run of RUN points of the tile that is inside the input.
template <int RUN, class Visit> DEVICE void for_each_run(Position tile, const Sizes& n, Visit visit) {
#pragma unroll
  for (int d = 0; d < TILE_D; ++d)
#pragma unroll
    for (int h = 0; h < TILE_H; ++h) {
      if (!AlongH::inside(tile.h, h, n.height) || !AlongD::inside(tile.d, d, n.depth)) break;
#pragma unroll
      for (int w = 0; w < TILE_W; w += RUN)
        if (AlongW::inside(tile.w, w, n.width)) visit(d, h, w);
    }
}
