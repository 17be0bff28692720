#pragma once
// COUNT neighbouring elements of x on their way through the prologue: along a row, or else across channels.
// Needs sides.cuh.

// The run may hang over the ends of its axis, and gives garbage there. The other two coordinates of `start` are real.
template <int COUNT, bool ALONG_ROW> struct InputRun {
  static constexpr int CHANNELS = GROUPS * GROUP_IN, ROWS = ALONG_ROW ? 1 : COUNT;
  Run<X, COUNT> x;
  Words<Prologue::OPERANDS> operands[COUNT];
  Prologue rows[ROWS];

  // For elements that are already at hand. The prologue must have no operand that varies along a row.
  DEVICE static InputRun of(const Run<X, COUNT>& x, const Tensors& io, const Place& start) {
    InputRun run = {x};
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
      run.rows[i] = Prologue::for_row(io, start.item, ALONG_ROW ? start.channel : min(max(start.channel + i, 0), CHANNELS - 1));
    return run;
  }

  // Starts the loads of the elements and of their operands.
  DEVICE static InputRun at(const Tensors& io, const Sizes& n, const Place& start) {
    const int first = ALONG_ROW ? start.t : start.channel, size = ALONG_ROW ? n.length : CHANNELS;
    const i64 offset = input_offset(n, start.item, start.channel, start.t), x_step = ALONG_ROW == CHANNELS_LAST ? n.x_pitch : 1;
    InputRun run = of(Run<X, COUNT>::load_inside(io.x + offset, x_step, first, size), io, start);
    Prologue::for_each_operand(io, [&](auto operand) {
      using S = decltype(operand);
      const auto* from = S::IS_FULL ? operand.data + offset : operand.at(start, CHANNELS, n.length);
      const i64 step = S::IS_FULL ? x_step : ALONG_ROW ? 1 : S::channel_step(n.length);
      const auto loaded = Run<ElementOf<S>, COUNT>::load_inside(from, step, first, size);
#pragma unroll
      for (int i = 0; i < COUNT; ++i) run.operands[i].at[S::INDEX] = loaded.bits(i);
    });
    return run;
  }

  // What the gradient multiplies: the prologue's results, rounded to T.
  DEVICE Run<T, COUNT> finish() const {
    const auto values = each<COUNT>([&](int i) { return x.value(i); });
    return Run<T, COUNT>::rounded(Prologue::apply<COUNT, !ALONG_ROW>(rows, values.at, operands).at[0].at);
  }
};
