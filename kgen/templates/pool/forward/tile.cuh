#pragma once
#include "pool/forward/positions.cuh"
// A block's tile of outputs, and the input under it.

// The input positions under `count` outputs from `o` on, or all of them.
template <class A> DEVICE Range input_range(int o, int count, int size, bool whole = false) {
  if (!A::present || whole) return {0, A::size(size)};
  const int first = max(A::start(o), 0);
  return {first, min(A::start(o + count - 1) + A::window, size) - first};
}

struct Tile {
  i64 first_item;
  int items;
  Position corner, count;
};

// Tiles are numbered in the order of memory.
DEVICE Tile tile_of(int number, const Sizes& n) {
  const Position size = {n.patches_d * PATCH_D, n.patches_h * PATCH_H, n.patches_w * PATCH_W};
  const int w = take_digit(number, n.tiles_w) * size.w;
  const int h = Height::present ? take_digit(number, n.tiles_h) * size.h : 0;
  const int d = Depth::present ? take_digit(number, n.tiles_d) * size.d : 0;
  const i64 first_item = (i64)number * n.tile_items;
  const Position count = {Depth::size(min(size.d, n.out_depth - d)), Height::size(min(size.h, n.out_height - h)), min(size.w, n.out_width - w)};
  return {first_item, (int)min((i64)n.tile_items, n.items - first_item), {d, h, w}, count};
}
