#pragma once
// The inputs and sums of direct_stream for a 2D convolution. It needs `Filter` and the constants of stream.cu.jinja.

// A run of outputs may pass from one row into the next, so each output has its own copy of its window. That is slow to
// load, but the thread then uses it for many output channels.
struct Window {
  float at[VECTOR][KERNEL_AREA];

  // `first.t` is the run's first output. Outputs beyond the plane get the window of the nearest one inside it.
  DEVICE void gather(const Tensors& io, const Sizes& n, const Place& first) {
    const X* plane = io.x + input_offset(n, first.item, first.channel, 0);
    InputRow input = InputRow::at(io, first);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const int t = min(max(first.t + i, 0), n.out_length - 1), out_row = t / n.columns;
      const int start = (t - out_row * n.columns) * STRIDE;
#pragma unroll
      for (int filter_row = 0; filter_row < KERNEL_HEIGHT; ++filter_row) {
        const int row = source_row(out_row * STRIDE_H + filter_row * DILATION_H - TOP_PADDING, n.height);
        input.first.t = row * n.width;
        const X* from = opaque(plane + ((i64)input.first.t + start) * position_pitch(n));
#pragma unroll
        for (int k = 0; k < KERNEL_SIZE; ++k)
          at[i][filter_row * KERNEL_SIZE + k] = to_float(input.read(io, n, from, row < 0 ? BEFORE_ROW : start, tap_offset(k)));
      }
    }
  }
};

DEVICE void sum_run(float (&sums)[VECTOR], const Window (&windows)[GROUP_IN], const Filter<float>& filter, int) {
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) sums[i] = filter.bias;
#pragma unroll
  for (int weight = 0; weight < GROUP_IN * KERNEL_AREA; ++weight)
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const int in = weight / KERNEL_AREA, tap = weight % KERNEL_AREA;
      sums[i] = fmaf(filter.slots[in][tap], windows[in].at[i][tap], sums[i]);
    }
}
