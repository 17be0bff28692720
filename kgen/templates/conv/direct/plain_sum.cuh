#pragma once
#include "lib/finite.cuh"
#include "conv/direct/taps.cuh"
// Some kernels fill a product up with zero weights. An infinity or a NaN times one of those is a NaN, in an output whose
// window may not hold it. So they sum each output that is not finite again, from the definition.

// A split sum takes every `slices`-th step of DEPTH input channels, from step `slice` on. It stops at a NaN, which no
// further term can change.
template <int DEPTH = 1>
DEVICE float plain_sum(const Tensors& io, const Sizes& n, int item, int channel, int out_row, int out_column, int slice = 0, int slices = 1) {
  const int group = channel / GROUP_OUT, start = out_column / OUT_STEP * IN_STEP;
  float sum = slice == 0 ? bias_of(io, channel) : 0.0f;
#pragma unroll 1
  for (int i = 0; i < GROUP_IN * KERNEL_HEIGHT && sum == sum; ++i) {
    const int in = i / KERNEL_HEIGHT, filter_row = i % KERNEL_HEIGHT;
    const int row = source_row(out_row / VerticalTaps::OUT_STEP * VerticalTaps::IN_STEP + VerticalTaps::offset(filter_row), n.height);
    if (row < 0 || in / DEPTH % slices != slice || VerticalTaps::phase(filter_row) != out_row % VerticalTaps::OUT_STEP) continue;
    const Place first = {item, group * GROUP_IN + in, row * n.width};
    const InputRow input = InputRow::at(io, first);
    const X* at = io.x + input_offset(n, item, first.channel, first.t) + start * position_pitch(n);
    const T* filter = filter_of(io.w, n, group, in, channel % GROUP_OUT) + filter_row * KERNEL_SIZE * TAP_PITCH;
#pragma unroll 1
    for (int k = 0; k < KERNEL_SIZE && sum == sum; ++k)
      if (tap_phase(k) == out_column % OUT_STEP)
        sum = fmaf(to_float(load(filter + k * TAP_PITCH)), to_float(input.read(io, n, at, start, tap_offset(k))), sum);
  }
  return sum;
}
