#pragma once
// What one warp of wgrad_channels sums. Each product runs over 16 positions of a row. Its 8 columns are a unit of plain
// channels, and its 16 rows are a unit of shifted channels at two taps. Needs careful.cuh and lines.cuh.

// A block's sums are numbered in the order of dw's memory, and then come those of dbias.
constexpr int BLOCK_CHANNELS = BLOCK_GROUPS * PLAIN_CHANNELS, BLOCK_TAPS = TAP_ROWS * TAPS, BLOCK_FILTER = SHIFTED_CHANNELS * BLOCK_TAPS;
constexpr int BLOCK_WEIGHTS = BLOCK_CHANNELS * BLOCK_FILTER, BLOCK_SUMS = BLOCK_WEIGHTS + (HAS_BIAS && !TRANSPOSED ? BLOCK_CHANNELS : 0);

// A plain and a shifted unit that share a group.
struct Tile {
  int plain_unit, shifted_unit;

  DEVICE static Tile numbered(int index) {
    Tile tile = {};
#pragma unroll
    for (int unit = 0, before = 0; unit < PlainLines::UNITS; ++unit) {
      const int first_group = unit * UNIT / PLAIN_CHANNELS, last_group = min((unit * UNIT + UNIT - 1) / PLAIN_CHANNELS, BLOCK_GROUPS - 1);
      const int first = first_group * SHIFTED_CHANNELS / UNIT, end = ((last_group + 1) * SHIFTED_CHANNELS + UNIT - 1) / UNIT;
      if (index >= before) tile = {unit, first + index - before};
      before += end - first;
    }
    return tile;
  }
};

struct BlockSum {
  int channel, member, tap;
  bool is_bias;

  DEVICE static BlockSum numbered(int index) {
    if (index >= BLOCK_WEIGHTS) return {index - BLOCK_WEIGHTS, 0, 0, true};
    const int rest = index % BLOCK_FILTER;
    if (WEIGHTS_CHANNELS_LAST) return {index / BLOCK_FILTER, rest % SHIFTED_CHANNELS, rest / SHIFTED_CHANNELS};
    return {index / BLOCK_FILTER, rest / BLOCK_TAPS, rest % BLOCK_TAPS};
  }
  DEVICE int number() const { return channel * BLOCK_FILTER + (WEIGHTS_CHANNELS_LAST ? tap * SHIFTED_CHANNELS + member : member * BLOCK_TAPS + tap); }
};

class UnitProducts {
  // Taps pair up along the filter's rows. Those of an odd last column pair up down it, with the shifted row before.
  static constexpr int PAIRS = TAPS / 2;
  static constexpr bool HAS_ODD_COLUMN = TAPS % 2;
  float row_pairs[TAP_ROWS][PAIRS ? PAIRS : 1][4] = {}, column_pairs[(TAP_ROWS + 1) / 2][4] = {}, bias[4] = {};
  u32 plain_rows[HISTORY + DEPTH + 1][2] = {}, last_column[2] = {};
  Tile tile;
  int way, plain_offset, shifted_offset;  // of the rows that this lane gives to matrix loads

  // The warp's position k, as an offset in a line.
  template <class L> DEVICE int offset_of(int k) const { return (16 * way + k) / COLUMNS * L::ITEM_SIZE + (16 * way + k) % COLUMNS * L::PITCH; }

  // The position whose shifted row this lane gives to matrix loads.
  DEVICE static int shifted_position() { return threadIdx.x / 16 % 2 * 8 + threadIdx.x % 8; }

  // A lane whose position is not real reads spare units instead, of the column that keeps it on the same banks.
  DEVICE int careful_offset(const Sizes& n, const Round& round) const {
    const int k = shifted_position(), offset = offset_of<ShiftedLines>(k) + tile.shifted_unit;
    const int item = round.at.item * ITEMS + (16 * way + k) / COLUMNS, column = round.column + (16 * way + k) % COLUMNS;
    const int spare_column = (offset - ShiftedLines::UNITS) * ShiftedLines::PITCH & 7;  // an odd number is its own inverse modulo 8
    return item < n.batch && column < n.plain_width ? offset : spare_column * ShiftedLines::PITCH + ShiftedLines::UNITS;
  }

 public:
  DEVICE UnitProducts(Tile tile, int way) : tile(tile), way(way) {
    plain_offset = opaque(offset_of<PlainLines>(threadIdx.x % 16) + tile.plain_unit);
    shifted_offset = opaque(offset_of<ShiftedLines>(shifted_position()) + tile.shifted_unit);
  }

