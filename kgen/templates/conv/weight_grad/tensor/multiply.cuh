#pragma once
// The consumer warps. Each computes 16 * REPEATS rows of the tile, in all of its columns, and stores them.
// Needs chunks.cuh and gather.cuh.

// The fragments are double-buffered: one set is loaded while the tensor cores read the other.
template <bool IN_PAIRS>
DEVICE void add_chunk(Accumulators& acc, const Gatherer& gatherer, Stage& stage, const Job& job, const Tile& tile, Cursor chunk) {
  Fragments sets[2][GATHERED_STEPS];
  pin(acc);
#pragma unroll
  for (int first = 0; first < UNITS; first += 2 * GATHERED_STEPS) {
    auto& a = sets[first / (2 * GATHERED_STEPS) % 2];
#pragma unroll
    for (int i = 0; i < 2 * GATHERED_STEPS; ++i) gatherer.gather<IN_PAIRS>(a[i / 2], i % 2 * 2, stage, job, tile, chunk, first + i);
    if constexpr (WGMMA) wgmma_fence();
#pragma unroll
    for (int i = 0; i < GATHERED_STEPS; ++i) add_step(acc, a[i], stage.plain, first + 2 * i);
    if constexpr (WGMMA) {
      wgmma_commit();
      wgmma_wait<1>();
    }
  }
  if constexpr (WGMMA) wgmma_wait<0>();
  pin(acc);
}

// A column's rows are neighbours in `weights`. COUNT of them go in one store. FINAL sums go through the epilogue.
// If a thread's two rows are eight apart, neighbouring quads first trade one each, so that both have a pair.
template <int COUNT, bool FINAL, class E> DEVICE void store_rows(E* weights, const Tensors& io, const Accumulators& acc, const Tile& tile, int warp) {
  constexpr bool TRADES = COUNT == 2 && !PAIRED;
  const int first_column = threadIdx.x % 4 * 2, takes_lower = TRADES && threadIdx.x / 4 % 2;
#pragma unroll
  for (int half = 0; half < 2 * REPEATS; half += COUNT) {
    const int row = tile.first_row + fragment_row(warp, half / 2, half % 2) + 7 * takes_lower;
    const i64 first = (tile.plain_channel + first_column) * FILTER + row;
    E* to = weights + first;
    const int columns = FILTER % TILE_ROWS == 0 || row < FILTER ? tile.columns - first_column : 0;
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; ++i) {
      const int column = i / 2 * 8 + i % 2;
      auto sums = each<COUNT>([&](int e) { return acc[half / 2][i / 2 * 4 + (half % 2 + e) * 2 + i % 2]; });
      if constexpr (TRADES) {
        const float traded = __shfl_xor_sync(~0u, takes_lower ? sums.at[0] : sums.at[1], 4);
        sums = {takes_lower ? traded : sums.at[0], takes_lower ? sums.at[1] : traded};
      }
      const auto values = Run<E, COUNT>::rounded(each<COUNT>([&](int e) {
        return FINAL && HAS_EPILOGUE && column < columns ? after_epilogue(io, first + column * FILTER + e, sums.at[e]) : sums.at[e];
      }).at);
      if (column < columns) values.write(to + column * FILTER);
    }
  }
}

// For partial sums that lie BY_OCTETS, where a warp's store fills whole lines of the cache.
DEVICE void store_partial_sums(float* partial, const Accumulators& acc, const Tile& tile, int warp) {
  float* first_octet = partial + (tile.group * PLAIN_OCTETS + tile.column_tile * (COLUMNS / 8)) * FILTER * 8;
#pragma unroll
  for (int nth = 0; nth < 2 * REPEATS; ++nth) {
    const int row = tile.first_row + fragment_row(warp, nth / 2, nth % 2), columns = FILTER % TILE_ROWS == 0 || row < FILTER ? tile.columns : 0;
    auto* to = (Vec<float, 2>*)(first_octet + (i64)row * 8) + threadIdx.x % 4;
#pragma unroll
    for (int octet = 0; octet < COLUMNS / 8; ++octet) {
      const float* sums = acc[nth / 2] + 4 * octet + nth % 2 * 2;
      if (8 * octet < columns) to[octet * FILTER * 4] = {sums[0], sums[1]};
    }
  }
}

static_assert(BY_OCTETS || !MIRRORED);

DEVICE void store_tile(const Destination& to, const Accumulators& acc, const Tile& tile, int warp) {
  constexpr int COUNT = FILTER % 2 ? 1 : 2;
  if (BY_OCTETS && (MIRRORED || to.partial)) store_partial_sums(to.partial, acc, tile, warp);
  else if (to.partial) store_rows<COUNT, false>(to.partial, to.io, acc, tile, warp);
  else if (COUNT > 1 && Run<Dw, COUNT>::is_aligned(to.io.dw)) store_rows<COUNT, true>(to.io.dw, to.io, acc, tile, warp);
  else store_rows<1, true>(to.io.dw, to.io, acc, tile, warp);
}

DEVICE void multiply_chunks(Shared& shared, const Job& job, int warp) {
  u32 step = 0;
  for_each_tile<Tile>(job.n, [&](const Tile& tile) {
    const Gatherer gatherer(job, tile, warp);
    Accumulators acc = {};
    for_each_chunk(job.n, tile, step, [&](Cursor chunk) {
      shared.ring.await_full(step);
      accumulate(acc, [&](Accumulators& sums) {
        if (pairs_are_aligned(job, tile)) add_chunk<PAIRS != Pairs::none>(sums, gatherer, shared.stages[step % STAGES], job, tile, chunk);
        else add_chunk<false>(sums, gatherer, shared.stages[step % STAGES], job, tile, chunk);
      });
      if constexpr (BULK) shared.ring.release_to_bulk_copy(step);
      else shared.ring.release(step);
    });
    store_tile(tile.destination(job), acc, tile, warp);
  });
}
