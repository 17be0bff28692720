#pragma once
// The host twin of each function in templates/lib/ptx.cuh, which documents them.

DEVICE u8* shared_memory() { return emulator::shared_memory(); }
DEVICE u32 shared_address(const void* p) { return emulator::shared_address(p); }

// ---- Numbers

DEVICE float to_float(float v) { return v; }
DEVICE float to_float(bf16 v) { return __uint_as_float((u32)v.bits << 16); }
DEVICE float to_float(f16 v) { return emulator::from_f16(v.bits); }
template <class E> DEVICE E from_float(float v) {
  if constexpr (is_same<E, f16>) return {emulator::to_f16(v)};
  else if constexpr (is_same<E, bf16>) return {emulator::to_bf16(v)};
  else return v;
}
template <class E> DEVICE u32 pair_from_floats(float low, float high) {
  if constexpr (is_same<E, f16>) return emulator::to_f16(low) | (u32)emulator::to_f16(high) << 16;
  else return emulator::to_bf16(low) | (u32)emulator::to_bf16(high) << 16;
}
DEVICE float round_tf32(float v) {
  u32 bits = __float_as_uint(v), half = __CUDA_ARCH__ >= 900 ? 0xFFF + (bits >> 13 & 1) : 0x1000;
  return __uint_as_float((v != v ? 0x7FFFFFFF : bits + half) & 0xFFFFE000);
}
DEVICE void fma_if(u32 wanted, float& sum, float a, float b) { sum = wanted ? fmaf(a, b, sum) : sum; }
DEVICE float max_nan(float a, float b) { return a != a || b != b ? __uint_as_float(0x7FFFFFFF) : fmaxf(a, b); }

namespace emulator {
// One half of a pair.
template <class E> float half_of(u32 pair, int half) {
  u16 bits = pair >> 16 * half;
  return is_same<E, f16> ? to_float(f16{bits}) : to_float(bf16{bits});
}
template <class E> constexpr Type type_of = is_same<E, f16> ? Type::F16 : is_same<E, bf16> ? Type::BF16 : Type::TF32;
inline void require(bool supported, const char* name) {
  if (!supported) fault("the target has no %s", name);
}
}  // namespace emulator

template <class E> DEVICE u32 pair_max_nan(u32 a, u32 b) {
  auto larger = [&](int half) { return max_nan(emulator::half_of<E>(a, half), emulator::half_of<E>(b, half)); };
  return pair_from_floats<E>(larger(0), larger(1));
}
DEVICE float low_bf16(u32 pair) { return emulator::half_of<bf16>(pair, 0); }
DEVICE float high_bf16(u32 pair) { return emulator::half_of<bf16>(pair, 1); }
template <class E> DEVICE u32 pair_equal(u32 a, u32 b) {
  auto holds = [&](int half) { return emulator::half_of<E>(a, half) == emulator::half_of<E>(b, half); };
  return holds(0) * 0xFFFFu | holds(1) * 0xFFFF0000u;
}
template <class E> DEVICE u32 pair_greater(u32 a, u32 b) {
  auto holds = [&](int half) { return emulator::half_of<E>(a, half) > emulator::half_of<E>(b, half); };
  return holds(0) * 0xFFFFu | holds(1) * 0xFFFF0000u;
}

// ---- Asynchronous copies

template <int BYTES> DEVICE void copy_async(void* to, const void* from, int valid_bytes = BYTES) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
  emulator::copy_async(to, from, BYTES, valid_bytes);
}
template <int BYTES> DEVICE void copy_async_if(bool wanted, void* to, const void* from, bool real) {
  if (wanted) copy_async<BYTES>(to, from, real ? BYTES : 0);
}
template <int BYTES> DEVICE void copy_async_sharing_line(void* to, const void* from, bool real) { copy_async_if<BYTES>(true, to, from, real); }
template <class V> DEVICE V load_in_order(const V* from) { return __ldg(from); }
template <class E> DEVICE const E* stepped(const E* global, int count, int step) { return global + (i64)(int)(count * sizeof(E)) / (int)sizeof(E) * step; }
DEVICE void copy_commit() { emulator::copy_commit(); }
template <int PENDING> DEVICE void copy_wait() { emulator::copy_wait(PENDING); }

// ---- Barriers

DEVICE void sync_threads(int id, int threads) { emulator::sync_block(id, threads); }
DEVICE void fence_async_proxy() { emulator::fence_async_proxy(); }

struct alignas(8) Barrier { u64 state; };
DEVICE void barrier_init(Barrier* b, int arrivals) { emulator::barrier_init(b, arrivals), fence_async_proxy(); }
DEVICE void barrier_arrive(Barrier* b) { emulator::barrier_arrive(b); }
DEVICE void barrier_track_copies(Barrier* b) { emulator::barrier_track_copies(b); }
DEVICE void barrier_wait(Barrier* b, int parity) { emulator::barrier_wait(b, parity); }

