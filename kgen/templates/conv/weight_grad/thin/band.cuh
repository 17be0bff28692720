#pragma once
// How a kernel walks down a plane, so that it reads each row once for TAP_ROWS rows of the filter. Each step takes one plain
// row and the next PHASES shifted rows. Tap row k multiplies the step's shifted row k % ROW_STRIDE by the plain row from
// k / ROW_STRIDE steps before, which the kernel keeps in registers.
// With dilation, only plain rows that are ROW_STEP apart share shifted rows, so ROW_STEP bands are interleaved.
// Needs sides.cuh, and the constants of band.jinja.

constexpr int PHASES = ROW_STRIDE < TAP_ROWS ? ROW_STRIDE : TAP_ROWS;
constexpr int HISTORY = (TAP_ROWS - 1) / ROW_STRIDE;  // the earlier plain rows that a step needs

// Bit i is set if 0 <= first + i < size. COUNT is below 64.
template <int COUNT> DEVICE auto inside_mask(int first, int size) {
  const int begin = min(max(-first, 0), COUNT), end = min(max(size - max(first, -COUNT), 0), COUNT);
  if constexpr (COUNT < 32) return ((1u << end) - 1) >> begin << begin;
  else return ((1ull << end) - 1) >> begin << begin;
}

// It is not zero if bit i is set. In this form, the compiler turns several bits into predicates with one instruction.
template <class Mask> DEVICE u32 bit_of(Mask mask, int i) { return (u32)(mask >> i / 32 * 32) & 1u << i % 32; }

// Up to `n.band_rows` plain rows, which take `n.band_steps` steps.
struct Band {
  int first_row, rows;
  int top;                    // the first shifted row, which may be padding
  int first_real, real_rows;  // the shifted rows that it needs, and that are not zero padding

  // A band that is not `wanted` has no rows.
  DEVICE static Band numbered(const Sizes& n, int index, int first_tap_row, bool wanted) {
    const int first_row = index / ROW_STEP * n.band_rows * ROW_STEP + index % ROW_STEP;
    const int rows = wanted ? min((n.plain_height - first_row + ROW_STEP - 1) / ROW_STEP, n.band_rows) : 0;
    const int top = first_row * STRIDE_H + first_tap_row * DILATION_H - TOP_PADDING;
    auto rows_above = [&](int row) { return (int)((u32)max(row - top + ROW_DILATION - 1, 0) / ROW_DILATION); };
    constexpr bool ZEROS = PADDING_MODE == Pad::zeros;
    const int first_real = ZEROS ? rows_above(0) : 0, needed = rows > 0 ? (rows - 1) * ROW_STRIDE + TAP_ROWS : 0;
    return {first_row, rows, top, first_real, min(rows_above(n.shifted_height + (ZEROS ? 0 : BOTTOM_PADDING)), needed) - first_real};
  }

  // Rows of the plane, if they are real. The band's shifted rows are counted as step * ROW_STRIDE + phase.
  DEVICE int plain_row(int step) const { return first_row + step * ROW_STEP; }
  DEVICE int shifted_row(int nth) const { return top + nth * ROW_DILATION; }

  // A bit for each shifted row of DEPTH steps. It is clear for zero padding, and for a row that the band does not need.
  DEVICE auto real_shifted_rows(int step) const { return inside_mask<DEPTH * ROW_STRIDE>(step * ROW_STRIDE - first_real, real_rows); }
  // Bit i is set if step `step - HISTORY + i` has a plain row, up to the end of DEPTH steps.
  DEVICE auto real_steps(int step) const { return inside_mask<HISTORY + DEPTH>(step - HISTORY, rows); }
};
