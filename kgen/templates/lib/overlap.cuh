#pragma once
#include "lib/common.cuh"
// For a kernel that may start while the one before it ends: see `Launch.overlaps`.

// Comes before any access to global memory. The next kernel may then find its own work while this one runs.
DEVICE void take_turn() {
  await_previous_launch();
  release_next_launch();
}
