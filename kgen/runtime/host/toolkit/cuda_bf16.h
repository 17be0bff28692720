#pragma once
#include "floats16.h"

KGEN_FLOAT16(__nv_bfloat16, __nv_bfloat162, bfloat16, emulator::to_bf16, __uint_as_float((unsigned)bits << 16))
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
