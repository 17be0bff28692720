"""The elementwise ops that a fused expression may use. Every value is a float32, and a truth value is 0 or 1.

Each op gives what the ATen op of its name gives, also for NaN and infinity. `kgen.check.intervals` states how
accurate each one is.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Elementwise:
    arity: int
    cuda: str  # a C expression of {0}, {1} and {2}; the functions that it calls are CUDA's, or in lib/math.cuh
    instructions: int = 1  # roughly, for the cost model
    # A function that applies the op in place to an array of floats. These ops branch on huge arguments, and one branch
    # for a whole array lets the compiler interleave the work on its elements.
    cuda_array: str | None = None


ELEMENTWISE = {
    "add": Elementwise(2, "{0} + {1}"),
    "sub": Elementwise(2, "{0} - {1}"),
    "mul": Elementwise(2, "{0} * {1}"),
    "div": Elementwise(2, "divide({0}, {1})", 4),
    "neg": Elementwise(1, "-{0}", 0),
    "abs": Elementwise(1, "fabsf({0})", 0),
    "sign": Elementwise(1, "(float)({0} > 0.0f) - (float)({0} < 0.0f)", 3),
    "reciprocal": Elementwise(1, "divide(1.0f, {0})", 7),
    "sqrt": Elementwise(1, "square_root({0})", 4),
    "rsqrt": Elementwise(1, "rsqrtf({0})", 4),
    "pow": Elementwise(2, "power({0}, {1})", 60),
    "exp": Elementwise(1, "expf({0})", 8),
    "expm1": Elementwise(1, "expm1f({0})", 22),
    "log": Elementwise(1, "logf({0})", 24),
    "log1p": Elementwise(1, "log1pf({0})", 27),
    "sin": Elementwise(1, "wave<SINE>({0})", 14, "waves<SINE>"),
    "cos": Elementwise(1, "wave<COSINE>({0})", 16, "waves<COSINE>"),
    "tanh": Elementwise(1, "tanhf({0})", 16),
    "erf": Elementwise(1, "erff({0})", 25),
    "sigmoid": Elementwise(1, "sigmoid({0})", 9),
    # These four are cheaper whole than in parts.
    "sin_squared": Elementwise(1, "wave<SINE_SQUARED>({0})", 13, "waves<SINE_SQUARED>"),
    "silu": Elementwise(1, "{0} * sigmoid({0})", 10),
    "gelu": Elementwise(1, "{0} * normal_cdf({0})", 12),
    "gelu_tanh": Elementwise(1, "gelu_tanh({0})", 13),
    # kgen.ops.precision says where these take the place of the accurate ones.
    "quick_sin": Elementwise(1, "quick_sine_near_zero({0})", 4),
    "quick_cos": Elementwise(1, "quick_cosine({0})", 3),
    "quick_sin_squared": Elementwise(1, "quick_sine_squared({0})", 4),
    "quick_sigmoid": Elementwise(1, "quick_sigmoid({0})", 6),
    "quick_silu": Elementwise(1, "{0} * quick_sigmoid({0})", 7),
    "relu": Elementwise(1, "max_nan({0}, 0.0f)"),
    "maximum": Elementwise(2, "max_nan({0}, {1})"),
    "minimum": Elementwise(2, "-max_nan(-{0}, -{1})"),
    "floor": Elementwise(1, "floorf({0})"),
    "ceil": Elementwise(1, "ceilf({0})"),
    "trunc": Elementwise(1, "truncf({0})"),
    "round": Elementwise(1, "rintf({0})"),
    "to_float16": Elementwise(1, "to_float(from_float<f16>({0}))", 2),
    "to_bfloat16": Elementwise(1, "to_float(from_float<bf16>({0}))", 2),
    "gt": Elementwise(2, "(float)({0} > {1})"),
    "ge": Elementwise(2, "(float)({0} >= {1})"),
    "lt": Elementwise(2, "(float)({0} < {1})"),
    "le": Elementwise(2, "(float)({0} <= {1})"),
    "eq": Elementwise(2, "(float)({0} == {1})"),
    "ne": Elementwise(2, "(float)({0} != {1})"),
    "logical_not": Elementwise(1, "(float)({0} == 0.0f)"),
    "logical_and": Elementwise(2, "(float)(({0} != 0.0f) & ({1} != 0.0f))"),
    "logical_or": Elementwise(2, "(float)(({0} != 0.0f) | ({1} != 0.0f))"),
    "logical_xor": Elementwise(2, "(float)(({0} != 0.0f) ^ ({1} != 0.0f))"),
    "where": Elementwise(3, "{0} != 0.0f ? {1} : {2}"),
}
