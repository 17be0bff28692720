#pragma once
// CUDA's keywords, vector types and intrinsics, for g++.
#include "functions.h"
#include "interface.h"

#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __maxnreg__(...)
#define __align__(bytes) alignas(bytes)
#define __builtin_assume(condition) ((condition) ? (void)0 : emulator::fault("a false assumption: %s", #condition))

using size_t = decltype(sizeof 0);
constexpr int warpSize = 32;

#define KGEN_VECTORS(name, E)                                                       \
  struct alignas(2 * sizeof(E)) name##2 { E x, y; };                                \
  struct alignas(sizeof(E) < 4 ? 4 * sizeof(E) : 16) name##4 { E x, y, z, w; };     \
  inline name##2 make_##name##2(E x, E y) { return {x, y}; }                        \
  inline name##4 make_##name##4(E x, E y, E z, E w) { return {x, y, z, w}; }
KGEN_VECTORS(char, signed char) KGEN_VECTORS(uchar, unsigned char)
KGEN_VECTORS(short, short) KGEN_VECTORS(ushort, unsigned short)
KGEN_VECTORS(int, int) KGEN_VECTORS(uint, unsigned) KGEN_VECTORS(float, float)
KGEN_VECTORS(longlong, long long) KGEN_VECTORS(ulonglong, unsigned long long)

// ---- Memory. Blocks run one at a time and threads switch only where they wait, so everything is atomic.

#define KGEN_LOAD(name) \
  template <class V> V name(const V* p) { return emulator::check_global(p, sizeof(V), alignof(V), false), *p; }
#define KGEN_STORE(name) \
  template <class V, class U> void name(V* p, U value) { \
    emulator::check_global(p, sizeof(V), alignof(V), true), *p = value; \
  }
KGEN_LOAD(__ldg) KGEN_LOAD(__ldca) KGEN_LOAD(__ldcg) KGEN_LOAD(__ldcs) KGEN_LOAD(__ldlu) KGEN_LOAD(__ldcv)
KGEN_STORE(__stwb) KGEN_STORE(__stcg) KGEN_STORE(__stcs) KGEN_STORE(__stwt)

inline void* memcpy(void* to, const void* from, size_t bytes) {
  for (size_t i = 0; i < bytes; ++i) ((char*)to)[i] = ((const char*)from)[i];
  return to;
}

// Integers only: floating-point atomics would make results depend on the order of blocks.
#define KGEN_ATOMIC(name, result)                       \
  template <class V, class U> V name(V* p, U operand) { \
    V old = *p, value = operand;                        \
    *p = (result) | 0;                                  \
    return old;                                         \
  }
KGEN_ATOMIC(atomicAdd, old + value) KGEN_ATOMIC(atomicSub, old - value) KGEN_ATOMIC(atomicExch, value)
KGEN_ATOMIC(atomicMin, value < old ? value : old) KGEN_ATOMIC(atomicMax, value > old ? value : old)
KGEN_ATOMIC(atomicAnd, old & value) KGEN_ATOMIC(atomicOr, old | value)
KGEN_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
inline void __threadfence() {}
inline void __threadfence_block() {}
[[noreturn]] inline void __trap() { emulator::fault("trap"); }
extern "C" int printf(const char*, ...);

// ---- Numbers

#define KGEN_REINTERPRET(name, To, From) \
  inline To name(From from) { return __builtin_bit_cast(To, from); }
KGEN_REINTERPRET(__uint_as_float, float, unsigned) KGEN_REINTERPRET(__float_as_uint, unsigned, float)
KGEN_REINTERPRET(__int_as_float, float, int) KGEN_REINTERPRET(__float_as_int, int, float)

inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fmaxf(float a, float b) { return a > b || b != b || (a == b && __builtin_signbit(b)) ? a : b; }
inline float fminf(float a, float b) { return -fmaxf(-a, -b); }
inline float fabsf(float v) { return __builtin_fabsf(v); }
inline float floorf(float v) { return __builtin_floorf(v); }
inline float ceilf(float v) { return __builtin_ceilf(v); }
inline float sqrtf(float v) { return __builtin_sqrtf(v); }
inline bool isnan(float v) { return v != v; }
inline bool isinf(float v) { return __builtin_isinf(v); }
inline bool isfinite(float v) { return __builtin_isfinite(v); }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float v) { return 1 / v; }
inline float __int2float_rn(int v) { return v; }
inline int __float2int_rz(float v) { return v; }

inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return a > b ? a : b; }
template <class A> A abs(A v) { return v < 0 ? -v : v; }

inline int __popc(unsigned v) { return __builtin_popcount(v); }
inline int __clz(int v) { return v ? __builtin_clz(v) : 32; }
inline int __ffs(int v) { return __builtin_ffs(v); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (emulator::Wide)a * b >> 32; }
inline int __mulhi(int a, int b) { return (long long)a * b >> 32; }
inline emulator::Wide __umul64hi(emulator::Wide a, emulator::Wide b) { return (unsigned __int128)a * b >> 64; }

namespace emulator {
inline Wide join(Word low, Word high) { return (Wide)high << 32 | low; }
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned n) { return emulator::join(low, high) >> n % 32; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned n) {
  return emulator::join(low, high) << n % 32 >> 32;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned n) {
  return emulator::join(low, high) >> min(n, 32u);
}
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned n) {
  return emulator::join(low, high) << min(n, 32u) >> 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (emulator::join(low, high) >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

// All ones in each part that is equal.
#define KGEN_COMPARE(name, BITS)                                         \
  inline unsigned name(unsigned a, unsigned b) {                         \
    unsigned result = 0;                                                 \
    for (unsigned part = (1u << BITS) - 1; part; part <<= BITS) result |= (a ^ b) & part ? 0 : part; \
    return result;                                                       \
  }
KGEN_COMPARE(__vcmpeq2, 16) KGEN_COMPARE(__vcmpeq4, 8)

// ---- Threads

inline void __syncthreads() { emulator::sync_block(0, 0); }
inline int __syncthreads_count(int predicate) { return emulator::count_block(predicate); }
inline int __syncthreads_or(int predicate) { return emulator::count_block(predicate) > 0; }
inline int __syncthreads_and(int predicate) { return !emulator::count_block(!predicate); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::sync_warp(mask); }
inline unsigned __ballot_sync(unsigned mask, int predicate) { return emulator::ballot(mask, predicate); }
inline int __any_sync(unsigned mask, int predicate) { return emulator::ballot(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return !emulator::ballot(mask, !predicate); }

// A lane whose source is outside its segment of `width` lanes keeps its own value.
#define KGEN_SHUFFLE(name, source_lane, in_range)                                                  \
  template <class V> auto name(unsigned mask, V value, int n, int width = 32) -> decltype(+value) { \
    int lane = emulator::lane(), first = lane & -width, source = (n &= 31, source_lane);           \
    union { emulator::Wide bits; decltype(+value) typed; } both = {};                              \
    both.typed = value;                                                                            \
    both.bits = emulator::shuffle(mask, both.bits, in_range ? source : lane);                      \
    return both.typed;                                                                             \
  }
KGEN_SHUFFLE(__shfl_sync, first + n % width, true)
KGEN_SHUFFLE(__shfl_up_sync, lane - n, source >= first)
KGEN_SHUFFLE(__shfl_down_sync, lane + n, source < first + width)
KGEN_SHUFFLE(__shfl_xor_sync, lane ^ n, source < first + width)

// ---- Entering a kernel

extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], __bss_start[], _end[];  // from the linker

namespace emulator {
template <auto KERNEL> struct Caller;
template <class... Parameters, void (*KERNEL)(Parameters...)> struct Caller<KERNEL> {
  template <int... I> struct With {
    static void call(void** arguments) { KERNEL(*(Parameters*)arguments[I]...); }
  };
  static constexpr Entry entry() {
    return {With<__integer_pack(sizeof...(Parameters))...>::call, sizeof...(Parameters), (sizeof(Parameters), ...),
            __ehdr_start, __bss_start, _end};
  }
};
}  // namespace emulator
#define KGEN_ENTRY(kernel) extern "C" const emulator::Entry entry_##kernel = emulator::Caller<kernel>::entry();
