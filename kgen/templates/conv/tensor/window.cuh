#pragma once
// Gathers a chunk's window of the input, in units of neighbouring channels.

// Makes an input unit by running the prologue on its channels. A thread's units come in runs of RUN that share their
// batch item and channels, and so the prologue's row values.
template <int RUN> struct ThroughPrologue {
  const Tensors& io;
  const Sizes& n;
  int channel_step;
  Prologue rows[UNIT];

  struct Operands { Words<Prologue::OPERANDS> at[UNIT]; };
  DEVICE Operands load_operands(const Source<X>& source) const {
    Operands operands = {};
#pragma unroll
    for (int e = 0; e < UNIT; ++e) {
      const Place place = {source.place.item, source.place.channel + e, source.place.t};
      if (e < source.channels) operands.at[e] = load_prologue_operands(io, n, source.first + (i64)e * channel_step, place);
    }
    return operands;
  }

  DEVICE void enter(int i, const Source<X>& source) {
    if (i % RUN) return;
#pragma unroll
    for (int e = 0; e < UNIT; ++e) {
      const int channel = source.place.channel + e;
      rows[e] = Prologue::for_row(io, source.place.item, GROUP_IN % (UNITS * UNIT) ? min(channel, GROUPS * GROUP_IN - 1) : channel);
    }
  }

  template <int LOADS> DEVICE Unit finish(const Source<X>& source, const u32 (&loaded)[LOADS], const Operands& operands) const {
    const auto values = each<UNIT>([&](int e) { return bits_to_float<X>(LOADS < UNIT ? packed_bits<X>(loaded, e) : loaded[e % LOADS]); });
    const auto results = Prologue::apply<UNIT, 1>(rows, values.at, operands.at);
    const auto real = each<UNIT>([&](int e) { return GROUP_IN % (UNITS * UNIT) && e >= source.channels ? 0.0f : results.at[0].at[e]; });
    return bit_cast<Unit>(source.real ? Run<T, UNIT>::rounded(real.at) : Run<T, UNIT>{});
  }
};

// A group of 128 producer threads gathers one chunk. INSIDE: the window is all real elements, evenly spaced in memory.
template <bool INSIDE, bool VECTOR, class Ready>
DEVICE void gather_window(Unit* to, const Tensors& io, const Sizes& n, const Tile& tile, int chunk, int thread, Ready ready) {
  // Lanes go across the channels, or else along a row, with warps along units first. A position in a plane is costly
  // to work out, so there a thread takes all of its units if the window is long enough.
  constexpr int UNIT_THREADS = LANES_ACROSS ? UNITS : IN_LINES && WINDOW > 256 ? 1 : UNITS < 4 ? UNITS : 4;
  constexpr int POSITION_THREADS = 128 / UNIT_THREADS, PER_PLANE = (WINDOW + POSITION_THREADS - 1) / POSITION_THREADS;
  constexpr int THREAD_UNITS = UNITS / UNIT_THREADS, THREAD_POSITIONS = PLANES_H * PER_PLANE, COUNT = THREAD_UNITS * THREAD_POSITIONS;
  constexpr bool UNIT_BY_UNIT = Prologue::HAS_ROW_VALUES;  // so that a thread holds the values of one unit at a time
  // A few copies' positions may as well be worked out once for all chunks.
  if constexpr (VECTOR && ASYNC_COPIES && IN_LINES && THREAD_POSITIONS <= 8) thread = threadIdx.x % 128;
  const int first_unit = LANES_ACROSS ? thread % UNIT_THREADS : thread / POSITION_THREADS;
  const int first_index = LANES_ACROSS ? thread / UNIT_THREADS : thread % POSITION_THREADS;
  const int channel_step = CHANNELS_LAST ? 1 : (int)n.x_pitch, position_step = CHANNELS_LAST ? (int)n.x_pitch : 1;
  const int first_channel = weight_layout().chunk_channel(chunk, first_unit);
  const X* origin = io.x + input_offset(n, tile.item, tile.group() * GROUP_IN + first_channel, 0);
  if (INSIDE) origin += (i64)(window_start(tile.column, chunk) + first_index * POSITION_STEP) * position_step;

  auto locate = [&](int i) -> Source<X> {
    const int units_on = (UNIT_BY_UNIT ? i / THREAD_POSITIONS : i % THREAD_UNITS) * UNIT_THREADS;
    const int position = UNIT_BY_UNIT ? i % THREAD_POSITIONS : i / THREAD_UNITS;
    const int indices_on = position / PLANES_H * POSITION_THREADS, plane_h = position % PLANES_H;
    const u32 rest = first_index + indices_on % PLANES;
    const int column = indices_on / PLANES + rest / PLANES, plane = rest % PLANES;
    const bool wanted = indices_on + POSITION_THREADS <= WINDOW - HALO_H * MOST_PITCH * PLANES || first_index + indices_on < window_columns(n) * PLANES;
    Place place = {tile.item, tile.group() * GROUP_IN + first_channel + units_on * UNIT, 0};
    const X* first = origin + (i64)(units_on * UNIT) * channel_step;
    bool real = true;
    if (INSIDE) {
      first += (i64)(indices_on * POSITION_STEP) * position_step;
      place.t = window_start(tile.column, chunk) + (first_index + indices_on) * POSITION_STEP;
    } else {
      const WindowPoint point = window_point(n, tile, chunk, column, plane, plane_h);
      const int t = plane_position(n, point.y, point.x);
      real = t >= 0 && point.exists && (wanted || !HALO_H);
      if (real) place.item = point.item, place.t = t;
      first = (const X*)((const u8*)opaque(origin) + (u32)(place.item - tile.item) * (n.x_batch_stride * sizeof(X)));
      first = CHANNELS_LAST ? first + (u64)(u32)place.t * (u32)position_step : stepped(first, 1, place.t);
      first = CHANNELS_LAST ? first + units_on * UNIT : units_on ? stepped(first, units_on * UNIT, channel_step) : first;
    }
    return {first, wanted || !INSIDE ? weight_layout().real_channels(first_channel + units_on * UNIT) : 0, real,
            wanted ? input_slot(first_unit + units_on, (plane_h * PLANES + plane) * PLANE_PITCH + column) : -1, place};
  };
  constexpr int UNIT_LOADS = (VECTOR ? 4 : UNIT) + UNIT * Prologue::OPERANDS, BATCH = LOADS_IN_FLIGHT > UNIT_LOADS ? LOADS_IN_FLIGHT / UNIT_LOADS : 1;
  const auto convert = [&] {
    if constexpr (HAS_PROLOGUE) return ThroughPrologue<(Prologue::BY_ITEM && !INSIDE) ? 1 : THREAD_POSITIONS>{io, n, channel_step};
    else return AsLoaded{};
  };
  constexpr bool WOULD_SPILL = !VECTOR && sizeof(X) == 2 && COUNT * UNIT_LOADS > LOADS_IN_FLIGHT + 32;  // if all loads started at once
  if constexpr (VECTOR && ASYNC_COPIES) copy_units<COUNT>(to, locate, ready);
  else gather<COUNT, BATCH, VECTOR, WOULD_SPILL, !INSIDE && !CHANNELS_LAST>(to, X_STAGE / PARTS, channel_step, locate, convert(), ready);
}

