#pragma once
// What users' templates need of CUDA, beyond what kgen's own kernels use.

// Blocks run one at a time, so one static variable serves them all. host_compiler.py rewrites `extern __shared__`.
#define __shared__ static __attribute__((aligned(16)))
#define __constant__ const
// Unlike alignas, this may stand between other specifiers.
#undef __align__
#define __align__(bytes) __attribute__((aligned(bytes)))

struct alignas(16) double2 { double x, y; };
struct float3 { float x, y, z; };
inline double2 make_double2(double x, double y) { return {x, y}; }
inline float3 make_float3(float x, float y, float z) { return {x, y, z}; }

template <class U> float atomicAdd(float* p, U value) {
  float old = *p;
  *p = old + value;
  return old;
}

// A function of float and of double.
#define KGEN_OVERLOADS(name)                                   \
  inline float name(float v) { return __builtin_##name##f(v); } \
  inline double name(double v) { return __builtin_##name(v); }
KGEN_OVERLOADS(exp) KGEN_OVERLOADS(exp2) KGEN_OVERLOADS(expm1) KGEN_OVERLOADS(log) KGEN_OVERLOADS(log2)
KGEN_OVERLOADS(log1p) KGEN_OVERLOADS(sin) KGEN_OVERLOADS(cos) KGEN_OVERLOADS(tanh) KGEN_OVERLOADS(erf)
KGEN_OVERLOADS(sqrt) KGEN_OVERLOADS(fabs) KGEN_OVERLOADS(floor) KGEN_OVERLOADS(ceil) KGEN_OVERLOADS(rint)
KGEN_FUNCTION(tanf) KGEN_FUNCTION(atanf) KGEN_FUNCTION(asinf) KGEN_FUNCTION(acosf) KGEN_FUNCTION(sinhf)
KGEN_FUNCTION(coshf) KGEN_FUNCTION(log10f) KGEN_FUNCTION(erfcf) KGEN_FUNCTION(cbrtf) KGEN_FUNCTION(roundf)
KGEN_FUNCTION(nearbyintf)

#define KGEN_FUNCTION_OF_TWO(name)                                             \
  inline float name##f(float a, float b) { return __builtin_##name##f(a, b); } \
  template <class A, class B> auto name(A a, B b) -> decltype(a + b + 0.0f) { return __builtin_##name(a, b); }
KGEN_FUNCTION_OF_TWO(atan2) KGEN_FUNCTION_OF_TWO(fmod) KGEN_FUNCTION_OF_TWO(copysign) KGEN_FUNCTION_OF_TWO(hypot)
template <class A, class B> auto fmax(A a, B b) -> decltype(a + b + 0.0f) { return __builtin_fmax(a, b); }
template <class A, class B> auto fmin(A a, B b) -> decltype(a + b + 0.0f) { return __builtin_fmin(a, b); }
template <class A, class B> auto pow(A a, B b) -> decltype(a + b + 0.0f) { return __builtin_pow(a, b); }
template <class A> A fma(A a, A b, A c) { return __builtin_fma(a, b, c); }
template <class A> A rsqrt(A v) { return 1 / __builtin_sqrt(v); }

// The GPU's quick approximations, at full precision.
inline float __expf(float v) { return expf(v); }
inline float __logf(float v) { return logf(v); }
inline float __log2f(float v) { return log2f(v); }
inline float __sinf(float v) { return sinf(v); }
inline float __cosf(float v) { return cosf(v); }
inline float __powf(float a, float b) { return powf(a, b); }
inline float __fsqrt_rn(float v) { return sqrtf(v); }
inline float __frsqrt_rn(float v) { return rsqrtf(v); }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __saturatef(float v) { return fminf(fmaxf(v, 0), 1); }
inline int __float2int_rn(float v) { return rintf(v); }
inline int __float2int_rd(float v) { return floorf(v); }
inline void sincosf(float v, float* sine, float* cosine) { *sine = sinf(v), *cosine = cosf(v); }
