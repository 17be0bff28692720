#pragma once
// Gathers a window that lies inside a row whose 16-bit elements are aligned in pairs. That halves the loads, and the
// registers that they wait in.

constexpr int SKIPPED = FIRST_POSITION & 1;  // positions of the first pair that lie before the window

DEVICE bool window_is_in_pairs(const Tensors& io, const Sizes& n, const Tile& tile, int chunk) {
  const int start = window_start(tile.column, chunk) - SKIPPED;
  return (misalignment<4>(io.x) | n.x_pitch | n.x_batch_stride | start) % 2 == 0 && start + (SKIPPED + WINDOW + 1) / 2 * 2 <= n.length;
}

// A group of 128 producer threads gathers one chunk.
template <class Ready>
DEVICE void gather_pairs(Unit* to, const Tensors& io, const Sizes& n, const Tile& tile, int chunk, int thread, Ready ready) {
  constexpr int UNIT_THREADS = UNITS < 4 ? UNITS : 4, SPAN = 2 * 128 / UNIT_THREADS;
  constexpr int THREAD_POSITIONS = 2 * ((SKIPPED + WINDOW + SPAN - 1) / SPAN), COUNT = UNITS / UNIT_THREADS * THREAD_POSITIONS;
  constexpr int PAIRS_IN_FLIGHT = LOADS_IN_FLIGHT / UNIT, BATCHES = (COUNT / 2 + PAIRS_IN_FLIGHT - 1) / PAIRS_IN_FLIGHT;
  constexpr int BATCH = 2 * ((COUNT / 2 + BATCHES - 1) / BATCHES);
  const int first_unit = thread / (SPAN / 2), first_index = thread % (SPAN / 2) * 2 - SKIPPED, channel_step = (int)n.x_pitch;
  const bool swapped = PLANES % 2 && thread & 4;  // which avoids bank conflicts
  const int first_channel = weight_layout().chunk_channel(chunk, first_unit);
  const X* origin = io.x + input_offset(n, tile.item, tile.group() * GROUP_IN + first_channel, 0) + (window_start(tile.column, chunk) + first_index);

  auto locate = [&](int i) -> Source<X> {
    const int units_on = i / THREAD_POSITIONS * UNIT_THREADS, indices_on = i % THREAD_POSITIONS / 2 * SPAN;
    const int channel = first_channel + units_on * UNIT;
    const u32 index = first_index + indices_on + (i % 2 ^ swapped);
    const bool ends_inside = indices_on + SPAN - SKIPPED <= WINDOW, has_pair = ends_inside || first_index + indices_on < WINDOW;
    const bool wanted = (ends_inside && indices_on >= SKIPPED) || index < WINDOW;
    return {origin + (i64)(units_on * UNIT) * channel_step + indices_on, has_pair ? weight_layout().real_channels(channel) : 0, true,
            wanted ? input_slot(first_unit + units_on, index % PLANES * PLANE_PITCH + index / PLANES) : -1,
            {tile.item, tile.group() * GROUP_IN + channel, 0}};
  };
  gather<COUNT, BATCH, Loads::pairs>(to, X_STAGE, channel_step, locate, input_converter<THREAD_POSITIONS>(io, n, channel_step), ready, swapped);
}
