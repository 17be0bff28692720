#pragma once
// How every strategy writes its results. It needs `Epilogue`, `Tensors`, `Bias` and `Y` from conv/forward.jinja.

constexpr int OUT_CHANNELS = GROUPS * GROUP_OUT;
using EpilogueOperands = Words<Epilogue::OPERANDS>;

// The epilogue's first step. A strategy may start its sums from it, which saves an addition.
DEVICE float bias_of(const Tensors& io, int channel) { return HAS_BIAS ? to_float(load(io.bias + channel)) : 0.0f; }

template <class S> DEVICE auto* address_in(const S& stream, const Sizes& n, const Place& place) {
  return stream.at(place, OUT_CHANNELS, n.out_length);
}
DEVICE Y* first_result_at(const Tensors& io, const Sizes& n, const Place& place) {
  return address_in(Stream<0, Y, true, true, OUT_CHANNELS_LAST>{io.y}, n, place);
}

// Whether every result starts at a multiple of COUNT elements.
template <int COUNT> DEVICE bool results_are_aligned(const Tensors& io) {
  bool aligned = true;
  for_each_result(io, [&](auto result) { aligned &= Run<ElementOf<decltype(result)>, COUNT>::is_aligned(result.data); });
  return aligned;
}

// Single outputs of one channel, counted from position `start.t`, which need not lie inside the row.
struct OutputRow {
  Place start;
  Epilogue epilogue;
  Y* to;

  DEVICE OutputRow(const Tensors& io, const Sizes& n, const Place& start, const Epilogue& epilogue)
      : start(start), epilogue(epilogue), to(first_result_at(io, n, start)) {}
  DEVICE OutputRow(const Tensors& io, const Sizes& n, const Place& start)
      : OutputRow(io, n, start, Epilogue::for_row(io, start.item, start.channel)) {}

  DEVICE OutputRow from(int i) const {
    OutputRow later = *this;
    later.start.t += i;
    later.to += (i64)i * (OUT_CHANNELS_LAST ? OUT_CHANNELS : 1);
    return later;
  }

  DEVICE EpilogueOperands load_operands(const Tensors& io, const Sizes& n, int i) const {
    EpilogueOperands operands = {};
    Epilogue::for_each_operand(io, [&](auto operand) {
      operands.at[operand.INDEX] = load_bits(address_in(operand, n, start) + i * operand.position_step(OUT_CHANNELS));
    });
    return operands;
  }
  DEVICE void store(const Tensors& io, int i, float sum, const EpilogueOperands& operands) const {
    const auto results = Epilogue::apply<1, 0>(&epilogue, &sum, &operands);
    for_each_result(io, [&](auto result) {
      using E = ElementOf<decltype(result)>;
      E* row = result.INDEX == 0 ? (E*)to : result.data + (to - io.y);
      row[i * result.position_step(OUT_CHANNELS)] = from_float<E>(results.at[result.INDEX].at[0]);
    });
  }
  DEVICE void store(const Tensors& io, const Sizes& n, int i, float sum) const { store(io, i, sum, load_operands(io, n, i)); }
};

// COUNT neighbouring outputs, along a row or else across channels, moved as vectors where they lie that way in memory.
// The run may hang over the end of its axis; the other two coordinates of `start` are real.
template <int COUNT, bool ALONG_ROW> struct OutputRun {
  Place start;
  int channel_end;
  EpilogueOperands operands[COUNT];

  DEVICE int first() const { return ALONG_ROW ? start.t : start.channel; }
  DEVICE int size(const Sizes& n) const { return ALONG_ROW ? n.out_length : channel_end; }
  template <class S> DEVICE static i64 step(const Sizes& n) {
    return ALONG_ROW ? S::position_step(OUT_CHANNELS) : S::channel_step(n.out_length);
  }

  // Starts the loads of the epilogue's operands.
  DEVICE static OutputRun at(const Tensors& io, const Sizes& n, const Place& start, int channel_end = OUT_CHANNELS) {
    OutputRun run = {start, channel_end};
    Epilogue::for_each_operand(io, [&](auto operand) {
      using S = decltype(operand);
      const auto loaded = Run<ElementOf<S>, COUNT>::load_inside(address_in(operand, n, start), step<S>(n), run.first(), run.size(n));
#pragma unroll
      for (int i = 0; i < COUNT; ++i) run.operands[i].at[S::INDEX] = loaded.bits(i);
    });
    return run;
  }

  // `to` is the first result's address, and `epilogues` has one for each channel of the run. If ALIGNED, `to` is a multiple
  // of the run's size.
  template <bool ALIGNED = false>
  DEVICE void store(const Tensors& io, const Sizes& n, Y* to, const float* sums, const Epilogue* epilogues) const {
    const auto results = Epilogue::apply<COUNT, !ALONG_ROW>(epilogues, sums, operands);
    for_each_result(io, [&](auto result) {
      using S = decltype(result);
      using E = ElementOf<S>;
      E* own = S::INDEX == 0 ? (E*)to : result.data + (to - io.y);
      Run<E, COUNT>::rounded(results.at[S::INDEX].at).template store_inside<ALIGNED && S::INDEX == 0>(own, step<S>(n), first(), size(n));
    });
  }
};
