#pragma once
#include "conv/direct/floats.cuh"
// Another way to fill the windows than window_fetch.cuh: by asynchronous copies of the aligned vectors that cover them.
// A window then starts a few elements early, by its skew. It needs contiguous rows, zero padding and no prologue.

struct InputFetch {
  static constexpr int VECTOR = PER_VECTOR<T>, VECTORS = WINDOW_PITCH / VECTOR;

  const T* rows;  // at position `first`
  int first;
  // The vector in which a row starts may hold other data before that. A few threads move its elements one by one.
  int edge_slots[DEPTH];  // negative in the other threads
  T edges[DEPTH];

  DEVICE InputFetch(const Tensors& io, const Sizes& n, int item, int group, int window_start)
      : rows(io.x + input_offset(n, item, group * GROUP_IN, window_start)), first(window_start) {}

  DEVICE int skew(const Sizes& n, int in) const { return (misalignment<16>(rows) + in * (u32)n.x_pitch) % VECTOR; }

  DEVICE void start(T* windows, const Tensors&, const Sizes& n, int first_in) {
#pragma unroll
    for (int row = 0; row < DEPTH; ++row) {
      const int own_skew = skew(n, first_in + row), before = own_skew - first;  // the slots before the row's start
      const T* from = rows + (first_in + row) * n.x_pitch - own_skew;
      const int slot = team_member() * VECTOR, position = opaque(slot - before), left = opaque(n.length - position);
      const T* own = opaque(from + slot);
      T* to = opaque_shared(windows + row * WINDOW_PITCH + slot);
#pragma unroll
      for (int i = 0; i < VECTORS; i += TEAM) {
        const int t = position + i * VECTOR, real = t < 0 ? 0 : min(max(left - i * VECTOR, 0), VECTOR);
        if ((i + TEAM <= VECTORS || team_member() < VECTORS - i) && (u32)(t + VECTOR - 1) >= VECTOR - 1)
          copy_async<16>(to + i * VECTOR, own + i * VECTOR, real * sizeof(T));
      }
      const int edge = (before & -VECTOR) + team_member();
      edge_slots[row] = team_member() < VECTOR && before % VECTOR > 0 && before < WINDOW_PITCH ? row * WINDOW_PITCH + edge : -1;
      edges[row] = T{};
      if (edge_slots[row] >= 0) start_move(windows + edge_slots[row], edges[row], from + edge, (u32)(edge - before) < (u32)n.length);
    }
  }

  DEVICE void finish(T* windows, const Tensors&, const Sizes&, int) const {
#pragma unroll
    for (int row = 0; row < DEPTH; ++row)
      if (edge_slots[row] >= 0) finish_move(windows + edge_slots[row], edges[row]);
  }
};
