#pragma once
#include "lib/types.cuh"

// False for an infinity and for a NaN.
DEVICE bool is_finite(float value) { return value - value == 0.0f; }
