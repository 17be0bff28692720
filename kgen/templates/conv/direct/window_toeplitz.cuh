#pragma once
#include "lib/tf32.cuh"
#include "conv/direct/floats.cuh"
#include "conv/direct/plain_sum.cuh"
// The products of direct_toeplitz, on tensor cores. It needs the constants of window_toeplitz.cu.jinja.
//
// A frame is COLUMNS neighbouring columns, with the stretch of one input row under them. The filters map that stretch to
// the frame's outputs by a banded Toeplitz matrix, which is the same for every frame. So the rows of a product are a
// frame's outputs, as [channel][phase][column], its columns are 8 frames, and its reduction runs along the input row.
// Neither operand is ever built. Frames are overlapping pieces of the window, and a row of the matrix is a shifted piece
// of a line of the table. A line holds the taps of one channel and phase, between zeros.

using Staged = T;
using Sums = float[ROW_TILES][REPEATS][4];
constexpr int PER_WORD = 4 / sizeof(T), FRAME_STEP = COLUMNS * IN_STEP, FRAME_WORDS = FRAME_STEP / PER_WORD, FRAME_OUTPUTS = COLUMNS * OUT_STEP;
constexpr int WARP_FRAMES = 8 * REPEATS, LINES = CHANNELS * OUT_STEP;

// Moves one step's taps into their places in the tables. A pair of halves must be an aligned word, so rows that are
// shifted by an odd number read a second table, which lies ODD_COPY elements on.
struct FilterFetch {
  static constexpr int CHANNEL_LANES = TEAM / TAP_LANES;
  static constexpr int TAP_LOADS = (KERNEL_SIZE + TAP_LANES - 1) / TAP_LANES, CHANNEL_LOADS = (CHANNELS + CHANNEL_LANES - 1) / CHANNEL_LANES;

  const int tap = (u32)team_member() % TAP_LANES, channel = (u32)team_member() / TAP_LANES;  // this thread's first
  const T* filters;
  T weights[CHANNEL_LOADS][DEPTH][TAP_LOADS];

  DEVICE FilterFetch(const Sizes& n, const T* first) : filters(first + channel * filter_out_pitch(n) + tap) {}

  DEVICE bool has_weight(int c, int i) const {
    return (c < CHANNELS / CHANNEL_LANES || channel < CHANNELS % CHANNEL_LANES) && (i < KERNEL_SIZE / TAP_LANES || tap < KERNEL_SIZE % TAP_LANES);
  }
  DEVICE int slot(int c, int in, int i) const {
    const int k = tap + i * TAP_LANES, line = (channel + c * CHANNEL_LANES) * OUT_STEP + tap_phase(k);
    return in * FILTER_PITCH + MARGIN + line * LINE_PITCH + RowTaps::distance(k);
  }

  DEVICE void start(T* tables, const Sizes& n, int first_in) {
#pragma unroll
    for (int c = 0; c < CHANNEL_LOADS; ++c)
#pragma unroll
      for (int in = 0; in < DEPTH; ++in) {
        const T* filter = opaque(filters + c * CHANNEL_LANES * filter_out_pitch(n) + (first_in + in) * filter_in_pitch(n));
#pragma unroll
        for (int i = 0; i < TAP_LOADS; ++i) {
          weights[c][in][i] = T{};
          if (has_weight(c, i)) start_move(tables + slot(c, in, i), weights[c][in][i], filter + i * TAP_LANES);
        }
      }
  }

  DEVICE void finish(T* tables) const {
#pragma unroll
    for (int load = 0; load < CHANNEL_LOADS * DEPTH * TAP_LOADS; ++load) {
      const int i = load % TAP_LOADS, in = load / TAP_LOADS % DEPTH, c = load / TAP_LOADS / DEPTH;
      if (!has_weight(c, i)) continue;
      finish_move(tables + slot(c, in, i), weights[c][in][i]);
      if (ODD_COPY > 0) finish_move(tables + slot(c, in, i) + ODD_COPY, weights[c][in][i]);
    }
  }
};

