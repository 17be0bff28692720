#pragma once
#include "lib/common.cuh"
// For a kernel that may start while the one before it ends: see `Launch.overlaps`.

// Comes before any access to global memory. The next kernel may then find its own work while this one runs.
// An H100 ends blocks that release at only half its usual rate, and a block that ends has released anyway. So in a grid
// of more blocks than can run at once, only the last ones release early.
DEVICE void take_turn() {
  constexpr u32 MOST_AT_ONCE = 2112, LAST_BLOCKS = 528;
  await_previous_launch();
  if (gridDim.x <= MOST_AT_ONCE || gridDim.x - blockIdx.x <= LAST_BLOCKS) release_next_launch();
}
