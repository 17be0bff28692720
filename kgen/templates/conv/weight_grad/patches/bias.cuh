#pragma once
// The bias gradient is the sum of dy. The helpers keep BIAS_WAYS partial sums for each of the tile's BIAS_CHANNELS.
// Needs panels.cuh.

// If dy is the plain side, prepare.cuh sums the patches. Tiles with the same columns share the work, a warp's columns at a time.
constexpr int SUMMED_AT_ONCE = PLAIN_TRANSPOSED ? 8 : 4;  // columns of one thread
DEVICE bool sums_column(const Tile& tile, u32 column) { return HAS_BIAS && !TRANSPOSED && column / (4 * SUMMED_AT_ONCE) % ROW_TILES == tile.row_tile; }

template <int COUNT> DEVICE void add_bias_sums(Shared& shared, int way, int first, const float (&sums)[COUNT]) {
  float* to = shared.bias_sums[way] + first;
  const auto before = Run<float, COUNT>::read(to);
  Run<float, COUNT>::rounded(each<COUNT>([&](int i) { return before.value(i) + sums[i]; }).at).write(to);
}

// If dy is the shifted side, boxes overlap and leave gaps. A group's tiles then share its channels, and each patch of a plane
// sums the next `n.bias_share` positions from global memory. The copies have just brought most of those into L2.
DEVICE int first_summed_member(const Tile& tile) { return min(tile.column_tile * ROW_TILES + tile.row_tile, SHIFTED_CHANNELS / BIAS_CHANNELS + 1) * BIAS_CHANNELS; }

template <bool ALIGNED, class Source> DEVICE void sum_share(Shared& shared, const Source& dy, const Tile& tile, const Patch& patch, int first, int end, u32 thread) {
  constexpr int ACROSS = Source::INTERLEAVED ? UNIT : 1, ALONG = UNIT / ACROSS;  // the channels and positions of a unit
  constexpr int LINES = BIAS_CHANNELS / ACROSS, BATCH = ALIGNED ? LOADS_IN_FLIGHT / 4 : 1;
#pragma unroll 1
  for (u32 task = thread; task < LINES * BIAS_WAYS; task += HELPERS) {
    const int nth = Source::INTERLEAVED ? task % LINES * ACROSS : task / BIAS_WAYS, way = Source::INTERLEAVED ? task / LINES : task % BIAS_WAYS;
    const int member = first_summed_member(tile) + nth;
    if (member >= SHIFTED_CHANNELS) continue;
    float sums[ACROSS] = {};
#pragma unroll 1
    for (int item = patch.first.item; item < patch.first.item + patch.items; ++item)
#pragma unroll 1
      for (int start = first + way * ALONG; start < end; start += BATCH * BIAS_WAYS * ALONG) {
        const T* from = dy.at(item, tile.group * SHIFTED_CHANNELS + member, start);
        Run<T, UNIT> units[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          if constexpr (!ALIGNED) units[i] = Run<T, UNIT>::load_each(from, 1, ALONG > 1 ? start : member, ALONG > 1 ? end : SHIFTED_CHANNELS);
          else if (start + i * BIAS_WAYS * ALONG < end) units[i] = Run<T, UNIT>::load_aligned(from + i * BIAS_WAYS * ALONG * dy.position_step());
        }
#pragma unroll
        for (int i = 0; i < BATCH * UNIT; ++i) sums[i % ACROSS] += units[i / UNIT].value(i % UNIT);
      }
    add_bias_sums(shared, way, nth, sums);
  }
}

template <class Source> DEVICE void sum_shifted(Shared& shared, const Source& dy, const Tile& tile, Cursor chunk, const Patch& patch, u32 thread) {
  const int first = min((i64)chunk.piece * dy.n.bias_share, (i64)dy.length()), end = first + min(dy.n.bias_share, dy.length() - first);
  if ((side_alignment(dy) | (Source::INTERLEAVED ? SHIFTED_CHANNELS : 0)) % UNIT == 0) sum_share<true>(shared, dy, tile, patch, first, end, thread);
  else sum_share<false>(shared, dy, tile, patch, first, end, thread);
}

// Adds up each channel's partial sums, and clears them for the next tile.
DEVICE void put_biases(Shared& shared, const Job& job, const Tile& tile, u32 thread) {
#pragma unroll 1
  for (int nth = thread; nth < BIAS_CHANNELS; nth += HELPERS) {
    float total = 0.0f;
#pragma unroll 8
    for (int way = 0; way < BIAS_WAYS; ++way) total += shared.bias_sums[way][nth], shared.bias_sums[way][nth] = 0.0f;
    const int member = first_summed_member(tile) + nth;
    if (TRANSPOSED ? member < SHIFTED_CHANNELS : nth < tile.columns && sums_column(tile, nth))
      tile.destination(job).put_bias(TRANSPOSED ? tile.group * SHIFTED_CHANNELS + member : tile.plain_channel + nth, total);
  }
}
