#pragma once
// What one warp of wgrad_diagonals sums. For each row of the filter, it multiplies 16 shifted columns by 8 plain ones, over a
// slice of 16 rows. Entry (m, n) of a product belongs to the tap at a distance of m - n * STRIDE, plus the distance between the
// two operands' first columns. Products whose operands are the same number of units apart therefore share their sums.
// Needs careful.cuh and panels.cuh.

class ColumnProducts {
 public:
  static constexpr int DISTANCES = (TAP_REACH + 7 * STRIDE) / UNIT + 2;  // in units, from -1 on
  static constexpr int SPREAD_FLOATS = DISTANCES * 128;

 private:
  static constexpr int PLAIN_UNITS = PlainPanel::UNITS;
  float sums[TAP_ROWS][DISTANCES][4] = {}, bias[4] = {};
  int tap_warp;

  // One plain unit, of which only the first `columns` count.
  DEVICE void add_unit_carefully(const uint4* plain_row, const uint4* const (&shifted_rows)[TAP_ROWS], int unit, int columns) {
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

  // All plain units. In a WHOLE_ROW, the shifted columns on both sides of the panel's own are zeros, and are left out.
  template <bool WHOLE_ROW> DEVICE void add_units(const uint4* plain_row, const uint4* const (&shifted_rows)[TAP_ROWS]) {
    u32 b[(PLAIN_UNITS + 1) / 2 * 2][2];
#pragma unroll
    for (int unit = 0; unit < PLAIN_UNITS; unit += 2) {
      u32 two_units[4];
      load_matrices<true>(two_units, plain_row + unit + (unit + 1 < PLAIN_UNITS ? threadIdx.x / 16 % 2 : 0));
#pragma unroll
      for (int word = 0; word < 4; ++word) b[unit + word / 2][word % 2] = two_units[word];
    }
#pragma unroll
    for (int first = 0; first < ShiftedPanel::UNITS; first += 2) {
      const int column = first * UNIT - PADDING - LEAD;
      if (WHOLE_ROW && (column <= -16 || column >= COLUMNS * STRIDE)) continue;
#pragma unroll
      for (int tap_row = 0; tap_row < TAP_ROWS; ++tap_row) {
        u32 a[4];
        load_matrices<true>(a, shifted_rows[tap_row] + first);
#pragma unroll
        for (int unit = 0; unit < PLAIN_UNITS; ++unit) {
          const int distance = first - unit * STRIDE + 1;
          if (distance >= 0 && distance < DISTANCES) mma<T>(sums[tap_row][distance], a, b[unit][0], b[unit][1]);
        }
      }
    }
    if (HAS_BIAS && !TRANSPOSED && tap_warp == TAP_WARPS - 1) {
#pragma unroll
      for (int unit = 0; unit < PLAIN_UNITS; ++unit) add_columns(bias, b[unit][0], b[unit][1]);
    }
  }

 public:
  DEVICE explicit ColumnProducts(int tap_warp) : tap_warp(tap_warp) {}

  // Rows that are not real read `zeros` on both sides.
  template <bool CAREFUL>
  DEVICE void add(const PlainPanel& plain, const ShiftedPanel& shifted, const uint4* zeros, const Sizes& n, const Panel& panel, int slice) {
    const int lane = threadIdx.x % 32;
    // Lanes give the slice's rows to matrix loads in one order for the shifted side, and in another for the plain side.
    const u32 k = 16 * slice + lane / 16 * 8 + lane % 8;
    const int item = ITEMS > 1 ? k / ROWS : 0, row = k - item * ROWS;
    const bool real = (item < min(n.batch - panel.item, ITEMS)) & (row < min(n.plain_height - panel.row, ROWS));
    const bool plain_real = __ballot_sync(~0u, real) >> (lane / 8 % 2 * 16 + lane % 8) & 1;
    const uint4* plain_row = opaque_shared(plain_real ? plain.units + (16 * slice + lane % 16) * PlainPanel::PITCH : zeros);
    const int first_row = row * STRIDE_H + tap_warp * TAP_ROWS * DILATION_H;
    const uint4* first = opaque_shared(shifted.units + (item * ShiftedPanel::HEIGHT + first_row) * ShiftedPanel::PITCH + lane / 8 % 2);
    const uint4* shifted_rows[TAP_ROWS];
    bool any_real = HAS_BIAS && !TRANSPOSED;
#pragma unroll
    for (int i = 0; i < TAP_ROWS; ++i) {
      const int shifted_row = panel.shifted_row + first_row + i * DILATION_H;
      const bool is_read = real & (PADDING_MODE == Pad::zeros ? (u32)shifted_row < (u32)n.shifted_height : shifted_row < n.shifted_height + BOTTOM_PADDING);
      shifted_rows[i] = opaque_shared(is_read ? first + i * DILATION_H * ShiftedPanel::PITCH : zeros);
      any_real |= is_read;
    }
    if (!__any_sync(~0u, any_real)) return;

    if constexpr (CAREFUL) {
      const int columns = min(n.plain_width - panel.column, COLUMNS);
#pragma unroll 1
      for (int unit = 0; unit * UNIT < columns; ++unit) add_unit_carefully(plain_row, shifted_rows, unit, columns - unit * UNIT);
    } else if (PADDING_MODE == Pad::zeros && TAP_TILES == 1 && n.shifted_width <= COLUMNS * STRIDE && panel.column == 0) {
      add_units<true>(plain_row, shifted_rows);
    } else {
      add_units<false>(plain_row, shifted_rows);
    }
  }

  DEVICE bool has_finite_sums() const { return is_finite(sums); }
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