// Whether the window lies within one batch item's row.
DEVICE bool window_is_inside(const Sizes& n, const Tile& tile, int chunk) {
  const int start = window_start(tile.column, chunk);
  return !IN_LINES && start >= 0 && start + WINDOW * POSITION_STEP <= n.length && tile.column + WINDOW / PLANES <= n.item_columns;
}

// Whether a pointwise layer's window runs through batch items that lie end to end, and ends before the last one does.
DEVICE bool window_runs_through_items(const Sizes& n, const Tile& tile) {
  return !IN_LINES && KERNEL_SIZE * STRIDE == 1 && PADDING + RIGHT_PADDING == 0 && n.item_columns == n.length &&
         n.x_batch_stride == n.length * n.x_pitch && tile.column + WINDOW <= (i64)(n.batch - tile.item) * n.length;
}

template <class Ready>
DEVICE void gather_input(Unit* to, const Tensors& io, const Sizes& n, const Tile& tile, int chunk, int thread, Ready ready) {
  // A pointwise layer often gets rows of length 1, whose channels are neighbours too.
  if constexpr ((CHANNELS_LAST || KERNEL_AREA == 1) && GROUP_IN % UNIT == 0 && is_same<X, T>) {
    const bool in_vectors = CHANNELS_LAST ? n.x_pitch % UNIT == 0 : n.x_pitch == 1 && n.length == 1;
    if (in_vectors && (misalignment<16>(io.x) | n.x_batch_stride) % UNIT == 0) {
      if constexpr (CHANNELS_LAST && !IN_LINES && !HAS_PROLOGUE) {
        if (window_is_inside(n, tile, chunk) || window_runs_through_items(n, tile))
          return gather_window<true, true>(to, io, n, tile, chunk, thread, ready);
      }
      return gather_window<false, true>(to, io, n, tile, chunk, thread, ready);
    }
  }
  if constexpr (!CHANNELS_LAST && !IN_LINES) {
    if (window_is_inside(n, tile, chunk)) return gather_window<true, false>(to, io, n, tile, chunk, thread, ready);
  }
  gather_window<false, false>(to, io, n, tile, chunk, thread, ready);
}
