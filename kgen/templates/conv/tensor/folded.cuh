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

// The input element that a tap meets, for the window that starts at `start`.
struct FoldedInput {
  const X* from;
  Place place;
  bool real;
};
DEVICE FoldedInput folded_input(const Tensors& io, const Sizes& n, const Tile& tile, const WindowPoint& start, const FoldedTap& tap) {
  const int channel = tile.group() * GROUP_IN + tap.channel;
  if constexpr (PADDING_MODE == Pad::zeros) {  // the address is then one part for the window plus one for the tap
    const bool real = start.exists && tap.real && (u32)(start.x + tap.along) < (u32)n.width && (u32)(start.y + tap.down) < (u32)n.height;
    const int first = (u32)start.y * n.width + start.x, on = (u32)tap.down * n.width + tap.along;
    return {io.x + input_offset(n, start.item, 0, first) + input_offset(n, 0, channel, on), {start.item, channel, first + on}, real};
  }
  const int t = plane_position(n, start.y + tap.down, start.x + tap.along);
  return {io.x + input_offset(n, start.item, channel, t), {start.item, channel, t}, start.exists && tap.real && t >= 0};
}

// Warps go along the units, and their lanes along the positions.
template <class Ready>
DEVICE void gather_folded_elements(Unit* to, const Tensors& io, const Sizes& n, const Tile& tile, int chunk, int thread, Ready ready) {
  constexpr int UNIT_THREADS = UNITS < 4 ? UNITS : 4, POSITION_THREADS = 128 / UNIT_THREADS;
  constexpr int PER_PLANE = (WINDOW + POSITION_THREADS - 1) / POSITION_THREADS, COUNT = PLANES_H * PER_PLANE;
  constexpr int FITTING = (LOADS_IN_FLIGHT - 3 * UNIT) / (UNIT * (1 + Prologue::OPERANDS)), BATCH = FITTING > 1 ? FITTING : 1;
#pragma unroll 1
  for (int unit = thread / POSITION_THREADS; unit < UNITS; unit += UNIT_THREADS) {
    FoldedTap taps[UNIT];
#pragma unroll
    for (int e = 0; e < UNIT; ++e) taps[e] = folded_tap(weight_layout().chunk_channel(chunk, unit) + e);
#pragma unroll 1
    for (int first = 0; first < COUNT; first += BATCH) {
      const auto plane = [&](int i) { return PLANES_H > 1 ? (first + i) / PER_PLANE : 0; };
      const auto column = [&](int i) { return (first + i - plane(i) * PER_PLANE) * POSITION_THREADS + thread % POSITION_THREADS; };
      const auto wanted = [&](int i) { return (COUNT % BATCH == 0 || first + i < COUNT) && column(i) < window_columns(n); };
      const auto input = [&](int i, int e) {
        WindowPoint start = window_point(n, tile, chunk, column(i), 0, plane(i));
        start.exists &= wanted(i);
        return folded_input(io, n, tile, start, taps[e]);
      };
      RawInput raw[BATCH][UNIT];
#pragma unroll
      for (int i = 0; i < BATCH * UNIT; ++i) {
        const FoldedInput element = input(i / UNIT, i % UNIT);
        raw[i / UNIT][i % UNIT] = RawInput::load_if(element.real, io, n, element.from, element.place);
      }
      if (unit < UNIT_THREADS && first == 0) ready();
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        Unit values;
#pragma unroll
        for (int e = 0; e < UNIT; ++e) {
          if constexpr (HAS_PROLOGUE) {
            const FoldedInput element = input(i, e);
            const Prologue prologue = Prologue::for_row(io, element.real ? element.place.item : 0, element.real ? element.place.channel : 0);
            values.at[e] = after_prologue(prologue, raw[i][e], element.real);
          } else {
            values.at[e] = word_element<T>(&raw[i][e].x, 0);
          }
        }
        if (wanted(i)) put_unit(to + unit * X_PITCH + plane(i) * PLANE_PITCH + column(i), X_STAGE / PARTS, values);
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
    const FoldedInput input = folded_input(io, n, tile, window_point(n, tile, chunk, column, 0, plane), tap);
    return {input.real ? input.from : io.x, UNIT, input.real,
            column < window_columns(n) ? thread % UNITS * X_PITCH + plane * PLANE_PITCH + column : -1};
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
