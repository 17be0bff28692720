#pragma once
#include "lib/types.cuh"
// All inline PTX, but for wgmma's operand lists. The host emulator has a twin of each function.

// The block's dynamic shared memory. Kernels declare no other.
DEVICE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return dynamic_shared;
}
DEVICE u32 shared_address(const void* p) { return (u32)__cvta_generic_to_shared(p); }

// The same value, with its origin hidden. Constant offsets from it then stay in the load or store, where the compiler
// would otherwise fold them into the arithmetic that made it, and repeat all that for each access.
DEVICE int opaque(int v) {
  asm("" : "+r"(v));
  return v;
}
template <class E> DEVICE E* opaque(E* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}
// `global + count * step`, in one instruction. The compiler's own takes two to four, as it works in elements and 64 bits.
template <class E> DEVICE const E* stepped(const E* global, int count, int step) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(global) : "r"(count * (int)sizeof(E)), "r"(step));
  __builtin_assume(__isGlobal(global));
  return global;
}
template <class E> DEVICE E* opaque_shared(E* p) { return (E*)__cvta_shared_to_generic((u32)opaque((int)shared_address(p))); }
// Like opaque_shared, and the address is also worked out here, not again behind each condition that guards an access.
template <class E> DEVICE E* pinned_shared(E* p) {
  u32 address = shared_address(p);
  asm volatile("" : "+r"(address));
  return (E*)__cvta_shared_to_generic(address);
}

// A predicated store of 1 to 16 aligned bytes to global memory. Given an `if`, the compiler makes a branch, and moves
// the arithmetic that only this store needs behind it.
template <class V> DEVICE void store_if(bool wanted, V* to, const V& v) {
#define KGEN_STORE(store, ...) \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global." store "; }" ::"r"((u32)wanted), "l"(to), __VA_ARGS__ : "memory")
  if constexpr (sizeof(V) == 16) KGEN_STORE("v4.b32 [%1], {%2, %3, %4, %5}", "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
  else if constexpr (sizeof(V) == 8) KGEN_STORE("v2.b32 [%1], {%2, %3}", "r"(v.x), "r"(v.y));
  else if constexpr (sizeof(V) == 4) KGEN_STORE("b32 [%1], %2", "r"(v));
  else if constexpr (sizeof(V) == 2) KGEN_STORE("b16 [%1], %2", "h"(v));
  else KGEN_STORE("b8 [%1], %2", "h"((u16)v));
#undef KGEN_STORE
}

// A load that stays between the barriers around it. The compiler may move a `load` next to its use, and wait for it there.
template <class V> DEVICE V load_in_order(const V* from) {
  V v;
  if constexpr (sizeof(V) == 16) asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
  else if constexpr (sizeof(V) == 4) asm volatile("ld.global.b32 %0, [%1];" : "=r"(v) : "l"(from));
  else asm volatile("ld.global.b16 %0, [%1];" : "=h"(v) : "l"(from));
  return v;
}

// A predicated load through the read-only cache, or zero if `wanted` is 0. One or two bytes are widened to a word. A load
// behind a branch is often followed by a move of its result, which waits for it there, however much later it is used.
template <class V> DEVICE void load_or_zero(u32 wanted, u32* words, const V* from) {
#define KGEN_LOAD(load, ...) asm volatile("{ .reg .pred p; setp.ne.u32 p, " load "; }" : __VA_ARGS__ : "r"(wanted), "l"(from))
#pragma unroll
  for (int i = 0; i < (sizeof(V) + 3) / 4; ++i) words[i] = 0;
  if constexpr (sizeof(V) == 16)
    KGEN_LOAD("%4, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%5]", "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]));
  else if constexpr (sizeof(V) == 8) KGEN_LOAD("%2, 0; @p ld.global.nc.v2.b32 {%0, %1}, [%3]", "+r"(words[0]), "+r"(words[1]));
  else if constexpr (sizeof(V) == 4) KGEN_LOAD("%1, 0; @p ld.global.nc.b32 %0, [%2]", "+r"(words[0]));
  else if constexpr (sizeof(V) == 2) KGEN_LOAD("%1, 0; @p ld.global.nc.u16 %0, [%2]", "+r"(words[0]));
  else KGEN_LOAD("%1, 0; @p ld.global.nc.u8 %0, [%2]", "+r"(words[0]));
#undef KGEN_LOAD
}

// Drops 128 aligned bytes from L2 without writing them to memory. Their contents are then undefined.
DEVICE void discard_line(void* line) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory"); }

// ---- Numbers

DEVICE float to_float(float v) { return v; }
DEVICE float to_float(bf16 v) { return __uint_as_float((u32)v.bits << 16); }
DEVICE float to_float(f16 v) {
  float r;
  asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(v.bits));
  return r;
}
template <class E> DEVICE E from_float(float v) {
  E r;
  if constexpr (is_same<E, f16>) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r.bits) : "f"(v));
  else if constexpr (is_same<E, bf16>) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(r.bits) : "f"(v));
  else r = v;
  return r;
}
// Two halves in one word.
template <class E> DEVICE u32 pair_from_floats(float low, float high) {
  u32 r;
  if constexpr (is_same<E, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}
// Tensor cores would truncate: this rounds to the nearest TF32 value.
DEVICE float round_tf32(float v) {
  u32 r;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(r) : "f"(v));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(r) : "f"(v));