  DEVICE bool has_finite_sums() const { return is_finite(row_pairs) & is_finite(column_pairs); }

  template <bool CAREFUL> DEVICE void add(const Stage& stage, const Sizes& n, const Round& round) {
    const int lane = threadIdx.x % 32;
    const auto real_steps = round.band.real_steps(round.step);
    if (round.step == 0) {
      if (CAREFUL) shifted_offset = careful_offset(n, round);
#pragma unroll
      for (int i = 0; i < HISTORY; ++i) plain_rows[i][0] = plain_rows[i][1] = 0;
    }
    const uint4 *plain = stage.plain + plain_offset, *shifted = stage.shifted + shifted_offset;
    // Two taps of the shifted side: one at `offset`, and one `gap` further on.
    auto load_taps = [&](u32(&words)[4], int offset, int gap) {
      load_matrices<true>(words, opaque_shared(shifted + (lane & 8 ? gap : 0)) + offset);
    };
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      if (i % 2 == 0) {
        u32 two_rows[4];
        load_matrices<true>(two_rows, opaque_shared(plain + (i + 1 < DEPTH ? lane / 16 * PlainLines::SIZE : 0)) + i * PlainLines::SIZE);
#pragma unroll
        for (int word = 0; word < 4; ++word) plain_rows[HISTORY + i + word / 2][word % 2] = two_rows[word];
      }
      if constexpr (HAS_BIAS && !TRANSPOSED) add_columns(bias, plain_rows[HISTORY + i][0], plain_rows[HISTORY + i][1]);
#pragma unroll
      for (int phase = 0; phase < PHASES; ++phase) {
        const int line = i * PHASES + phase;
        auto at = [&](int tap) { return line * ShiftedLines::SIZE + ShiftedLines::offset(0, tap * DILATION); };
        u32 taps[PAIRS + 1][4];
#pragma unroll
        for (int pair = 0; pair < PAIRS; ++pair) load_taps(taps[pair], at(2 * pair), at(2 * pair + 1) - at(2 * pair));
        if constexpr (HAS_ODD_COLUMN) {
          const int gap = line > 0 ? ShiftedLines::SIZE : 0;  // the line before the first has left shared memory
          load_taps(taps[PAIRS], at(TAPS - 1) - gap, gap);
          if (line == 0) taps[PAIRS][0] = last_column[0], taps[PAIRS][2] = last_column[1];
          if (line == ShiftedLines::COUNT - 1) last_column[0] = taps[PAIRS][1], last_column[1] = taps[PAIRS][3];
        }
#pragma unroll
        for (int pair = 0; pair < PAIRS + HAS_ODD_COLUMN; ++pair)
#pragma unroll
          for (int tap_row = phase; tap_row < TAP_ROWS; tap_row += ROW_STRIDE) {
            const int earlier = HISTORY + i - tap_row / ROW_STRIDE;
            float* sums = pair < PAIRS ? row_pairs[tap_row][pair] : column_pairs[tap_row / 2];
            if ((pair < PAIRS || tap_row % 2 || tap_row == TAP_ROWS - 1) && (!CAREFUL || bit_of(real_steps, earlier)))
              mma<T>(sums, taps[pair], plain_rows[earlier][0], plain_rows[earlier][1]);
          }
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * HISTORY; ++i) plain_rows[i / 2][i % 2] = plain_rows[DEPTH + i / 2][i % 2];
  }

  // As `add_over_ways` takes them.
  DEVICE void leave_in_shared_memory() const {
    float* sums = (float*)shared_memory() + way * BLOCK_SUMS;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int channel = tile.plain_unit * UNIT + lane % 4 * 2 + e;
      const int member = tile.shifted_unit * UNIT + lane / 4 - channel / PLAIN_CHANNELS * SHIFTED_CHANNELS;
      if (channel >= BLOCK_CHANNELS || member < 0 || member >= SHIFTED_CHANNELS) continue;
      if (HAS_BIAS && !TRANSPOSED && member == 0) sums[BLOCK_WEIGHTS + channel] = bias[e];
#pragma unroll
      for (int tap_row = 0; tap_row < TAP_ROWS; ++tap_row)
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap) {
          const bool is_second = tap < 2 * PAIRS ? tap % 2 : tap_row % 2 || tap_row == TAP_ROWS - 1;
          const float* pair = tap < 2 * PAIRS ? row_pairs[tap_row][tap / 2] : column_pairs[tap_row / 2];
          sums[BlockSum{channel, member, tap_row * TAPS + tap}.number()] = pair[2 * is_second + e];
        }
    }
  }
};
