#pragma once
#include "lib/common.cuh"
// Turns a float32 into TERMS operands for TF32 tensor cores.
//
// With one term, that is the rounded value. With two, terms[1] is what the rounding lost, and three products stand for
// a float32 one: high * high + high * low + low * high.
//
// A high term meets the other operand's low term, which may be zero or of either sign, so it must be finite. An infinity
// therefore goes into the low term, with a high term of 1 and the same sign. A high term of 0 would not do: the product
// of two infinities would be NaN.
template <int TERMS> DEVICE void split_tf32(u32 (&terms)[TERMS], float value) {
  float high = round_tf32(value);
  if constexpr (TERMS == 2) {
    if (!(fabsf(high) <= 3.402e38f)) high = __uint_as_float(__float_as_uint(value) & 0x80000000u | 0x3F800000u);
    terms[1] = __float_as_uint(value - high);
  }
  terms[0] = __float_as_uint(high);
}

// A word of elements of type E, as tensor cores should take it.
template <class E> DEVICE u32 as_operand(u32 word) { return is_same<E, float> ? __float_as_uint(round_tf32(__uint_as_float(word))) : word; }
