#pragma once
#include "conv/direct/vector_store.cuh"
// How a team's sums go from shared memory through the epilogue to the results. It needs the constants of window.cu.jinja.

constexpr int STORES = (TILE + 31) / 32;  // of one lane in one channel, and one more where the row is not aligned

// Where the sums of a team's channel `c` start. For STORES_VECTORS, they are aligned like their outputs.
DEVICE int sums_offset(const Tensors& io, const Sizes& n, const Task& task, int c) {
  const Y* to = first_result_at(io, n, {task.item, task.channel + c, task.number * TILE});
  return c * SUMS_PITCH + (STORES_VECTORS ? misalignment<4 * sizeof(Y)>(to) : 0);
}

// Stores `count` outputs in aligned vectors of four, and those at the two ends singly. It needs one contiguous result.
DEVICE void store_vectors(const Tensors& io, const Sizes& n, const OutputRow& out, const float* from, int count) {
  constexpr int TURNS = (TILE + 127) / 128;
  const int lane = threadIdx.x % 32, head = -misalignment<4 * sizeof(Y)>(out.to) & 3, first = head + 4 * lane, left = opaque(count - first);
  OutputRun<4, true> runs[TURNS];
#pragma unroll
  for (int i = 0; i < TURNS; ++i)
    runs[i] = OutputRun<4, true>::at(io, n, {out.start.item, out.start.channel, out.start.t + (128 * i + 4 <= left ? first + 128 * i : 0)});
  Y* to = opaque(out.to + first);
  const float* own = opaque_shared(from + first);
#pragma unroll
  for (int i = 0; i < TURNS; ++i) {
    const auto staged = 128 * (i + 1) <= TILE || 128 * i + 4 <= left ? Run<float, 4>::read(own + 128 * i) : Run<float, 4>{};
    const auto sums = each<4>([&](int j) { return staged.value(j); });
    store_vectors_if<4, false>(128 * i + 4 <= left, io, to + 128 * i, sums.at, &out.epilogue, runs[i].operands);
  }
  const int single = lane < head ? lane : lane + (max(count - head, 0) & ~3);
  if (single < count) out.store(io, n, single, from[single]);
}

// Stores every 32nd output of a tile. `out` and `from` start at its output `first`, which may lie before it.
DEVICE void store_run(const Tensors& io, const Sizes& n, OutputRow out, const float* from, int first, int count) {
  out.to = opaque(out.to);
  const int left = opaque(count - first);
  const auto wanted = [&](int i) { return 32 * i < left && (i > 0 || first >= 0); };
  EpilogueOperands operands[STORES + 1] = {};
#pragma unroll
  for (int i = 0; i <= STORES; ++i)
    if (wanted(i)) operands[i] = out.load_operands(io, n, 32 * i);
  if (wanted(0)) out.store(io, 0, from[0], operands[0]);
  float values[STORES];
#pragma unroll
  for (int i = 1; i <= STORES; ++i) values[i - 1] = 32 * i + 32 <= TILE || first < TILE - 32 * i ? from[32 * i] : 0.0f;
#pragma unroll
  for (int i = 1; i <= STORES; ++i)
    if (wanted(i)) out.store(io, 32 * i, values[i - 1], operands[i]);
}

// A team's warps take its channels in turn. The first `repeated` of them belong to the tile of channels before.
DEVICE void store_tile(const Tensors& io, const Sizes& n, const float* sums, const Task& task, int repeated) {
  const int count = min(n.out_length - task.number * TILE, TILE), slice = task.slice, slices = task.slices;
#pragma unroll 1
  for (int c = repeated + team_member() / 32; c < CHANNELS; c += TEAM_WARPS) {
    const OutputRow row(io, n, {task.item, task.channel + c, task.number * TILE});
    const int first = threadIdx.x % 32 - (OUT_CHANNELS_LAST ? 0 : misalignment<32>(row.to));
    const float* from = sums + sums_offset(io, n, task, c);
    if (slices == 1) {
      if constexpr (STORES_VECTORS) store_vectors(io, n, row, from, count);
      else store_run(io, n, row.from(first), opaque_shared(from + first), first, count);
    } else {
#pragma unroll 1
      for (int t = first + 32 * ((slice + c) % n.slices); t < count; t += 32 * slices) {
        if (t < 0) continue;
        float sum = 0.0f;
#pragma unroll 4
        for (int part = 0; part < slices; ++part) sum += from[(part - slice) * TEAM_FLOATS + t];
        row.store(io, n, t, sum);
      }
    }
  }
}
