#pragma once
// The consumer warps. Each computes 2 * REPEATS bands of the tile, in all of its columns.
// Needs chunks.cuh, store.cuh and lib/tf32.cuh.

// Loads the shifted side from a box into the tensor cores' fragments. A fragment has two bands. For 16-bit elements, each
// lane gives the address of one band at one slot, and one instruction transposes them all. For float32, each lane loads
// one feature of both bands at two slots.
struct Gatherer {
  static constexpr int COUNT = HALF ? 1 : 2;  // of a lane's bands, and of its slots
  using Places = Vec<u32, COUNT>;
  u32 offsets[REPEATS][COUNT];  // the bytes from a slot's place to the band's element

  DEVICE Gatherer(const Sizes& n, const Tile& tile, int warp) {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < REPEATS * COUNT; ++i) {
      const int wanted = 2 * (warp * REPEATS + i / COUNT) + (HALF ? lane / 8 % 2 : i % COUNT);
      const u32 band = tile.first_band + min(wanted, tile.bands - 1), feature = band / TAPS * 8 - tile.first_feature + (HALF ? 0 : lane / 4);
      offsets[i / COUNT][i % COUNT] = opaque((int)tap_bytes(n, band % TAPS / TAP_COLUMNS, band % TAP_COLUMNS, feature));
    }
  }

  static DEVICE Places places(const Stage& stage, int step) {
    const u32 lane = threadIdx.x % 32;
    return *(const Places*)(stage.places + step * STEP + (HALF ? lane / 16 * 8 + lane % 8 : lane % 4 * 2));
  }

  DEVICE void gather(Fragments& a, const Places& places) const {
#pragma unroll
    for (int repeat = 0; repeat < REPEATS; ++repeat) {
      auto address = [&](int band, int slot) { return box_address(places.at[slot], offsets[repeat][band]); };
      if constexpr (HALF) {
        load_matrices<true>(a[repeat][0], address(0, 0));
      } else {
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          u32 terms[TERMS];
          split_tf32(terms, *(const float*)address(word % COUNT, word / 2 % COUNT));
#pragma unroll
          for (int term = 0; term < TERMS; ++term) a[repeat][term][word] = terms[term];
        }
      }
    }
  }
};

// The fragments are double-buffered: one set is loaded while the tensor cores read the other.
DEVICE void add_chunk(Accumulators& acc, const Gatherer& gatherer, const Stage& stage, int steps, Gatherer::Places places) {
  Fragments sets[2];
  auto add = [&](Fragments& a, int step) {
    gatherer.gather(a, places);
    places = Gatherer::places(stage, step + 1);
    if constexpr (WGMMA) wgmma_fence();
    add_step(acc, a, stage.plain, 2 * step);
    if constexpr (WGMMA) {
      wgmma_commit();
      wgmma_wait<1>();
    }
  };
  pin(acc);
  int step = 0;
#pragma unroll 1
  do {  // with the odd step after the loop, ptxas would serialise the products
    add(sets[0], step);
    if (++step == steps) break;
    add(sets[1], step);
  } while (++step < steps);
  if constexpr (WGMMA) wgmma_wait<0>();
  pin(acc);
}

DEVICE void multiply_chunks(Shared& shared, const Job& job, int warp) {
  u32 done = 0;
  for_each_tile<Tile>(job.n, [&](const Tile& tile) {
    const Gatherer gatherer(job.n, tile, warp);
    Accumulators acc = {};
    bool is_last;
#pragma unroll 1
    do {
      const Stage& stage = shared.stages[done % STAGES];
      shared.ring.await_full(done);
      // The shuffle and the vote tell the compiler that the lanes stay together.
      const int steps = __shfl_sync(~0u, stage.steps, 0);
      is_last = __any_sync(~0u, stage.is_last);
      const Gatherer::Places places = Gatherer::places(stage, 0);
      if constexpr (WGMMA) fence_async_proxy();  // in a helper, this memory barrier could wait for later chunks' copies
      accumulate(acc, [&](Accumulators& sums) { add_chunk(sums, gatherer, stage, steps, places); });
      shared.ring.release(done++);
    } while (!is_last);
    store_tile(shared, tile.destination(job), acc, tile, warp);
  });
}
