#pragma once
// Gathers a window whose units hold taps as well as channels, in the order of the weight tensor.

// An element of the reduction: its channel in the group, and how far its tap lies from the window's first.
struct FoldedTap {
  int channel, down, along;
  bool real;
};
DEVICE FoldedTap folded_tap(int index) {
  constexpr int TAPS_FOLDED = FOLD == 2 ? KERNEL_AREA : KERNEL_SIZE;
  const int run = FOLD == 2 ? KERNEL_AREA : weight_layout().padded_run();
  const int channel = WEIGHTS_CHANNELS_LAST ? index % GROUP_IN : index / run, tap = WEIGHTS_CHANNELS_LAST ? index / GROUP_IN : index % run;
  return {channel, FOLD == 2 ? tap / KERNEL_SIZE * DILATION_H : 0, tap % KERNEL_SIZE * DILATION, channel < GROUP_IN && tap < TAPS_FOLDED};
}

struct FoldedInput {
  const X* from;
  Place place;
  bool real;
};

// The inputs that one column's folded taps meet.
struct FoldedWindow {
  WindowPoint start;
  int first_channel, t;
  const X* first;  // where the first tap would be, were there no padding

  DEVICE FoldedWindow(const Tensors& io, const Sizes& n, const Tile& tile, const WindowPoint& start)
      : start(start), first_channel(tile.group() * GROUP_IN), t((u32)start.y * n.width + start.x),
        first(opaque(io.x + input_offset(n, start.item, first_channel, t))) {}

  DEVICE FoldedInput at(const Tensors& io, const Sizes& n, const FoldedTap& tap) const {
    const int channel = first_channel + tap.channel;
    if constexpr (PADDING_MODE == Pad::zeros) {
      const bool inside = ((u32)(start.x + tap.along) < (u32)n.width) & ((u32)(start.y + tap.down) < (u32)n.height);
      const int on = (u32)tap.down * n.width + tap.along;
      // The constant part of the offset goes last, so that taps share the rest.
      const X* from = CHANNELS_LAST ? opaque(first + (i64)on * (int)n.x_pitch) + tap.channel
                                    : opaque(first + (tap.channel * n.x_pitch + (int)((u32)tap.down * n.width))) + tap.along;
      return {from, {start.item, channel, t + on}, (bool)(start.exists & tap.real & inside)};
    }
    const int source = plane_position(n, start.y + tap.down, start.x + tap.along);
    return {io.x + input_offset(n, start.item, channel, source), {start.item, channel, source}, start.exists && tap.real && source >= 0};
  }
};

