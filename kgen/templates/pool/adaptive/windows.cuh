#pragma once
#include "pool/planes.cuh"
// Where the windows of an adaptive pool lie. They follow from the sizes of the input and the output, at run time.

using Offset = i64;  // a max pool saves PyTorch's indices: each winner's position in its plane

// Maps an axis of `from` positions onto one of `to`. The ratio to / from is `whole` plus `fraction` / 2^63, rounded up.
// That is exact for every size, and needs no division.
struct Scale {
  int from, to, whole;
  i64 fraction;

  // i * to / from, rounded down.
  DEVICE int floor_of(int i) const {
    const u32 twice = 2u * i;
    return i * whole + (int)(((u64)twice * (u32)(fraction >> 32) + __umulhi(twice, (u32)fraction)) >> 32);
  }
  // The positions that those from `first` to `last` overlap.
  DEVICE Range covered(int first, int last) const {
    const int start = floor_of(first);
    return {start, to - floor_of(from - 1 - last) - start};
  }
};

// The window of an output along one axis.
DEVICE Range window_slices(int d, const Sizes& n) { return RANK < 3 ? Range{0, 1} : Scale{n.out_depth, n.depth, n.whole_d, n.fraction_d}.covered(d, d); }
DEVICE Range window_rows(int h, const Sizes& n) { return RANK < 2 ? Range{0, 1} : Scale{n.out_height, n.height, n.whole_h, n.fraction_h}.covered(h, h); }
DEVICE Range window_columns(int w, const Sizes& n) { return Scale{n.out_width, n.width, n.whole_w, n.fraction_w}.covered(w, w); }

struct Window {
  int corner;  // the number of its first position in the plane
  int slices, rows, columns;

  DEVICE int taps() const { return slices * rows * columns; }
};

DEVICE Window window_of(const Position& o, const Sizes& n) {
  const Range slices = window_slices(o.d, n), rows = window_rows(o.h, n), columns = window_columns(o.w, n);
  return {(slices.first * n.height + rows.first) * n.width + columns.first, slices.count, rows.count, columns.count};
}

// The same window, with rows that follow one another in memory joined into one.
DEVICE Window joined(const Window& window, const Sizes& n) {
  if (RANK < 2 || n.out_width > 1) return window;
  if (RANK < 3 || n.out_height > 1) return {window.corner, window.slices, 1, window.rows * window.columns};
  return {window.corner, 1, 1, window.taps()};
}
