#pragma once
// A chunk's window of the input, as [part][unit][plane][column]. A strided input is dealt into planes, so that the
// positions which one tap reads are neighbours.

// The position that the tile's window starts at, in the tile's first batch item.
DEVICE int window_start(int column, int chunk) { return column * COLUMN_STRIDE + FIRST_POSITION + chunk % TAP_CHUNKS * CHUNK_SHIFT; }

// A group of 128 producer threads gathers one chunk. INSIDE: the window is all real elements of one batch item.
template <bool INSIDE, bool VECTOR, class Ready>
DEVICE void gather_window(Unit* to, const T* x, const Sizes& n, const Tile& tile, int chunk, int thread, Ready ready) {
  // Lanes go along the axis that is contiguous in memory, and warps along units first.
  constexpr int UNIT_THREADS = CHANNELS_LAST ? UNITS : UNITS < 4 ? UNITS : 4, POSITION_THREADS = 128 / UNIT_THREADS;
  constexpr int THREAD_UNITS = UNITS / UNIT_THREADS, COUNT = THREAD_UNITS * ((WINDOW + POSITION_THREADS - 1) / POSITION_THREADS);
  const int first_unit = CHANNELS_LAST ? thread % UNIT_THREADS : thread / POSITION_THREADS;
  const int first_index = CHANNELS_LAST ? thread / UNIT_THREADS : thread % POSITION_THREADS;
  const int channel_step = CHANNELS_LAST ? 1 : (int)n.x_pitch, position_step = CHANNELS_LAST ? (int)n.x_pitch : 1;
  const int first_channel = chunk_channel(chunk, first_unit);
  const T* origin = x + input_offset(n, tile.item, tile.group() * GROUP_IN + first_channel, 0);
  if (INSIDE) origin += (i64)(window_start(tile.column, chunk) + first_index * POSITION_STEP) * position_step;

  auto locate = [&](int i) -> Source {
    const int units_on = i % THREAD_UNITS * UNIT_THREADS, indices_on = i / THREAD_UNITS * POSITION_THREADS;
    const u32 rest = first_index + indices_on % PLANES;
    const int column = indices_on / PLANES + rest / PLANES, plane = rest % PLANES;
    const bool wanted = indices_on + POSITION_THREADS <= WINDOW || first_index + indices_on < WINDOW;
    const T* first = origin + (i64)(units_on * UNIT) * channel_step;
    bool real = true;
    if (INSIDE) {
      first += (i64)(indices_on * POSITION_STEP) * position_step;
    } else {
      const int items_on = (tile.column + column) / n.item_columns;
      const int padded = window_start(tile.column + column - items_on * n.item_columns, chunk) + plane * POSITION_STEP;
      const int t = source_position(padded, n.length);
      real = t >= 0 && tile.item + items_on < n.batch;
      if (real) first += items_on * n.x_batch_stride + (i64)t * position_step;
    }
    return {first, wanted || !INSIDE ? real_channels(first_channel + units_on * UNIT) : 0, real,
            wanted ? (first_unit + units_on) * X_PITCH + plane * PLANE_PITCH + column : -1};
  };
  gather<COUNT, LOADS_IN_FLIGHT / (VECTOR ? 4 : UNIT), VECTOR>(to, X_STAGE / PARTS, channel_step, locate, ready);
}

template <class Ready>
DEVICE void gather_input(Unit* to, const T* x, const Sizes& n, const Tile& tile, int chunk, int thread, Ready ready) {
  // A pointwise layer often gets rows of length 1, whose channels are neighbours too.
  if constexpr ((CHANNELS_LAST || KERNEL_SIZE == 1) && GROUP_IN % UNIT == 0) {
    const bool in_vectors = CHANNELS_LAST ? n.x_pitch % UNIT == 0 : n.x_pitch == 1 && n.length == 1;
    if (in_vectors && (misalignment<16>(x) | n.x_batch_stride) % UNIT == 0)
      return gather_window<false, true>(to, x, n, tile, chunk, thread, ready);
  }
  if constexpr (!CHANNELS_LAST) {
    const int start = window_start(tile.column, chunk);
    if (start >= 0 && start + WINDOW * POSITION_STEP <= n.length && tile.column + WINDOW / PLANES <= n.item_columns)
      return gather_window<true, false>(to, x, n, tile, chunk, thread, ready);
  }
  gather_window<false, false>(to, x, n, tile, chunk, thread, ready);
}
