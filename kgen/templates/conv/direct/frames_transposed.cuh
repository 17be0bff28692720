#pragma once
// A transposed convolution for direct_frames, for one output channel. Rows of A are phases of the filter, and rows of B
// are columns, both counted before the padding is cropped. A step is CHUNK input channels for one tap of each phase.
// Past the last channel, both hold zeros.
constexpr int CHUNKS = (GROUP_IN + CHUNK - 1) / CHUNK, STEPS = (KERNEL_SIZE + STRIDE - 1) / STRIDE * CHUNKS;

struct Tile {
  int item, group, out_channel, first_phase, first_column;
  int row, column;  // of this thread's loads
  const X* rows;
  const T* filters;

  DEVICE Tile(const X* x, const T* w, const Sizes& n) {
    const auto digits = digits_of(block_number(), 0, (STRIDE + A_ROWS - 1) / A_ROWS, GROUP_OUT, n.tiles, GROUPS);
    group = digits.at[3];
    first_phase = digits.at[0] * A_ROWS, first_column = digits.at[2] * B_ROWS + PADDING / STRIDE;
    out_channel = group * GROUP_OUT + digits.at[1], item = digits.at[4];
    row = threadIdx.x % LOAD_ROWS, column = threadIdx.x / LOAD_ROWS;
    rows = x + input_offset(n, item, group * GROUP_IN, first_column + row);
    filters = filter_of(w, n, group, 0, digits.at[1]) + first_phase + row;
  }

  // Calls `input(i, address, position, real)` or `weight(i, address, real)` for each of this thread's loads.
  template <class Input, class Weight> DEVICE void for_each_load(const Sizes& n, int step, Input input, Weight weight) const {
    const int back = step / CHUNKS, in = step % CHUNKS * CHUNK + column;
    const bool real = GROUP_IN % CHUNK == 0 || in < GROUP_IN;
    const T* from = opaque(filters + in * n.w_pitch + back * STRIDE);
    const int left = real ? KERNEL_SIZE - back * STRIDE - first_phase - row : 0;
#pragma unroll
    for (int i = 0; i < A_LOADS; ++i) weight(i, from + i * LOAD_ROWS, i * LOAD_ROWS < left);
    const X* inputs = opaque(rows + in * channel_pitch(n) - back * position_pitch(n));
#pragma unroll
    for (int i = 0; i < B_LOADS; ++i) {
      const int t = first_column + row - back + i * LOAD_ROWS;
      input(A_LOADS + i, inputs + i * LOAD_ROWS * position_pitch(n), t, real && is_real(n, t));
    }
  }

  DEVICE int input_channel(int step) const { return group * GROUP_IN + min(step % CHUNKS * CHUNK + column, GROUP_IN - 1); }
  DEVICE bool has_b(const Sizes& n, int b) const { return position(-first_phase, b) < n.out_length; }
  // Whether phase `a` has a tap in this step: its inputs are real, so a zero weight would let a NaN through.
  DEVICE bool takes_part(int a, int step) const {
    return KERNEL_SIZE % STRIDE == 0 || step / CHUNKS * STRIDE + first_phase + a < KERNEL_SIZE;
  }
  DEVICE int channel(int) const { return out_channel; }
  DEVICE int position(int a, int b) const { return (first_column + b) * STRIDE + first_phase + a - PADDING; }
  DEVICE bool has_a(int a) const { return STRIDE % A_ROWS == 0 || first_phase + a < STRIDE; }
};
