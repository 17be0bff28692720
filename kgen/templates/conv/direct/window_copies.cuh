#pragma once
#include "conv/direct/floats.cuh"
// Another way to fill the windows than window_fetch.cuh: by asynchronous copies of the aligned vectors that cover them.
// A window then starts a few elements early, by its skew. It needs contiguous rows, zero padding and no prologue.

struct InputFetch {
  static constexpr int VECTOR = PER_VECTOR<T>, VECTORS = WINDOW_PITCH / VECTOR;

  const T* rows;  // at position `first`
  int first;
  // The vectors in which a row starts and ends may also hold other data. A few threads move their elements one by one.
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
      const int slot = team_member() * VECTOR, position = opaque(slot - before);
      const T* own = opaque(from + slot);
      T* to = opaque_shared(windows + row * WINDOW_PITCH + slot);
#pragma unroll
      for (int i = 0; i < VECTORS; i += TEAM) {
        const u32 t = position + i * VECTOR;
        const bool is_inside = t < (u32)max(n.length - VECTOR + 1, 0), is_outside = t + VECTOR - 1 >= (u32)n.length + VECTOR - 1;
        const bool is_slot = i + TEAM <= VECTORS || team_member() < VECTORS - i;
        copy_async_if<16>(is_slot && (is_inside || is_outside), to + i * VECTOR, own + i * VECTOR, is_inside);
      }
      const bool takes_end = team_member() >= VECTOR;
      const u32 border = before + (takes_end ? (u32)n.length : 0), vector_start = border - border % VECTOR;
      const bool is_taken = takes_end && (int)vector_start < before;  // a short row starts in the same vector
      const bool has_edge = team_member() < 2 * VECTOR && border % VECTOR && border < WINDOW_PITCH && !is_taken;
      const int edge = vector_start + team_member() % VECTOR;
      edge_slots[row] = has_edge ? row * WINDOW_PITCH + edge : -1;
      edges[row] = T{};
      if (has_edge) start_move(windows + edge_slots[row], edges[row], from + edge, (u32)(edge - before) < (u32)n.length);
    }
    if constexpr (!ASYNC) copy_commit();  // commit_moves() and await_moves() do nothing for halves
  }

  DEVICE void finish(T* windows, const Tensors&, const Sizes&, int) const {
    if constexpr (!ASYNC) copy_wait<0>();
#pragma unroll
    for (int row = 0; row < DEPTH; ++row)
      if (edge_slots[row] >= 0) finish_move(windows + edge_slots[row], edges[row]);
  }
};
