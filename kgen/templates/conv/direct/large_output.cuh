#pragma once
#include "conv/direct/large_input.cuh"
// How the sums of a large filter leave. They replace their channel's input in shared memory, and are stored from there.

DEVICE int output_offset(u32 row, int column) { return (row % REPEATS * 16 + row / REPEATS) * OUT_PITCH + column; }
DEVICE Staged* output_at(int own, int row, int column) { return (Staged*)room_of(own) + output_offset(row, column); }

// Runs the epilogue, and stores the block's outputs. A thread takes COLUMNS neighbouring columns of VECTOR channels at a
// time. Those that are neighbours in the results are aligned vectors there.
template <int VECTOR, int COLUMNS> DEVICE void store_tiles(const Tensors& io, const Sizes& n, const Corner& corner) {
  using Own = Share<VECTOR, OUT_CHANNELS_LAST>;
  constexpr int COUNT = OUT_CHANNELS_LAST ? VECTOR : COLUMNS, RUNS = VECTOR * COLUMNS / COUNT, PER_ROW = OUT_COLUMNS / COLUMNS;
  constexpr int BATCH = VECTOR * COLUMNS > 8 ? 1 : VECTOR * COLUMNS > 2 ? 2 : 4;  // places whose operands are in flight at once
  const Own own;
  const int channel = corner.channel + own.channel;
  if (channel >= GROUPS) return;
  Epilogue epilogues[VECTOR];
#pragma unroll
  for (int c = 0; c < VECTOR; ++c) epilogues[c] = Epilogue::for_row(io, corner.item, channel + c);
  const int start = corner.row * n.out_width + corner.column;
  const u32 end = min(n.out_height - corner.row, OUT_ROWS) * PER_ROW, columns = n.out_width - corner.column;
  Y* to = opaque(first_result_at(io, n, {corner.item, channel, start}));
  const Staged* tile = opaque_shared(output_at(own.channel, 0, 0));
#pragma unroll 1
  for (u32 first = own.member; first < end; first += BATCH * Own::TEAM) {
    OutputRun<COUNT, !OUT_CHANNELS_LAST> runs[BATCH][RUNS];
    Run<Staged, COLUMNS> staged[BATCH][VECTOR];
    bool real[BATCH][RUNS];
    int offsets[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 place = min(first + i * Own::TEAM, end - 1), row = place / PER_ROW, column = place % PER_ROW * COLUMNS;
      offsets[i] = row * n.out_width + column;
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        real[i][run] = first + i * Own::TEAM < end && column + run < columns;
        runs[i][run] = OutputRun<COUNT, !OUT_CHANNELS_LAST>::at(io, n, {corner.item, channel, start + (real[i][run] ? offsets[i] + run : 0)});
      }
#pragma unroll
      for (int c = 0; c < VECTOR; ++c) staged[i][c] = Run<Staged, COLUMNS>::read(tile + output_offset(row, column) + c * (ROOM_BYTES / (int)sizeof(Staged)));
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        Y* own_to = to + (i64)offsets[i] * (OUT_CHANNELS_LAST ? OUT_CHANNELS : 1) + run * OUT_CHANNELS;
        if constexpr (sizeof(Staged) == 4) {
          const auto sums = each<COUNT>([&](int k) { return OUT_CHANNELS_LAST ? staged[i][k].value(run) : staged[i][0].value(k); });
          store_vectors_if<COUNT, OUT_CHANNELS_LAST>(real[i][run], io, own_to, sums.at, epilogues, runs[i][run].operands);
        } else if constexpr (!OUT_CHANNELS_LAST) {
          staged[i][0].write_if(real[i][run], (Staged*)own_to);
        } else {
          Run<Y, COUNT> vector;
#pragma unroll
          for (int c = 0; c < VECTOR; c += 2)
            vector.words[c / 2] = __byte_perm(staged[i][c].words[0], staged[i][(c + 1) % VECTOR].words[0], run ? 0x7632 : 0x5410);
          vector.write_if(real[i][run], own_to);
        }
      }
  }
}

// The same, with the widest vectors that the results allow.
DEVICE void store_outputs(const Tensors& io, const Sizes& n, const Corner& corner) {
  if constexpr (OUT_CHANNELS_LAST) {
    constexpr int VECTOR = GROUPS % CHANNEL_VECTOR ? 1 : CHANNEL_VECTOR, COLUMNS = 4 / sizeof(Staged);
    if (VECTOR > 1 && results_are_aligned<VECTOR>(io)) store_tiles<VECTOR, COLUMNS>(io, n, corner);
    else store_tiles<1, COLUMNS>(io, n, corner);
  } else {
    constexpr int WIDE = PER_VECTOR<T>, NARROW = WIDE / 2;
    if (n.out_width % WIDE == 0 && results_are_aligned<WIDE>(io)) store_tiles<1, WIDE>(io, n, corner);
    else if (n.out_width % NARROW == 0 && results_are_aligned<NARROW>(io)) store_tiles<1, NARROW>(io, n, corner);
    else store_tiles<1, 1>(io, n, corner);
  }
}
