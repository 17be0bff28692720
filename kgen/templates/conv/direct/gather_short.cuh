#pragma once
// The sums of direct_gather for short filters: every tap is unrolled, and a thread has all the phases of its columns.

// Adds COUNT input channels, from `first` on. Weights come VECTOR at a time.
template <int COUNT, int VECTOR>
DEVICE void add_channels(Sums& sums, const Tensors& io, const Sizes& n, const Place& first, const X* rows, const T* filters,
                         const int (&starts)[COLUMNS]) {
  InputRow channels[COUNT];
#pragma unroll
  for (int in = 0; in < COUNT; ++in) channels[in] = InputRow::at(io, {first.item, first.channel + in, first.t});
  T inputs[COUNT][COLUMNS][KERNEL_SIZE];  // taps that read the same input share its load
#pragma unroll
  for (int j = 0; j < COLUMNS; ++j) {
    const X* at = rows + starts[j] * position_pitch(n);
#pragma unroll
    for (int in = 0; in < COUNT; ++in, at += channel_pitch(n)) {
      if (in == 0 || !CHANNELS_LAST) at = opaque(at);
#pragma unroll
      for (int k = 0; k < KERNEL_SIZE; ++k)
        inputs[in][j][k] = k > 0 && tap_offset(k) == tap_offset(k - 1) ? inputs[in][j][k - 1]
                                                                       : channels[in].read(io, n, at, starts[j], tap_offset(k));
    }
  }

  // The weights are RUNS runs of RUN. Those of a run are neighbours in memory wherever VECTOR is above 1.
  constexpr int RUNS = TRANSPOSED ? COUNT : CHANNELS, RUN = (TRANSPOSED ? CHANNELS : COUNT) * KERNEL_SIZE;
#pragma unroll
  for (int run = 0; run < RUNS; ++run, filters = opaque(filters + n.w_pitch))
#pragma unroll
    for (int at = 0; at < RUN; at += VECTOR) {
      const Vec<T, VECTOR> weights = load((const Vec<T, VECTOR>*)(filters + (i64)(at / KERNEL_SIZE) * SECOND_AXIS_PITCH + at % KERNEL_SIZE * TAP_PITCH));
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        const int filter = (at + i) / KERNEL_SIZE, k = (at + i) % KERNEL_SIZE;
        const int in = TRANSPOSED ? run : filter, c = TRANSPOSED ? filter : run;
#pragma unroll
        for (int j = 0; j < COLUMNS; ++j)
          sums[c][j][tap_phase(k)] = fmaf(to_float(weights.at[i]), to_float(inputs[in][j][k]), sums[c][j][tap_phase(k)]);
      }
    }
}

// Adds one row of the filters. `group` is the start of the input row, in the group's first channel.
DEVICE void accumulate(Sums& sums, const Tensors& io, const Sizes& n, const Place& group, const T* filters, int column, int slice,
                       int slices) {
  const X* rows = io.x + input_offset(n, group.item, group.channel, group.t);
  int starts[COLUMNS];
#pragma unroll
  for (int j = 0; j < COLUMNS; ++j) starts[j] = min(column + j * n.span, (out_width(n) - 1) / PHASES) * IN_STEP;
  if (UNROLLS_ROWS && group.t < 0) {
#pragma unroll
    for (int j = 0; j < COLUMNS; ++j) starts[j] = BEFORE_ROW;
  }
  const auto channel_at = [&](int in) { return Place{group.item, group.channel + in, group.t}; };
  const auto rows_at = [&](int in) { return rows + in * channel_pitch(n); };
  const auto filters_at = [&](int in) { return opaque(filters + in * filter_in_pitch(n)); };
  if (misalignment<WEIGHT_VECTOR * sizeof(T)>(filters) == 0 && n.w_pitch % WEIGHT_VECTOR == 0) {
#pragma unroll 1
    for (int piece = slice; piece < PIECES; piece += slices)
      add_channels<DEPTH, WEIGHT_VECTOR>(sums, io, n, channel_at(piece * DEPTH), rows_at(piece * DEPTH), filters_at(piece * DEPTH), starts);
  } else {
#pragma unroll 1
    for (int piece = slice; piece < PIECES; piece += slices)
#pragma unroll 1
      for (int in = piece * DEPTH; in < (piece + 1) * DEPTH; ++in)
        add_channels<1, 1>(sums, io, n, channel_at(in), rows_at(in), filters_at(in), starts);
  }
}
