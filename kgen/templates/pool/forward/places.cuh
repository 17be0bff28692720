#pragma once
#include "pool/planes.cuh"
// Numbers the work of a whole call in the order of memory: by item, depth, height, width and group of channels.

struct PatchPlace {
  i64 item;
  Position patch;
  int group;
};

template <class Index> DEVICE PatchPlace decode_place(Index index, const Sizes& n) {
  const int group = CHANNELS_LAST ? take_digit(index, n.groups) : 0;
  const Position patch = take_position(index, n.patches_d, n.patches_h, n.patches_w);
  return {index, patch, group};
}

DEVICE PatchPlace place_of(i64 index, const Sizes& n) {
  return n.places <= 0x7FFFFFFF ? decode_place((int)index, n) : decode_place(index, n);
}
