#pragma once
// What one warp of wgrad_diagonals sums. For each row of the filter, it multiplies 16 shifted columns by 8 plain ones, over a
// slice of 16 rows. Entry (m, n) of a product belongs to the tap at a distance of m - n * STRIDE, plus the distance between the
// two operands' first columns. Products whose operands are the same number of units apart therefore share their sums.
// Needs panels.cuh.

class ColumnProducts {
 public:
  static constexpr int DISTANCES = (TAP_REACH + 7 * STRIDE) / UNIT + 2;  // in units, from -1 on
  static constexpr int SPREAD_FLOATS = DISTANCES * 128;

 private:
  static constexpr int PLAIN_UNITS = PlainPanel::UNITS;
  float sums[TAP_ROWS][DISTANCES][4] = {}, bias[4] = {};
  int tap_warp;

  // Row k of the panel's ITEMS x ROWS plain rows.
  struct Row {
    int item, row;
    bool real;
    DEVICE Row(const Sizes& n, const Panel& panel, u32 k)
        : item(k / ROWS), row(k % ROWS), real(item < ITEMS && panel.item + item < n.batch && panel.row + row < n.plain_height) {}
  };

  // The plain side is zero past its last column, but 0 * NaN is NaN. A unit that the edge cuts keeps only its real columns.
  DEVICE void add_cut_unit(const uint4* plain_row, const uint4* const (&shifted_rows)[TAP_ROWS], int unit, int columns) {
    u32 b[4];
    load_matrices<true>(b, plain_row + unit);
    if (HAS_BIAS && !TRANSPOSED && tap_warp == 0) add_columns(bias, b[0], b[1]);
#pragma unroll
    for (int tap_row = 0; tap_row < TAP_ROWS; ++tap_row)
#pragma unroll
      for (int distance = 1; distance < DISTANCES; distance += 2) {
        u32 a[4];
        load_matrices<true>(a, shifted_rows[tap_row] + unit * STRIDE + distance - 1);
        float product[4] = {};
        mma<T>(product, a, b[0], b[1]);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (threadIdx.x % 4 * 2 + i % 2 < columns) sums[tap_row][distance][i] += product[i];
      }
  }

 public:
  DEVICE explicit ColumnProducts(int tap_warp) : tap_warp(tap_warp) {}

  // Rows that are not real read `zeros` on both sides.
  DEVICE void add(const PlainPanel& plain, const ShiftedPanel& shifted, const uint4* zeros, const Shifted& side, const Panel& panel, int slice) {
    const Sizes& n = side.n;
    const int lane = threadIdx.x % 32;
    const Row for_plain(n, panel, 16 * slice + lane % 16), for_shifted(n, panel, 16 * slice + lane / 16 * 8 + lane % 8);
    const uint4* plain_row = for_plain.real ? plain.units + (16 * slice + lane % 16) * PlainPanel::PITCH : zeros;
    const uint4* shifted_rows[TAP_ROWS];
    bool any_real = HAS_BIAS && !TRANSPOSED && for_shifted.real;
#pragma unroll
    for (int i = 0; i < TAP_ROWS; ++i) {
      const int row = for_shifted.row * STRIDE_H + (tap_warp * TAP_ROWS + i) * DILATION_H;
      const bool real = for_shifted.real && side.source_row(panel.shifted_row + row) >= 0;
      shifted_rows[i] = opaque_shared((real ? shifted.units + (for_shifted.item * ShiftedPanel::HEIGHT + row) * ShiftedPanel::PITCH : zeros) + lane / 8 % 2);
      any_real |= real;
    }
    if (!__any_sync(~0u, any_real)) return;

    const int columns = min(n.plain_width - panel.column, COLUMNS), whole_units = columns / UNIT;
    u32 b[(PLAIN_UNITS + 1) / 2][4];
#pragma unroll
    for (int unit = 0; unit < PLAIN_UNITS; unit += 2) load_matrices<true>(b[unit / 2], plain_row + unit + (unit + 1 < PLAIN_UNITS ? lane / 16 : 0));
    if constexpr (HAS_BIAS && !TRANSPOSED) {
#pragma unroll
      for (int unit = 0; unit < PLAIN_UNITS; ++unit)
        if (unit % TAP_WARPS == tap_warp && unit < whole_units) add_columns(bias, b[unit / 2][unit % 2 * 2], b[unit / 2][unit % 2 * 2 + 1]);
    }
#pragma unroll
    for (int first = 0; first < ShiftedPanel::UNITS; first += 2) {
      const int column = panel.shifted_column + first * UNIT;
      if (PADDING_MODE == Pad::zeros && (column <= -16 || column >= n.shifted_width)) continue;
      u32 a[TAP_ROWS][4];
#pragma unroll
      for (int tap_row = 0; tap_row < TAP_ROWS; ++tap_row) load_matrices<true>(a[tap_row], shifted_rows[tap_row] + first);
#pragma unroll
      for (int tap_row = 0; tap_row < TAP_ROWS; ++tap_row)
#pragma unroll
        for (int unit = 0; unit < PLAIN_UNITS; ++unit) {
          const int distance = first - unit * STRIDE + 1;
          if (distance >= 0 && distance < DISTANCES)
            mma_if<T>(unit < whole_units, sums[tap_row][distance], a[tap_row], b[unit / 2][unit % 2 * 2], b[unit / 2][unit % 2 * 2 + 1]);
        }
    }
    if (columns % UNIT) add_cut_unit(plain_row, shifted_rows, whole_units, columns % UNIT);
  }

  DEVICE float bias_share() const { return threadIdx.x % 32 < 4 ? bias[0] + bias[1] : 0.0f; }

  // Adds up the diagonals into `totals`, which has TAPS for each of the warp's tap rows. `spread` is the warp's own memory.
  DEVICE void add_diagonals(float* totals, float* spread) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int tap_row = 0; tap_row < TAP_ROWS; ++tap_row) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4 * DISTANCES; ++i)
        spread[i / 4 * 128 + (lane % 4 * 2 + i % 2) * 16 + i % 4 / 2 * 8 + lane / 4] = sums[tap_row][i / 4][i % 4];
      __syncwarp();
      for (int tap = lane; tap < TAPS; tap += 32) {
        float total = 0.0f;
#pragma unroll
        for (int column = 0; column < 8; ++column) {
          // A shifted column is in the lower half of one product, and in the upper half of another.
          const int offset = LEAD + tap * DILATION + column * STRIDE, at = offset / UNIT * 128 + column * 16 + offset % UNIT;
          total += spread[at + 128] + spread[at + 8];
        }
        totals[tap_row * TAPS + tap] = total;
      }
    }
  }
};
