#pragma once
#include "lib/index.cuh"
#include "pool/forward/window.cuh"
// Finding an output from its number, and the input under it.

struct Position {
  int d, h, w;
};

DEVICE int input_volume(const Sizes& n) { return Depth::size(n.depth) * Height::size(n.height) * n.width; }
DEVICE int output_volume(const Sizes& n) { return Depth::size(n.out_depth) * Height::size(n.out_height) * n.out_width; }

// The number of a position within its plane. It means nothing for one in the padding.
DEVICE i64 input_number(const Position& p, const Sizes& n) { return ((i64)p.d * n.height + p.h) * n.width + p.w; }
DEVICE int output_number(const Position& o, const Sizes& n) { return (o.d * n.out_height + o.h) * n.out_width + o.w; }
DEVICE Position window_corner(const Position& o) { return {Depth::start(o.d), Height::start(o.h), Width::start(o.w)}; }

// Whether position p after the start of output `o` is in the input. Most of a real output's own window always is.
template <class A> DEVICE bool inside(int o, int p, int size) {
  constexpr int SURE = A::window - A::padding - (CEIL_MODE ? A::stride - 1 : 0);
  return (p >= A::padding || p >= -A::start(o)) & (p < SURE || p < size - A::start(o));
}
