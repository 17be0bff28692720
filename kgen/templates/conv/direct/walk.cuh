#pragma once
#include "conv/direct/filters.cuh"
// A thread walks down a strip of a plane, with its filters in registers. Each step reads the next input rows once, adds
// them to every output row whose window holds them, and finishes the oldest of those rows. So no input is loaded or
// converted twice on the way down. A 1D layer's walk has one step.
// At a stride of 1, a dilated layer is several undilated ones that interleave, and a thread stays within one of them:
// its columns and steps are a dilation apart. conv/direct/walk.jinja has the constants.

constexpr int STEP_INPUTS = VerticalTaps::IN_STEP, STEP_OUTPUTS = VerticalTaps::OUT_STEP;  // rows
constexpr int RUN_OUTPUTS = RUN * OUT_STEP;

using WindowValues = float[WINDOW][IN_WIDTH];
using RowSums = float[STEP_OUTPUTS][RUN_OUTPUTS][WIDTH];

// The part of a plane that one thread sums. Its corner counts columns and steps, as Taps does.
struct Strip {
  int column, top;

  // Strip `across` of a row, in band `down`. A band has `steps` steps.
  DEVICE static Strip at(int across, int down, int steps) {
    return {across / SPACING * (RUN * SPACING) + across % SPACING, down / ROW_SPACING * (steps * ROW_SPACING) + down % ROW_SPACING};
  }

  DEVICE int input_column(int i) const { return column * IN_STEP + RowTaps::least_offset() + i * SPACING; }
  DEVICE int input_row(int step, int part) const { return (top + step * ROW_SPACING) * STEP_INPUTS + VerticalTaps::least_offset() + part; }
  DEVICE int output_column(int j) const { return column * OUT_STEP + j * SPACING; }
  // Step `step` finishes this row.
  DEVICE int output_row(int step, int phase) const { return (top + (step - PENDING) * ROW_SPACING) * STEP_OUTPUTS + phase; }

  // The first steps of a plane read only zeros, and finish nothing.
  DEVICE int first_step() const {
    return PADDING_MODE == Pad::zeros ? min(max(-input_row(0, 0), 0) / (STEP_INPUTS * ROW_SPACING), PENDING) : 0;
  }
};

// Filter row k meets input row `part_of(k)` of a step, and adds it to the output that finishes `slot_of(k)` steps later.
DEVICE constexpr int part_of(int k) { return VerticalTaps::distance(k) % STEP_INPUTS; }
DEVICE constexpr int slot_of(int k) { return PENDING - VerticalTaps::distance(k) / (STEP_INPUTS * ROW_SPACING); }
constexpr int FINISHING_PART = TRANSPOSED ? 0 : (KERNEL_HEIGHT - 1) * DILATION_H % STEP_INPUTS;

// Whether a walk of `count` outputs reads this row.
DEVICE bool reads_row(int step, int part, int count) { return step < count + PENDING - (part > FINISHING_PART); }

// Which positions of a strip's window are elements of the input, and not zeros. They are the same in every row.
struct RealColumns {
  u32 bits[(WINDOW + 31) / 32] = {};

  DEVICE RealColumns(const Sizes& n, const Strip& strip) {
#pragma unroll
    for (int i = 0; i < WINDOW; ++i) bits[i / 32] |= (u32)is_real(n, strip.input_column(i)) << i % 32;
  }
  DEVICE RealColumns in_row(bool real_row) const {
    RealColumns row = *this;
#pragma unroll
    for (u32& word : row.bits) word = opaque(real_row ? (int)word : 0);
    return row;
  }
  DEVICE u32 has(int i) const { return bits[i / 32] & 1u << i % 32; }
};

class Walk {
  RowSums slots[PENDING + 1];

  DEVICE static void set_to_biases(RowSums& sums, const Filters& filters) {
#pragma unroll
    for (int i = 0; i < STEP_OUTPUTS * RUN_OUTPUTS * WIDTH; ++i)
      sums[i / WIDTH / RUN_OUTPUTS][i / WIDTH % RUN_OUTPUTS][i % WIDTH] = filters.biases[i % WIDTH];
  }

  // Moving a row to the next slot is free: its first product in a step reads one register and writes another.
  DEVICE void move_into(int slot, const Filters& filters) {
    if (slot == PENDING) return set_to_biases(slots[slot], filters);
#pragma unroll
    for (int i = 0; i < STEP_OUTPUTS * RUN_OUTPUTS * WIDTH; ++i) {
      const int phase = i / WIDTH / RUN_OUTPUTS, j = i / WIDTH % RUN_OUTPUTS, c = i % WIDTH;
      slots[slot][phase][j][c] = slots[slot + 1][phase][j][c];
    }
  }

  DEVICE static void add_filter_row(RowSums& sums, int j, const Filters& filters, int filter_row, const WindowValues& values) {
#pragma unroll
    for (int i = 0; i < GROUP_IN * KERNEL_SIZE; ++i)
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        const int in = i / KERNEL_SIZE, k = i % KERNEL_SIZE;
        const float value = values[j * IN_STEP + RowTaps::distance(k) / SPACING][c / GROUP_OUT * GROUP_IN + in];
        float& sum = sums[VerticalTaps::phase(filter_row)][j * OUT_STEP + tap_phase(k)][c];
        sum = fmaf(filters.at(c, in, filter_row * KERNEL_SIZE + k), value, sum);
      }
  }

 public:
  DEVICE explicit Walk(const Filters& filters) {
#pragma unroll
    for (int slot = 1; slot <= PENDING; ++slot) set_to_biases(slots[slot], filters);
  }

  // One step of a walk that finishes `count` steps' outputs. read(part, values) gives an input row, and finish(sums, j)
  // takes column j of the finished rows, and says whether to go on to the next. Rows above and below the walk's outputs
  // are not summed, so a short band wastes no products.
  template <class Read, class Finish> DEVICE void advance(const Filters& filters, int step, int count, Read read, Finish finish) {
#pragma unroll
    for (int part = 0; part < STEP_INPUTS; ++part) {
      WindowValues values;
      read(part, values);
#pragma unroll
      for (int slot = 0; slot <= PENDING; ++slot) {
        if (slot == 0 ? part > FINISHING_PART || step < PENDING : (u32)(step - PENDING + slot) >= (u32)count) continue;
        if (part == 0) move_into(slot, filters);
#pragma unroll
        for (int j = 0; j < RUN; ++j) {
#pragma unroll
          for (int k = 0; k < KERNEL_HEIGHT; ++k)
            if (part_of(k) == part && slot_of(k) == slot) add_filter_row(slots[slot], j, filters, k, values);
          if (slot == 0 && part == FINISHING_PART && !finish(slots[0], j)) break;
        }
      }
    }
  }
};
