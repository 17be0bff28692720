#pragma once
#include "pool/forward/partial.cuh"
// Threads that share a window, and how they merge their shares in a fixed order.
//
// A window has `n.parts` shares, spread over `n.splits` blocks. Within a block, 2^n.team_bits neighbouring threads form
// a team. It works on 2^n.abreast_bits places, which lie on neighbouring lanes.

constexpr int LANE_BITS = 5;

struct Member {
  int group;  // of the blocks that share their places
  int split;
  int place;  // within the block
  int part;
  bool leads;  // whether it ends up with the team's result for its place
};

DEVICE int places_in_block(const Sizes& n) { return blockDim.x >> (n.team_bits - n.abreast_bits); }

DEVICE Member this_member(const Sizes& n) {
  int group = blockIdx.x;
  const int split = take_digit(group, n.splits), abreast_bits = CHANNELS_LAST ? n.abreast_bits : 0;
  const int team = threadIdx.x >> n.team_bits, in_team = threadIdx.x - (team << n.team_bits);
  const int part = in_team >> abreast_bits, lane = in_team - (part << abreast_bits);
  return {group, split, (team << abreast_bits) + lane, (split << (n.team_bits - abreast_bits)) + part, part == 0};
}

// The result of no taps. If nothing beats it, a max pool names the window's first position, as PyTorch does.
template <int V> DEVICE Several<Single, V> empty_share(int corner) {
  Several<Single, V> share;
  clear(share);
  return shifted(share, corner);
}

// Merges the lanes of a warp whose numbers differ only in the bits from `low` up to `high`.
template <int V> DEVICE void merge_lanes(Several<Single, V>& share, int low, int high) {
#pragma unroll 1
  for (int distance = 1 << low; distance < 1 << high; distance *= 2) {
#pragma unroll
    for (Single& p : share.at)
      p = merge_any(p, {__shfl_xor_sync(~0u, p.value, distance), IS_MAX ? __shfl_xor_sync(~0u, p.tap, distance) : 0});
  }
}

// Every thread of the block calls it. Teams of several warps use the start of shared memory.
template <int V> DEVICE Several<Single, V> merge_team(Several<Single, V> share, const Sizes& n) {
  merge_lanes(share, n.abreast_bits, min(n.team_bits, LANE_BITS));
  if (n.team_bits <= LANE_BITS) return share;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, abreast = 1 << n.abreast_bits, warps = 1 << (n.team_bits - LANE_BITS);
  Several<Single, V>* slots = (Several<Single, V>*)shared_memory() + warp * abreast;
  if (lane < abreast) slots[lane] = share;
  __syncthreads();
  if ((warp & (warps - 1)) == 0) {
    // The first lanes already hold this warp's own result. The others start afresh, with a tap that loses every tie.
    if (lane >= abreast) share = empty_share<V>(0x7FFFFFFF);
#pragma unroll 1
    for (int slot = abreast + lane; slot < warps * abreast; slot += 32) {
#pragma unroll
      for (int i = 0; i < V; ++i) share.at[i] = merge_any(share.at[i], slots[slot].at[i]);
    }
    merge_lanes(share, n.abreast_bits, min(n.abreast_bits + n.team_bits - LANE_BITS, LANE_BITS));
  }
  __syncthreads();  // the next call reuses the slots
  return share;
}
