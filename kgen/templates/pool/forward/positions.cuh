#pragma once
#include "pool/planes.cuh"
#include "pool/forward/window.cuh"
// The input under an output, where windows are fixed.

DEVICE Position window_corner(const Position& o) { return {Depth::start(o.d), Height::start(o.h), Width::start(o.w)}; }

// Whether position p after the start of output `o` is in the input. Most of a real output's own window always is.
template <class A> DEVICE bool inside(int o, int p, int size) {
  constexpr int SURE = A::window - A::padding - (CEIL_MODE ? A::stride - 1 : 0);
  return (p >= A::padding || p >= -A::start(o)) & (p < SURE || p < size - A::start(o));
}
