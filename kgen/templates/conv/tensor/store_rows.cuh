#pragma once
// Two ways to store a staged piece of one result, where its rows lie in one batch item.

// Stores staged rows that lie in one batch item. `out` is where the first one starts, at position `t` of its row.
// Neighbouring warps overlap, and hand over at a multiple of SEAM bytes: a sector written in two parts costs DRAM a read.
template <class E> DEVICE void store_rows(E* out, const E* staged, const Sizes& n, int t, int channels) {
  constexpr int VECTOR = PER_VECTOR<E>, SEAM_ELEMENTS = SEAM / sizeof(T) * sizeof(E) < 128 ? SEAM / sizeof(T) : 128 / sizeof(E);
  constexpr int LANES = BULK_STORES || PIECE_CHANNELS < 8 ? 32 / PIECE_CHANNELS : 8;  // for each row
  const int lane = threadIdx.x % LANES;
#pragma unroll
  for (int first = 0; first < PIECE_CHANNELS; first += 32 / LANES) {
    const int channel = first + threadIdx.x % 32 / LANES;
    E* to = out + (i64)channel * n.out_length;
    const E* from = staged + channel * ROW_PITCH<E> + misalignment<16>(to);
    auto aligned_up = [&](int i, int elements) { return i + (-(misalignment<128>(to) + i) & (elements - 1)); };
    const int begin = t <= 0 ? -t : aligned_up(0, SEAM_ELEMENTS);
    const int end = channel < channels ? min(aligned_up(ADVANCE * UP, SEAM_ELEMENTS), n.out_length - t) : 0;
    const int vectors_begin = min(aligned_up(begin, VECTOR), end);
    const int vectors_end = max(aligned_up(end - VECTOR + 1, VECTOR), vectors_begin);
    if constexpr (BULK_STORES) {
      if (lane == 0 && vectors_begin < vectors_end)
        bulk_store(to + vectors_begin, from + vectors_begin, (vectors_end - vectors_begin) * sizeof(E));
    } else {  // from the start of a cache line, so that eight lanes fill one
      constexpr int STEPS = (PIECE_OUTPUTS / VECTOR + 7) / LANES + 1;
      const int i = lane * VECTOR - misalignment<128>(to);
      auto wanted = [&](int step) { return (u32)(i - vectors_begin + step * LANES * VECTOR) < (u32)(vectors_end - vectors_begin); };
      const uint4* source = opaque_shared((const uint4*)(from + i));
      uint4 *target = opaque((uint4*)(to + i)), vectors[STEPS] = {};
#pragma unroll
      for (int step = 0; step < STEPS; ++step)
        if (wanted(step)) vectors[step] = source[step * LANES];
#pragma unroll
      for (int step = 0; step < STEPS; ++step)
        if (wanted(step)) target[step * LANES] = vectors[step];
    }
#pragma unroll
    for (int on = 0; on < VECTOR; on += LANES) {
      const int head = begin + on + lane, tail = vectors_end + on + lane;
      if (head < vectors_begin) write_bits(to + head, read_bits(from + head));
      if (tail < end) write_bits(to + tail, read_bits(from + tail));
    }
  }
}

// Stores whole staged rows that start on a vector's edge.
template <class E> DEVICE void store_aligned_rows(E* out, const E* staged, const Sizes& n, int channels) {
  constexpr int LANES = PIECE_CHANNELS < 8 ? 32 / PIECE_CHANNELS : 8, VECTORS = PIECE_OUTPUTS / PER_VECTOR<E>;
  const int lane = threadIdx.x % LANES;
#pragma unroll
  for (int first = 0; first < PIECE_CHANNELS; first += 32 / LANES) {
    const int channel = first + threadIdx.x % 32 / LANES;
    const uint4* from = (const uint4*)(staged + channel * ROW_PITCH<E>) + lane;
    uint4* to = opaque((uint4*)(out + (i64)channel * n.out_length) + lane);
#pragma unroll
    for (int i = 0; i < VECTORS; i += LANES)
      if (channel < channels && (i + LANES <= VECTORS || i + lane < VECTORS)) to[i] = from[i];
  }
}
