#pragma once
// Gathers this layer's weights.

constexpr int W_GATHERED = UNITS * TAPS_H * TAPS * TILE_ROWS;  // units to gather for one chunk

DEVICE void bulk_load_weights(Unit* to, const void* from, int bytes, Barrier* tracker) {
  if constexpr (PAIRED) bulk_load_in_pair(to, from, bytes, tracker);
  else bulk_load(to, from, bytes, tracker);
}

// Gathers units `first + i * THREADS` (below `end`) of the chunks from `first_chunk` on. They are numbered in nearly the
// order of the weight tensor.
template <int COUNT, int THREADS>
DEVICE void gather_weights(Unit* to, const T* w, const Sizes& n, const Tile& tile, int first_chunk, u32 first, u32 end) {
  constexpr WeightLayout layout = weight_layout();
  auto locate = [&](int i) {
    constexpr int ROW_RUNS = TILE_ROWS / ROW_RUN;
    const u32 index = first + i * THREADS, chunks_on = index / W_GATHERED, within = index % W_GATHERED;
    const u32 outer = within / (ROW_RUN * TAPS_H * TAPS), tap = within / ROW_RUN % (TAPS_H * TAPS);
    const int unit = TRANSPOSED ? outer / ROW_RUNS : outer % UNITS;
    const int slot_row = (TRANSPOSED ? outer % ROW_RUNS : outer / UNITS) * ROW_RUN + within % ROW_RUN;
    const WeightPart row = layout.row_part(n.w_pitch, tile.row_tile, slot_row);
    const WeightPart depth = layout.depth_part(n.w_pitch, tile.row_tile, first_chunk + chunks_on, unit, tap);
    const bool real = index < end && row.real && depth.real;
    Source<T> source = {w + (real ? row.offset + depth.offset : 0), depth.channels, real,
                        index < end ? layout.slot(chunks_on, unit, tap) + slot_row : -1};
    // Skipping the loads of missing taps frees the predicates that would mask them later, so all loads can start at once.
    if (WEIGHTS == Weights::resident && LAST_TAPS != TAPS && !source.real) source.channels = 0, source.real = true;
    return source;
  };
  if constexpr (!TRANSPOSED && (KERNEL_AREA == 1 || FOLD > 0 || WEIGHTS_CHANNELS_LAST)) {
    if (layout.has_whole_vectors(w, n.w_pitch)) return gather<COUNT, COUNT, true, true>(to, W_STAGE / PARTS, 1, locate, AsLoaded{}, [] { __syncwarp(); });
  }
  gather<COUNT, COUNT, false, true>(to, W_STAGE / PARTS, layout.channel_step(n.w_pitch), locate, AsLoaded{}, [] { __syncwarp(); });
}
