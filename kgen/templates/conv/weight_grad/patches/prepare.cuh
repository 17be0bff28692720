#pragma once
// The helper warps. They start a chunk's copies, and LAG chunks later prepare what has landed for the consumers.
// If there is nothing to prepare, LAG is 0, and the consumers wait for the copies themselves.
// Needs fill.cuh, bias.cuh and lib/tf32.cuh.

constexpr int HELPERS_BARRIER = 1;

DEVICE void list_places(Stage& stage, const Sizes& n, const Patch& patch, u32 thread) {
  const u32 box = (u8*)stage.box - shared_memory();
#pragma unroll 1
  for (int slot = thread; slot < patch.steps * STEP; slot += HELPERS) {
    const Coordinates at = coordinates_of(slot, n.patch_rows, n.patch_columns);
    const u32 offset = box_offset(0, 0, (at.item * n.box_rows + at.row) * n.box_columns + at.column, 0);
    // A float32 consumer reads the places of slots i and i + 4 together.
    stage.places[HALF ? slot : slot / 8 * 8 + slot % 4 * 2 + slot / 4 % 2] = patch.holds(at) ? box + offset * (u32)sizeof(T) : ZEROS_PLACE;
  }
}

// Adds one unit of each of four columns to `sums`. Float32 is also rounded to TF32, and transposed if it is channels-last.
DEVICE void prepare_block(uint4* plain, u32 column, u32 unit, float (&sums)[SUMMED_AT_ONCE]) {
  Run<T, UNIT> raw[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 from = Plain::INTERLEAVED ? PlainPanel::untransposed_unit(column, 4 * unit + i) : swizzled_unit(column + i, unit);
    raw[i] = Run<T, UNIT>::read((T*)(plain + from));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    u32 terms[UNIT][TERMS];
#pragma unroll
    for (int e = 0; e < UNIT; ++e) {
      const float value = Plain::INTERLEAVED ? raw[e % 4].value(i) : raw[i].value(e);
      sums[i] += value;
      split_tf32(terms[e], value);
    }
#pragma unroll
    for (int term = 0; term < (HALF ? 0 : TERMS); ++term)
      plain[swizzled_unit(column + i, unit) + term * UNITS * COLUMNS] = {terms[0][term], terms[1][term], terms[2][term], terms[3][term]};
  }
}

// Makes float32 into tensor-core operands, and sums the bias gradient. Eight threads share SUMMED_AT_ONCE columns.
DEVICE void prepare_plain(Shared& shared, Stage& stage, const Tile& tile, u32 thread) {
  const u32 way = thread % 8, units = 2 * stage.steps;
#pragma unroll 1
  for (u32 column = thread / 8 * SUMMED_AT_ONCE; column < tile.columns; column += HELPERS / 8 * SUMMED_AT_ONCE) {
    if (HALF && !sums_column(tile, column)) continue;
    float sums[SUMMED_AT_ONCE] = {};
    if constexpr (PLAIN_TRANSPOSED) {
      const uint4* first = stage.plain + transposed_unit(column, way);
#pragma unroll 4
      for (u32 i = 0; i < units; ++i) {
        const auto unit = Run<T, UNIT>::read((const T*)(first + 64 * i));
#pragma unroll
        for (int e = 0; e < SUMMED_AT_ONCE; ++e) sums[e] += unit.value(e % UNIT);
      }
    } else {
#pragma unroll
      for (int first = 0; first < UNITS; first += 8)
        if (first + way < units) prepare_block(stage.plain, column, first + way, sums);
    }
    if (sums_column(tile, column)) add_bias_sums(shared, way, column, sums);
  }
}

// The two panels deal their tasks from opposite ends of the warps, which evens out the work.
DEVICE void start_chunk(Stage& stage, const Job& job, const Tile& tile, const Patch& patch, bool is_last, int warp, u32 thread) {
  start_panel(PlainPanel{job.plain, tile, patch, (T*)stage.plain}, job.io, HELPER_WARPS - 1 - warp);
  start_panel(BoxPanel{job.shifted, tile, patch, stage.box}, job.io, warp);
  list_places(stage, job.n, patch, thread);
  if (thread == 0) stage.steps = patch.steps, stage.is_last = is_last;
}

DEVICE void prepare_chunk(Shared& shared, u32 step, const Job& job, const Tile& tile, Cursor chunk, int warp, u32 thread) {
  Stage& stage = shared.stages[step % STAGES];
  const Patch patch(job.n, chunk);
  finish_panel(PlainPanel{job.plain, tile, patch, (T*)stage.plain}, job.io, HELPER_WARPS - 1 - warp);
  finish_panel(BoxPanel{job.shifted, tile, patch, stage.box}, job.io, warp);
  if constexpr (!HALF || (HAS_BIAS && !TRANSPOSED) || SUMS_BOXES) sync_threads(HELPERS_BARRIER, HELPERS);
  if constexpr (!HALF || (HAS_BIAS && !TRANSPOSED)) prepare_plain(shared, stage, tile, thread);
  if constexpr (SUMS_BOXES) sum_box(shared, stage, job.n, tile, thread);
  shared.ring.publish_unfenced(step);
  if constexpr (HAS_BIAS && TRANSPOSED && !SUMS_BOXES) sum_shifted(shared, side_of<false>(job.io, job.n), tile, chunk, patch, thread);
}

DEVICE void fill_chunks(Shared& shared, const Job& job, int warp) {
  const u32 thread = threadIdx.x - 32 * CONSUMER_WARPS;
  if constexpr (HAS_BIAS)
    for (u32 i = thread; i < BIAS_WAYS * BIAS_CHANNELS; i += HELPERS) shared.bias_sums[i / BIAS_CHANNELS][i % BIAS_CHANNELS] = 0.0f;
  u32 started = 0, prepared = 0;
  for_each_tile<Tile>(job.n, [&](const Tile& tile) {
    if constexpr (HAS_BIAS) sync_threads(HELPERS_BARRIER, HELPERS);
    Cursor ahead = tile.first_chunk(job.n), behind = ahead;
#pragma unroll 1
    for (int lead = 0; is_real(job.n, ahead) || (LAG > 0 && prepared != started); lead = min(lead + 1, LAG)) {
      if (LAG > 0 && lead == LAG) {
        copy_wait<(LAG > 0 ? LAG - 1 : 0)>();
        prepare_chunk(shared, prepared++, job, tile, behind, warp, thread);
        behind = next_chunk(job.n, behind);
      }
      if (is_real(job.n, ahead)) {
        const Patch patch(job.n, ahead);
        ahead = next_chunk(job.n, ahead);
        shared.ring.await_empty(started);
        start_chunk(shared.stages[started % STAGES], job, tile, patch, !is_real(job.n, ahead), warp, thread);
        if constexpr (LAG == 0) barrier_track_copies(shared.ring.tracker(started)), shared.ring.publish_unfenced(started);
        ++started;
      }
      copy_commit();
    }
    if constexpr (HAS_BIAS) {
      sync_threads(HELPERS_BARRIER, HELPERS);
      put_biases(shared, job, tile, thread);
    }
  });
  copy_wait<0>();
}
