#pragma once
#include "pool/forward/positions.cuh"
// Numbers the work of a whole call in the order of memory: by item, depth, height, width and group of channels.

struct PatchPlace {
  i64 item;
  Position patch;
  int group;
};

template <class Index> DEVICE PatchPlace decode_place(Index index, const Sizes& n) {
  const int group = CHANNELS_LAST ? take_digit(index, n.groups) : 0;
  const int w = take_digit(index, n.patches_w);
  const int h = Height::present ? take_digit(index, n.patches_h) : 0;
  const int d = Depth::present ? take_digit(index, n.patches_d) : 0;
  return {index, {d, h, w}, group};
}

DEVICE PatchPlace place_of(i64 index, const Sizes& n) {
  return n.places <= 0x7FFFFFFF ? decode_place((int)index, n) : decode_place(index, n);
}
