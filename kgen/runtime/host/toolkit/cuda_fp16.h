#pragma once
#include "floats16.h"

KGEN_FLOAT16(__half, __half2, half, emulator::to_f16, emulator::from_f16(bits))
using half = __half;
using half2 = __half2;
