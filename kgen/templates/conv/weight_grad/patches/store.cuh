#pragma once
// How the consumer warps store a tile. Its rows are not in the order of dw, so STORED_COLUMNS columns at a time pass through
// shared memory, and neighbouring threads then write neighbouring weights.
// Needs chunks.cuh and fill.cuh.

constexpr int CONSUMERS = 32 * CONSUMER_WARPS, CONSUMERS_BARRIER = 2;
constexpr bool TAPS_INNERMOST = !WEIGHTS_CHANNELS_LAST && !UNFOLDED && TAPS > 1;

// Where a row of the tile lies in a column of `Shared::staging`. Vectors need the order of dw within a run of eight weights.
// For single weights, an odd step between bands avoids bank conflicts.
DEVICE u32 staged_row(u32 band, u32 feature) {
  if (STORES_VECTORS && TAPS_INNERMOST) return (band / TAPS * 8 + feature) * TAPS + band % TAPS;
  return band * (STORES_VECTORS ? 8 : 9) + feature;
}

// The weights of one column that a tile's octets have, in the order of dw. Some may belong to a neighbouring tile.
struct Weight {
  static constexpr int COUNT = 8 * TILE_OCTETS * TAPS;
  bool is_in_tile;
  int staged;  // its place in a column of `Shared::staging`
  i64 index;  // in dw, for the tile's first column

  DEVICE Weight(const Tile& tile, u32 nth) {
    const u32 tap = TAPS_INNERMOST ? nth % TAPS : nth / (8 * TILE_OCTETS);
    const u32 feature = tile.first_feature + (TAPS_INNERMOST ? nth / TAPS : nth % (8 * TILE_OCTETS));
    const u32 band = feature / 8 * TAPS + tap - tile.first_band;
    const Feature own(feature);
    is_in_tile = band < tile.bands && feature < FEATURES && !own.is_filler;
    staged = staged_row(band, feature % 8);
    index = weight_index(tile.plain_channel, own.member, UNFOLDED ? tap * KERNEL_SIZE + own.column : tap);
  }
};

// Writes the staged columns, which start at the tile's column `first`. FINAL sums go through the epilogue.
// A thread takes the same COUNT weights of every WAYSth column.
template <bool FINAL, class E> DEVICE void store_columns(E* weights, const Shared& shared, const Tensors& io, const Tile& tile, int first) {
  constexpr int COUNT = STORES_VECTORS ? PER_VECTOR<E> : 1, RUNS = Weight::COUNT / COUNT;
  constexpr int WAYS = at_most(power_of_two_from(CONSUMERS / RUNS / 2 + 1), 8);
  const bool is_aligned = Run<E, COUNT>::is_aligned(weights);
#pragma unroll 1
  for (u32 task = threadIdx.x; task < RUNS * WAYS; task += CONSUMERS) {
    const int way = WAYS > 1 ? task / RUNS : 0;
    const Weight weight(tile, (task - way * RUNS) * COUNT);
    if (!weight.is_in_tile) continue;
    const i64 index = weight.index + (first + way) * PLAIN_STEP;
    auto results = [&](int column) {
      const auto sums = Run<float, COUNT>::read(shared.staging[way + column] + weight.staged);
      const bool is_real = first + way + column < tile.columns;
      return Run<E, COUNT>::rounded(each<COUNT>([&](int i) {
        return FINAL && HAS_EPILOGUE && is_real ? after_epilogue(io, index + column * PLAIN_STEP + i, sums.value(i)) : sums.value(i);
      }).at);
    };
    if (COUNT == 1 || is_aligned) {
#pragma unroll(FINAL && HAS_EPILOGUE ? 1 + 3 / COUNT : COUNT > 1 ? 8 : 16)
      for (int column = 0; column < STORED_COLUMNS; column += WAYS)
        results(column).write_if(first + way + column < tile.columns, weights + index + column * PLAIN_STEP);
    } else {
#pragma unroll 1
      for (int column = 0; column < STORED_COLUMNS && first + way + column < tile.columns; column += WAYS)
        results(column).store_inside(weights + index + column * PLAIN_STEP, 1, 0, COUNT);
    }
  }
}

DEVICE void stage_columns(float* const (&rows)[2 * REPEATS], const Accumulators& acc, int first) {
#pragma unroll
  for (int repeat = 0; repeat < REPEATS; ++repeat)
#pragma unroll
    for (int i = 0; i < STORED_COLUMNS / 2; ++i) rows[2 * repeat + i / 2 % 2][(i / 4 * 8 + i % 2) * STAGING_PITCH] = acc[repeat][first / 2 + i];
}

DEVICE void store_tile(Shared& shared, const Destination& to, const Accumulators& acc, const Tile& tile, int warp) {
  float* rows[2 * REPEATS];  // this thread's, in its first column
#pragma unroll
  for (int i = 0; i < 2 * REPEATS; ++i) {
    const u32 band = 2 * REPEATS * warp + i, feature = threadIdx.x % 32 / 4;
    const u32 row = STORES_VECTORS && band >= TILE_BANDS ? 8 * band + feature : staged_row(band, feature);
    rows[i] = opaque_shared(shared.staging[threadIdx.x % 4 * 2] + row);
  }
#pragma unroll 1
  for (int first = 0; first < tile.columns; first += STORED_COLUMNS) {
    sync_threads(CONSUMERS_BARRIER, CONSUMERS);
#pragma unroll
    for (int known = 0; known < COLUMNS; known += STORED_COLUMNS)  // registers cannot be indexed at run time
      if (first == known) stage_columns(rows, acc, known);
    sync_threads(CONSUMERS_BARRIER, CONSUMERS);
    if (MIRRORED || to.partial) store_columns<false>(to.partial, shared, to.io, tile, first);
    else store_columns<true>(to.io.dw, shared, to.io, tile, first);
  }
}
