#pragma once
// COUNT values of one padded row, STEP positions apart, on their way from global memory into registers.
// `fetch` only starts the loads, so that those of several windows are in flight together.
// Needs sides.cuh and VECTOR.

template <class Source, int COUNT, int STEP, bool BY_UNITS = (VECTOR && STEP == 1 && COUNT > 2 && !Source::INTERLEAVED)>
struct Window {
  using E = typename Source::Element;
  E elements[COUNT];

  DEVICE void fetch(const Source& side, const E* row, int first) {
    if (COUNT > 1 && first >= 0 && first < side.length() - (COUNT - 1) * STEP) {
      const E* start = row + first * side.position_step();
#pragma unroll
      for (int i = 0; i < COUNT; ++i) elements[i] = load(start + i * STEP * side.position_step());
    } else {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) elements[i] = side.padded(row, first + i * STEP);
    }
  }
  DEVICE void unpack(float (&values)[COUNT], const Source&, int) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = to_float(elements[i]);
  }
};

// The form that loads aligned units. They may reach into neighbouring rows, but never out of the tensor.
template <class Source, int COUNT> struct Window<Source, COUNT, 1, true> {
  using E = typename Source::Element;
  static constexpr bool MAPPED = Source::IS_SHIFTED && PADDING_MODE != Pad::zeros;
  static constexpr int UNIT = PER_VECTOR<E>, UNITS = Unaligned<COUNT, E>::UNITS;
  Unaligned<COUNT, E> raw;
  int shift;

  static DEVICE bool inside(const Source& side, int first) { return first >= 0 && first <= side.length() - COUNT; }

  DEVICE void fetch(const Source& side, const E* row, int first) {
    shift = misalignment<16>(row + first);
    const E* start = row + first - shift;
    if (start >= side.data && start + UNITS * UNIT <= side.end() && (!MAPPED || inside(side, first))) {
#pragma unroll
      for (int i = 0; i < UNITS; ++i)
        raw.set_unit(i, i * UNIT < COUNT || i * UNIT < COUNT + shift ? load((const uint4*)start + i) : uint4{});
    } else {
      shift = 0;
#pragma unroll
      for (int i = 0; i < UNITS; ++i) {
        Vec<E, UNIT> unit;
#pragma unroll
        for (int e = 0; e < UNIT; ++e) unit.at[e] = i * UNIT + e < COUNT ? side.padded(row, first + i * UNIT + e) : E{};
        raw.set_unit(i, bit_cast<uint4>(unit));
      }
    }
  }
  // Values past the end of a plain row are garbage, which the caller must skip. So is zero padding that awaits a prologue.
  DEVICE void unpack(float (&values)[COUNT], const Source& side, int first) {
    raw.align(shift);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = raw.value(i);
    if (Source::IS_SHIFTED && !Source::TAKES_PROLOGUE && !MAPPED && !inside(side, first)) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) values[i] = (u32)(first + i) < (u32)side.length() ? values[i] : 0.0f;
    }
  }
};

// If the side has a prologue: runs it on a window's values from FIRST on, rounds them to T, and zeroes their zero padding.
// The window starts at `start` of the padded row. Eight values at a time keep a warp busy, and need few registers.
template <int STEP, int FIRST = 0, class Source, int COUNT>
DEVICE void apply_prologue(float (&values)[COUNT], const Source& side, const Tensors& io, const Place& start) {
  if constexpr (Source::TAKES_PROLOGUE && FIRST < COUNT) {
    constexpr int N = COUNT - FIRST < 8 ? COUNT - FIRST : 8;
    const Prologue row = Prologue::for_row(io, start.item, start.channel);
    Words<Prologue::OPERANDS> operands[N] = {};
    bool real[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int t = side.source(start.t + (FIRST + i) * STEP);
      real[i] = t >= 0;
      if (real[i]) operands[i] = load_prologue_operands(io, side.n, side.at(start.item, start.channel, t), {start.item, start.channel, t});
    }
    const auto results = Prologue::apply<N, 0>(&row, values + FIRST, operands);
#pragma unroll
    for (int i = 0; i < N; ++i) values[FIRST + i] = real[i] || !Source::IS_SHIFTED ? to_float(from_float<T>(results.at[0].at[i])) : 0.0f;
    apply_prologue<STEP, FIRST + N>(values, side, io, start);
  }
}
