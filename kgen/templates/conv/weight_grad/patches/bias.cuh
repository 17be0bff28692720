#pragma once
// The bias gradient is the sum of dy. The helpers keep BIAS_WAYS partial sums for each of the tile's BIAS_CHANNELS.
// Needs panels.cuh.

// If dy is the plain side, prepare.cuh sums the patches. Tiles with the same columns share the work, a warp's columns at a time.
constexpr int SUMMED_AT_ONCE = PLAIN_TRANSPOSED ? 8 : 4;  // columns of one thread
DEVICE bool sums_column(const Tile& tile, u32 column) {
  return HAS_BIAS && !TRANSPOSED && column / (4 * SUMMED_AT_ONCE) % ROW_TILES == tile.row_tile;
}

template <int COUNT> DEVICE void add_bias_sums(Shared& shared, int way, int first, const float (&sums)[COUNT]) {
  float* to = shared.bias_sums[way] + first;
  const auto before = Run<float, COUNT>::read(to);
  Run<float, COUNT>::rounded(each<COUNT>([&](int i) { return before.value(i) + sums[i]; }).at).write(to);
}

// If dy is the shifted side, a tile sums the channels from this one on: with SUMS_BOXES a part of those in its box, and
// otherwise a part of its group's.
DEVICE int first_summed_member(const Tile& tile) {
  if (SUMS_BOXES) return tile.first_feature + min(tile.column_tile, TILE_OCTETS) * BIAS_CHANNELS;
  return min(tile.column_tile * ROW_TILES + tile.row_tile, SHIFTED_CHANNELS / BIAS_CHANNELS + 1) * BIAS_CHANNELS;
}
// An octet that two tiles share belongs to the one with its first band.
DEVICE bool sums_member(const Tile& tile, int member) {
  return SUMS_BOXES ? member < tile.first_feature + tile.features && member / 8 * TAPS >= tile.first_band : member < SHIFTED_CHANNELS;
}

// With SUMS_BOXES, the taps of one stride after the padding meet each position of dy once.
DEVICE void sum_box(Shared& shared, const Stage& stage, const Sizes& n, const Tile& tile, u32 thread) {
#pragma unroll 1
  for (u32 task = thread; task < BIAS_CHANNELS / UNIT * BIAS_WAYS; task += HELPERS) {
    const int way = task % BIAS_WAYS, nth = task / BIAS_WAYS * UNIT, member = first_summed_member(tile) + nth;
    if (!sums_member(tile, member)) continue;
    float sums[UNIT] = {};
#pragma unroll 1
    for (int slot = way; slot < stage.steps * STEP; slot += BIAS_WAYS) {
#pragma unroll 4
      for (int tap = 0; tap < STRIDE_H * STRIDE; ++tap) {
        const u32 bytes = tap_bytes(n, TOP_PADDING + tap / STRIDE, PADDING + tap % STRIDE, member - tile.first_feature);
        const auto unit = Run<T, UNIT>::read(box_address(stage.places[slot], bytes));
#pragma unroll
        for (int e = 0; e < UNIT; ++e) sums[e] += unit.value(e);
      }
    }
    add_bias_sums(shared, way, nth, sums);
  }
}

// Otherwise boxes overlap or leave gaps. Each patch of a plane then sums the next `n.bias_share` positions from global
// memory, which the copies have mostly brought into L2.
template <bool ALIGNED, class Source>
DEVICE void sum_share(Shared& shared, const Source& dy, const Tile& tile, const Patch& patch, int first, int end, u32 thread) {
  constexpr int ACROSS = Source::INTERLEAVED ? UNIT : 1, ALONG = UNIT / ACROSS;  // the channels and positions of a unit
  constexpr int LINES = BIAS_CHANNELS / ACROSS, BATCH = ALIGNED ? LOADS_IN_FLIGHT / 4 : 1;
#pragma unroll 1
  for (u32 task = thread; task < LINES * BIAS_WAYS; task += HELPERS) {
    const int nth = Source::INTERLEAVED ? task % LINES * ACROSS : task / BIAS_WAYS, way = Source::INTERLEAVED ? task / LINES : task % BIAS_WAYS;
    const int member = first_summed_member(tile) + nth;
    if (!sums_member(tile, member)) continue;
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
    if (TRANSPOSED ? sums_member(tile, member) : nth < tile.columns && sums_column(tile, nth))
      tile.destination(job).put_bias(TRANSPOSED ? tile.group * SHIFTED_CHANNELS + member : tile.plain_channel + nth, total);
  }
}
