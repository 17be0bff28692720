#pragma once
#include "conv/direct/taps.cuh"
#include "conv/direct/vector_store.cuh"
#include "lib/index.cuh"
// How the tiles of direct_groups enter and leave shared memory. Both lie there with their channels innermost.

constexpr int STEP_INPUTS = VerticalTaps::IN_STEP, STEP_OUTPUTS = VerticalTaps::OUT_STEP, PHASES = STEP_OUTPUTS * OUT_STEP;
constexpr int PLACES = ROWS * COLUMNS;  // a place is one step and one column, as Taps counts them

struct Tile {
  int item, step, column;

  DEVICE static Tile at(const Sizes& n, i64 index) {
    const auto digits = digits_of(index, n.all_tiles, n.tiles, n.bands);
    return {digits.at[2], digits.at[1] * ROWS, digits.at[0] * COLUMNS};
  }
  DEVICE int output_row(u32 place, int phase) const { return (step + place / COLUMNS) * STEP_OUTPUTS + phase / OUT_STEP; }
  DEVICE int output_column(u32 place, int phase) const { return (column + place % COLUMNS) * OUT_STEP + phase % OUT_STEP; }
};

// Where an input position starts, in elements. Columns that are a stride apart lie next to each other, since one matrix
// load takes them.
DEVICE constexpr int input_at(u32 row, u32 column) {
  return ((row * IN_STEP + column % IN_STEP) * ((IN_COLUMNS + IN_STEP - 1) / IN_STEP) + column / IN_STEP) * IN_PITCH;
}

// A thread's share of a tile with so many channels: 8 of them, at every TEAM-th position. A few threads may have none.
template <int CHANNELS> struct Share {
  static constexpr int VECTORS = CHANNELS / 8, TEAM = THREADS / VECTORS;
  const u32 channel = threadIdx.x % VECTORS * 8, member = threadIdx.x / VECTORS;
};

// Starts to copy the input under a tile. `channel` is the block's first.
DEVICE void load_tile(T* inputs, const Tensors& io, const Sizes& n, const Tile& tile, int channel) {
  using Own = Share<SETS * SET_IN>;
  const Own own;
  if (own.member >= Own::TEAM) return;
  const T* plane = opaque(io.x + input_offset(n, tile.item, channel + own.channel, 0));
  const int top = tile.step * STEP_INPUTS + VerticalTaps::least_offset(), left = tile.column * IN_STEP + RowTaps::least_offset();
  const auto for_each_position = [&](auto move) {
#pragma unroll 4
    for (u32 i = own.member; i < IN_ROWS * IN_COLUMNS; i += Own::TEAM) {
      const int row = source_row(top + i / IN_COLUMNS, n.height), column = source_position(left + i % IN_COLUMNS, n.width);
      const bool real = (row | column) >= 0;
      move(inputs + input_at(i / IN_COLUMNS, i % IN_COLUMNS) + own.channel, plane + (u32)(real ? row * n.width + column : 0) * n.x_pitch, real);
    }
  };
  if ((misalignment<16>(plane) | n.x_pitch) % 8 == 0) for_each_position([](T* to, const T* from, bool real) { copy_async<16>(to, from, real ? 16 : 0); });
  else for_each_position([](T* to, const T* from, bool real) { Run<T, 8>::load_each(from, 1, 0, real ? 8 : 0).write(to); });
}

// Runs the epilogue on the staged sums, which lie as [phase][place][channel], and stores its results.
template <bool ALIGNED> DEVICE void store_tile(const Staged* sums, const Tensors& io, const Sizes& n, const Tile& tile, int first_channel) {
  using Own = Share<SETS * SET_OUT>;
  const Own own;
  if (own.member >= Own::TEAM) return;
  const int channel = first_channel + own.channel;
  Epilogue epilogues[8];
#pragma unroll
  for (int c = 0; c < 8; ++c) epilogues[c] = Epilogue::for_row(io, tile.item, channel + c);
  Y* plane = opaque(first_result_at(io, n, {tile.item, channel, 0}));
  constexpr int BATCH = ALIGNED ? 2 : 1;  // outputs whose operands are in flight at once
#pragma unroll 1
  for (u32 first = own.member; first < PHASES * PLACES; first += BATCH * Own::TEAM) {
    OutputRun<8, false> runs[BATCH];
    Run<Staged, 8> staged[BATCH];
    bool real[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 index = min(first + i * Own::TEAM, PHASES * PLACES - 1u), phase = index % PHASES, place = index / PHASES;
      const int row = tile.output_row(place, phase), column = tile.output_column(place, phase);
      real[i] = first + i * Own::TEAM == index && row < n.out_height && column < n.out_width;
      runs[i] = OutputRun<8, false>::at(io, n, {tile.item, channel, real[i] ? row * n.out_width + column : 0});
      staged[i] = Run<Staged, 8>::read(sums + (phase * PLACES + place) * OUT_PITCH + own.channel);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      Y* to = plane + (u64)(u32)runs[i].start.t * OUT_CHANNELS;
      const auto values = each<8>([&](int c) { return staged[i].value(c); });
      if constexpr (ALIGNED && !HAS_EPILOGUE) staged[i].write_if(real[i], (Staged*)to);
      else if constexpr (ALIGNED) store_vectors_if<8>(real[i], io, to, values.at, epilogues, runs[i].operands);
      else if (real[i]) runs[i].store(io, n, to, values.at, epilogues);
    }
  }
}
