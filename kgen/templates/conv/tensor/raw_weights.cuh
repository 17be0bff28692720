#pragma once
// Weights that nothing rearranges. Producers copy a chunk to shared memory as it lies in the tensor, and consumers pick
// the tensor cores' operand from it into registers. A stage has a line for each index of the weight's first axis: a row
// of the product or, if TRANSPOSED, a channel of the reduction.

// A line is one run of the tensor if its taps are innermost, and otherwise one run for each tap.
constexpr bool TAPS_INNERMOST = !WEIGHTS_CHANNELS_LAST || KERNEL_AREA == 1;
constexpr int RUN_UNITS = LINE_UNITS / (TAPS_INNERMOST ? 1 : TAPS_H * TAPS), INNER_STEP = TAPS_INNERMOST ? KERNEL_AREA : 1;
constexpr int GROUP_LINES = TRANSPOSED ? GROUP_IN : GROUP_OUT, GROUP_RUN = (TRANSPOSED ? GROUP_OUT : GROUP_IN) * INNER_STEP;

DEVICE int line_start(u32 line) { return line * LINE_PITCH + line / SKEW_LINES * SKEW; }

// In elements of a stage. The offsets of a lane's first weight and of the way from there to another add up.
DEVICE int raw_offset(u32 row, u32 channel, int tap) {
  const int inner = TRANSPOSED ? row / ROW_PHASES * INNER_STEP + row % ROW_PHASES : channel * INNER_STEP;
  return line_start(TRANSPOSED ? channel : row) * UNIT + inner + tap * (TAPS_INNERMOST ? ROW_PHASES : RUN_UNITS * UNIT);
}

// A group of 128 producer threads starts the copies of one chunk. Weights that do not exist become zeros.
DEVICE void copy_raw_weights(Unit* to, const T* w, const Sizes& n, const Tile& tile, int chunk, u32 thread, Barrier* tracker) {
  constexpr int WIDTH = LINE_UNITS < 128 ? LINE_UNITS : 128, LINES_AT_ONCE = 128 / WIDTH;
  const int first_channel = weight_layout().chunk_channel(chunk, 0), first_line = TRANSPOSED ? first_channel : tile.first_row();
  const int first_inner = (TRANSPOSED ? tile.first_row() / ROW_PHASES : first_channel) * INNER_STEP;
  const T* origin = w + (tile.group() * GROUP_LINES + first_line) * n.w_pitch + first_inner + weight_layout().tap_chunk_h(chunk) * (TAPS_H * TAPS * GROUP_RUN);
  const bool is_aligned = (misalignment<16>(w) | n.w_pitch) % UNIT == 0;
  const bool is_whole = (GROUP_LINES % LINES == 0 || first_line + LINES <= GROUP_LINES) &&
                        (GROUP_RUN % (RUN_UNITS * UNIT) == 0 || first_inner + RUN_UNITS * UNIT <= GROUP_RUN);
  if (BULK_WEIGHTS && is_aligned && is_whole) {
    for (u32 line = thread % 32 * 4 + thread / 32; line < LINES; line += 128) bulk_load_weights(to + line_start(line), origin + line * n.w_pitch, LINE_UNITS * 16, tracker);
    return;
  }
  const auto for_each_unit = [&](auto move, auto unrolled) {
    if (thread >= LINES_AT_ONCE * WIDTH) return;
#pragma unroll
    for (u32 first_unit = 0; first_unit < LINE_UNITS; first_unit += WIDTH) {
      const u32 unit = first_unit + thread % WIDTH, inner = unit % RUN_UNITS * UNIT;
      const T* from = origin + thread / WIDTH * n.w_pitch + (unit / RUN_UNITS * GROUP_RUN + inner);
      const bool has_unit = GROUP_RUN % (RUN_UNITS * UNIT) == 0 || first_inner + inner < GROUP_RUN;
#pragma unroll(sizeof(unrolled) > 1 ? 16 : 1)
      for (u32 lines_on = 0; lines_on < LINES; lines_on += LINES_AT_ONCE, from += LINES_AT_ONCE * n.w_pitch) {
        const u32 line = lines_on + thread / WIDTH;
        const bool wanted = (LINE_UNITS % WIDTH == 0 || unit < LINE_UNITS) && (LINES % LINES_AT_ONCE == 0 || line < LINES);
        move(wanted, to + line_start(line) + unit, from, has_unit && (GROUP_LINES % LINES == 0 || first_line + line < GROUP_LINES));
      }
    }
  };
  if (is_aligned) {
    for_each_unit([](bool wanted, Unit* unit, const T* from, bool real) { copy_async_if<16>(wanted, unit, from, real); }, 0);
    barrier_track_copies(tracker);
  } else {
    for_each_unit([](bool wanted, Unit* unit, const T* from, bool real) {
      if (wanted) Run<T, UNIT>::load_each(from, 1, 0, real ? UNIT : 0).write((T*)unit);
    }, false);
  }
}

// The operand of one step, for the warp's block of 16 rows from `first_row` on: units `unit` and the next, at one tap.
// Steps whose elements lie in one vector share its load.
DEVICE void load_raw_fragment(u32 (&a)[4], const Unit* weights, int first_row, int unit, int tap) {
  constexpr int PER_WORD = 4 / sizeof(T), VECTOR = RAW_VECTOR ? RAW_VECTOR : 1;
  const u32 lane = threadIdx.x % 32;
  const T* block = (const T*)weights + raw_offset(first_row, 0, 0);
  if constexpr (RAW_VECTOR == 0) {
    load_matrices<true>(a, block + raw_offset(lane & 8, lane % 8 + lane / 16 * 8, 0) + raw_offset(0, unit * UNIT, tap));
  } else {
    const T* own = block + raw_offset(lane / 4 * (OUT_CHANNELS_LAST ? 2 : 1), lane % 4 * PER_WORD, 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto offset = [&](int e) { return raw_offset(i % 2 * (OUT_CHANNELS_LAST ? 1 : 8), (unit + i / 2) * UNIT + e, tap); };
      const auto word = [&](int e) { return Run<T, VECTOR>::read(own + offset(e) / VECTOR * VECTOR).words[offset(e) % VECTOR / PER_WORD]; };
      const auto half = [&](int e) { return VECTOR > 1 && offset(e) % 2 ? 0x32 : 0x10; };
      if constexpr (is_same<T, float>) a[i] = __float_as_uint(round_tf32(__uint_as_float(word(0))));
      else if (VECTOR > 1 && offset(1) == offset(0) + 1) a[i] = word(0);
      else a[i] = __byte_perm(word(0), word(1), half(0) | (half(1) + 0x44) << 8);
    }
  }
}
