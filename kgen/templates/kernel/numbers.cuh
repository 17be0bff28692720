#pragma once
// What every user's template gets: INFINITY, NAN, and 16-bit floats that need no toolkit header.
#ifndef INFINITY
#define INFINITY __int_as_float(0x7F800000)
#define NAN __int_as_float(0x7FFFFFFF)
#endif

namespace kgen {
// It converts to and from float, so its arithmetic is done in float, and rounded when it is assigned.
template <bool BRAIN> struct Float16 {
  unsigned short bits;

  Float16() = default;
  __device__ Float16(float value) {
#ifdef KGEN_EMULATED
    bits = BRAIN ? emulator::to_bf16(value) : emulator::to_f16(value);
#else
    if constexpr (BRAIN) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    else asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#endif
  }
  __device__ operator float() const {
    if constexpr (BRAIN) return __uint_as_float((unsigned)bits << 16);
#ifdef KGEN_EMULATED
    return emulator::from_f16(bits);
#else
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#endif
  }
  __device__ Float16& operator+=(float other) { return *this = *this + other; }
  __device__ Float16& operator-=(float other) { return *this = *this - other; }
  __device__ Float16& operator*=(float other) { return *this = *this * other; }
  __device__ Float16& operator/=(float other) { return *this = *this / other; }
};
using half = Float16<false>;
using bfloat16 = Float16<true>;
}  // namespace kgen
