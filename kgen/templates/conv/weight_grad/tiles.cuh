#pragma once
// How the tensor-core kernels divide dw. A tile's rows belong to the shifted side, and its columns are plain channels.
// Needs sides.cuh, splits.cuh, COLUMNS, ROW_TILES and COLUMN_TILES.

constexpr int GROUP_TILES = ROW_TILES * COLUMN_TILES, TILES = GROUPS * GROUP_TILES;

struct Job {
  Plain plain;
  Shifted shifted;
  const Tensors& io;
  u8* scratch;
  const Sizes& n;
};

// One split of one tile. Each kernel's `Tile` adds what its rows are.
struct TileIndex {
  int split, group, row_tile, column_tile;
  int plain_channel, columns;  // the first one, and how many are real

  DEVICE explicit TileIndex(u32 index) {
    split = index / TILES;
    group = index % TILES / GROUP_TILES;
    row_tile = index % ROW_TILES;
    column_tile = index / ROW_TILES % COLUMN_TILES;
    plain_channel = group * PLAIN_CHANNELS + column_tile * COLUMNS;
    columns = PLAIN_CHANNELS % COLUMNS ? min(PLAIN_CHANNELS - column_tile * COLUMNS, COLUMNS) : COLUMNS;
  }
  DEVICE Destination destination(const Job& job) const { return {job.io, job.scratch, job.n, split}; }
};

// Calls visit(tile) for each of this block's tiles.
template <class Tile, class Visit> DEVICE void for_each_tile(const Sizes& n, Visit visit) {
#pragma unroll 1
  for (u32 index = blockIdx.x; index < TILES * n.splits; index += gridDim.x) visit(Tile(index));
}
