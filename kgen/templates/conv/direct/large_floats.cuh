#pragma once
#include "conv/direct/floats.cuh"
#include "conv/direct/large_output.cuh"
// The products of direct_large, on the float32 units. A lane takes half a row of each repeat.

constexpr int TABLE_PITCH = (KERNEL_SIZE + 3) / 4 * 4, LANE_COLUMNS = OUT_COLUMNS / 2;

// A warp loads a channel's filter into registers, and writes it later, so that its loads overlap those of the tile.
struct FilterTable {
  static constexpr int TURNS = (KERNEL_AREA + 31) / 32;
  u32 weights[TURNS];

  DEVICE void load(const T* w, const Sizes& n, int channel) {
#pragma unroll
    for (int i = 0; i < TURNS; ++i) {
      const int tap = min(32 * i + (int)threadIdx.x % 32, KERNEL_AREA - 1);
      weights[i] = load_bits(filter_of(w, n, channel, 0, 0) + (TRANSPOSED ? KERNEL_AREA - 1 - tap : tap));
    }
  }

  DEVICE void write(int own) const {
#pragma unroll
    for (int i = 0; i < TURNS; ++i) {
      const u32 tap = 32 * i + threadIdx.x % 32;
      if (tap < KERNEL_AREA) table_of(own)[tap / KERNEL_SIZE * TABLE_PITCH + tap % KERNEL_SIZE] = weights[i];
    }
  }
};

using RowInputs = float[(SKEW + LANE_COLUMNS + (KERNEL_SIZE - 1) * DILATION + 3) / 4 * 4];

// Where a lane starts to read in a row of the tile, and in one of the table.
DEVICE int lane_input_word() { return threadIdx.x % 32 / 16 * LANE_COLUMNS; }
DEVICE int lane_table_entry() { return 0; }

DEVICE void read_row(RowInputs& inputs, const u32* row) { read_floats<4>(inputs, (const float*)row); }

// Lanes have different columns, so none can skip padding.
struct RealEnds {
  DEVICE RealEnds(const Sizes&, const Corner&) {}
};

DEVICE void add_filter_row(float (&sums)[BLOCKS][4], const RowInputs& inputs, const u32* table, const RealEnds&) {
  float weights[TABLE_PITCH];
  read_floats<4>(weights, (const float*)table);
#pragma unroll
  for (int k = 0; k < KERNEL_SIZE; ++k)
#pragma unroll
    for (int j = 0; j < LANE_COLUMNS; ++j) sums[j / 4][j % 4] = fmaf(weights[k], inputs[SKEW + j + k * DILATION], sums[j / 4][j % 4]);
}

// Puts the warp's sums where its inputs were.
DEVICE void stage_sums(const Sums& sums, const Tensors&, const Sizes&, const Corner&, int own) {
  const int lane = threadIdx.x % 32;
  float* first = output_at(own, lane % 16 * REPEATS, lane / 16 * LANE_COLUMNS);
#pragma unroll
  for (int i = 0; i < REPEATS * BLOCKS; ++i) write_floats<4>(first + i / BLOCKS * 16 * OUT_PITCH + i % BLOCKS * 4, sums[i / BLOCKS][i % BLOCKS]);
}
