#pragma once
// Addressing of a convolution's input.

// Where position `t` of the padded row comes from (0 is the first real element), or -1 for a zero.
DEVICE int source_position(int t, int length) { return padded_position<PADDING_MODE, PADDING, RIGHT_PADDING>(t, length); }
DEVICE int source_row(int row, int height) { return padded_position<PADDING_MODE, TOP_PADDING, BOTTOM_PADDING>(row, height); }

// `t` counts through the whole plane.
DEVICE i64 input_offset(const Sizes& n, int item, int channel, int t) {
  return item * n.x_batch_stride + (CHANNELS_LAST ? t * n.x_pitch + channel : channel * n.x_pitch + t);
}
