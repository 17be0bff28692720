#pragma once
// Which input positions a chunk's window holds. It lies in shared memory as [part][unit][plane][column]. A strided input
// is dealt into PLANES_H by PLANES planes, so that the positions which one tap reads are neighbours.

// SWIZZLED, up to eight units of a position lie together instead, in the order that wgmma's swizzle gives them. Copies need
// that for their full speed.
constexpr int ROW_UNITS = UNITS < 8 ? UNITS : 8;
DEVICE int input_slot(int unit, int position) {
  if constexpr (!SWIZZLED) return unit * X_PITCH + position;
  const u32 in_order = ((u32)unit / ROW_UNITS * X_PITCH + position) * ROW_UNITS + (u32)unit % ROW_UNITS;
  return in_order ^ in_order / 8 % ROW_UNITS;
}

// The position in a row that the window of `column` starts at.
DEVICE int window_start(int column, int chunk) { return column * COLUMN_STRIDE + FIRST_POSITION + chunk % TAP_CHUNKS * CHUNK_SHIFT; }

// How many columns the window has at this pitch. WINDOW leaves room for the widest.
DEVICE int window_columns(const Sizes& n) { return HALO_H ? COLUMN_WARPS * ADVANCE + COLUMNS - ADVANCE + HALO + HALO_H * n.pitch : WINDOW / PLANES; }

// A position of the padded input, counted from the first real element.
struct WindowPoint {
  int item, y, x;
  bool exists;
};
DEVICE WindowPoint window_point(const Sizes& n, const Tile& tile, int chunk, int column, int plane, int plane_h) {
  const Spot spot = spot_of(n, tile.column + column);
  int y = 0;
  if constexpr (IN_LINES)
    y = spot.line * COLUMN_STRIDE_H + FIRST_POSITION_H + weight_layout().tap_chunk_h(chunk) * CHUNK_SHIFT_H + plane_h * POSITION_STEP_H -
        tile.phase_h() * DILATION_H / PHASES_H;
  return {tile.item + spot.items_on, y, window_start(spot.column, chunk) + plane * POSITION_STEP,
          tile.item + spot.items_on < n.batch && spot.in_plane};
}

// Where a position of the padded input comes from, counted through the plane, or -1 for a zero.
DEVICE int plane_position(const Sizes& n, int y, int x) {
  if constexpr (!IN_LINES) return source_position(x, n.length);
  const int row = source_row(y, n.height), in_row = source_position(x, n.width);
  return (row | in_row) < 0 ? -1 : row * n.width + in_row;
}
