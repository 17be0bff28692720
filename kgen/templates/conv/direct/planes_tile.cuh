#pragma once
#include "conv/direct/walk.cuh"
// A block of direct_planes takes a tile of outputs: some planes of one batch item, or the same part of each.

constexpr int RANK = 3;  // of a box: planes, rows and columns
#include "lib/boxes.cuh"

struct Range {
  int first, count;

  // The part of an axis of `size` from `first` up to `end`. If `whole`, it is the whole axis.
  DEVICE static Range inside(i64 first, i64 end, int size, bool whole = false) {
    if (whole) return {0, size};
    const int start = min(max(first, 0ll), (i64)size);
    return {start, (int)min(max(end, 0ll), (i64)size) - start};
  }
  DEVICE bool has(int i) const { return (u32)(i - first) < (u32)count; }
};

struct Tile {
  int item, first_strip, first_band;
  Range channels, rows, columns;           // of the output
  Range in_channels, in_rows, in_columns;  // and of the input under it

  // Tiles are numbered in the order of memory.
  DEVICE explicit Tile(const Sizes& n) {
    const auto digits = digits_of(block_number(), 0, n.tiles_across, n.tiles_down, n.channel_tiles);
    item = digits.at[3], first_strip = digits.at[0] * n.strips, first_band = digits.at[1] * n.bands;
    const int first = digits.at[2] * n.channels;
    channels = {first, min(n.channels, OUT_CHANNELS - first)};
    in_channels = {first_input_of(first), first_input_of(first + channels.count - 1) + GROUP_IN - first_input_of(first)};

    const Strip corner = Strip::at(first_strip, first_band, n.steps);
    const int across = n.strips * RUN, down = n.bands * n.steps;
    const i64 left = corner.input_column(0), top = corner.input_row(0, 0);
    columns = Range::inside(corner.column * OUT_STEP, (corner.column + across) * OUT_STEP, n.out_width);
    rows = Range::inside(corner.top * STEP_OUTPUTS, (corner.top + down) * STEP_OUTPUTS, n.out_height);
    in_columns = Range::inside(left, left + (across - 1) * IN_STEP + COLUMN_SPAN + 1, n.width, n.whole >= 1);
    in_rows = Range::inside(top, top + (down - 1) * STEP_INPUTS + ROW_SPAN + 1, n.height, n.whole == 2);
  }

  DEVICE Box input(const Sizes& n) const {
    const i64 first = input_offset(n, item, in_channels.first, in_rows.first * n.width + in_columns.first);
    return Box{first, in_channels.count, in_rows.count, in_columns.count, {n.x_pitch, n.width}, {n.plane_pitch, n.row_pitch}};
  }
  DEVICE Box output(const Sizes& n) const {
    const i64 first = ((i64)item * OUT_CHANNELS + channels.first) * n.out_length + (rows.first * n.out_width + columns.first);
    return Box{first, channels.count, rows.count, columns.count, {n.out_length, n.out_width}, {n.out_plane_pitch, n.out_row_pitch}};
  }
};
