"""The tensor-core convolution on planes: strips, vertical phases, folded taps and channels-last output."""

from dataclasses import replace

import pytest
import torch

from kgen.check.checker import check, default_backend
from kgen.generator.conv.tensor.cut import Fold
from kgen.generator.conv.tensor.tiling import Weights
from kgen.generator.plans import instantiate
from tests.expressions import expression
from tests.generator.test_dense import FILLS, config, layer
from tests.generator.test_dense_fused import FILM_AND_MASK, fused

LAST = "channels_last"
STRIPS = {"taps_h": 3, "strip": 8}
FOLDED = {"taps": 1, "fold": Fold.ALL}
SQUARE = layer("conv2d", 3, "float16", padding=1)
SQUARE_LAST = layer("conv2d", 3, "bfloat16", LAST, padding=1, in_channels=24, out_channels=72)
STEM = layer("conv2d", 7, "float16", LAST, in_channels=3, stride=2, padding=3)
STEM_LINES = {"taps": 1, "fold": Fold.ALONG_ROWS, "taps_h": 7, "strip": 8, "depth": 2}
RESIDUAL = expression("add x a0; relu v0", "ncl bfloat16 channels_last", dtype="bfloat16")
SCALED = expression("mul x a0", "nc", dtype="float16")


def upsample(size, stride, layout="contiguous", **args):
    return layer("conv_transpose2d", size, "float16", layout, stride=stride, **args)


CASES = {
    "strips": (SQUARE, STRIPS),
    "a line of taps at a time": (SQUARE, {"weights": Weights.DIRECT}),
    "filters in vectors": (replace(SQUARE_LAST, weight_layout="contiguous"), STRIPS | {"weights": 2, "depth": 2}),
    "transposed filters in vectors": (upsample(3, (1, 2), in_channels=24, out_channels=40), STRIPS | {"weights": 2}),
    "float32 filters in vectors": (layer("conv_transpose2d", (3, 2), out_channels=68), STRIPS | {"weights": 2}),
    "a short last chunk of lines": (SQUARE, {"taps_h": 2, "strip": 16}),
    "planes of both strides": (layer("conv2d", 3, stride=2, padding=2, padding_mode="reflect"), STRIPS),
    "an upright filter": (layer("conv2d", (5, 1), stride=(3, 1), padding=(2, 0)), {"taps_h": 5, "strip": 8, "bulk": 1}),
    "copies and a residual": (fused(SQUARE_LAST, epilogue=RESIDUAL), STRIPS | {"copies": 1, "row_warps": 8}),
    "copies of a pointwise layer": (
        layer("conv2d", 1, "float16", LAST, in_channels=32),
        {"copies": 1, "depth": 2, "weights": 2},
    ),
    "values for each item": (fused(SQUARE_LAST, epilogue=FILM_AND_MASK), STRIPS | {"columns": 80}),
    "phases of both axes in rows": (upsample(4, 2, padding=1, out_channels=3), {"taps_h": 2, "strip": 8}),
    "phases in channels-last rows": (upsample(4, 4, LAST, out_channels=3), {}),
    "vertical phases with unequal taps": (upsample(3, 2, LAST, padding=1), {"taps_h": 2, "strip": 8, "splits": 4}),
    "vertical phases without taps": (upsample(3, 4, dilation=2, output_padding=3), {"stages": 3}),
    "a stem": (STEM, STEM_LINES),
    "a stem with contiguous weights": (replace(STEM, weight_layout="contiguous"), STEM_LINES),
    "a stem with a prologue": (fused(STEM, SCALED, input_dtype="float32"), FOLDED),
    "patches in vectors": (layer("conv2d", (2, 8), "float16", in_channels=3, stride=(2, 8)), FOLDED | {"copies": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_planes_around_a_strip(case):
    problem, knobs = CASES[case]
    knobs = knobs | {"ahead": 1 - list(CASES).index(case) % 2}
    channels, (least_height, least_width) = problem.layer.in_channels, problem.layer.least_sizes
    for batch, height, width in ((5, 1, 1), (3, 7, 7), (2, 3, 8), (2, 4, 9), (1, 9, 32), (2, 2, 35)):
        shape = (batch, channels, max(height, least_height), max(width, least_width))
        check(problem, config(problem, **knobs), shape, fills=FILLS)
    check(problem, config(problem, **knobs), (2, channels, 5, 16), fills=FILLS, misalign=(1, 3, 0, 1, 3), sliced=True)


def test_a_residual_that_does_not_fit_is_fetched_a_piece_at_a_time():
    branches = expression("add x a0; add v0 a1", *["ncl float32 channels_last"] * 2)
    problem = fused(layer("conv2d", 1, layout=LAST, out_channels=152), epilogue=branches)
    chosen = config(problem, row_warps=8, columns=128, producers=1, row_repeats=2)
    strategy = instantiate(problem, chosen, default_backend().target)
    if strategy is None:
        pytest.skip("this GPU cannot hold the tile")
    assert strategy.tiling.late_pieces == 3
    check(problem, chosen, (3, 20, 9, 11), fills=FILLS)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["contiguous", LAST])
def test_more_than_2_32_elements_in_and_out(layout):
    problem = layer("conv2d", 3, "float16", layout, in_channels=32, out_channels=32, padding=1)
    shape = (3, 32, 7001, 7003)
    if torch.cuda.mem_get_info()[0] < 1.5 * problem.nbytes(shape):
        pytest.skip("needs 30 GB of GPU memory")
    check(problem, config(problem, columns=128, taps_h=3, strip=32), shape, fills=["integers"])


@pytest.mark.parametrize("output_padding", [0, 1])
@pytest.mark.parametrize("pass_", ["forward", "grad_input"])
def test_a_dilated_pointwise_layer_is_one_row_unless_its_planes_differ(pass_, output_padding):
    problem, shape = upsample(1, 1, dilation=2, output_padding=output_padding).for_pass(pass_, (2, 20, 5, 6))
    assert instantiate(problem, config(problem), default_backend().target).tiling.cut.in_lines == bool(output_padding)
    check(problem, config(problem), shape, fills=FILLS)