#endif
  return __uint_as_float(r);
}
// Adds a * b to `sum`, unless `wanted` is 0. For an `if` around many of these, the compiler would make a divergent branch.
DEVICE void fma_if(u32 wanted, float& sum, float a, float b) {
  asm("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p fma.rn.f32 %0, %1, %2, %0; }" : "+f"(sum) : "f"(a), "f"(b), "r"(wanted));
}
// The larger value, or NaN if either is.
DEVICE float max_nan(float a, float b) {
  float r;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b));
  return r;
}
template <class E> DEVICE u32 pair_max_nan(u32 a, u32 b) {
  u32 r;
  if constexpr (is_same<E, f16>) asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
  else asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
  return r;
}
DEVICE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xFFFF0000); }
// 0xFFFF in each half where the comparison holds, and otherwise 0. NaN gives 0, and zeros of either sign are equal.
template <class E> DEVICE u32 pair_equal(u32 a, u32 b) {
  u32 r;
  if constexpr (is_same<E, f16>) asm("set.eq.u32.f16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
#if __CUDA_ARCH__ >= 900
  else asm("set.eq.u32.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
#else
  else r = (low_bf16(a) == low_bf16(b) ? 0xFFFFu : 0) | (high_bf16(a) == high_bf16(b) ? 0xFFFF0000u : 0);
#endif
  return r;
}
template <class E> DEVICE u32 pair_greater(u32 a, u32 b) {
  u32 r;
  if constexpr (is_same<E, f16>) asm("set.gt.u32.f16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
#if __CUDA_ARCH__ >= 900
  else asm("set.gt.u32.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
#else
  else r = (low_bf16(a) > low_bf16(b) ? 0xFFFFu : 0) | (high_bf16(a) > high_bf16(b) ? 0xFFFF0000u : 0);
#endif
  return r;
}

// ---- Asynchronous copies of 4, 8 or 16 aligned bytes, from global to shared memory

// Reads `valid_bytes`, and fills the rest with zeros.
template <int BYTES> DEVICE void copy_async(void* to, const void* from, int valid_bytes = BYTES) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(valid_bytes) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from), "n"(BYTES), "r"(valid_bytes) : "memory");
}
// Does nothing unless `wanted`, and writes zeros unless `real`. Unlike an `if`, it leaves an unrolled loop without branches,
// so that the copies share their address arithmetic.
template <int BYTES> DEVICE void copy_async_if(bool wanted, void* to, const void* from, bool real) {
#define KGEN_COPY(cache)                                                                                            \
  asm volatile("{ .reg .pred wanted, zero; setp.ne.b32 wanted, %0, 0; setp.eq.b32 zero, %4, 0;"                     \
               "@wanted cp.async." cache ".shared.global [%1], [%2], %3, zero; }"                                   \
               ::"r"((int)wanted), "r"(shared_address(to)), "l"(from), "n"(BYTES), "r"((int)real) : "memory")
  if constexpr (BYTES == 16) KGEN_COPY("cg");
  else KGEN_COPY("ca");
#undef KGEN_COPY
}
// Writes zeros unless `real`. It also asks L2 for the rest of the 128-byte line, for a neighbouring block that will read it.
template <int BYTES> DEVICE void copy_async_sharing_line(void* to, const void* from, bool real) {
#define KGEN_COPY(cache)                                                                                                        \
  asm volatile("{ .reg .pred zero; setp.eq.b32 zero, %3, 0; cp.async." cache ".shared.global.L2::128B [%0], [%1], %2, zero; }" \
               ::"r"(shared_address(to)), "l"(from), "n"(BYTES), "r"((int)real) : "memory")
  if constexpr (BYTES == 16) KGEN_COPY("cg");
  else KGEN_COPY("ca");
#undef KGEN_COPY
}
DEVICE void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void copy_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// ---- Barriers

// Barrier `id` (1 to 15) among `threads` threads, in whole warps.
DEVICE void sync_threads(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// Orders this thread's ordinary reads and writes of shared memory before later accesses by wgmma and bulk copies. A
// barrier alone does not. Call it after the last access, and before the barrier that hands the memory on.
DEVICE void fence_async_proxy() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// An mbarrier in shared memory. A phase ends when it has all its arrivals and all the bytes that it was told to expect.
struct alignas(8) Barrier { u64 state; };
DEVICE void barrier_init(Barrier* b, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(b)), "r"(arrivals) : "memory");
  fence_async_proxy();
}
DEVICE void barrier_arrive(Barrier* b) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(b)) : "memory");
}
// Holds the current phase open until this thread's copy_async calls so far have landed. It is not an arrival.
DEVICE void barrier_track_copies(Barrier* b) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(b)) : "memory");
}
// Waits for the end of the phase with this parity. On a new barrier, parity 1 passes at once.
DEVICE void barrier_wait(Barrier* b, int parity) {
  u32 done;
  do {
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#else
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#endif
                 : "=r"(done) : "r"(shared_address(b)), "r"(parity) : "memory");
  } while (!done);
}

