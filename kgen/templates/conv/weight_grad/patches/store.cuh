#pragma once
// How the consumer warps store a tile. Its rows are not in the order of dw, so STORED_COLUMNS columns at a time pass through
// shared memory, and neighbouring threads then write neighbouring weights.
// Needs chunks.cuh.

constexpr int CONSUMERS = 32 * CONSUMER_WARPS, CONSUMERS_BARRIER = 2;
constexpr int BAND_PITCH = 9;  // in shared memory, odd to avoid bank conflicts

// The weights of one column that a tile's octets have, in the order of dw. Some may belong to a neighbouring tile.
struct Weight {
  static constexpr int COUNT = 8 * TILE_OCTETS * TAPS;
  static constexpr bool TAPS_INNERMOST = !WEIGHTS_CHANNELS_LAST && !UNFOLDED;
  bool is_in_tile;
  int staged;  // its place in a column of `Shared::staging`
  i64 index;  // in dw, for the tile's first column

  DEVICE Weight(const Tile& tile, u32 nth) {
    const u32 tap = TAPS_INNERMOST ? nth % TAPS : nth / (8 * TILE_OCTETS);
    const u32 feature = tile.first_feature + (TAPS_INNERMOST ? nth / TAPS : nth % (8 * TILE_OCTETS));
    const u32 band = feature / 8 * TAPS + tap - tile.first_band;
    const Feature own(feature);
    is_in_tile = band < tile.bands && feature < FEATURES && !own.is_filler;
    staged = band * BAND_PITCH + feature % 8;
    index = weight_index(tile.plain_channel, own.member, UNFOLDED ? tap * KERNEL_SIZE + own.column : tap);
  }
};

// Writes the staged columns, which start at the tile's column `first`. FINAL sums go through the epilogue.
template <bool FINAL, class E> DEVICE void store_columns(E* weights, const Shared& shared, const Tensors& io, const Tile& tile, int first) {
#pragma unroll 1
  for (u32 nth = threadIdx.x; nth < Weight::COUNT; nth += CONSUMERS) {
    const Weight weight(tile, nth);
    if (!weight.is_in_tile) continue;
    const i64 index = weight.index + first * FILTER;
#pragma unroll(FINAL && HAS_EPILOGUE ? 4 : STORED_COLUMNS)
    for (int column = 0; column < STORED_COLUMNS; ++column) {
      const float sum = shared.staging[column][weight.staged];
      if (first + column < tile.columns) weights[index + column * FILTER] = from_float<E>(FINAL ? after_epilogue(io, index + column * FILTER, sum) : sum);
    }
  }
}

DEVICE void stage_columns(Shared& shared, const Accumulators& acc, int first, int warp) {
  float* to = shared.staging[threadIdx.x % 4 * 2] + 2 * warp * REPEATS * BAND_PITCH + threadIdx.x % 32 / 4;
#pragma unroll
  for (int repeat = 0; repeat < REPEATS; ++repeat)
#pragma unroll
    for (int i = 0; i < STORED_COLUMNS / 2; ++i)
      to[(i / 4 * 8 + i % 2) * STAGING_PITCH + (2 * repeat + i / 2 % 2) * BAND_PITCH] = acc[repeat][first / 2 + i];
}

DEVICE void store_tile(Shared& shared, const Destination& to, const Accumulators& acc, const Tile& tile, int warp) {
#pragma unroll 1
  for (int first = 0; first < tile.columns; first += STORED_COLUMNS) {
    sync_threads(CONSUMERS_BARRIER, CONSUMERS);
#pragma unroll
    for (int known = 0; known < COLUMNS; known += STORED_COLUMNS)  // registers cannot be indexed at run time
      if (first == known) stage_columns(shared, acc, known, warp);
    sync_threads(CONSUMERS_BARRIER, CONSUMERS);
    if (to.partial) store_columns<false>(to.partial, shared, to.io, tile, first);
    else store_columns<true>(to.io.dw, shared, to.io, tile, first);
  }
}
