#pragma once
// The sums of direct_gather for any filter and stride. Here a column is one output, also in a transposed convolution,
// where n.span is a multiple of the stride, so that a thread's columns meet the same taps.

// Adds one row of the filters. `group` is the start of the input row, in the group's first channel.
DEVICE void accumulate(Sums& sums, const Tensors& io, const Sizes& n, const Place& group, const T* filters, int column, int slice,
                       int slices) {
  const X* rows = io.x + input_offset(n, group.item, group.channel, group.t);
  int first_tap = 0, starts[COLUMNS];
  if constexpr (TRANSPOSED) {
    // Solves first_tap * DILATION = column + PADDING, modulo STRIDE.
    constexpr int COMMON = STRIDE / TAP_PERIOD;
    const int reach = column + PADDING;
    first_tap = (int)((u64)(reach / COMMON % TAP_PERIOD) * TAP_INVERSE % TAP_PERIOD);
    if (reach % COMMON || first_tap >= KERNEL_SIZE) return;
#pragma unroll
    for (int j = 0; j < COLUMNS; ++j)
      starts[j] = (int)((reach - first_tap * DILATION) / STRIDE + (u32)j * ((int)n.span / STRIDE));
  } else {
#pragma unroll
    for (int j = 0; j < COLUMNS; ++j) starts[j] = min(column + j * n.span, out_width(n) - 1) * STRIDE - PADDING;
  }
  const int taps = (KERNEL_SIZE - 1 - first_tap) / TAP_PERIOD + 1;
  constexpr int FILTER_PIECES = PIECES / GROUP_IN;
#pragma unroll 1
  for (int piece = slice; piece < PIECES; piece += slices) {
    const int in = piece / FILTER_PIECES, begin = piece % FILTER_PIECES * PIECE_TAPS, end = min(begin + PIECE_TAPS, taps);
    const InputRow channel = InputRow::at(io, {group.item, group.channel + in, group.t});
    const X* row = rows + in * channel_pitch(n);
    const T* filter = filters + in * filter_in_pitch(n) + first_tap * TAP_PITCH;
    const X* inputs[COLUMNS];
    const T* weights[CHANNELS];
#pragma unroll
    for (int j = 0; j < COLUMNS; ++j) inputs[j] = opaque(row + (starts[j] + begin * TAP_REACH) * position_pitch(n));
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) weights[c] = opaque(filter + c * filter_out_pitch(n) + begin * TAP_PERIOD * TAP_PITCH);
#pragma unroll 4
    for (int tap = 0; tap < end - begin; ++tap) {
      float values[COLUMNS];
#pragma unroll
      for (int j = 0; j < COLUMNS; ++j)
        values[j] = to_float(channel.read(io, n, inputs[j], starts[j] + begin * TAP_REACH, tap * TAP_REACH));
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c) {
        const float weight = to_float(load(weights[c] + tap * TAP_PERIOD * TAP_PITCH));
#pragma unroll
        for (int j = 0; j < COLUMNS; ++j) sums[c][j][0] = fmaf(weight, values[j], sums[c][j][0]);
      }
    }
  }
}
