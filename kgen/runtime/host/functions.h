#pragma once
// CUDA's transcendental functions, for g++, and the twins of the inline PTX in lib/math.cuh.

#define KGEN_FUNCTION(name) \
  inline float name(float v) { return __builtin_##name(v); }
KGEN_FUNCTION(expf) KGEN_FUNCTION(exp2f) KGEN_FUNCTION(expm1f) KGEN_FUNCTION(erff)
KGEN_FUNCTION(logf) KGEN_FUNCTION(log2f) KGEN_FUNCTION(log1pf)
KGEN_FUNCTION(sinf) KGEN_FUNCTION(cosf) KGEN_FUNCTION(tanhf)
KGEN_FUNCTION(truncf) KGEN_FUNCTION(rintf)
inline float powf(float base, float exponent) { return __builtin_powf(base, exponent); }
inline float rsqrtf(float v) { return 1 / __builtin_sqrt(v); }

namespace emulator {
inline float flush_subnormal(float v) { return __builtin_fabsf(v) < 0x1p-126f ? __builtin_copysignf(0, v) : v; }
}
inline float divide(float a, float b) { return a * (1 / (double)b); }
inline float square_root(float v) { return __builtin_sqrtf(v); }
inline float quick_reciprocal(float v) { return emulator::flush_subnormal(1 / emulator::flush_subnormal(v)); }
inline float quick_exp2(float v) { return emulator::flush_subnormal(exp2f(v)); }
inline float quick_sine(float v) { return __builtin_sin(v * 0.15915494f * 6.283185307179586); }
