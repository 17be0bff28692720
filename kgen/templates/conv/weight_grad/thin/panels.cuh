#pragma once
// How wgrad_diagonals holds one channel of each side in shared memory. A panel is ROWS x COLUMNS plain positions in each of
// ITEMS batch items, and the shifted positions that they meet. Needs stages.cuh and the constants of diagonals.cu.jinja.

// A panel's shifted columns start at a whole unit, which is this far before the first tap's column.
constexpr int LEAD = (UNIT - PADDING % UNIT) % UNIT;
constexpr int BLOCK_TAP_ROWS = TAP_WARPS * TAP_ROWS, TAP_REACH = LEAD + (TAPS - 1) * DILATION;

// The channels and the first tap of a block's sums.
struct Corner {
  int plain_channel, shifted_channel, tap_row, tap;
};

// Where a panel starts. The cursor's item counts sets of ITEMS batch items.
struct Panel {
  int item, row, column, shifted_row, shifted_column;

  DEVICE Panel(const Sizes& n, const Corner& corner, Cursor at) : item(at.item * ITEMS) {
    const int band = at.piece / n.row_panels;
    row = band * ROWS, column = (at.piece - band * n.row_panels) * COLUMNS;
    shifted_row = row * STRIDE_H + corner.tap_row * DILATION_H - TOP_PADDING;
    shifted_column = column * STRIDE + corner.tap * DILATION - PADDING - LEAD;
  }
};

// One side of a panel. A row's pitch is an odd number of units, so that a matrix load meets no bank twice.
template <class Source> struct PanelSide {
  static constexpr bool SHIFTED = Source::IS_SHIFTED;
  static constexpr int HEIGHT = SHIFTED ? (ROWS - 1) * STRIDE_H + (BLOCK_TAP_ROWS - 1) * DILATION_H + 1 : ROWS;
  static constexpr int UNITS = SHIFTED ? ((COLUMNS - 1) * STRIDE + TAP_REACH) / UNIT + 1 : COLUMNS / UNIT;
  static constexpr int PITCH = (UNITS + SHIFTED) | 1;  // matrix loads take two units, so a shifted row ends in a spare one of zeros
  static constexpr bool MAY_COPY = !Source::INTERLEAVED && !Source::TAKES_PROLOGUE && (!SHIFTED || PADDING_MODE == Pad::zeros);
  uint4 units[ITEMS * HEIGHT * PITCH];

  DEVICE void clear_spare_units() {
#pragma unroll 1
    for (int line = threadIdx.x; line < ITEMS * HEIGHT; line += THREADS) units[line * PITCH + UNITS] = {};
  }

  // Columns outside the plane become zeros. Rows outside it, and items past the batch, must not be read.
  template <bool CAREFUL> DEVICE void fetch(const Source& side, const Tensors& io, const Corner& corner, const Panel& panel) {
    const Place start = {panel.item, SHIFTED ? corner.shifted_channel : corner.plain_channel, SHIFTED ? panel.shifted_column : panel.column};
    const int top = SHIFTED ? panel.shifted_row : panel.row;
    if constexpr (MAY_COPY && !CAREFUL) {
      const u32 offsets = misalignment<16>(side.data) | side.low_offset(1, 0, 0) | side.low_offset(0, 1, 0) | side.width();
      if (offsets % 8 == 0) return copy<8>(side, start, top);
      if (offsets % 4 == 0) return copy<4>(side, start, top);
      if (offsets % 2 == 0) return copy<2>(side, start, top);
    }
    load_each(side, io, start, top);
  }

 private:
  // A thread keeps to one unit of the rows, and takes every PASS-th row.
  static constexpr int PASS = THREADS / UNITS;
  static_assert(PASS > 0);

  // Calls visit(unit in shared memory, item, row of the plane, whether both are real) for each of this thread's units.
  template <int UNROLL, class Visit> DEVICE void for_each_unit(const Source& side, int first_item, int top, Visit visit) {
    if (threadIdx.x >= PASS * UNITS) return;
    auto visit_line = [&](u32 line) {
      const int item = ITEMS > 1 ? line / HEIGHT : 0, row = side.source_row(top + (int)line - item * HEIGHT);
      visit(units + line * PITCH + threadIdx.x % UNITS, item, row, (item < side.n.batch - first_item) & (row >= 0));
    };
    constexpr int LINES = ITEMS * HEIGHT, WHOLE = LINES / PASS * PASS;
#pragma unroll UNROLL
    for (int first = 0; first < WHOLE; first += PASS) visit_line(first + threadIdx.x / UNITS);
    if (WHOLE + threadIdx.x / UNITS < LINES) visit_line(WHOLE + threadIdx.x / UNITS);
  }

  template <int GRAIN> DEVICE void copy(const Source& side, const Place& start, int top) {
    const int column = start.t + threadIdx.x % UNITS * UNIT;
    const T* origin = opaque(side.at(start.item, start.channel, column));
    for_each_unit<4>(side, start.item, top, [&](uint4* to, u32 item, int row, bool real) {
      copy_unit<GRAIN>(to, origin + item * side.item_step() + row * side.width(), column, real ? side.width() : 0);
    });
  }

  // For any alignment, layout, padding mode and prologue.
  DEVICE void load_each(const Source& side, const Tensors& io, const Place& start, int top) {
    const int column = start.t + threadIdx.x % UNITS * UNIT;
    for_each_unit<1>(side, start.item, top, [&](uint4* to, int item, int row, bool real) {
      if (!real) return;
      const Place row_start = {start.item + item, start.channel, row * side.width()};
      const auto* from = side.at(row_start.item, start.channel, row_start.t);
      auto values = each<UNIT>([&](int i) { return to_float(side.padded(from, column + i)); });
      apply_prologue<1>(values.at, side, io, row_start, column);
      if constexpr (Source::TAKES_PROLOGUE && !SHIFTED) values = each<UNIT>([&](int i) { return column + i < side.width() ? values.at[i] : 0.0f; });
      Run<T, UNIT>::rounded(values.at).write((T*)to);
    });
  }
};
using PlainPanel = PanelSide<Plain>;
using ShiftedPanel = PanelSide<Shifted>;

struct Stages {
  uint4 zeros[ShiftedPanel::PITCH + PlainPanel::PITCH];  // stands for each row that is not real
  struct {
    ShiftedPanel shifted;
    PlainPanel plain;
  } at[STAGES];
};
