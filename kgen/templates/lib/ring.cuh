#pragma once
// Hands STAGES buffers in shared memory from producer warps to consumer warps, and back. Both sides count their
// steps from 0, and step i uses buffer i % STAGES. Whole warps call each method.
// If PAIRED, a buffer is empty only once the consumers of both blocks of a pair have released theirs.
template <int STAGES, int TURNS = 1, bool PAIRED = false> struct alignas(128) Ring {
  Barrier filled[STAGES], emptied[STAGES], turns[TURNS];

  // The whole block calls this once. `producer_warps` is how many fill one buffer.
  DEVICE void init(int producer_warps, int consumer_warps) {
    if (threadIdx.x < STAGES) {
      barrier_init(filled + threadIdx.x, producer_warps);
      barrier_init(emptied + threadIdx.x, consumer_warps * (PAIRED ? 2 : 1));
    }
    if (TURNS > 1 && threadIdx.x < TURNS) barrier_init(turns + threadIdx.x, 4);
    __syncthreads();
    if constexpr (PAIRED) sync_pair();
  }
  DEVICE void await_empty(u32 step) { barrier_wait(emptied + step % STAGES, step / STAGES % 2 ^ 1); }
  // Copies that this barrier tracks may still be under way at `publish`.
  DEVICE Barrier* tracker(u32 step) { return filled + step % STAGES; }
  DEVICE void publish(u32 step) {
    fence_async_proxy();
    arrive(filled + step % STAGES);
  }
  // For a buffer whose consumers fence for themselves.
  DEVICE void publish_unfenced(u32 step) { arrive(filled + step % STAGES); }
  DEVICE void await_full(u32 step) { barrier_wait(filled + step % STAGES, step / STAGES % 2); }
  // For a buffer that wgmma alone has read, or that ordinary stores or copy_async will fill again.
  DEVICE void release(u32 step) {
    if constexpr (PAIRED) {
      __syncwarp();
      if (threadIdx.x % 32 < 2) barrier_arrive_in(threadIdx.x % 32, emptied + step % STAGES);
    } else {
      arrive(emptied + step % STAGES);
    }
  }
  // For a buffer that ordinary loads or load_matrices have read, and that a bulk copy will fill again. Without the
  // fence, the copy could overtake those loads.
  DEVICE void release_to_bulk_copy(u32 step) {
    fence_async_proxy();
    release(step);
  }

  // TURNS groups of four consumer warps can take each step one after another. A group that runs ahead then stores its
  // results while the next one still multiplies.
  DEVICE void await_turn(int group, u32 step) {
    if constexpr (TURNS > 1) barrier_wait(turns + group, (step + (group == 0)) % 2);
  }
  DEVICE void pass_turn(int group) {
    if constexpr (TURNS > 1) arrive(turns + (group + 1) % TURNS);
  }

 private:
  static DEVICE void arrive(Barrier* b) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier_arrive(b);
  }
};
