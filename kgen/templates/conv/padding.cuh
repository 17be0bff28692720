#pragma once
#include "lib/types.cuh"
// Padding is never stored: it is a map of positions.

enum class Pad { zeros, reflect, replicate, circular };

// Where position `t` of a padded row comes from (0 is the first real element), or -1 for a zero.
template <Pad MODE, int BEFORE, int AFTER> DEVICE int padded_position(int t, int length) {
  if ((u32)t < (u32)length) return t;
  if (MODE == Pad::zeros || t < -BEFORE || t >= length + AFTER) return -1;
  if (MODE == Pad::reflect) return t < 0 ? -t : 2 * (length - 1) - t;
  if (MODE == Pad::replicate) return t < 0 ? 0 : length - 1;
  return t < 0 ? t + length : t - length;
}
