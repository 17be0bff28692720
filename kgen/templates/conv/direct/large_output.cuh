#pragma once
#include "conv/direct/large_input.cuh"
// How the sums of a large filter leave. They replace their channel's input in shared memory, and are stored from there.

DEVICE Staged* output_at(int channel, int row, int column) {
  return (Staged*)room_of(channel) + (row % REPEATS * 16 + row / REPEATS) * OUT_PITCH + column;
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
        for (int c = 0; c < VECTOR; ++c) vector.words[c / PER_WORD] |= read_bits(from + c * (ROOM_BYTES / (int)sizeof(Y))) << c % PER_WORD * 16;
        vector.write_if(real[i], own_to);
      }
    }
  }
}
