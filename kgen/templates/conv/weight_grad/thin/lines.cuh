#pragma once
// How wgrad_channels holds rows in shared memory. A line is one row of a strip: for each of ITEMS batch items, some columns,
// each with the block's channels. What is not real is zero.
// Needs band.cuh, input_run.cuh, stages.cuh and the constants of channels.cu.jinja.

// The first of a block's sums.
struct Corner {
  int group, tap_row, tap;
};

// A block's place: DEPTH steps of a strip, from `step` on. The cursor's item counts sets of ITEMS batch items.
struct Round {
  Cursor at;
  Band band;
  int column, step;

  DEVICE Round(const Sizes& n, Cursor at, int first_tap_row) : at(at), step(0) {
    const int index = at.piece / n.row_strips;
    band = Band::numbered(n, index, first_tap_row, is_real(n));
    column = (at.piece - index * n.row_strips) * COLUMNS;
  }
  DEVICE bool is_real(const Sizes& n) const { return at.item * ITEMS < n.batch; }
  DEVICE void advance(const Sizes& n, int first_tap_row) {
    if ((step += DEPTH) >= n.band_steps) *this = Round(n, at.plus(n, n.splits), first_tap_row);
  }
};

// One side's lines in a stage. Columns that are a stride apart lie next to each other, and a column's pitch is odd, so that
// a matrix load meets no bank twice. Each shifted column ends in a spare unit, which stays zero. Offsets and sizes are in units.
template <class Source> struct Lines {
  static constexpr bool SHIFTED = Source::IS_SHIFTED;
  static constexpr int GROUP_CHANNELS = SHIFTED ? SHIFTED_CHANNELS : PLAIN_CHANNELS, CHANNELS = GROUPS * GROUP_CHANNELS;
  static constexpr int STEP = SHIFTED ? STRIDE : 1, WIDTH = (COLUMNS - 1) * STEP + (SHIFTED ? (TAPS - 1) * DILATION : 0) + 1;
  static constexpr int UNITS = (BLOCK_GROUPS * GROUP_CHANNELS + UNIT - 1) / UNIT, PITCH = (UNITS + SHIFTED) | 1;
  static constexpr int PHASE_COLUMNS = (WIDTH + STEP - 1) / STEP, ITEM_SIZE = STEP * PHASE_COLUMNS * PITCH, SIZE = ITEMS * ITEM_SIZE;
  static constexpr int COUNT = SHIFTED ? DEPTH * PHASES : DEPTH, SLOTS = ITEMS * WIDTH * UNITS;
  static constexpr int GRAIN = CHANNELS % 8 == 0 ? 8 : CHANNELS % 4 == 0 ? 4 : 2;  // channels in one asynchronous copy
  static constexpr bool MAY_COPY = CHANNELS % 2 == 0 && !Source::TAKES_PROLOGUE && (!SHIFTED || PADDING_MODE == Pad::zeros);
  static constexpr int ROW_GAP = SHIFTED ? ROW_DILATION : ROW_STEP;  // between two of a band's rows

  static constexpr DEVICE int offset(int item, int column) { return item * ITEM_SIZE + (column % STEP * PHASE_COLUMNS + column / STEP) * PITCH; }
  // Which of the band's rows a line holds, counted from the round's first.
  static constexpr DEVICE int nth_row(int line) { return SHIFTED ? line / PHASES * ROW_STRIDE + line % PHASES : line; }
  DEVICE static int first_row(const Round& round) { return SHIFTED ? round.band.shifted_row(round.step * ROW_STRIDE) : round.band.plain_row(round.step); }
  DEVICE static auto real_rows(const Round& round) {
    if constexpr (SHIFTED) return round.band.real_shifted_rows(round.step);
    else return round.band.real_steps(round.step) >> HISTORY;
  }
  DEVICE static bool is_aligned(const Source& side) {
    return !MAY_COPY || (misalignment<16>(side.data) | side.low_offset(1, 0, 0) | side.low_offset(0, 0, 1)) % GRAIN == 0;
  }

  // The same unit of every line, which one thread brings in. If it is not real, it is zero. `place.t` is its column.
  struct Slot {
    Place place;
    int offset;
    bool real;

    DEVICE Slot(const Source& side, const Corner& corner, const Round& round, u32 index) {
      const int unit = index % UNITS, column = index / UNITS % WIDTH, item = index / UNITS / WIDTH;
      const int start = SHIFTED ? round.column * STRIDE + corner.tap * DILATION - PADDING : round.column;
      place = {round.at.item * ITEMS + item, corner.group * GROUP_CHANNELS + unit * UNIT, side.source(start + column)};
      offset = Lines::offset(item, column) + unit;
      real = place.t >= 0 && place.item < side.n.batch && place.channel < CHANNELS;
    }
  };
};
using PlainLines = Lines<Plain>;
using ShiftedLines = Lines<Shifted>;

