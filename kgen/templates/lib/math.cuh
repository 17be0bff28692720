#pragma once
#include "lib/common.cuh"
// Elementwise functions for fused expressions, where CUDA's own are too slow. Each is right to a few ulp for arguments
// of any size. None makes a call, because ptxas serialises the wgmma instructions of a kernel that has one.

#ifndef KGEN_EMULATED  // the emulator's twins are in functions.h
// `a / b` and `sqrtf` round correctly, and call a slow path to do so. These two are within 2 ulp.
DEVICE float divide(float a, float b) {
  float r;
  asm("div.full.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b));
  return r;
}
DEVICE float square_root(float v) {
  float r;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(r) : "f"(v));
  return r;
}
// One instruction each. They flush subnormal numbers to zero.
DEVICE float quick_reciprocal(float v) {
  float r;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(v));
  return r;
}
DEVICE float quick_exp2(float v) {
  float r;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(v));
  return r;
}
// Its absolute error is about 2^-21, besides that of rounding v / (2 pi).
DEVICE float quick_sine(float v) {
  float r;
  asm("sin.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(v));
  return r;
}
#endif

DEVICE float sigmoid(float v) { return quick_reciprocal(1.0f + expf(-v)); }

// For results that are rounded to 11 bits or fewer.
DEVICE float quick_sigmoid(float v) { return quick_reciprocal(1.0f + quick_exp2(v * -1.442695f)); }
// A small angle is its own sine to 14 bits, which the approximation's absolute error would not leave it.
DEVICE float quick_sine_near_zero(float v) { return fabsf(v) < 0x1p-6f ? v : quick_sine(v); }
DEVICE float quick_cosine(float v) { return quick_sine(v + 1.5707964f); }
DEVICE float quick_sine_squared(float v) {
  const float sine = quick_sine(v);
  return sine * sine;
}

// GELU's tanh form, from (1 + tanh(u)) / 2 = sigmoid(2 u).
DEVICE float gelu_tanh(float v) { return v * sigmoid(v * fmaf(v * v, 0.071354816f, 1.5957691f)); }

// (1 + erf(v / sqrt(2))) / 2. The polynomial is a minimax fit to log2 of the tail beyond |v|, and falls without end.
DEVICE float normal_cdf(float v) {
  const float a = fabsf(v);
  float p = fmaf(-1.9827155e-6f, a, 3.0481173e-5f);
  p = fmaf(p, a, -1.4986547e-4f);
  p = fmaf(p, a, -2.1092732e-4f);
  p = fmaf(p, a, 7.143004e-3f);
  p = fmaf(p, a, -5.254002e-2f);
  p = fmaf(p, a, -0.45919728f);
  p = fmaf(p, a, -1.1511061f);
  const float tail = quick_exp2(fmaf(p, a, -1.0f));
  return v > 0.0f ? 1.0f - tail : tail;
}

// ---- Powers, without a branch. The branches of CUDA's powf make an unrolled kernel several times slower to compile.

struct FloatPair { float high, low; };  // their sum has about 30 good bits

// Of a positive, finite number.
DEVICE FloatPair precise_log2(float v) {
  constexpr float LOG2_E = 1.44269502f, LOG2_E_LOW = 1.92596303e-8f;
  const bool is_subnormal = v < 0x1p-126f;
  const u32 bits = __float_as_uint(v * (is_subnormal ? 0x1p24f : 1.0f)), scale = (bits - 0x3F3504F3) & 0xFF800000;
  const float exponent = fmaf((float)(int)scale, 0x1p-23f, is_subnormal ? -24.0f : 0.0f);
  const float m = __uint_as_float(bits - scale), f = m - 1.0f;  // m lies between sqrt(1/2) and sqrt(2)
  // log(m) = 2 atanh(u / 2) = u + tail, for u = 2 (m - 1) / (m + 1).
  const float inverse = quick_reciprocal(m + 1.0f), u = __fmul_rn(2.0f * f, inverse), s = u * u;
  const float u_low = inverse * fmaf(-u, f, 2.0f * (f - u));
  const float series = fmaf(fmaf(fmaf(fmaf(1.0f / 11264, s, 1.0f / 2304), s, 1.0f / 448), s, 1.0f / 80), s, 1.0f / 12);
  const float tail = fmaf(u * s, series, u_low * fmaf(0.25f, s, 1.0f));
  const float high = fmaf(u, LOG2_E, exponent);
  const float low = fmaf(tail, LOG2_E, fmaf(u, LOG2_E_LOW, fmaf(u, LOG2_E, exponent - high)));
  const float sum = high + low;
  return {sum, (high - sum) + low};
}

DEVICE float power(float base, float exponent) {
  const float size = fabsf(base);
  const FloatPair log = precise_log2(size);
  const bool is_ordinary = (size > 0.0f) & (size <= 3.4028235e38f);
  const float log_high = is_ordinary ? log.high : size - quick_reciprocal(size * 0x1p24f);  // minus or plus infinity, or NaN
  const float product = __fmul_rn(log_high, exponent), rest = fmaf(log.low, exponent, fmaf(log_high, exponent, -product));
  const float halved = product > 127.0f ? 1.0f : 0.0f;  // so that only the last step can overflow
  const float correction = fabsf(product) < 200.0f ? fmaf(rest, 0.69314718f, 1.0f) : 1.0f;
  const float magnitude = exp2f(product - halved) * correction * (halved + 1.0f);

  const bool is_whole = truncf(exponent) == exponent, is_odd = is_whole & (truncf(0.5f * exponent) * 2.0f != exponent);
  const float result = (exponent == 0.0f) | (base == 1.0f) | ((size == 1.0f) & is_whole) ? 1.0f : magnitude;
  const u32 sign = is_odd ? __float_as_uint(base) & 0x80000000 : 0, nan = is_ordinary & (base < 0.0f) & !is_whole ? 0x7FFFFFFF : 0;
  return __uint_as_float(__float_as_uint(result) | sign | nan);
}

// ---- Sine and cosine. The argument is reduced to an angle within pi / 2 of zero, whose sine is the result.

enum Wave { SINE, COSINE, SINE_SQUARED };
constexpr float LARGEST_NEAR_ARGUMENT = 262144.0f;

// Subtracts the nearest multiple of pi, which is split into three floats.
template <Wave WAVE> DEVICE float reduce_near(float v) {
  constexpr float INVERSE_PI = 0.31830987f, ROUNDER = 12582912.0f;  // adding 1.5 * 2^23 rounds to a whole number
  const float rounded = WAVE == COSINE ? fmaf(v, INVERSE_PI, 0.5f) + ROUNDER : fmaf(v, INVERSE_PI, ROUNDER);
  const float multiple = WAVE == COSINE ? rounded - ROUNDER - 0.5f : rounded - ROUNDER;
  const float angle = fmaf(multiple, 3.430249e-15f, fmaf(multiple, 8.742278e-8f, fmaf(multiple, -3.1415927f, v)));
  if constexpr (WAVE == SINE_SQUARED) return angle;
  return __uint_as_float(__float_as_uint(angle) ^ __float_as_uint(rounded) << 31);  // an odd multiple flips the sign
}

// The binary digits of 1 / (2 pi).
static __device__ const u32 TURNS_PER_RADIAN[8] = {0,          0x28BE60DB, 0x9391054A, 0x7F09D5F4,
                                                   0x7D4D3770, 0x36D8A566, 0x4F10E410, 0x7F9458EA};

// Payne and Hanek's method: multiplies the mantissa by the 96 bits of 1 / (2 pi) that matter at this exponent.
template <Wave WAVE> DEVICE float reduce_far(float v) {
  constexpr u64 QUARTER_TURN = 1ull << 62;
  const u32 mantissa = (__float_as_uint(v) & 0x7FFFFF) | 0x800000, first = (__float_as_uint(v) >> 23 & 0xFF) - 118;
  const u32* digits = TURNS_PER_RADIAN + first / 32;
  const auto word = [&](int i) { return __funnelshift_l(digits[i + 1], digits[i], first); };
  u64 turn = ((u64)(mantissa * word(0)) << 32) + (u64)mantissa * word(1) + __umulhi(mantissa, word(2));  // in 2^-64
  if constexpr (WAVE == COSINE) turn += QUARTER_TURN;
  const bool flips = ((i64)(turn + QUARTER_TURN) < 0) != (WAVE != COSINE && v < 0.0f);
  const float angle = (float)(i64)(turn << 1) * 1.7030608e-19f;  // pi / 2^64
  return fmaf(v, 0.0f, flips ? -angle : angle);                  // NaN for an infinity
}

// In place, with one branch for all N values. Huge arguments take a loop that is not unrolled, to keep the code small.
template <Wave WAVE, int N> DEVICE void waves(float (&v)[N]) {
  float largest = 0.0f;
#pragma unroll
  for (int i = 0; i < N; ++i) largest = fmaxf(largest, fabsf(v[i]));
  if (__builtin_expect(largest <= LARGEST_NEAR_ARGUMENT, true)) {
#pragma unroll
    for (int i = 0; i < N; ++i) v[i] = reduce_near<WAVE>(v[i]);
  } else {
#pragma unroll 1
    for (int done = 0; done < N; ++done) {
      const float angle = N == 1 || fabsf(v[0]) > LARGEST_NEAR_ARGUMENT ? reduce_far<WAVE>(v[0]) : reduce_near<WAVE>(v[0]);
#pragma unroll
      for (int i = 1; i < N; ++i) v[i - 1] = v[i];  // rotating the array keeps it in registers
      v[N - 1] = angle;
    }
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    // A minimax fit, rounded so that it gives 1 at pi / 2 and never more.
    const float square = v[i] * v[i];
    const float p = fmaf(fmaf(fmaf(2.6026341e-6f, square, -1.9808294e-4f), square, 8.3330525e-3f), square, -0.1666666f);
    const float sine = fmaf(v[i] * square, p, v[i]);
    v[i] = WAVE == SINE_SQUARED ? sine * sine : sine;
  }
}

template <Wave WAVE> DEVICE float wave(float v) {
  float one[1] = {v};
  waves<WAVE>(one);
  return one[0];
}
