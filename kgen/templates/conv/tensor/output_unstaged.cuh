#pragma once
// Stores a warp's accumulators where many neighbouring rows are neighbouring outputs, and so need no turning.

constexpr int STAGING_UNITS = 1;

DEVICE void store_tile(T* y, T*, const Accumulators& acc, const float (&bias)[ROW_REPEATS][2], const Sizes& n, const Tile& tile,
                       int warp) {
  for_each_accumulator([&](int m, int phase, int i) {
    if (i % 4 == 0) store_quad(y, acc[m][phase] + i, bias[m], n, tile, warp, m, phase, i * 2);
  });
}
