#pragma once
#include "pool/forward/results.cuh"
// Where inputs and outputs lie in global memory.

DEVICE int channels(const Sizes& n) { return CHANNELS_LAST ? n.channels : 1; }

// p + elements, by way of an integer. Otherwise the compiler folds the sum into each address that follows from it, and
// spends four instructions on every load.
template <class E> DEVICE const E* advanced(const E* p, i64 elements) { return (const E*)((u64)p + elements * sizeof(E)); }

// The element at which the first window of output `o` starts. In the padding, that is not an element of this item.
DEVICE i64 window_start(i64 item, const Position& o, const Sizes& n) {
  const i64 row = (item * Depth::size(n.depth) + Depth::start(o.d)) * Height::size(n.height) + Height::start(o.h);
  return (row * n.width + Width::start(o.w)) * channels(n);
}

// Elements from one position of the output to the next.
DEVICE i64 position_pitch(const Sizes& n) { return CHANNELS_APART ? 1 : channels(n); }

DEVICE i64 output_element(i64 item, int channel, const Position& o, const Sizes& n) {
  const i64 plane = CHANNELS_APART ? item * n.channels : item;
  const i64 row = (plane * Depth::size(n.out_depth) + o.d) * Height::size(n.out_height) + o.h;
  return (row * n.out_width + o.w) * position_pitch(n) + channel * channel_pitch(n);
}