// ---- Overlapping launches: see `Launch.overlaps`

DEVICE void release_next_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
// Compilers may move a load of read-only memory before the wait, but not before a branch that depends on it. No grid is empty.
DEVICE void await_previous_launch() {
#if __CUDA_ARCH__ >= 900
  u32 blocks;
  asm volatile("griddepcontrol.wait; mov.u32 %0, %%nctaid.x;" : "=r"(blocks)::"memory");
  if (blocks == 0) __trap();
#endif
}

// The same, where only stores and asynchronous copies must wait. Inside a loop, the branch would cost the uniform registers.
DEVICE void await_without_branch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For a kernel that reads what earlier launches wrote without waiting itself: L1 may still hold what they read.
// An acquiring load of any byte empties it. A fence would too, but takes a thousand clocks.
DEVICE void forget_cached_loads(const void* readable) {
  asm volatile("{ .reg .b32 unused; ld.acquire.gpu.global.u8 unused, [%0]; }" ::"l"(readable) : "memory");
}

// ---- Bulk copies (sm_90 and later). Addresses and sizes are multiples of 16 bytes.

// Holds the barrier's current phase open until the bytes have landed. It is not an arrival: arrive afterwards.
DEVICE void bulk_load(void* to, const void* from, int bytes, Barrier* b) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(b)), "r"(bytes) : "memory");
  // On sm_120, the cluster form compiles to a call into the driver, which reserves gigabytes. The other needs CUDA 12.8.
