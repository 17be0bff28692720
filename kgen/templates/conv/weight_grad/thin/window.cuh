#pragma once
// COUNT values of one padded row, STEP positions apart, on their way from global memory into registers.
// `fetch` only starts the loads, so that those of several windows are in flight together.
// Needs sides.cuh and VECTOR.

template <class Source, int COUNT, int STEP, bool BY_UNITS = (VECTOR && STEP == 1 && COUNT > 2 && !Source::INTERLEAVED)>
struct Window {
  using E = typename Source::Element;
  u32 words[COUNT];

  DEVICE void fetch(const Source& side, const E* row, int first) {
    if constexpr (!Source::IS_SHIFTED || PADDING_MODE == Pad::zeros) {
      // With a branch, the lanes at an edge would start their loads only when the other lanes' have arrived.
      const E* start = opaque(row + first * side.position_step());
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
        words[i] = Run<E, 1>::load_aligned_or_zero((u32)(first + i * STEP) < (u32)side.width(), start + i * STEP * side.position_step()).words[0];
    } else if (COUNT > 1 && first >= 0 && first < side.width() - (COUNT - 1) * STEP) {
      const E* start = row + first * side.position_step();
#pragma unroll
      for (int i = 0; i < COUNT; ++i) words[i] = load_bits(start + i * STEP * side.position_step());
    } else {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) words[i] = bit_cast<typename BitsOf<sizeof(E)>::type>(side.padded(row, first + i * STEP));
    }
  }
  DEVICE void unpack(float (&values)[COUNT], const Source&, int) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = bits_to_float<E>(words[i]);
  }
};

// The form that loads aligned units. They may reach into neighbouring rows, but never out of the tensor.
template <class Source, int COUNT> struct Window<Source, COUNT, 1, true> {
  using E = typename Source::Element;
  static constexpr bool MAPPED = Source::IS_SHIFTED && PADDING_MODE != Pad::zeros;
  static constexpr int UNIT = PER_VECTOR<E>, UNITS = Unaligned<COUNT, E>::UNITS;
  Unaligned<COUNT, E> raw;
  int shift;

  static DEVICE bool inside(const Source& side, int first) { return first >= 0 && first <= side.width() - COUNT; }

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
      for (int i = 0; i < COUNT; ++i) values[i] = (u32)(first + i) < (u32)side.width() ? values[i] : 0.0f;
    }
  }
};