// Lanes go along the positions. A thread takes all of a position's units where the taps are then constants, and their
// bounds checks are shared. Otherwise warps go along the units.
template <class Ready>
DEVICE void gather_folded_elements(Unit* to, const Tensors& io, const Sizes& n, const Tile& tile, int chunk, int thread, Ready ready) {
  constexpr int UNIT_THREADS = FOLDED_LOADS ? 1 : UNITS < 4 ? UNITS : 4, POSITION_THREADS = 128 / UNIT_THREADS;
  constexpr int HELD = FOLDED_LOADS ? UNITS : 1, ELEMENTS = HELD * UNIT;  // of one position, that a thread takes at once
  constexpr int PER_PLANE = (WINDOW + POSITION_THREADS - 1) / POSITION_THREADS, COUNT = PLANES_H * PER_PLANE;
  constexpr int FITTING = (FOLDED_LOADS ? LOADS_IN_FLIGHT / (FOLDED_LOADS + !FOLDED_LOADS) : LOADS_IN_FLIGHT / UNIT - 3) / (1 + Prologue::OPERANDS);
  constexpr int BATCHES = FITTING > 1 ? (COUNT + FITTING - 1) / FITTING : COUNT, BATCH = (COUNT + BATCHES - 1) / BATCHES;
#pragma unroll 1
  for (int unit = UNIT_THREADS > 1 ? thread / POSITION_THREADS : 0; unit < UNITS; unit += HELD * UNIT_THREADS) {
    FoldedTap taps[ELEMENTS];
#pragma unroll
    for (int e = 0; e < ELEMENTS; ++e) taps[e] = folded_tap((FOLDED_LOADS ? 0 : weight_layout().chunk_channel(chunk, unit)) + e);
#pragma unroll 1
    for (int first = 0; first < COUNT; first += BATCH) {
      const auto plane = [&](int i) { return PLANES_H > 1 ? (first + i) / PER_PLANE : 0; };
      const auto column = [&](int i) { return (first + i - plane(i) * PER_PLANE) * POSITION_THREADS + thread % POSITION_THREADS; };
      const auto wanted = [&](int i) { return (COUNT % BATCH == 0 || first + i < COUNT) && column(i) < window_columns(n); };
      const auto start = [&](int i) {
        WindowPoint point = window_point(n, tile, chunk, column(i), 0, plane(i));
        point.exists &= wanted(i);
        return point;
      };
      RawInput raw[BATCH][ELEMENTS];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const FoldedWindow window(io, n, tile, start(i));
#pragma unroll
        for (int e = 0; e < ELEMENTS; ++e) {
          const FoldedInput element = window.at(io, n, taps[e]);
          raw[i][e] = RawInput::load_if(element.real, io, n, element.from, element.place);
        }
      }
      if (unit < UNIT_THREADS && first == 0) ready();
#pragma unroll
      for (int i = 0; i < BATCH * HELD; ++i) {
        const int position = i / HELD, held = i % HELD;
        Unit values;
#pragma unroll
        for (int e = 0; e < UNIT; ++e) {
          const RawInput& loaded = raw[position][held * UNIT + e];
          if constexpr (HAS_PROLOGUE) {
            const FoldedInput element = FoldedWindow(io, n, tile, start(position)).at(io, n, taps[held * UNIT + e]);
            const Prologue prologue = Prologue::for_row(io, element.real ? element.place.item : 0, element.real ? element.place.channel : 0);
            values.at[e] = after_prologue(prologue, loaded, element.real);
          } else {
            values.at[e] = word_element<T>(&loaded.x, 0);
          }
        }
        if (wanted(position)) put_unit(to + input_slot(unit + held, plane(position) * PLANE_PITCH + column(position)), X_STAGE / PARTS, values);
      }
    }
  }
}

// For a patch embedding, where each unit is an aligned vector of one row. Lanes go along the units.
template <class Ready>
DEVICE void gather_folded_vectors(Unit* to, const Tensors& io, const Sizes& n, const Tile& tile, int chunk, int thread, Ready ready) {
  constexpr int POSITION_THREADS = 128 / UNITS, PER_PLANE = (WINDOW + POSITION_THREADS - 1) / POSITION_THREADS;
  const FoldedTap tap = folded_tap(weight_layout().chunk_channel(chunk, thread % UNITS));
  auto locate = [&](int i) -> Source<X> {
    const int column = i % PER_PLANE * POSITION_THREADS + thread / UNITS, plane = i / PER_PLANE;
    const FoldedInput input = FoldedWindow(io, n, tile, window_point(n, tile, chunk, column, 0, plane)).at(io, n, tap);
    return {input.real ? input.from : io.x, UNIT, input.real,
            column < window_columns(n) ? input_slot(thread % UNITS, plane * PLANE_PITCH + column) : -1};
  };
  if constexpr (ASYNC_COPIES) copy_units<PLANES_H * PER_PLANE>(to, locate, ready);
  else gather<PLANES_H * PER_PLANE, LOADS_IN_FLIGHT / 4, true>(to, X_STAGE / PARTS, 1, locate, AsLoaded{}, ready);
}

template <class Ready>
DEVICE void gather_input(Unit* to, const Tensors& io, const Sizes& n, const Tile& tile, int chunk, int thread, Ready ready) {
  if constexpr (FOLDS_VECTORS) {
    if ((misalignment<16>(io.x) | n.x_batch_stride | n.x_pitch | n.width) % UNIT == 0)
      return gather_folded_vectors<Ready>(to, io, n, tile, chunk, thread, ready);
  }
  gather_folded_elements(to, io, n, tile, chunk, thread, ready);
}
