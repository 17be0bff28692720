#pragma once
// The prologue, for kernels that hold a window of a row in registers. Needs sides.cuh.

// If the side has a prologue: runs it on a window's values from FIRST on, rounds them to T, and zeroes their zero padding.
// The row begins at `row_start`, and the window at its column `start`, which counts padding. Eight values at a time keep a
// warp busy, and need few registers.
template <int STEP, int FIRST = 0, class Source, int COUNT>
DEVICE void apply_prologue(float (&values)[COUNT], const Source& side, const Tensors& io, const Place& row_start, int start) {
  if constexpr (Source::TAKES_PROLOGUE && FIRST < COUNT) {
    constexpr int N = COUNT - FIRST < 8 ? COUNT - FIRST : 8;
    const Prologue row = Prologue::for_row(io, row_start.item, row_start.channel);
    Words<Prologue::OPERANDS> operands[N] = {};
    bool real[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int column = side.source(start + (FIRST + i) * STEP);
      const Place place = {row_start.item, row_start.channel, row_start.t + column};
      real[i] = column >= 0;
      if (real[i]) operands[i] = load_prologue_operands(io, side.n, side.at(place.item, place.channel, place.t), place);
    }
    const auto results = Prologue::apply<N, 0>(&row, values + FIRST, operands);
#pragma unroll
    for (int i = 0; i < N; ++i) values[FIRST + i] = real[i] || !Source::IS_SHIFTED ? to_float(from_float<T>(results.at[0].at[i])) : 0.0f;
    apply_prologue<STEP, FIRST + N>(values, side, io, row_start, start);
  }
}
