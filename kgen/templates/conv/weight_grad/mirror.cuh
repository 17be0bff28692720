#pragma once
#include "lib/finite.cuh"
#include "conv/weight_grad/input_run.cuh"
// A mirrored kernel multiplies all of x by dy, which it pads with zeros. A NaN or an infinity near an edge of x then also
// reaches taps that never meet it. This repairs such a weight, one product at a time.
// Needs sides.cuh.

// The positions of x along one axis that meet dy, if position i meets position i + shift.
struct Met {
  int shift, first, end;

  DEVICE Met(int shift, int x_size, int dy_size) : shift(shift), first(min(max(-shift, 0), x_size)), end(min(max(dy_size - shift, first), x_size)) {}
};

// The right sum, where the kernel got a NaN. `tap` counts through the flipped filter.
DEVICE float repaired_sum(const Tensors& io, const Sizes& n, int x_channel, int dy_channel, int tap, float sum) {
  const auto x = side_of<true>(io, n);
  const auto dy = side_of<false>(io, n);
  const Met rows(tap / KERNEL_SIZE * DILATION_H - TOP_PADDING, x.height(), dy.height());
  const Met columns(tap % KERNEL_SIZE * DILATION - PADDING, x.width(), dy.width());
  auto input = [&](int item, int row, int column) { return InputRun<1, true>::at(io, n, {item, x_channel, row * x.width() + column}).finish().value(0); };

  bool is_spoilt = false;
#pragma unroll 1
  for (int item = 0; item < n.batch && !is_spoilt; ++item)
#pragma unroll 1
    for (int row = 0; row < x.height(); ++row) {
      const int skipped = row >= rows.first && row < rows.end ? columns.end - columns.first : 0;
#pragma unroll 1
      for (int i = 0; i < x.width() - skipped; ++i) is_spoilt |= !is_finite(input(item, row, i < columns.first ? i : i + skipped));
    }
  if (!is_spoilt) return sum;

  sum = 0.0f;
#pragma unroll 1
  for (int item = 0; item < n.batch; ++item)
#pragma unroll 1
    for (int row = rows.first; row < rows.end; ++row)
#pragma unroll 1
      for (int column = columns.first; column < columns.end; ++column) {
        const T* factor = dy.at(item, dy_channel, (row + rows.shift) * dy.width() + column + columns.shift);
        sum = fmaf(input(item, row, column), to_float(load(factor)), sum);
        if (sum != sum) return sum;
      }
  return sum;
}
