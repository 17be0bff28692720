#pragma once
// How a layer's weights lie in shared memory: for each chunk of the reduction, as [part][unit][tap][row]. A layer's own
// kernel has its layout as a constant, and the kernel that packs many layers gets theirs at run time.

// The taps that count as further input channels, so that a layer with few channels still fills its units.
enum class Fold : u8 { none, along_rows, all };

// The outputs that a row of the product gives: a channel of its group, and a phase of each axis.
struct ProductRow {
  int channel, phase, phase_h;
  bool real;
};

struct WeightPart {
  i64 offset;
  int channels;
  bool real;
};

// Names that end in `_h` are the vertical twins of those without.
struct WeightLayout {
  int group_in, group_out, kernel_size, row_phases;
  u16 tile_rows, row_pitch;  // of a row tile, and its pitch in units
  u16 units, taps, taps_h;  // of a chunk
  u16 kernel_height, row_phases_h;
  u16 phases_h, tap_step_h;  // each vertical phase has row tiles of its own, and every `tap_step_h`th tap
  Fold fold;
  bool transposed, channels_last, out_channels_last;

  // Rows count through the channels and phases in the order of the output. Contiguous output leaves in pieces of eight
  // rows, which must share their vertical phase.
  DEVICE int line_rows() const { return row_phases_h > 1 && !out_channels_last ? (group_out * row_phases + 7) & ~7 : group_out * row_phases; }
  DEVICE int group_rows() const { return line_rows() * row_phases_h; }
  DEVICE int group_row_tiles() const { return (group_rows() + tile_rows - 1) / tile_rows; }
  DEVICE ProductRow product_row(int row) const {
    const int phase_h = row_phases_h > 1 ? row / line_rows() : 0, rest = row - phase_h * line_rows();
    const bool by_phase = out_channels_last && row_phases > 1;
    const int channel = by_phase ? rest % group_out : rest / row_phases;
    return {channel, by_phase ? rest / group_out : rest % row_phases, phase_h,
            (group_rows() % tile_rows == 0 || row < group_rows()) && (row_phases_h == 1 || channel < group_out)};
  }

  // The channels of the reduction, folded taps included, come in runs that are evenly spaced in the weight tensor. Each
  // run is padded to whole units.
  DEVICE int area() const { return kernel_height * kernel_size; }
  DEVICE int runs() const { return fold == Fold::along_rows && !channels_last ? group_in : 1; }
  DEVICE int run() const { return fold == Fold::none ? group_in : fold == Fold::all ? group_in * area() : (channels_last ? group_in : 1) * kernel_size; }
  DEVICE int padded_run() const { return (run() + UNIT - 1) / UNIT * UNIT; }
  DEVICE int channel_step(i64 w_pitch) const { return transposed ? (int)w_pitch : fold != Fold::none || channels_last ? 1 : area(); }
  DEVICE bool has_whole_vectors(const T* w, i64 w_pitch) const {
    return !transposed && channel_step(w_pitch) == 1 && run() % UNIT == 0 && (misalignment<16>(w) | w_pitch) % UNIT == 0;
  }
  DEVICE int real_channels(int channel) const {
    if (runs() > 1) return channel / padded_run() < runs() ? run() - channel % padded_run() : 0;
    return run() % (units * UNIT) ? run() - channel : UNIT;
  }

  // Chunks count through the taps along a row, then the channels, and then the vertical taps.
  DEVICE int tap_chunks() const { return fold == Fold::none ? (kernel_size / row_phases + taps - 1) / taps : 1; }
  DEVICE int channel_chunks() const { return (runs() * padded_run() + units * UNIT - 1) / (units * UNIT); }
  DEVICE int phase_taps_h(int phase) const {
    if (fold == Fold::all) return 1;
    return phase < tap_step_h ? (kernel_height / row_phases_h - phase + tap_step_h - 1) / tap_step_h : 0;
  }
  DEVICE int tap_chunks_h(int phase = 0) const { return (phase_taps_h(phase) + taps_h - 1) / taps_h; }
  DEVICE int chunks(int phase = 0) const { return tap_chunks() * channel_chunks() * tap_chunks_h(phase); }
  DEVICE int tap_chunk_h(int chunk) const { return tap_chunks_h() > 1 ? chunk / (tap_chunks() * channel_chunks()) : 0; }
  DEVICE int chunk_channel(int chunk, int unit) const {
    return ((chunk / tap_chunks() - tap_chunk_h(chunk) * channel_chunks()) * units + unit) * UNIT;
  }
  DEVICE int chunk_taps() const { return taps_h * taps; }
  DEVICE int part_pitch() const { return units * chunk_taps() * row_pitch; }

  // A unit's offset in the weight tensor is a part for its row plus a part for its channels and tap. With channels-last
  // output, the rows of each block of 16 are dealt so that a lane's two rows are neighbours.
  DEVICE WeightPart row_part(i64 w_pitch, int row_tile, int slot_row) const {
    const int tile_row = out_channels_last ? (slot_row & ~15) + slot_row % 8 * 2 + slot_row % 16 / 8 : slot_row;
    const ProductRow row = product_row(row_tile % group_row_tiles() * tile_rows + tile_row);
    const int in_slice = (row.phase_h * kernel_size + row.phase) * tap_step() + (transposed ? row.channel * (channels_last ? 1 : area()) : 0);
    return {(transposed ? 0 : group_of(row_tile) * group_out + row.channel) * w_pitch + in_slice, UNIT, row.real};
  }
  DEVICE WeightPart depth_part(i64 w_pitch, int row_tile, int chunk, int unit, int tap) const {
    const int channel = chunk_channel(chunk, unit), in_chunk_h = taps_h > 1 ? tap / taps : 0;
    const int phase_h = row_tile / group_row_tiles() % phases_h, tap_h = tap_chunk_h(chunk) * taps_h + in_chunk_h;
    const int k = (chunk % tap_chunks() * taps + tap - in_chunk_h * taps) * row_phases;
    const int of_tap = ((phase_h + tap_h * tap_step_h) * row_phases_h * kernel_size + k) * tap_step();
    const int of_channel = runs() > 1 ? channel / padded_run() * area() + channel % padded_run() : channel * channel_step(0);
    const bool real = (kernel_size / row_phases % taps == 0 || k < kernel_size) &&
                      ((phases_h == 1 && phase_taps_h(0) % taps_h == 0) || tap_h < phase_taps_h(phase_h));
    return {(transposed ? group_of(row_tile) * group_in + channel : 0) * w_pitch + (of_channel + of_tap), real_channels(channel), real};
  }
  DEVICE int group_of(int row_tile) const { return row_tile / group_row_tiles() / phases_h; }
  DEVICE int tap_step() const { return !channels_last ? 1 : transposed ? group_out : group_in; }

  // Of row 0, counted from the start of chunk 0.
  DEVICE int slot(int chunk, int unit, int tap) const { return chunk * PARTS * part_pitch() + (unit * chunk_taps() + tap) * row_pitch; }
};
