#pragma once
#include "pool/forward/positions.cuh"
#include "pool/backward/stores.cuh"
// What the input gradients of pools with fixed windows are made of. Tensors are [item][depth][height][width][channel].

// V elements as whole registers, so that a conditional load is one predicated instruction.
template <class E, int V> struct Packed {
  static constexpr int BYTES = sizeof(E) * V;
  u32 words[(BYTES + 3) / 4] = {};

  DEVICE void load_from(const E* p) {
    if constexpr (BYTES <= 4) {
      words[0] = load((const typename BitsOf<BYTES>::type*)p);
    } else {
      const auto all = load((const Vec<u32, BYTES / 4>*)p);
#pragma unroll
      for (int i = 0; i < BYTES / 4; ++i) words[i] = all.at[i];
    }
  }
  DEVICE u32 bits(int v) const {
    constexpr int WIDTH = 8 * sizeof(E);
    if (V > 1 && WIDTH == 8) return __byte_perm(words[v / 4], 0, 0x4440 + v % 4);
    return V == 1 ? words[0] : words[v * WIDTH / 32] >> v * WIDTH % 32 & ~0u >> (32 - WIDTH);
  }
};

DEVICE float float_from_bits(u32 bits) { return to_float(bit_cast<T>((BitsOf<sizeof(T)>::type)bits)); }

// One output's gradient for V channels and, in a max pool, the tap that won each.
template <int V> struct Window {
  float gradient[V];
  u32 offset[V];
};

// Reads the output at index `at` from global memory. One that does not exist has a gradient of zero.
template <int V> DEVICE Window<V> read_window(const T* dy, const Offset* offsets, i64 at, bool exists = true) {
  Packed<T, V> gradients;
  Packed<Offset, IS_MAX ? V : 1> winners;
  if (exists) gradients.load_from(dy + at);
  if (IS_MAX && exists) winners.load_from(offsets + at);
  Window<V> window;
#pragma unroll
  for (int v = 0; v < V; ++v) {
    window.gradient[v] = float_from_bits(gradients.bits(v));
    window.offset[v] = IS_MAX ? winners.bits(v) : 0;
  }
  return window;
}

// Whether `offset` names this one of COUNT taps. It becomes a mask, and one instruction turns a byte of that into predicates.
template <int COUNT> DEVICE bool is_tap(u32 offset, int tap) {
  constexpr u32 FIRST = COUNT <= 16 ? 1 << 16 : COUNT < 32 ? 2 : 1;  // bits 0 and 15 would each take an instruction more
  return __funnelshift_lc(0, FIRST, offset - tap / 32 * 32) & FIRST << tap % 32;
}

// The inverse of an average's divisor, where every window has the same.
constexpr float FIXED_WEIGHT = 1.0 / (DIVISOR_OVERRIDE ? DIVISOR_OVERRIDE : TAPS);

// Otherwise it has one factor for each axis. It is finite for an output that does not exist, too.
template <class A> DEVICE float axis_weight(int output, int size) {
  if (!A::overhangs) return 1.0 / A::kernel;
  return __fdividef(1.0f, (float)max(A::counted(output, size), 1));
}
