#pragma once
// The consumer warps. Each computes 16 * REPEATS rows of the tile, in all of its columns, and stores them.
// Needs chunks.cuh and gather.cuh.

// The fragments are double-buffered: one set is filled while the tensor cores read the other. The last two sets may still
// be in use when this returns. It calls `on_switch` once the previous chunk's are not.
template <bool IN_PAIRS, class OnSwitch>
DEVICE void add_chunk(Accumulators& acc, Fragments (&sets)[2][GATHERED_STEPS], const Gatherer& gatherer, Stage& stage, const Job& job, const Tile& tile,
                      Cursor chunk, OnSwitch on_switch) {
#pragma unroll
  for (int round = 0; round < UNITS / (2 * GATHERED_STEPS); ++round) {
    const int first = 2 * GATHERED_STEPS * round;
    auto& a = sets[round % 2];
    if constexpr (WGMMA && AHEAD == 0) wgmma_wait<1>();
    Gathered<IN_PAIRS> units[2 * GATHERED_STEPS];
#pragma unroll
    for (int i = 0; i < 2 * GATHERED_STEPS; ++i) units[i] = gatherer.gather<IN_PAIRS>(stage, job, tile, chunk, first + i);
    if constexpr (WGMMA && AHEAD > 0) wgmma_wait<1>();
#pragma unroll
    for (int i = 0; i < 2 * GATHERED_STEPS; ++i) units[i].fill(a[i / 2], i % 2 * 2);
    if constexpr (WGMMA) wgmma_fence();
#pragma unroll
    for (int i = 0; i < GATHERED_STEPS; ++i) add_step(acc, a[i], stage.plain, first + 2 * i);
    if constexpr (WGMMA) wgmma_commit();
    if (round == 1) on_switch();
  }
}

DEVICE void await_products(Accumulators& acc) {
  if constexpr (WGMMA) wgmma_wait<0>();
  pin(acc);
}

template <bool IN_PAIRS> DEVICE void add_chunks(Accumulators& acc, Shared& shared, const Job& job, const Tile& tile, int warp, u32& step) {
  const Gatherer gatherer(job, tile, warp);
  const u32 first_step = step;
  auto release = [&](u32 which) {
    if constexpr (BULK) shared.ring.release_to_bulk_copy(which);
    else shared.ring.release(which);
  };
  Fragments sets[2][GATHERED_STEPS];
  pin(acc);
  for_each_chunk(job.n, tile, step, [&](Cursor chunk) {
    Stage& stage = shared.stages[step % STAGES];
    shared.ring.await_full(step);
    if constexpr (AHEAD == 2) {
      add_chunk<IN_PAIRS>(acc, sets, gatherer, stage, job, tile, chunk, [&] { if (step != first_step) release(step - 1); });
    } else {
      accumulate(acc, [&](Accumulators& sums) {
        pin(sums);
        add_chunk<IN_PAIRS>(sums, sets, gatherer, stage, job, tile, chunk, [] {});
        await_products(sums);
      });
      release(step);
    }
  });
  if constexpr (AHEAD == 2) await_products(acc), release(step - 1);
}

// Unless MIRRORED, a column's rows are neighbours in `weights`. COUNT of them go in one store. FINAL sums go through the epilogue.
template <int COUNT, bool FINAL, class E> DEVICE void store_rows(E* weights, const Tensors& io, const Accumulators& acc, const Tile& tile, int warp) {
  const int first_column = threadIdx.x % 4 * 2;
#pragma unroll
  for (int nth = 0; nth < 2 * REPEATS; nth += COUNT) {
    const int row = tile.first_row + fragment_row(warp, nth);
    const i64 in_first_column = MIRRORED ? weight_index(tile.plain_channel, row / KERNEL_AREA, row % KERNEL_AREA) : tile.plain_channel * FILTER + row;
    const i64 first = in_first_column + first_column * PLAIN_STEP;
    E* to = weights + first;
    const int columns = FILTER % TILE_ROWS == 0 || row < FILTER ? tile.columns - first_column : 0;
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; ++i) {
      const int column = i / 2 * 8 + i % 2;
      const auto sums = each<COUNT>([&](int e) {
        const float sum = acc[(nth + e) / 2][i / 2 * 4 + (nth + e) % 2 * 2 + i % 2];
        return FINAL && HAS_EPILOGUE && column < columns ? after_epilogue(io, first + column * PLAIN_STEP + e, sum) : sum;
      });
      const auto values = Run<E, COUNT>::rounded(sums.at);
      if (column < columns) values.write(to + column * PLAIN_STEP);
    }
  }
}

// Partial sums lie by octets of columns, so a warp's store fills whole lines of the cache.
DEVICE void store_partial_sums(float* partial, const Accumulators& acc, const Tile& tile, int warp) {
  float* first_octet = partial + (tile.group * PLAIN_OCTETS + tile.column_tile * (COLUMNS / 8)) * FILTER * 8;
#pragma unroll
  for (int nth = 0; nth < 2 * REPEATS; ++nth) {
    const int row = tile.first_row + fragment_row(warp, nth), columns = FILTER % TILE_ROWS == 0 || row < FILTER ? tile.columns : 0;
    auto* to = (Vec<float, 2>*)(first_octet + (i64)row * 8) + threadIdx.x % 4;
#pragma unroll
    for (int octet = 0; octet < COLUMNS / 8; ++octet) {
      const float* sums = acc[nth / 2] + 4 * octet + nth % 2 * 2;
      if (8 * octet < columns) to[octet * FILTER * 4] = {sums[0], sums[1]};
    }
  }
}

DEVICE void store_tile(const Destination& to, const Accumulators& acc, const Tile& tile, int warp) {
  constexpr int COUNT = MIRRORED || FILTER % 2 ? 1 : FILTER % NEIGHBOURS ? 2 : NEIGHBOURS;
  if (BY_OCTETS && (MIRRORED || to.partial)) store_partial_sums(to.partial, acc, tile, warp);
  else if (MIRRORED || to.partial) store_rows<COUNT, false>(to.partial, to.io, acc, tile, warp);
  else if (COUNT > 1 && Run<Dw, COUNT>::is_aligned(to.io.dw)) store_rows<COUNT, true>(to.io.dw, to.io, acc, tile, warp);
  else store_rows<1, true>(to.io.dw, to.io, acc, tile, warp);
}

DEVICE void multiply_chunks(Shared& shared, const Job& job, int warp) {
  u32 step = 0;
  for_each_tile<Tile>(job.n, [&](const Tile& tile) {
    Accumulators acc = {};
    if (pairs_are_aligned(job, tile)) add_chunks<PAIRS != Pairs::none>(acc, shared, job, tile, warp, step);
    else add_chunks<false>(acc, shared, job, tile, warp, step);
    store_tile(tile.destination(job), acc, tile, warp);
  });
}
