"""The tensor-core convolution's prologue and epilogue, on each path that operands and results can take."""

from dataclasses import replace

import pytest

from kgen.check.checker import check, default_backend
from kgen.generator.conv.tensor.tiling import Weights
from kgen.generator.plans import instantiate
from kgen.ops import Fusion
from tests.expressions import expression
from tests.generator.test_dense import config, layer

FILLS = ("normal", "integers", "special")


def fused(problem, prologue=None, epilogue=None, output_layout="", **dtypes):
    return replace(problem, fusion=Fusion(prologue, epilogue, **dtypes), output_layout=output_layout)


def residual(dtype):
    return expression("add x a0; relu v0", f"ncl {dtype}", dtype=dtype)


HALF = layer("conv1d", 3, "bfloat16", padding=1)
UPSAMPLE = layer("conv_transpose1d", 8, "float16", stride=4, padding=3)
MIXED = expression(
    "add x a0; gt v0 0; where a1 v0 0.5",
    "ncl float32",
    "ncl bool",
    results=(("v2", "bfloat16"), ("v1", "bool"), ("v0", "float32"), ("x", "float16")),
)
FILM_AND_MASK = expression("mul x a0; add v0 a1; mul v1 a2; add v2 a3", "nc", "c", "nl bool", "ncl", dtype="bfloat16")
GATE = expression("sigmoid a0; mul x v0; add v1 a1; add v2 a2", "ncl", "nc", "l", dtype="bfloat16")

CASES = {
    "a residual in place": (fused(HALF, epilogue=residual("bfloat16")), {"row_repeats": 2}),
    "bulk stores and seams": (fused(HALF, epilogue=residual("bfloat16")), {"bulk": 1, "overlap": 8, "column_warps": 2}),
    "a cropped upsampling": (fused(UPSAMPLE, epilogue=residual("float16")), {"bulk": 1}),
    "results of every size": (fused(HALF, epilogue=MIXED), {"overlap": 8, "column_warps": 2}),
    "values for each item": (fused(HALF, epilogue=FILM_AND_MASK), {"overlap": 8, "column_warps": 2}),
    "a split sum": (fused(HALF, epilogue=FILM_AND_MASK), {"splits": 2, "taps": 1}),
    "channels-last output": (fused(HALF, None, FILM_AND_MASK, "channels_last"), {"weights": Weights.DIRECT}),
    "a gate on float32 input": (fused(HALF, GATE, input_dtype="float32", bias_dtype="float32"), {"depth": 2}),
}


@pytest.mark.parametrize("case", CASES)
def test_lengths_around_a_tile(case):
    problem, knobs = CASES[case]
    for batch, length in ((5, 7), (1, 31), (2, 33), (2, 128), (3, 131)):
        check(problem, config(problem, **knobs), (batch, 20, length), fills=FILLS)
    check(problem, config(problem, **knobs), (2, 20, 128), fills=FILLS, misalign=(0, 0, 0, 1, 3), sliced=True)


@pytest.mark.parametrize("bulk", [0, 1])
def test_operands_that_do_not_fit_are_fetched_a_piece_at_a_time(bulk):
    branches = expression("add x a0; add v0 a1", "ncl", "ncl")
    problem = fused(layer("conv1d", 1, out_channels=150), epilogue=branches)
    chosen = config(problem, row_warps=8, columns=128, producers=1, row_repeats=2, bulk=bulk)
    strategy = instantiate(problem, chosen, default_backend().target)
    if strategy is None:
        pytest.skip("this GPU cannot hold the tile")
    assert strategy.tiling.late_pieces == 3
    for shape in ((2, 20, 512), (3, 20, 301)):
        check(problem, chosen, shape, fills=FILLS)
