#pragma once
// Moves a box of a dense tensor between global and shared memory, as runs of contiguous elements at any alignment.
// The pitches in shared memory equal the tensor's modulo 16 bytes, so every run is aligned alike on both sides.
// It needs RANK, the most axes that a box has, and BULK: whether the copy engine moves the runs.

struct Pitches {
  int slice, row;
};

struct Box {
  i64 first;  // element of the tensor
  int slices, rows, length;
  struct {
    i64 slice;
    int row;
  } global;
  Pitches shared;

  // Joins the runs along the innermost `whole` axes, which the box covers from end to end.
  DEVICE Box joined(int whole) const {
    const int run = length * (whole >= 1 ? rows : 1) * (whole >= 2 ? slices : 1);
    return {first, RANK < 3 || whole >= 2 ? 1 : slices, RANK < 2 || whole >= 1 ? 1 : rows, run, global, shared};
  }

  // Where the box starts in a 16-byte aligned region of shared memory.
  template <class E> DEVICE E* place(u8* region, const E* tensor) const { return (E*)region + misalignment<16>(tensor + first); }

  // Calls move(tensor's element, tile's element, lane, lanes): the block shares a lone run, and otherwise a warp takes each.
  template <class Move> DEVICE void for_each_run(Move move) const {
    if (slices * rows == 1) return move(first, 0, threadIdx.x, blockDim.x);
#pragma unroll 1
    for (int run = threadIdx.x / 32; run < slices * rows; run += blockDim.x / 32) {
      const int slice = RANK < 3 ? 0 : rows == 1 ? run : run / rows, row = run - slice * rows;
      move(first + slice * global.slice + row * global.row, slice * shared.slice + row * shared.row, threadIdx.x % 32, 32);
    }
  }
};

// Copies the elements of a run that lie before `begin` or from `end` on. There are fewer than 16 of each.
template <class E> DEVICE void copy_ends(E* to, const E* from, int begin, int end, int length, int lane) {
  const int i = lane < 16 ? lane : end + lane - 16;
  if (i < (lane < 16 ? min(begin, length) : length)) to[i] = from[i];
}

// The whole block calls begin_loads, then load_box for each tile, then await_loads, after which any thread may read them.
DEVICE void begin_loads(Barrier* barrier) {
  if constexpr (BULK) {
    if (threadIdx.x == 0) barrier_init(barrier, blockDim.x / 32);
    __syncthreads();
  }
}

// Runs are widened to 16-byte chunks, but never past the ends of the tensor.
template <class E> DEVICE void load_box(E* tile, const E* x, i64 elements, const Box& box, Barrier* barrier) {
  constexpr int CHUNK = 16 / sizeof(E);
  box.for_each_run([&](i64 source, int target, int lane, int lanes) {
    const E* from = x + source;
    E* to = tile + target;
    int begin = -misalignment<16>(from), end = begin + (box.length - begin + CHUNK - 1) / CHUNK * CHUNK;
    if (source + begin < 0 || source + end > elements) {
      if (source + begin < 0) begin += CHUNK;
      if (source + end > elements) end = max(end - CHUNK, max(begin, 0));
      copy_ends(to, from, begin, end, box.length, lane);
      if (end - begin < CHUNK) return;
    }
    if constexpr (BULK) {
      if (lane == 0) bulk_load(to + begin, from + begin, (end - begin) * sizeof(E), barrier);
    } else {
#pragma unroll 2
      for (int i = begin + lane * CHUNK; i < end; i += lanes * CHUNK) copy_async<16>(to + i, from + i);
    }
  });
}

DEVICE void await_loads(Barrier* barrier) {
  if constexpr (BULK) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier_arrive(barrier);
    barrier_wait(barrier, 0);
  } else {
    copy_commit();
    copy_wait<0>();
    __syncthreads();
  }
}

// Writes a tile out. With BULK, the caller commits the copies and waits for them.
template <class E> DEVICE void store_box(E* tensor, const E* tile, const Box& box) {
  constexpr int CHUNK = 16 / sizeof(E);
  box.for_each_run([&](i64 target, int source, int lane, int lanes) {
    const E* from = tile + source;
    E* to = tensor + target;
    const int begin = (CHUNK - misalignment<16>(to)) % CHUNK, end = begin + max(box.length - begin, 0) / CHUNK * CHUNK;
    if constexpr (BULK) {
      if (lane == 0 && end > begin) bulk_store(to + begin, from + begin, (end - begin) * sizeof(E));
    } else {
      // Each warp starts on a line of the cache, so that no sector is written in two halves.
#pragma unroll 2
      for (int i = begin - misalignment<128>(to + begin) + lane * CHUNK; i < end; i += lanes * CHUNK)
        if (i >= begin) *(uint4*)(to + i) = *(const uint4*)(from + i);
    }
    copy_ends(to, from, begin, end, box.length, lane);
  });
}
