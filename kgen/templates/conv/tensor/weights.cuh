#pragma once
// Gathers this layer's weights.

constexpr int W_GATHERED = UNITS * TAPS_H * TAPS * TILE_ROWS;  // units to gather for one chunk

// Gathers units `first + i * THREADS` (below `end`) of the chunks from `first_chunk` on. If ASYNC, whole vectors go by
// asynchronous copies, which the caller must track.
template <int COUNT, int THREADS, bool ASYNC = false>
DEVICE void gather_weights(Unit* to, const T* w, const Sizes& n, const Tile& tile, int first_chunk, u32 first, u32 end) {
  auto locate = [&](int i) {
    Source<T> source = weight_layout().locate(w, n.w_pitch, tile.row_tile, first_chunk, first + i * THREADS, end);
    // Skipping the loads of missing taps frees the predicates that would mask them later, so all loads can start at once.
    if (WEIGHTS == Weights::resident && LAST_TAPS != TAPS && !source.real) source.channels = 0, source.real = true;
    return source;
  };
  if (weight_layout().has_whole_vectors(w, n.w_pitch)) {
    if constexpr (ASYNC) copy_units<COUNT>(to, locate, [] {});
    else gather<COUNT, COUNT, true>(to, W_STAGE / PARTS, 1, locate, AsLoaded{}, [] {});
  } else {
    gather<COUNT, COUNT, false>(to, W_STAGE / PARTS, weight_layout().channel_step(n.w_pitch), locate, AsLoaded{}, [] {});
  }
}
