#pragma once
// Addressing of a convolution's input.

// Where position `t` of the padded row comes from (0 is the first real element), or -1 for a zero.
DEVICE int source_position(int t, int length) { return padded_position<PADDING_MODE, PADDING, RIGHT_PADDING>(t, length); }

DEVICE i64 input_offset(const Sizes& n, int item, int channel, int t) {
  return item * n.x_batch_stride + (CHANNELS_LAST ? t * n.x_pitch + channel : channel * n.x_pitch + t);
}
