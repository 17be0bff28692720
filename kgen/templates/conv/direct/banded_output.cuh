#pragma once
#include "conv/direct/banded_input.cuh"
// How the sums of direct_banded leave. They replace their channel's input in shared memory, and are stored from there.

constexpr int OUT_PITCH = 8 * (BLOCKS | 1);  // odd, to spread over the banks

DEVICE Staged* output_at(int channel, int row, int column) {
  return (Staged*)room_of(channel) + (row % REPEATS * 16 + row / REPEATS) * OUT_PITCH + column;
}

// One output, straight from the definition.
DEVICE float plain_sum(const Tensors& io, const Sizes& n, int item, int channel, int out_row, int out_column) {
  const T* filter = filter_of(io.w, n, channel, 0, 0);
  float sum = bias_of(io, channel);
#pragma unroll 1
  for (int filter_row = 0; filter_row < KERNEL_HEIGHT; ++filter_row) {
    const int row = source_row(out_row + VerticalTaps::offset(filter_row), n.height);
    if (row < 0) continue;
    const InputRow input = InputRow::at(io, {item, channel, row * n.width});
    const X* at = io.x + input_offset(n, item, channel, row * n.width) + out_column * position_pitch(n);
#pragma unroll 2
    for (int k = 0; k < KERNEL_SIZE; ++k)
      sum = fmaf(to_float(load(filter + filter_row * KERNEL_SIZE + k)), to_float(input.read(io, n, at, out_column, tap_offset(k))), sum);
  }
  return sum;
}

// An infinity or a NaN times one of the band's zeros is a NaN, in an output whose window may not hold it. So a warp
// sums each output that is not finite again, without those zeros.
DEVICE void redo_outputs_that_are_not_finite(const Tensors& io, const Sizes& n, const Corner& corner, int channel) {
#pragma unroll 1
  for (int i = threadIdx.x % 32; i < OUT_ROWS * OUT_COLUMNS; i += 32) {
    const int row = i / OUT_COLUMNS, column = i % OUT_COLUMNS;
    Staged* sum = output_at(threadIdx.x / 32, row, column);
    if (corner.row + row < n.out_height && corner.column + column < n.out_width && to_float(*sum) * 0.0f != 0.0f)
      *sum = from_float<Staged>(plain_sum(io, n, corner.item, channel, corner.row + row, corner.column + column));
  }
}

// Runs the epilogue, and stores the block's outputs. A VECTOR above 1 is for aligned channels-last results.
template <int VECTOR> DEVICE void store_tiles(const Tensors& io, const Sizes& n, const Corner& corner) {
  using Own = Share<VECTOR, OUT_CHANNELS_LAST>;
  constexpr int BATCH = VECTOR > 1 ? 2 : 4;  // outputs whose operands are in flight at once
  const Own own;
  const int channel = corner.channel + own.channel;
  if (channel >= GROUPS) return;
  Epilogue epilogues[VECTOR];
#pragma unroll
  for (int c = 0; c < VECTOR; ++c) epilogues[c] = Epilogue::for_row(io, corner.item, channel + c);
  const int start = corner.row * n.out_width + corner.column;
  const u32 end = min(n.out_height - corner.row, OUT_ROWS) * OUT_COLUMNS, columns = n.out_width - corner.column;
  Y* to = opaque(first_result_at(io, n, {corner.item, channel, start}));
#pragma unroll 1
  for (u32 first = own.member; first < end; first += BATCH * Own::TEAM) {
    OutputRun<VECTOR, false> runs[BATCH];
    bool real[BATCH];
    int offsets[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 place = first + i * Own::TEAM;
      real[i] = place < end && place % OUT_COLUMNS < columns;
      offsets[i] = real[i] ? place / OUT_COLUMNS * n.out_width + place % OUT_COLUMNS : 0;
      runs[i] = OutputRun<VECTOR, false>::at(io, n, {corner.item, channel, start + offsets[i]});
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 place = min(first + i * Own::TEAM, end - 1);
      const Staged* from = output_at(own.channel, place / OUT_COLUMNS, place % OUT_COLUMNS);
      Y* own_to = to + (i64)offsets[i] * (OUT_CHANNELS_LAST ? OUT_CHANNELS : 1);
      if constexpr (HAS_EPILOGUE) {
        const auto sums = each<VECTOR>([&](int c) { return to_float(from[c * (ROOM_BYTES / (int)sizeof(Staged))]); });
        store_vectors_if<VECTOR>(real[i], io, own_to, sums.at, epilogues, runs[i].operands);
      } else {
        Run<Y, VECTOR> vector = {};
#pragma unroll
        for (int c = 0; c < VECTOR; ++c) vector.words[c / 2] |= read_bits(from + c * (ROOM_BYTES / 2)) << c % 2 * 16;
        vector.write_if(real[i], own_to);
      }
    }
  }
}
