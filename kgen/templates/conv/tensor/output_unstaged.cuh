#pragma once
// Stores a warp's accumulators where neighbouring rows are neighbours in memory, and so need no turning.

DEVICE void prepare_tile(u8*, const Tensors&, const Sizes&, const Tile&, int) {}

DEVICE void store_tile(u8*, const Tensors& io, const Accumulators& acc, const LaneRows (&rows)[ROW_REPEATS], const Sizes& n,
                       const Tile& tile, int warp) {
  for_each_accumulator([&](int m, int phase, int i) {
    if (i % 4 == 0) store_quad(io, acc[m][phase] + i, rows[m], n, tile, warp, m, phase, i * 2);
  });
}
