#pragma once
#include "lib/index.cuh"
// Positions in the planes of a pool's input and output. The axes that its RANK lacks come first, with size 1.

struct Position {
  int d, h, w;
};

// Neighbouring positions along one axis.
struct Range {
  int first, count;
};

DEVICE int input_volume(const Sizes& n) { return (RANK >= 3 ? n.depth : 1) * (RANK >= 2 ? n.height : 1) * n.width; }
DEVICE int output_volume(const Sizes& n) { return (RANK >= 3 ? n.out_depth : 1) * (RANK >= 2 ? n.out_height : 1) * n.out_width; }

// The number of a position within its plane. It means nothing for one in the padding.
DEVICE i64 input_number(const Position& p, const Sizes& n) { return ((i64)p.d * n.height + p.h) * n.width + p.w; }
DEVICE int output_number(const Position& o, const Sizes& n) { return (o.d * n.out_height + o.h) * n.out_width + o.w; }

// Takes a position off the low digits of `index`. An axis that the rank lacks costs no division.
template <class Index, class Base> DEVICE Position take_position(Index& index, Base depth, Base height, Base width) {
  const int w = take_digit(index, width);
  const int h = RANK >= 2 ? take_digit(index, height) : 0;
  return {RANK >= 3 ? take_digit(index, depth) : 0, h, w};
}