// Writes the tables' zeros, which stay from step to step.
DEVICE void prepare_buffers(T* buffers) {
  constexpr int VECTORS = DEPTH * FILTER_PITCH / PER_VECTOR<T>;
#pragma unroll 4
  for (int i = 0; i < VECTORS; i += TEAM)
#pragma unroll
    for (int buffer = 0; buffer < (STEPS > 1 ? 2 : 1); ++buffer)
      if (i + team_member() < VECTORS) ((uint4*)(buffers + buffer * BUFFER + FILTERS_AT))[i + team_member()] = uint4{};
  sync_team();
}

// A row of the product. A lane has every 8th, from lane_row() on.
DEVICE u32 lane_row() { return threadIdx.x % 32 / 4; }
DEVICE constexpr int table_offset(u32 row) { return (int)(row / COLUMNS) * LINE_PITCH - (int)(row % COLUMNS) * IN_STEP; }

// Each column of the product takes a run of neighbouring frames, so that their overlapping inputs are read once. Where
// runs of REPEATS would start in the same banks, the warp's frames are cut in two, and a column has a run in each part.
// This is where a column's run starts. With long frames, swapping two pairs of columns halves the conflicts of the sums.
DEVICE int first_frame(int column, int run) {
  const int place = FRAME_OUTPUTS % 16 ? column : column ^ (column >> 1 & 1);
  return team_member() / 32 * WARP_FRAMES + (run == 0 ? place * FIRST_RUN : 8 * FIRST_RUN + place * (REPEATS - FIRST_RUN));
}
DEVICE constexpr int run_of(int repeat) { return repeat >= FIRST_RUN; }
DEVICE constexpr int place_in_run(int repeat) { return repeat - run_of(repeat) * FIRST_RUN; }

// The reduction may take its words in any order, so a lane's come in vectors. This is where its word i lies, from its first.
DEVICE constexpr int lane_word(int i) { return i / INPUT_VECTOR * 4 * INPUT_VECTOR + i % INPUT_VECTOR; }

DEVICE void start_sums(Sums& sums, const Tensors& io, const Task& task) {
#pragma unroll
  for (int i = 0; i < 2 * ROW_TILES; ++i) {
    const int channel = min((int)((8 * i + lane_row()) / FRAME_OUTPUTS), CHANNELS - 1);
    const float start = task.slice == 0 ? bias_of(io, task.channel + channel) : 0.0f;
#pragma unroll
    for (int j = 0; j < 2 * REPEATS; ++j) sums[i / 2][j / 2][i % 2 * 2 + j % 2] = start;
  }
}

// A word as an operand. Term 1 is what rounding to TF32 lost. It is NaN for an infinity, whose outputs are then summed again.
DEVICE u32 term_of(u32 word, int term) {
  const u32 high = as_operand<T>(word);
  return term == 0 ? high : __float_as_uint(__uint_as_float(word) - __uint_as_float(high));
}

DEVICE void add_chunk(Sums& sums, const u32* const (&runs)[2], int first_word, const u32* table) {
#pragma unroll
  for (int word = 0; word < CHUNK_WORDS / 4; word += 2) {
    u32 inputs[REPEATS][2];
#pragma unroll
    for (int i = 0; i < 2 * REPEATS; ++i) {
      const int own = word + i % 2, part = own % INPUT_VECTOR;
      const u32* frame = runs[run_of(i / 2)] + first_word + place_in_run(i / 2) * FRAME_WORDS;
      inputs[i / 2][i % 2] = Run<u32, INPUT_VECTOR>::read(frame + lane_word(own - part)).words[part];
    }
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile)
#pragma unroll
      for (int product = TERMS == 2 ? 0 : 2; product < 3; ++product) {
        u32 weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) weights[i] = term_of(table[table_offset(16 * tile + i % 2 * 8) / PER_WORD + lane_word(word + i / 2)], product == 0);
#pragma unroll
        for (int r = 0; r < REPEATS; ++r) mma<T>(sums[tile][r], weights, term_of(inputs[r][0], product == 1), term_of(inputs[r][1], product == 1));
      }
  }
}