// ---- Overlapping launches

DEVICE void release_next_launch() {}
DEVICE void await_without_branch() { emulator::await_previous_launch(); }
DEVICE void forget_cached_loads(const void*) {}
DEVICE void await_previous_launch() { emulator::await_previous_launch(); }

// ---- Bulk copies

DEVICE void bulk_load(void* to, const void* from, int bytes, Barrier* b) {
  emulator::require(__CUDA_ARCH__ >= 900, "bulk_load");
  emulator::bulk_load(to, from, bytes, b);
}
// Blocks run one at a time here, so each stands in for the other of its pair.
DEVICE void sync_pair() { __syncthreads(); }
DEVICE void barrier_arrive_in(int, Barrier* b) { barrier_arrive(b); }
DEVICE void bulk_load_in_pair(void* to, const void* from, int bytes, Barrier* b) {
  for (int on = 0; on < bytes; on += bytes / 2) bulk_load((u8*)to + on, (const u8*)from + on, bytes / 2, b);
}
DEVICE void bulk_store(void* to, const void* from, int bytes) {
  emulator::require(__CUDA_ARCH__ >= 900, "bulk_store");
  emulator::bulk_store(to, from, bytes);
}
// It reads the first and the last 16 bytes, so that their bounds and alignment are checked.
DEVICE void bulk_prefetch(const void* from, int bytes) {
  volatile u32 sink = __ldg((const uint4*)from).x ^ __ldg((const uint4*)from + bytes / 16 - 1).w;
  (void)sink;
}
DEVICE void bulk_commit() { emulator::bulk_commit(); }
template <int PENDING> DEVICE void bulk_wait() { emulator::bulk_wait(PENDING); }

// ---- Tensor cores

template <bool TRANSPOSE = false> DEVICE void load_matrices(u32 (&r)[4], const void* row) {
  emulator::load_matrices(r, row, 4, TRANSPOSE);
}
template <class E> DEVICE void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  emulator::mma(emulator::type_of<E>, d, a, b0, b1);
}
template <class E> DEVICE void mma_half_depth(float* d, u32 a0, u32 a1, u32 b) { mma<E>(d, {a0, a1, 0, 0}, b, 0); }

DEVICE u64 matrix_descriptor(const void* start, int depth_bytes, int rows_bytes) {
  if (((u64)start | depth_bytes | rows_bytes) % 16) emulator::fault("misaligned wgmma operand");
  return (shared_address(start) >> 4 & 0x3FFF) | (u64)(depth_bytes >> 4) << 16 | (u64)(rows_bytes >> 4) << 32;
}
template <int ROW_BYTES = 128> DEVICE u64 swizzled_descriptor(const void* start) {
  return matrix_descriptor(start, 16, 8 * ROW_BYTES) | (ROW_BYTES == 128 ? 1ull : ROW_BYTES == 64 ? 2ull : 3ull) << 62;
}
DEVICE u64 transposed_descriptor(const void* start, int block_bytes) { return matrix_descriptor(start, block_bytes, 1024) | 1ull << 62; }
DEVICE void wgmma_fence() { emulator::require(__CUDA_ARCH__ == 900, "wgmma"); }
DEVICE void wgmma_commit() { emulator::wgmma_commit(); }
template <int PENDING> DEVICE void wgmma_wait() { emulator::wgmma_wait(PENDING); }
DEVICE void pin_register(float&) {}
template <class V> DEVICE V opaque(V v) { return v; }
template <class E> DEVICE E* opaque_shared(E* p) { return p; }
template <class E> DEVICE E* pinned_shared(E* p) { return p; }
template <class V> DEVICE void store_if(bool wanted, V* to, const V& v) {
  if (wanted) *to = v;
}
template <class V> DEVICE void load_or_zero(u32 wanted, u32* words, const V* from) {
  const V v = wanted ? *from : V{};
  if constexpr (sizeof(V) <= 4) words[0] = v;
  else __builtin_memcpy(words, &v, sizeof(V));
}
DEVICE void discard_line(void* line) {
  for (int i = 0; i < 8; ++i) ((uint4*)line)[i] = {~0u, ~0u, ~0u, ~0u};
}
template <int COUNT> DEVICE void grow_registers() {}
template <int COUNT> DEVICE void shrink_registers() {}

// The two forms of wgmma.jinja's wrapper.
template <class E, int N, bool B_TRANSPOSED> DEVICE void emulated_wgmma(float (&d)[N / 2], u64 a, u64 b, bool accumulate) {
  emulator::wgmma(emulator::type_of<E>, N, d, nullptr, a, b, B_TRANSPOSED, accumulate);
}
template <class E, int N, bool B_TRANSPOSED> DEVICE void emulated_wgmma(float (&d)[N / 2], const u32 (&a)[4], u64 b, bool accumulate) {
  emulator::wgmma(emulator::type_of<E>, N, d, a, 0, b, B_TRANSPOSED, accumulate);
}
