#pragma once
#include "lib/tf32.cuh"
// Builds both operands from global memory. A unit is 16 bytes: UNIT neighbouring input channels of one position, or of
// one row and tap. Eight units in a row are a tensor core's matrix, wherever they start, so a tap is only an offset.
// It needs T, UNIT and PARTS.

using Unit = Vec<T, UNIT>;

template <class E> struct Source {
  const E* first;  // its first channel: readable even where the unit is not real
  int channels;  // how many exist; the rest become zeros
  bool real;  // else it is all zeros
  int slot;  // where the unit goes, or -1
  Place place;  // of an input unit's first channel
};

// Float32 operands are rounded to TF32. For full precision, what the rounding lost is a second part, `part_pitch` on.
DEVICE void put_unit(Unit* to, int part_pitch, const Unit& unit) {
  if constexpr (is_same<T, float>) {
    u32 terms[4][PARTS];
#pragma unroll
    for (int e = 0; e < 4; ++e) split_tf32(terms[e], to_float(unit.at[e]));
#pragma unroll
    for (int part = 0; part < PARTS; ++part)
      *(uint4*)(to + part * part_pitch) = {terms[0][part], terms[1][part], terms[2][part], terms[3][part]};
  } else {
    *(uint4*)to = bit_cast<uint4>(unit);
  }
}

// Makes a unit of what was loaded, unchanged. The input's other way is `ThroughPrologue`.
struct AsLoaded {
  struct Operands {};
  DEVICE Operands load_operands(const Source<T>&) const { return {}; }
  DEVICE void enter(int, const Source<T>&) {}

  template <int LOADS> DEVICE Unit finish(const Source<T>& source, const u32 (&loaded)[LOADS], const Operands&) const {
    Vec<u32, 4> words;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if constexpr (LOADS == 4) words.at[j] = source.real ? loaded[j] : 0;
      else words.at[j] = __byte_perm(loaded[2 * j], loaded[2 * j + 1], source.real ? 0x5410 : 0x3232);
    }
    return bit_cast<Unit>(words);
  }
};

// Moves COUNT units a thread, BATCH at a time. Their channels are `step` apart, or one aligned vector if VECTOR.
// `ready` runs once the first loads are under way, and before anything is stored. If ORDERED, it holds a barrier, and the
// compiler must keep each batch's loads together, ahead of its stores.
// APART: the units' addresses are not a constant apart, so their loads can share no arithmetic.
template <int COUNT, int BATCH, bool VECTOR, bool ORDERED = false, bool APART = false, class Locate, class Convert, class Ready>
DEVICE void gather(Unit* tile, int part_pitch, int step, Locate locate, Convert convert, Ready ready) {
  constexpr int LOADS = VECTOR ? 4 : UNIT;
  const auto read = [](auto* from) { return ORDERED ? load_in_order(from) : load(from); };
  convert.enter(0, locate(0));
#pragma unroll
  for (int first = 0; first < COUNT; first += BATCH) {
    u32 loaded[BATCH][LOADS];
    typename Convert::Operands operands[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH && first + i < COUNT; ++i) {
      const auto source = locate(first + i);
      if constexpr (VECTOR) {
        const uint4 v = source.channels > 0 ? read((const uint4*)source.first) : uint4{};
        loaded[i][0] = v.x, loaded[i][1] = v.y, loaded[i][2] = v.z, loaded[i][3] = v.w;
      } else {
        const auto* from = (const typename BitsOf<sizeof(*source.first)>::type*)source.first;
#pragma unroll
        for (int e = 0; e < UNIT; ++e) loaded[i][e] = e < source.channels ? read(APART && e ? stepped(from, e, step) : from + (i64)e * step) : 0;
      }
      operands[i] = convert.load_operands(source);
    }
    if (first == 0) ready();
    else if constexpr (ORDERED) __syncwarp();
#pragma unroll
    for (int i = 0; i < BATCH && first + i < COUNT; ++i) {
      const auto source = locate(first + i);
      if (first + i > 0) convert.enter(first + i, source);
      const Unit unit = convert.finish(source, loaded[i], operands[i]);
      if (source.slot >= 0) put_unit(tile + source.slot, part_pitch, unit);
    }
    if (ORDERED && first + BATCH < COUNT) __syncwarp();
  }
}

// `gather` for aligned vectors that need no conversion. They bypass the registers, so the caller need not wait for them.
template <int COUNT, class Locate, class Ready> DEVICE void copy_units(Unit* tile, Locate locate, Ready ready) {
  ready();
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    const auto source = locate(i);
    copy_async_if<16>(source.slot >= 0, tile + source.slot, source.first, source.real && source.channels > 0);
  }
}