#if __CUDA_ARCH__ >= 1000 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
#else
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
#endif
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(b)) : "memory");
}
DEVICE void bulk_store(void* to, const void* from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(shared_address(from)), "r"(bytes) : "memory");
}
DEVICE void bulk_prefetch(const void* from, int bytes) { asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory"); }
DEVICE void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Waits until all but PENDING groups of this thread's stores have read their source. Call it before the block ends.
template <int PENDING> DEVICE void bulk_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

// ---- Pairs of blocks (sm_90 and later): kernels with `__cluster_dims__(2, 1, 1)`

// Among all threads of both blocks. After it, each may use the barriers that the other has initialised.
DEVICE void sync_pair() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
// Arrives at the barrier that lies at the same place in block `rank` of the pair.
DEVICE void barrier_arrive_in(int rank, Barrier* b) {
  asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }"
               ::"r"(shared_address(b)), "r"(rank) : "memory");
}
// A bulk_load of a multiple of 32 bytes, which both blocks make alike. Each fetches half, and delivers it to both.
DEVICE void bulk_load_in_pair(void* to, const void* from, int bytes, Barrier* b) {
  const int half = bytes / 2, on = blockIdx.x % 2 * half;
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(b)), "r"(bytes) : "memory");
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(to) + on), "l"((const u8*)from + on), "r"(half), "r"(shared_address(b)), "h"((u16)3) : "memory");
}

// ---- Tensor cores, one warp at a time

// Four matrices of 8 rows of 16 bytes. Lane i gives row i % 8 of matrix i / 8, and gets word i % 4 of row i / 4 of each.
template <bool TRANSPOSE = false> DEVICE void load_matrices(u32 (&r)[4], const void* row) {
  if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
}

// d[0..3] += a (16 rows) times b (8 columns), over 32 bytes of E. For float, the operands are TF32.
template <class E> DEVICE void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
#define KGEN_MMA(shape, type)                                                                                        \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};"                                                                                            \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<E, f16>) KGEN_MMA("m16n8k16", "f16");
  else if constexpr (is_same<E, bf16>) KGEN_MMA("m16n8k16", "bf16");
  else KGEN_MMA("m16n8k8", "tf32");
#undef KGEN_MMA
}
// The same over 16 bytes of f16 or bf16.
template <class E> DEVICE void mma_half_depth(float* d, u32 a0, u32 a1, u32 b) {
#define KGEN_MMA(type)                                                                                                 \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(b))
  if constexpr (is_same<E, f16>) KGEN_MMA("f16");
  else KGEN_MMA("bf16");
#undef KGEN_MMA
}

// ---- Tensor cores, four warps at a time (sm_90a). The product itself is in wgmma.jinja.

// An unswizzled operand in shared memory, made of core matrices: 8 rows of 16 bytes, 128 contiguous bytes in all.
// The next core matrix along the reduction is `depth_bytes` on, and the next 8 rows are `rows_bytes` on.
// Adding n to a descriptor moves its start by 16 n bytes.
DEVICE u64 matrix_descriptor(const void* start, int depth_bytes, int rows_bytes) {
  return (shared_address(start) >> 4 & 0x3FFF) | (u64)(depth_bytes >> 4) << 16 | (u64)(rows_bytes >> 4) << 32;
}
// An operand with rows of 128 bytes, from a multiple of 1024. The 16-byte unit u of row r lies at unit u ^ r % 8.
// Adding 2, 4 or 6 to the descriptor moves it along the reduction.
// Rows of 64 or 32 bytes are swizzled in the same way, by the low bits of their address over 128.
template <int ROW_BYTES = 128> DEVICE u64 swizzled_descriptor(const void* start) {
  return matrix_descriptor(start, 16, 8 * ROW_BYTES) | (ROW_BYTES == 128 ? 1ull : ROW_BYTES == 64 ? 2ull : 3ull) << 62;
}
// A 16-bit operand for wgmma's transposed form. Each step of the reduction is a swizzled row of 64 columns, and the next 64
// columns are `block_bytes` on. Adding 128 to the descriptor moves it by 16 steps.
DEVICE u64 transposed_descriptor(const void* start, int block_bytes) { return matrix_descriptor(start, block_bytes, 1024) | 1ull << 62; }
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }
// Keeps the compiler from moving uses of an accumulator across a wgmma fence or wait.
DEVICE void pin_register(float& v) { asm volatile("" : "+f"(v)::"memory"); }
template <int COUNT> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
