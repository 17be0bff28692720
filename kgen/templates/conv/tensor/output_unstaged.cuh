#pragma once
// Stores a warp's accumulators where neighbouring rows are neighbouring positions, and so need no turning.

DEVICE void prepare_tile(u8*, const Tensors&, const Sizes&, const Tile&, int) {}

DEVICE void store_tile(u8*, const Tensors& io, const Accumulators& acc, const LaneRows (&rows)[ROW_REPEATS], const Sizes& n,
                       const Tile& tile, int warp) {
  // Column by column, so that no column's address is kept for a later block of rows.
#pragma unroll
  for (int column = 0; column < COLUMNS; column += 8)
#pragma unroll
    for (int phase = 0; phase < PHASES; ++phase)
#pragma unroll
      for (int m = 0; m < ROW_REPEATS; ++m) store_quad(io, acc[m][phase] + column / 2, rows[m], n, tile, warp, m, phase, column);
}
