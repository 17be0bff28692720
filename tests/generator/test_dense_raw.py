"""The tensor-core convolution with weights that reach shared memory as they lie."""

from dataclasses import replace

import pytest

from kgen.check.checker import check, default_backend
from kgen.generator import H100, plan
from kgen.generator.conv.tensor.tiling import Weights
from kgen.generator.plans import instantiate
from kgen.problems import Call
from tests.generator.test_dense import FILLS, config, layer
from tests.generator.test_dense_fused import fused

pytestmark = pytest.mark.skipif(not default_backend().target.hopper, reason="only wgmma reads raw weights")

LAST = "channels_last"
PLANE = {"taps_h": 3, "strip": 8}


def wide(op, taps, dtype, layout="contiguous", **args):
    """Both kinds of channel end inside a tile."""
    return layer(op, taps, dtype, layout, **{"in_channels": 40, "out_channels": 72} | args)


CASES = {
    "pointwise": lambda dtype: (wide("conv1d", 1, dtype), {"depth": 4}),
    "two taps": lambda dtype: (wide("conv1d", 2, dtype), {"depth": 2, "row_repeats": 2}),
    "odd taps": lambda dtype: (wide("conv1d", 7, dtype, padding=3), {"stages": 3}),
    "taps in vectors": lambda dtype: (wide("conv1d", 8, dtype, stride=4), {"splits": 2}),
    "groups": lambda dtype: (wide("conv1d", 3, dtype, groups=2, in_channels=48, out_channels=16), {}),
    "channels-last output": lambda dtype: (fused(wide("conv1d", 3, dtype), None, None, LAST), {"row_warps": 8}),
    "transposed, pointwise": lambda dtype: (wide("conv_transpose1d", 1, dtype), {"depth": 2}),
    "transposed, odd taps": lambda dtype: (wide("conv_transpose1d", 3, dtype, stride=2), {"row_repeats": 2}),
    "transposed, even taps": lambda dtype: (wide("conv_transpose1d", 4, dtype, dilation=2), {}),
    "four phases in rows": lambda dtype: (wide("conv_transpose1d", 8, dtype, stride=4, out_channels=21), {}),
    "eight phases in rows": lambda dtype: (wide("conv_transpose1d", 16, dtype, stride=8, out_channels=9), {"depth": 2}),
    "a plane": lambda dtype: (wide("conv2d", 3, dtype, padding=1), PLANE),
    "a channels-last plane": lambda dtype: (wide("conv2d", 3, dtype, LAST, padding=1), PLANE),
    "a line of taps at a time": lambda dtype: (wide("conv2d", 3, dtype, LAST), {"depth": 2}),
    "a transposed plane": lambda dtype: (wide("conv_transpose2d", 3, dtype, LAST), {}),
    "a transposed plane, contiguous weights": lambda dtype: (
        replace(wide("conv_transpose2d", 3, dtype, LAST), weight_layout="contiguous"),
        PLANE,
    ),
    "a contiguous plane, channels-last weights": lambda dtype: (
        replace(wide("conv_transpose2d", 3, dtype), weight_layout=LAST),
        PLANE,
    ),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("case", CASES)
def test_each_order_of_the_weights(case, dtype):
    problem, knobs = CASES[case](dtype)
    raw = config(problem, weights=Weights.RAW, **knobs)
    shape = (2, problem.layer.in_channels, *((4, 5) if problem.is_conv2d else (21,)))
    for misalign in (0, 1):
        check(problem, raw, shape, fills=FILLS, misalign=misalign)


def test_nothing_is_packed():
    problem = wide("conv1d", 3, "bfloat16")
    schedule = plan(problem, config(problem, weights=Weights.RAW), H100, Call((1, 40, 9))).schedule
    assert ([launch.kernel for launch in schedule.launches], schedule.scratch_bytes) == (["convolve"], 0)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("case", ["pointwise", "odd taps", "channels-last output", "eight phases in rows"])
def test_common_layers_have_no_bank_conflicts(case, dtype):
    problem, knobs = CASES[case](dtype)
    assert instantiate(problem, config(problem, weights=Weights.RAW, **knobs), H100).tiling.raw.wavefronts == 4
