#pragma once
// A reduction split over blocks: each saves its accumulators as they lie, and a second kernel adds them in order.

constexpr int CONSUMER_THREADS = CONSUMER_WARPS * 32, THREAD_QUADS = ROW_REPEATS * PHASES * COLUMNS / 8;

DEVICE float4* partial_sums(u8* scratch, const Sizes& n, int tile_index, int quad, int thread) {
  return (float4*)(scratch + (n.packed ? 0 : PACKED_BYTES)) + ((i64)tile_index * THREAD_QUADS + quad) * CONSUMER_THREADS + thread;
}

DEVICE void save_partial_sums(u8* scratch, const Sizes& n, const Accumulators& acc, int tile_index) {
  for_each_accumulator([&](int m, int phase, int i) {
    const float* sums = acc[m][phase] + i;
    if (i % 4 == 0)
      *partial_sums(scratch, n, tile_index, (m * PHASES + phase) * (COLUMNS / 8) + i / 4, threadIdx.x) = {sums[0], sums[1], sums[2], sums[3]};
  });
}

// A block takes four accumulators of each consumer thread of one tile.
DEVICE void add_partial_sums(const Tensors& io, u8* scratch, const Sizes& n) {
  const int quad = blockIdx.x % THREAD_QUADS, whole = blockIdx.x / THREAD_QUADS, warp = threadIdx.x / 32;
  const int first_index = whole / ROW_TILES * n.splits * ROW_TILES + whole % ROW_TILES;
  const Tile tile = locate_tile(n, first_index);
  const int repeat = quad / (COLUMNS / 8) / PHASES;
  const LaneRows rows = LaneRows::at(io, n, tile, warp, repeat);
  await_previous_launch();
  float sums[4] = {};
#pragma unroll 8
  for (int split = 0; split < n.splits; ++split) {
    const float4 part = *partial_sums(scratch, n, first_index + split * ROW_TILES, quad, threadIdx.x);
    sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
  }
  store_quad(io, sums, rows, n, tile, warp, repeat, quad / (COLUMNS / 8) % PHASES, quad % (COLUMNS / 8) * 8);
}
