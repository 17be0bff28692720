#pragma once
#include "lib/vectors.cuh"
// Elements of any type (float, f16, bf16 or bool), one at a time and in runs of neighbours.

template <class E> constexpr int PER_VECTOR = 16 / sizeof(E);

// An element's bits stay unconverted in a register until they are used, so that nothing waits for the load before then.
template <class E> DEVICE u32 load_bits(const E* from) { return load((const typename BitsOf<sizeof(E)>::type*)from); }
template <class E> DEVICE u32 read_bits(const E* from) { return *(const typename BitsOf<sizeof(E)>::type*)from; }
template <class E> DEVICE void write_bits(E* to, u32 bits) { *(typename BitsOf<sizeof(E)>::type*)to = bits; }

// The element in the lowest bits.
template <class E> DEVICE float bits_to_float(u32 bits) {
  if constexpr (sizeof(E) == 4) return __uint_as_float(bits);
  else if constexpr (sizeof(E) == 2) return to_float(E{(u16)bits});
  else return (u8)bits ? 1.0f : 0.0f;
}

// Element i of packed words, moved to the lowest bits.
template <class E> DEVICE u32 packed_bits(const u32* words, int i) { return words[i * sizeof(E) / 4] >> (i * sizeof(E) % 4 * 8); }

// COUNT neighbouring elements, packed as they lie in memory.
template <class E, int COUNT> struct Run {
  static constexpr int BYTES = COUNT * sizeof(E), ACCESS = BYTES < 16 ? BYTES : 16;  // the widest access, in bytes
  using Access = typename BitsOf<ACCESS>::type;
  union {
    u32 words[(BYTES + 3) / 4];
    Access accesses[BYTES / ACCESS];
  };

  DEVICE static bool is_aligned(const E* at) { return (u64)at % ACCESS == 0; }
  DEVICE u32 bits(int i) const { return packed_bits<E>(words, i); }
  DEVICE float value(int i) const { return word_float<E>(words, i); }

  DEVICE static Run rounded(const float* values) {
    Run run = {};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if constexpr (sizeof(E) == 4) run.words[i] = __float_as_uint(values[i]);
      else if constexpr (sizeof(E) == 1) run.words[i / 4] |= (u32)(values[i] != 0.0f) << (i % 4 * 8);
      else if (i % 2 == 0) run.words[i / 2] = pair_from_floats<E>(values[i], values[i + 1 < COUNT ? i + 1 : i]);
    }
    return run;
  }

  // These two take an aligned address in either memory.
  DEVICE static Run read(const E* from) {
    Run run = {};
#pragma unroll
    for (int i = 0; i < BYTES / ACCESS; ++i) run.accesses[i] = ((const Access*)from)[i];
    return run;
  }
  DEVICE void write(E* to) const {
#pragma unroll
    for (int i = 0; i < BYTES / ACCESS; ++i) ((Access*)to)[i] = accesses[i];
  }

  // The same for global memory, as a predicated store and never a branch.
  DEVICE void write_if(bool wanted, E* to) const {
#pragma unroll
    for (int i = 0; i < BYTES / ACCESS; ++i) store_if(wanted, (Access*)to + i, accesses[i]);
  }

  DEVICE static Run load_aligned(const E* from) {
    Run run = {};
#pragma unroll
    for (int i = 0; i < BYTES / ACCESS; ++i) run.accesses[i] = load((const Access*)from + i);
    return run;
  }

  DEVICE static Run load_aligned_or_zero(u32 wanted, const E* from) {
    Run run = {};
#pragma unroll
    for (int i = 0; i < BYTES / ACCESS; ++i) load_or_zero(wanted, run.words + 4 * i, (const Access*)from + i);
    return run;
  }

  // The rest take any address in global memory, with the elements `step` apart. The run starts at index `first` of an
  // axis of `size` elements, and only the elements inside the axis are touched.
  DEVICE static Run load_each(const E* from, i64 step, int first, int size) {
    Run run = {};
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if ((u32)(first + i) < (u32)size) run.words[i * sizeof(E) / 4] |= load_bits(from + i * step) << (i * sizeof(E) % 4 * 8);
    return run;
  }
  DEVICE static Run load_inside(const E* from, i64 step, int first, int size) {
    return step == 1 && first >= 0 && first <= size - COUNT && is_aligned(from) ? load_aligned(from) : load_each(from, step, first, size);
  }
  template <bool KNOWN_ALIGNED = false> DEVICE void store_inside(E* to, i64 step, int first, int size) const {
    if (step == 1 && first >= 0 && first <= size - COUNT && (KNOWN_ALIGNED || is_aligned(to))) {
      write(to);
    } else if (first > -COUNT && first < size) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
        if ((u32)(first + i) < (u32)size) write_bits(to + i * step, bits(i));
    }
  }
};
