#pragma once
// How a team's sums go from shared memory through the epilogue to the results. It needs the constants of window.cu.jinja.

constexpr int STORES = (TILE + 31) / 32;  // of one lane in one channel, and one more where the row is not aligned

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
    if (slices == 1) {
      store_run(io, n, row.from(first), opaque_shared(sums + c * SUMS_PITCH + first), first, count);
    } else {
#pragma unroll 1
      for (int t = first + 32 * ((slice + c) % n.slices); t < count; t += 32 * slices) {
        if (t < 0) continue;
        float sum = 0.0f;
#pragma unroll 4
        for (int part = 0; part < slices; ++part) sum += sums[(part - slice) * TEAM_FLOATS + c * SUMS_PITCH + t];
        row.store(io, n, t, sum);
      }
    }
  }
}
