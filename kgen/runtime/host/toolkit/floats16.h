#pragma once
// The commonly used part of the toolkit's half-precision headers, for g++. Each operation rounds once, as on a GPU.
// H is the scalar type, H2 the pair, and `half` the word for the type in the names of the conversions.
#define KGEN_BINARY(H, H2, symbol, name)                                          \
  inline H operator symbol(H a, H b) { return float(a) symbol float(b); }         \
  inline H2 operator symbol(H2 a, H2 b) { return {a.x symbol b.x, a.y symbol b.y}; } \
  inline H& operator symbol##=(H& a, H b) { return a = a symbol b; }              \
  inline H2& operator symbol##=(H2& a, H2 b) { return a = a symbol b; }           \
  inline H name(H a, H b) { return a symbol b; }                                  \
  inline H2 name##2(H2 a, H2 b) { return a symbol b; }

#define KGEN_FLOAT16(H, H2, half, to_bits, from_bits)                                          \
  struct H {                                                                                   \
    unsigned short bits;                                                                       \
    H() = default;                                                                             \
    H(float value) : bits(to_bits(value)) {}                                                   \
    operator float() const { return from_bits; }                                               \
  };                                                                                           \
  struct alignas(4) H2 { H x, y; };                                                            \
  KGEN_BINARY(H, H2, +, __hadd) KGEN_BINARY(H, H2, -, __hsub) KGEN_BINARY(H, H2, *, __hmul)    \
  KGEN_BINARY(H, H2, /, __hdiv)                                                                \
  inline H operator-(H a) { return -float(a); }                                                \
  inline H __hneg(H a) { return -a; }                                                          \
  inline H __habs(H a) { return fabsf(a); }                                                    \
  inline H __hmax(H a, H b) { return fmaxf(a, b); }                                            \
  inline H __hmin(H a, H b) { return fminf(a, b); }                                            \
  inline H __hfma(H a, H b, H c) { return fmaf(a, b, c); }                                     \
  inline H hexp(H a) { return expf(a); }                                                       \
  inline H hlog(H a) { return logf(a); }                                                       \
  inline H hsqrt(H a) { return sqrtf(a); }                                                     \
  inline H2 __hmax2(H2 a, H2 b) { return {__hmax(a.x, b.x), __hmax(a.y, b.y)}; }               \
  inline H2 __hmin2(H2 a, H2 b) { return {__hmin(a.x, b.x), __hmin(a.y, b.y)}; }               \
  inline H2 __hfma2(H2 a, H2 b, H2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; } \
  inline float __##half##2float(H a) { return a; }                                             \
  inline H __float2##half(float a) { return a; }                                               \
  inline H __float2##half##_rn(float a) { return a; }                                          \
  inline float2 __##half##22float2(H2 a) { return {a.x, a.y}; }                                \
  inline H2 __float2##half##2_rn(float a) { return {a, a}; }                                   \
  inline H2 __floats2##half##2_rn(float a, float b) { return {a, b}; }                         \
  inline H2 __float22##half##2_rn(float2 a) { return {a.x, a.y}; }                             \
  inline H2 __##half##2##half##2(H a) { return {a, a}; }                                       \
  inline H2 __halves2##half##2(H a, H b) { return {a, b}; }                                    \
  inline H2 make_##half##2(H a, H b) { return {a, b}; }                                        \
  inline float __low2float(H2 a) { return a.x; }                                               \
  inline float __high2float(H2 a) { return a.y; }                                              \
  inline H __low2##half(H2 a) { return a.x; }                                                  \
  inline H __high2##half(H2 a) { return a.y; }                                                 \
  inline unsigned short __##half##_as_ushort(H a) { return a.bits; }                           \
  inline H __ushort_as_##half(unsigned short bits) { return __builtin_bit_cast(H, bits); }
