#pragma once
// The two kinds of warp in a block.

struct Shared {
  Ring<STAGES, TURNS, PAIRED> ring;
  Unit weights[WEIGHTS == Weights::resident ? CHUNKS : STAGES][W_STAGE];
  alignas(SWIZZLED ? 1024 : 16) Unit input[STAGES][X_STAGE];
  Unit staging[CONSUMER_WARPS][STAGING_UNITS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE Unit* packed_chunk(u8* packed, int row_tile, int chunk) { return (Unit*)packed + ((i64)row_tile * CHUNKS + chunk) * W_STAGE; }

DEVICE void copy_packed_weights(Unit* to, const Unit* from, Barrier* tracker, int thread) {
  if constexpr (WGMMA) {
    if (thread == 0) bulk_load_weights(to, from, W_STAGE * 16, tracker);
  } else {
    for (int i = thread; i < W_STAGE; i += 128) copy_async<16>(to + i, from + i);
    barrier_track_copies(tracker);
  }
}

// THREADS threads rearrange the units from `first` to `end`, which are at most MOST, of the chunks from `chunk` on.
template <int THREADS, int MOST>
DEVICE void bring_weights(Unit* to, const T* w, const Sizes& n, const Tile& tile, int chunk, int thread, u32 first, u32 end) {
#if LOADS_FILTERS
  if ((misalignment<16>(w) | n.w_pitch) % UNIT == 0) return gather_filters<THREADS, MOST>(to, w, n, tile, chunk, thread, first, end);
#endif
#pragma unroll 1
  for (int on = 0; on < MOST; on += THREADS * W_BATCH) gather_weights<W_BATCH, THREADS>(to, w, n, tile, chunk, first + on + thread, end);
}

// `value`, made to seem to depend on a loop's count. Else the compiler works out all that follows from it before the
// loop, and spills it.
DEVICE u32 unhoisted(u32 value, u32 count) { return value + (count >> 30); }

// The groups of 128 producer threads take the chunks in turn, so one loads while another waits or stores.
DEVICE void produce(Shared& shared, const Tensors& io, u8* packed, const Sizes& n, int group) {
  u32 step = 0;
  for (int index = blockIdx.x; index < n.tiles; index += gridDim.x) {
    const Tile tile = locate_tile(n, index);
#pragma unroll 1
    for (int chunk = tile.first_chunk; chunk < tile.end_chunk; ++chunk, ++step) {
      if (step % PRODUCERS != group) continue;
      const int thread = unhoisted(threadIdx.x, chunk) % 128;
      gather_input(shared.input[step % STAGES], io, n, tile, chunk, thread, [&] {
        shared.ring.await_empty(step);
        if constexpr (WEIGHTS == Weights::packed) {
          if (step < PRODUCERS) await_without_branch();
          copy_packed_weights(shared.weights[step % STAGES], packed_chunk(packed, tile.row_tile, chunk), shared.ring.tracker(step), thread);
        }
#if RAW_WEIGHTS
        copy_raw_weights(shared.weights[step % STAGES], io.w, n, tile, chunk, thread, shared.ring.tracker(step));
#endif
      });
      if constexpr (WEIGHTS == Weights::direct) bring_weights<128, W_GATHERED>(shared.weights[step % STAGES], io.w, n, tile, chunk, thread, 0, W_GATHERED);
      if constexpr (ASYNC_COPIES) {  // they land later, so only their consumers can fence them
        barrier_track_copies(shared.ring.tracker(step));
        shared.ring.publish_unfenced(step);
      } else {
        shared.ring.publish(step);
      }
    }
  }
}

// The grid is a multiple of ROW_TILES, so all of a block's tiles have the same weights.
DEVICE void load_resident_weights(Shared& shared, const T* w, const Sizes& n) {
  constexpr int THREADS = CONSUMER_WARPS * 32, TOTAL = CHUNKS * W_GATHERED;
  bring_weights<THREADS, TOTAL>(shared.weights[0], w, n, locate_tile(n, blockIdx.x), 0, threadIdx.x, 0, TOTAL);
  fence_async_proxy();
  sync_threads(1, THREADS);
}

// It calls `meanwhile` once: first, or else while the tensor cores work on the first chunk.
template <class Work>
DEVICE void sum_tile(Accumulators& acc, Shared& shared, const Sizes& n, const Tile& tile, int warp, u32& step, Work meanwhile) {
  constexpr bool HIDES_WORK = AHEAD && WGMMA && PARTS == 1 && PHASES_H == 1;
  if constexpr (!HIDES_WORK) meanwhile();
  if constexpr (!OVERWRITES) clear(acc);
  if (PHASES_H > 1 && tile.end_chunk <= tile.first_chunk) await_without_branch();  // which no producer does for this tile
#pragma unroll 1
  for (int chunk = tile.first_chunk; chunk < tile.end_chunk; ++chunk, ++step) {
    const Unit* weights = shared.weights[WEIGHTS == Weights::resident ? chunk : step % STAGES];
    shared.ring.await_full(step);
    if constexpr (ASYNC_COPIES && WGMMA) fence_async_proxy();
    shared.ring.await_turn(warp / 4, step);
    if constexpr (PARTS == 2) {  // tensor cores truncate as they add, so the long sum is kept outside them
      Accumulators part;
      clear(part);
      start_chunk(part, weights, shared.input[step % STAGES], n, tile, warp, chunk);
      shared.ring.pass_turn(warp / 4);
      finish_products<0>();
      pin(part);
      for_each_accumulator([&](int m, int phase, int i) { acc[m][phase][i] += part[m][phase][i]; });
    } else {
      start_chunk(acc, weights, shared.input[step % STAGES], n, tile, warp, chunk);
      shared.ring.pass_turn(warp / 4);
      if (HIDES_WORK && chunk == tile.first_chunk) meanwhile();
      finish_products<CHUNKS_IN_FLIGHT>();
    }
#if RAW_WEIGHTS
    if constexpr (BULK_WEIGHTS) fence_async_proxy();
#endif
    if (chunk >= tile.first_chunk + CHUNKS_IN_FLIGHT) shared.ring.release(step - CHUNKS_IN_FLIGHT);
  }
  finish_products<0>();
  pin(acc);
  if (CHUNKS_IN_FLIGHT && (PHASES_H == 1 || tile.end_chunk > tile.first_chunk)) shared.ring.release(step - 1);
}

DEVICE void consume(Shared& shared, const Tensors& io, u8* scratch, const Sizes& n, int warp) {
  if constexpr (WEIGHTS == Weights::resident) load_resident_weights(shared, io.w, n);
  u32 step = 0;
  Tile next = locate_tile(n, blockIdx.x);
  for (int index = blockIdx.x; index < n.tiles; index += gridDim.x) {
    const Tile tile = AHEAD && WGMMA ? next : locate_tile(n, index);
    LaneRows rows[ROW_REPEATS];
    Accumulators acc;
    sum_tile(acc, shared, n, tile, warp, step, [&] {
#pragma unroll
      for (int m = 0; m < ROW_REPEATS; ++m) rows[m] = LaneRows::at(io, n, tile, warp, m);
      if (!SPLIT || n.splits == 1) prepare_tile((u8*)shared.staging[warp], io, n, tile, warp);
      if constexpr (AHEAD && WGMMA) next = locate_tile(n, min(index + gridDim.x, (u32)n.tiles - 1));
    });
#if SPLIT
    if (n.splits > 1) {
      save_partial_sums(scratch, n, acc, index);
      continue;
    }
#endif
    store_tile((u8*)shared.staging[warp], io, acc, rows, n, tile, warp);
  }
  if constexpr (BULK_STORES) bulk_wait<0>();
}
