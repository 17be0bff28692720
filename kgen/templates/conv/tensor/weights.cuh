#pragma once
#include "conv/tensor/weight_layout.cuh"
// Gathers this layer's weights.

constexpr int W_GATHERED = UNITS * TAPS * TILE_ROWS;  // units to gather for one chunk

DEVICE constexpr WeightLayout weight_layout() {
  return {GROUP_IN, GROUP_OUT, KERNEL_SIZE, ROW_PHASES, TILE_ROWS, W_PITCH, ROW_RUN, UNITS, TAPS, TRANSPOSED, PAIRED_ROWS};
}

// Gathers units `first + i * THREADS` (below `end`) of the chunks from `first_chunk` on.
template <int COUNT, int THREADS, class Ready>
DEVICE void gather_weights(Unit* to, const T* w, const Sizes& n, const Tile& tile, int first_chunk, u32 first, u32 end,
                           Ready ready) {
  auto locate = [&](int i) {
    Source<T> source = weight_layout().locate(w, n.w_pitch, tile.row_tile, first_chunk, first + i * THREADS, end);
    // Skipping the loads of missing taps frees the predicates that would mask them later, so all loads can start at once.
    if (WEIGHTS == Weights::resident && LAST_TAPS != TAPS && !source.real) source.channels = 0, source.real = true;
    return source;
  };
  if constexpr (!TRANSPOSED && KERNEL_SIZE == 1 && GROUP_IN % UNIT == 0) {
    if ((misalignment<16>(w) | n.w_pitch) % UNIT == 0) return gather<COUNT, COUNT, true>(to, W_STAGE / PARTS, 1, locate, AsLoaded{}, ready);
  }
  gather<COUNT, COUNT, false>(to, W_STAGE / PARTS, weight_layout().channel_step(n.w_pitch), locate, AsLoaded{}, ready);
}