// Adds one input channel. `first_input` is where the team's first column lies in the row.
DEVICE void add_channel(Sums& sums, const T* window, const T* table, int first_input, int length) {
  constexpr int CHUNK = CHUNK_WORDS * PER_WORD;
  const int word = threadIdx.x % 4 * INPUT_VECTOR;
  const auto run = [&](int number) { return opaque_shared((const u32*)window + first_frame(lane_row(), number) * FRAME_WORDS + word); };
  const u32* const runs[2] = {run(0), run(1)};
  const T* row = table + MARGIN + table_offset(lane_row());
  const u32* rows = opaque_shared((const u32*)(row + (ODD_COPY > 0 && shared_address(row) % 4 ? ODD_COPY : 0)) + word);
  int begin = 0, end = CHUNKS;
  if (PADDING_MODE == Pad::zeros && CHUNKS > 2) {  // chunks that meet only padding are skipped
    const int first = first_input + LOW_OFFSET + team_member() / 32 * WARP_FRAMES * FRAME_STEP;
    begin = max(-first - (WARP_FRAMES - 1) * FRAME_STEP, 0) / CHUNK;
    end = min(max(length - first + CHUNK - 1, 0) / CHUNK, CHUNKS);
  }
#pragma unroll 1
  for (int chunk = begin; chunk < end; ++chunk) {
    if constexpr (TERMS == 1) {
      add_chunk(sums, runs, chunk * CHUNK_WORDS, rows + chunk * CHUNK_WORDS);
    } else {  // tensor cores truncate as they add, so the long sum stays outside them
      Sums part = {};
      add_chunk(part, runs, chunk * CHUNK_WORDS, rows + chunk * CHUNK_WORDS);
#pragma unroll
      for (int i = 0; i < ROW_TILES * REPEATS * 4; ++i) sums[i / 4 / REPEATS][i / 4 % REPEATS][i % 4] += part[i / 4 / REPEATS][i / 4 % REPEATS][i % 4];
    }
  }
}

DEVICE void redo_sums_that_are_not_finite(float* staged, const Tensors& io, const Sizes& n, const Task& task) {
  constexpr int WARP_OUTPUTS = WARP_FRAMES * FRAME_OUTPUTS;
#pragma unroll 1
  for (int i = threadIdx.x % 32; i < CHANNELS * WARP_OUTPUTS; i += 32) {
    const int c = i / WARP_OUTPUTS, t = team_member() / 32 * WARP_OUTPUTS + i % WARP_OUTPUTS;
    float& sum = staged[sums_offset(io, n, task, c) + t];
    if (t < n.out_length - task.number * TILE && !is_finite(sum))
      sum = plain_sum<DEPTH>(io, n, task.item, task.channel + c, 0, task.number * TILE + t, task.slice, task.slices);
  }
}

DEVICE void stage_sums(float* staged, const Sums& sums, const Tensors& io, const Sizes& n, const Task& task) {
  float totals[2] = {};
#pragma unroll
  for (int i = 0; i < 4 * ROW_TILES; ++i) {
    const u32 row = i / 2 * 8 + lane_row(), line = row / COLUMNS;
    float* first = staged + sums_offset(io, n, task, line / OUT_STEP) + row % COLUMNS * OUT_STEP + line % OUT_STEP;
    const auto run = [&](int number) { return opaque_shared(first + first_frame(threadIdx.x % 4 * 2 + i % 2, number) * FRAME_OUTPUTS); };
    float* const runs[2] = {run(0), run(1)};
#pragma unroll
    for (int r = 0; r < REPEATS; ++r) {
      totals[i % 2] += sums[i / 4][r][i % 4];
      if (line < LINES) runs[run_of(r)][place_in_run(r) * FRAME_OUTPUTS] = sums[i / 4][r][i % 4];
    }
  }
  if (__all_sync(~0u, is_finite(totals[0] + totals[1]))) return;
  __syncwarp();
  redo_sums_that_are_not_finite(staged, io, n, task);
}
