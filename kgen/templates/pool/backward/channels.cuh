#pragma once
#include "pool/backward/gradient.cuh"
// For kernels whose threads each own a place (a point or a tile) and, if channels-last, a group of channels.

struct Owner {
  i64 item;
  Position place;
  int channel;
};

// The kernel's own part: writes the owner's place in V channels.
template <int V> DEVICE void gather_place(const Tensors& io, const Owner& owner, const Sizes& n);

// Its `channel` is the number of its group.
template <class Index> DEVICE Owner owner_of(Index index, const Sizes& n) {
  const int group = CHANNELS_LAST ? take_digit(index, n.groups) : 0;
  const Position place = take_position(index, n.places_d, n.places_h, n.places_w);
  return {index, place, group};
}

// Gathers this thread's place: VECTOR channels at once where sizes and addresses allow, or else one at a time.
DEVICE void gather_own_place(const Tensors& io, const Sizes& n) {
  const i64 thread = (i64)blockIdx.x * THREADS + threadIdx.x;
  if (thread >= n.owners) return;
  Owner owner = n.owners <= 0x7FFFFFFF ? owner_of((int)thread, n) : owner_of(thread, n);
  const bool aligned = ((u64)io.dy | (u64)io.dx) % (VECTOR * sizeof(T)) == 0 && (u64)io.offsets % (VECTOR * sizeof(Offset)) == 0 &&
                       (!HAS_EPILOGUE || fused_tensors_aligned<Epilogue>(io));
  if constexpr (OVERLAPS) take_turn();
  if (VECTOR == 1 || (aligned && n.groups != n.channels)) {
    owner.channel *= VECTOR;
    gather_place<VECTOR>(io, owner, n);
  } else {
#pragma unroll 1
    for (; owner.channel < n.channels; owner.channel += n.groups) gather_place<1>(io, owner, n);
  }
}
