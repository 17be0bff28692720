#pragma once
#include "conv/direct/large_output.cuh"
#include "conv/direct/plain_sum.cuh"
// The products of direct_banded. One row of a filter acts on a row of inputs as a banded Toeplitz matrix, so a tile of
// outputs is a sum of matrix products, one for each row of the filter.

// A filter's table has a row of TABLE_PITCH entries for each of its rows, after MARGIN zeros. Entry j of a row holds
// the weights at distances j and j + 1 from the left of the tile, or zeros where there is no tap.
constexpr int MARGIN = 7, TABLE_PITCH = 8 * BAND, TABLE_ENTRIES = KERNEL_HEIGHT * TABLE_PITCH + MARGIN;

// A warp loads a channel's table into registers, and writes it later, so that its loads overlap those of the tile.
struct FilterTable {
  static constexpr int TURNS = (TABLE_ENTRIES + 31) / 32;
  u32 weights[TURNS + 1];

  DEVICE void load(const T* w, const Sizes& n, int channel) {
    const T* filter = filter_of(w, n, channel, 0, 0);
#pragma unroll
    for (int i = 0; i < TURNS; ++i) {
      const u32 entry = 32 * i + threadIdx.x % 32 - MARGIN, row = entry / TABLE_PITCH, distance = entry % TABLE_PITCH - SKEW;
      const int tap = row * KERNEL_SIZE + distance / DILATION;
      const bool is_tap = row < KERNEL_HEIGHT && distance % DILATION == 0 && distance / DILATION < KERNEL_SIZE;
      load_or_zero(is_tap, weights + i, (const u16*)filter + (TRANSPOSED ? KERNEL_AREA - 1 - tap : tap));
    }
    weights[TURNS] = 0;
  }

  DEVICE void write(int own) const {
    const int lane = threadIdx.x % 32;
    u32* table = table_of(own) + lane;
#pragma unroll
    for (int i = 0; i < TURNS; ++i) {
      const u32 next = __shfl_sync(~0u, lane == 0 ? weights[i + 1] : weights[i], (lane + 1) % 32);
      if (32 * i + lane < TABLE_ENTRIES) table[32 * i] = weights[i] | next << 16;
    }
  }
};

constexpr int IN_PAIRS = (IN_BLOCKS + 1) / 2;
using RowInputs = u32[IN_PAIRS][4];

// Where a lane starts to read in a row of the tile, and in one of the table.
DEVICE int lane_input_word() { return threadIdx.x % 32 / 16 * 4; }
DEVICE int lane_table_entry() { return MARGIN + threadIdx.x % 4 * 2 - threadIdx.x % 32 / 4; }

DEVICE void read_row(RowInputs& inputs, const u32* row) {
#pragma unroll
  for (int pair = 0; pair < IN_PAIRS; ++pair) load_matrices(inputs[pair], row + 8 * pair);
}

// With a wide filter, the first and the last pair of input blocks often hold only padding.
struct RealEnds {
  bool first, last;

  DEVICE RealEnds(const Sizes& n, const Corner& corner) {
    constexpr bool MAY_SKIP = PADDING_MODE == Pad::zeros && BAND >= 4;
    first = !MAY_SKIP || corner.left() + 16 > 0, last = !MAY_SKIP || corner.left() + 16 * (IN_PAIRS - 1) < n.width;
  }
  DEVICE bool has(int pair) const { return pair == 0 ? first : pair < IN_PAIRS - 1 || last; }
};

// Adds one row of the filter. Input block b + d meets output block b through block d of the band.
DEVICE void add_filter_row(float (&sums)[BLOCKS][4], const RowInputs& inputs, const u32* table, const RealEnds& ends) {
  u32 band[BAND];
#pragma unroll
  for (int d = 0; d < BAND; ++d) band[d] = table[8 * d];
#pragma unroll
  for (int turn = 0; turn <= BAND / 2; ++turn)
#pragma unroll
    for (int b = 0; b < BLOCKS; ++b) {
      const int d = 2 * turn - b % 2;  // of the pair's first block
      const bool has_first = d >= 0 && d < BAND, has_second = d + 1 < BAND;
      if ((!has_first && !has_second) || !ends.has(b / 2 + turn)) continue;
      const u32(&pair)[4] = inputs[b / 2 + turn];
      if (has_first && has_second) mma<T>(sums[b], pair, band[d], band[d + 1]);
      else if (has_first) mma_half_depth<T>(sums[b], pair[0], pair[1], band[d]);
      else mma_half_depth<T>(sums[b], pair[2], pair[3], band[d + 1]);
    }
}

DEVICE void redo_outputs_that_are_not_finite(const Tensors& io, const Sizes& n, const Corner& corner, int own) {
#pragma unroll 1
  for (int i = threadIdx.x % 32; i < OUT_ROWS * OUT_COLUMNS; i += 32) {
    const int row = i / OUT_COLUMNS, column = i % OUT_COLUMNS;
    Staged* sum = output_at(own, row, column);
    if (corner.row + row < n.out_height && corner.column + column < n.out_width && !is_finite(to_float(*sum)))
      *sum = from_float<Staged>(plain_sum(io, n, corner.item, corner.real_channel(own), corner.row + row, corner.column + column));
  }
}

// Puts the warp's sums where its inputs were.
DEVICE void stage_sums(const Sums& sums, const Tensors& io, const Sizes& n, const Corner& corner, int own) {
  const int lane = threadIdx.x % 32;
  Staged* first = opaque_shared(output_at(own, lane / 4 * REPEATS, lane % 4 * 2));
  float totals[2] = {};
#pragma unroll
  for (int i = 0; i < REPEATS * BLOCKS * 2; ++i) {
    const int half = i % 2, b = i / 2 % BLOCKS, repeat = i / 2 / BLOCKS;
    const float* pair = sums[repeat][b] + 2 * half;
    totals[0] += pair[0], totals[1] += pair[1];
    Run<Staged, 2>::rounded(pair).write(first + (16 * repeat + 8 * half) * OUT_PITCH + 8 * b);
  }
  if (__all_sync(~0u, is_finite(totals[0] + totals[1]))) return;
  __syncwarp();
  redo_outputs_that_are_not_finite(io, n, corner, own);
}
