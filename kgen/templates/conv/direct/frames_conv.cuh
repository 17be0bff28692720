#pragma once
// A convolution for direct_frames. Rows of A are frames, the inputs of one column each. Rows of B are filters. A step is
// CHUNK taps of one input channel. Past the last tap, both hold zeros.
constexpr int CHUNKS = (KERNEL_SIZE + CHUNK - 1) / CHUNK, STEPS = GROUP_IN * CHUNKS;

struct Tile {
  int item, group, first_frame, first_out;
  int row, column;  // of this thread's loads
  const X* rows;
  const T* filters;

  DEVICE Tile(const X* x, const T* w, const Sizes& n) {
    const auto digits = digits_of(block_number(), 0, (GROUP_OUT + B_ROWS - 1) / B_ROWS, n.tiles, GROUPS);
    first_out = digits.at[0] * B_ROWS, first_frame = digits.at[1] * A_ROWS, group = digits.at[2], item = digits.at[3];
    row = threadIdx.x / CHUNK, column = threadIdx.x % CHUNK;
    rows = x + input_offset(n, item, group * GROUP_IN, 0);
    filters = filter_of(w, n, group, 0, first_out + row);
  }

  // Calls `input(i, address, position, real)` or `weight(i, address, real)` for each of this thread's loads.
  template <class Input, class Weight> DEVICE void for_each_load(const Sizes& n, int step, Input input, Weight weight) const {
    const int in = step / CHUNKS, k = step % CHUNKS * CHUNK + column, first = (first_frame + row) * STRIDE - PADDING + k * DILATION;
    const bool real = KERNEL_SIZE % CHUNK == 0 || k < KERNEL_SIZE;
    const X* inputs = opaque(rows + in * channel_pitch(n) + first * position_pitch(n));
#pragma unroll
    for (int i = 0; i < A_LOADS; ++i) {
      const int offset = i * LOAD_ROWS * STRIDE;
      input(i, padded_address(inputs, n, first, offset), first + offset, real && is_real(n, first + offset));
    }
    const T* from = opaque(filters + in * filter_in_pitch(n) + k);
    const int left = real ? GROUP_OUT - first_out - row : 0;
#pragma unroll
    for (int i = 0; i < B_LOADS; ++i, from = opaque(from + LOAD_ROWS * n.w_pitch)) weight(A_LOADS + i, from, i * LOAD_ROWS < left);
  }

  DEVICE int input_channel(int step) const { return group * GROUP_IN + step / CHUNKS; }
  DEVICE bool has_b(const Sizes&, int b) const { return first_out + b < GROUP_OUT; }
  DEVICE bool takes_part(int, int) const { return true; }
  DEVICE int channel(int b) const { return group * GROUP_OUT + first_out + b; }
  DEVICE int position(int a, int) const { return first_frame + a; }
  DEVICE bool has_a(int) const { return true; }
};