struct Stage {
  uint4 plain[PlainLines::COUNT * PlainLines::SIZE], shifted[ShiftedLines::COUNT * ShiftedLines::SIZE];

  DEVICE void clear_spare_units() {
    for (int column = threadIdx.x; column < ShiftedLines::COUNT * ShiftedLines::SIZE / ShiftedLines::PITCH; column += THREADS)
      shifted[column * ShiftedLines::PITCH + ShiftedLines::UNITS] = {};
  }
};

// Fills a side's lines by asynchronous copies. A thread finds its slots once for each strip, and then moves down.
template <class Source, bool COPIES> class Fetcher {
  using L = Lines<Source>;
  static constexpr int OWN = (L::SLOTS + THREADS - 1) / THREADS;
  const T* from[OWN] = {};
  int offsets[OWN] = {}, channels[OWN] = {};

 public:
  DEVICE void fetch(uint4* lines, const Source& side, const Tensors&, const Corner& corner, const Round& round) {
    const i64 row_pitch = side.width() * side.position_step();
    const auto round_rows = L::real_rows(round);
    if (round.step == 0) {
#pragma unroll
      for (int i = 0; i < OWN; ++i) {
        const typename L::Slot slot(side, corner, round, i * THREADS + threadIdx.x);
        from[i] = side.at(slot.place.item, slot.place.channel, slot.place.t) + L::first_row(round) * row_pitch;
        offsets[i] = slot.offset, channels[i] = slot.real ? L::CHANNELS - slot.place.channel : 0;
      }
    }
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      if ((i + 1) * THREADS > L::SLOTS && i * THREADS + threadIdx.x >= L::SLOTS) break;
      const auto real_rows = channels[i] ? round_rows : 0;
      uint4* to = opaque_shared(lines + offsets[i]);
#pragma unroll
      for (int line = 0; line < L::COUNT; ++line) {
        copy_unit<L::GRAIN>(to + line * L::SIZE, from[i], 0, !bit_of(real_rows, L::nth_row(line)) ? 0 : L::GRAIN == UNIT ? UNIT : channels[i]);
        from[i] = opaque(from[i] + (L::nth_row(line + 1) - L::nth_row(line)) * L::ROW_GAP * row_pitch);
      }
    }
  }
};

// The same through registers, for any alignment, padding mode and prologue.
template <class Source> struct Fetcher<Source, false> {
  using L = Lines<Source>;
  static constexpr int BATCH = L::MAY_COPY ? 1 : L::COUNT < 4 ? L::COUNT : 4;  // units in flight; misaligned calls are rare

  DEVICE void fetch(uint4* lines, const Source& side, const Tensors& io, const Corner& corner, const Round& round) {
#pragma unroll 1
    for (int index = threadIdx.x; index < L::SLOTS; index += THREADS) {
      const typename L::Slot slot(side, corner, round, index);
#pragma unroll 1
      for (int first = 0; first < L::COUNT; first += BATCH) {
        auto is_real = [&](int i) { return first + i < L::COUNT && bit_of(L::real_rows(round), L::nth_row(first + i)); };
        InputRun<UNIT, false> inputs[BATCH] = {};
        Run<T, UNIT> units[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          if (!slot.real || !is_real(i)) continue;
          const int row = side.source_row(L::first_row(round) + L::nth_row(first + i) * L::ROW_GAP);
          const Place place = {slot.place.item, slot.place.channel, row * side.width() + slot.place.t};
          if constexpr (Source::TAKES_PROLOGUE) inputs[i] = InputRun<UNIT, false>::at(io, side.n, place);
          else units[i] = Run<T, UNIT>::load_inside(side.at(place.item, place.channel, place.t), 1, place.channel, L::CHANNELS);
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          if (Source::TAKES_PROLOGUE && slot.real && is_real(i)) units[i] = inputs[i].finish();
          if (first + i < L::COUNT) units[i].write((T*)(lines + (first + i) * L::SIZE + slot.offset));
        }
      }
    }
  }
};
