#pragma once
// How a layer's weights lie in shared memory: for each chunk of the reduction, as [part][unit][tap][row]. A layer's own
// kernel has its layout as a constant, and the kernel that packs many layers gets theirs at run time.

struct WeightLayout {
  int group_in, group_out, kernel_size, row_phases;
  u16 tile_rows, row_pitch;  // of a row tile, and its pitch in units
  u16 row_run;  // rows that neighbouring lanes gather
  u16 units, taps;  // of a chunk
  bool transposed;
  bool paired_rows;  // whether a lane's two rows in each block of 16 are neighbouring channels

  DEVICE int group_rows() const { return group_out * row_phases; }
  DEVICE int group_row_tiles() const { return (group_rows() + tile_rows - 1) / tile_rows; }
  DEVICE int tap_chunks() const { return (kernel_size / row_phases + taps - 1) / taps; }
  DEVICE int chunks() const { return (group_in + units * UNIT - 1) / (units * UNIT) * tap_chunks(); }
  DEVICE int gathered() const { return units * taps * tile_rows; }  // units to gather for one chunk
  DEVICE int part_pitch() const { return units * taps * row_pitch; }
  DEVICE int channel_step(i64 w_pitch) const { return transposed ? (int)w_pitch : kernel_size; }

  DEVICE int chunk_channel(int chunk, int unit) const { return (chunk / tap_chunks() * units + unit) * UNIT; }
  DEVICE int real_channels(int channel) const { return group_in % (units * UNIT) ? group_in - channel : UNIT; }

  // Unit `index` of a row tile's chunks from `first_chunk` on, numbered in nearly the order of the weight tensor. Units
  // from `end` on are skipped.
  DEVICE Source<T> locate(const T* w, i64 w_pitch, int row_tile, int first_chunk, u32 index, u32 end) const {
    const u32 within = index % gathered(), outer = within / (row_run * taps);
    const int runs = tile_rows / row_run, group = row_tile / group_row_tiles();
    const int tap = within / row_run % taps, unit = transposed ? outer / runs : outer % units;
    const int tile_row = (transposed ? outer % runs : outer / units) * row_run + within % row_run;
    const int chunks_on = index / gathered(), chunk = first_chunk + chunks_on;
    const int row = row_tile % group_row_tiles() * tile_rows + tile_row, channel = chunk_channel(chunk, unit);
    const int k = (chunk % tap_chunks() * taps + tap) * row_phases + row % row_phases;
    const i64 offset = transposed ? (group * group_in + channel) * w_pitch + (row / row_phases * kernel_size + k)
                                  : (group * group_out + row) * w_pitch + (channel * kernel_size + k);
    const bool real = index < end && (group_rows() % tile_rows == 0 || row < group_rows()) &&
                      (kernel_size / row_phases % taps == 0 || k < kernel_size);
    const int slot_row = paired_rows ? (tile_row & ~15) + tile_row % 2 * 8 + tile_row % 16 / 2 : tile_row;
    return {w + (real ? offset : 0), real_channels(channel), real,
            index < end ? chunks_on * PARTS * part_pitch() + (unit * taps + tap) * row_pitch + slot_row : -1};
  }
};
