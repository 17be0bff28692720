#pragma once
#include "lib/types.cuh"
#include "lib/ptx.cuh"
// Division by a run-time size, as a multiply and a shift. Right for 0 <= i < 2^31.
struct Divisor {
  int divisor;
  u32 multiplier;
  int shift;
  DEVICE operator int() const { return divisor; }
};
DEVICE int operator/(int i, const Divisor& d) { return (int)((u64)(u32)i * d.multiplier >> d.shift); }
DEVICE int operator%(int i, const Divisor& d) { return i - i / d * d.divisor; }

// N elements that move as one access of 2, 4, 8 or 16 bytes.
template <class E, int N> struct alignas(sizeof(E) * N) Vec {
  E at[N];
};

// How many elements `p` lies past a multiple of BYTES.
template <int BYTES, class E> DEVICE int misalignment(const E* p) { return (int)((u64)p % BYTES / sizeof(E)); }

template <int BYTES> struct BitsOf;
template <> struct BitsOf<1> { using type = u8; };
template <> struct BitsOf<2> { using type = u16; };
template <> struct BitsOf<4> { using type = u32; };
template <> struct BitsOf<8> { using type = uint2; };
template <> struct BitsOf<16> { using type = uint4; };

template <class To, class From> DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  union { From from; To to; } both = {from};
  return both.to;
}

// One load through the read-only cache, of global memory that this kernel does not write.
template <class V> DEVICE V load(const V* p) { return bit_cast<V>(__ldg((const typename BitsOf<sizeof(V)>::type*)p)); }
