"""Weight gradients of depthwise layers and small groups, at the edges of their strips, bands and panels."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from kgen.check.checker import check, default_backend
from kgen.generator import H100, Config, plan, ranked_guesses
from kgen.generator.strategy import SCRATCH_BYTES
from kgen.problems import Call, Problem, make_layer
from tests.generator.test_weight_grad import FILLS, run, sliding
from tests.generator.test_weight_grad_fused import affine, masked

UP, LAST = "conv_transpose2d", "channels_last"
THIN = ("wgrad_sliding", "wgrad_rolling", "wgrad_channels", "wgrad_diagonals")


def gradient(groups, taps, dtype="float16", layout="contiguous", op="conv2d", group=(1, 1), dy_layout=None, **args):
    sizes = {"in_channels": groups * group[0], "out_channels": groups * group[1], "groups": groups, "kernel_size": taps}
    return Problem(make_layer(op, sizes | args), dtype, layout, False, "grad_weight", output_layout=dy_layout or layout)


def rolling(tap_rows, run, lanes=32, teams=2, channels=1, depth=2):
    return Config.of("wgrad_rolling", locals())


def channels(groups, tap_rows, taps, columns=16, depth=3, stages=3):
    return Config.of("wgrad_channels", locals())


def diagonals(tap_rows, taps, rows=14, columns=16, items=2, ways=1, stages=2):
    return Config.of("wgrad_diagonals", locals())


# Each with an input plane that its tiles fit exactly.
TILES = {
    "rows of one tap": (gradient(3, (3, 4), padding=2, padding_mode="circular", stride=(2, 1)), sliding(4), (5, 11)),
    "whole rows in a warp": (gradient(3, 7, "float32", padding=3), rolling(7, 2, depth=3), (14, 14)),
    "warps overlap in a row": (gradient(2, 5, padding=2, stride=2), rolling(3, 4, lanes=64), (6, 272)),
    "interleaved bands": (gradient(2, 3, padding=4, dilation=(4, 2), stride=(2, 1)), rolling(3, 8), (13, 12)),
    "a narrow stem": (
        gradient(1, (5, 1), "float32", group=(1, 11), stride=(3, 1), padding=(2, 0)),
        rolling(5, 2, channels=4),
        (200, 2),
    ),
    "lanes across groups": (
        gradient(5, 3, "float32", LAST, group=(2, 3), padding=1),
        rolling(3, 7, lanes=8, teams=16, channels=2),
        (9, 14),
    ),
    "rolling, transposed": (gradient(3, 4, op=UP, dy_layout=LAST, stride=2, padding=1), rolling(4, 4), (6, 8)),
    "an odd last column": (gradient(20, 5, "bfloat16", LAST, padding=2), channels(16, 5, 5), (14, 16)),
    "items side by side": (gradient(6, 3, layout=LAST, group=(4, 4), padding=1), channels(4, 3, 3, columns=4), (7, 8)),
    "groups across units": (
        gradient(9, 3, layout=LAST, group=(3, 2), stride=2, padding=1),
        channels(8, 3, 3, columns=32, depth=1, stages=2),
        (8, 64),
    ),
    "tiles of a filter": (
        gradient(8, (9, 7), layout=LAST, padding=(4, 3), padding_mode="reflect"),
        channels(8, 5, 4, columns=8),
        (8, 8),
    ),
    "a wide filter": (gradient(8, 9, layout=LAST, padding=4), channels(8, 9, 9), (6, 16)),
    "channels, transposed": (
        gradient(16, 4, "bfloat16", LAST, UP, group=(2, 1), stride=2, output_padding=1),
        channels(8, 4, 4, columns=8),
        (5, 8),
    ),
    "the largest filter": (gradient(2, 31, padding=15), diagonals(4, 31, rows=28, columns=32), (28, 32)),
    "strided diagonals": (
        gradient(2, 7, "bfloat16", group=(1, 2), stride=2, padding=3),
        diagonals(4, 7, ways=2),
        (28, 32),
    ),
    "diagonals, transposed": (gradient(2, 6, layout=LAST, op=UP, dilation=2), diagonals(2, 6, rows=8), (8, 16)),
}


@pytest.mark.parametrize(("problem", "config", "plane"), TILES.values(), ids=TILES)
def test_planes_around_a_tile(problem, config, plane):
    for batch, more, misalign in ((4, 0, 0), (1, 0, (1, 2, 1, 0)), (3, -1, 0), (2, 2, 0), (7, 4, 0)):
        shape = (batch, problem.layer.in_channels, *(size + more for size in plane))
        check(problem, config, shape, fills=FILLS, misalign=misalign)


@pytest.mark.parametrize(
    ("name", "fusion"),
    [
        ("rows of one tap", masked),
        ("warps overlap in a row", masked),
        ("lanes across groups", affine),
        ("rolling, transposed", affine),
        ("an odd last column", affine),
        ("channels, transposed", masked),
        ("strided diagonals", masked),
        ("diagonals, transposed", affine),
    ],
)
def test_prologues_leave_padding_zero(name, fusion):
    problem, config, plane = TILES[name]
    shape = (3, problem.layer.in_channels, *(size + 1 for size in plane))
    check(replace(problem, fusion=fusion(problem.dtype)), config, shape, fills=FILLS, sliced=True)


@pytest.mark.parametrize("taps", [56, 104])
def test_a_long_filter_in_1d(taps):
    problem = gradient(2, 200, "bfloat16", op="conv1d", padding=(199,))
    config = diagonals(1, taps, rows=1, columns=64, items=16)
    for shape in ((16, 2, 57), (19, 2, 250)):
        check(problem, config, shape, fills=FILLS)


def long(taps, run=32, warps=2):
    return Config.of("wgrad_long", locals())


LONG = {
    "three TF32 products": (gradient(2, 100, "float32", op="conv1d", padding=(70,)), long(50, run=48)),
    "small groups": (gradient(2, 31, "bfloat16", op="conv1d", group=(2, 3), padding=15), long(31, warps=4)),
    "the last row of a product": (gradient(3, 25, op="conv1d", bias=False), long(25, run=80)),
}


@pytest.mark.parametrize(("problem", "config"), LONG.values(), ids=LONG)
def test_lengths_around_a_run(problem, config):
    for batch, length, misalign in ((1, 25, 0), (3, 96, (1, 3, 1, 0)), (2, 103, 0), (5, 1001, 2)):
        shape = (batch, problem.layer.in_channels, length)
        check(problem, config, shape, fills=("normal", *FILLS), misalign=misalign)
    for fusion in (affine, masked):
        check(replace(problem, fusion=fusion(problem.dtype)), config, (2, shape[1], 103), fills=FILLS, sliced=True)


@pytest.mark.parametrize(
    ("layout", "config"),
    [
        ("contiguous", sliding(5)),
        ("contiguous", rolling(5, 2, lanes=64)),
        ("contiguous", rolling(3, 4)),
        ("contiguous", diagonals(2, 5, rows=4, columns=8, items=4)),
        (LAST, rolling(5, 4, lanes=4, teams=8)),
        (LAST, channels(24, 5, 5, columns=8)),
    ],
    ids=str,
)
def test_an_infinity_reaches_only_the_taps_that_meet_it(layout, config):
    """Each channel has one, at a position of its own. A product with a zero that is not real would make a NaN of it."""
    height, width = 7, 10
    x = torch.ones(height * width, height * width).fill_diagonal_(math.inf).view(1, -1, height, width)
    problem = gradient(height * width, 5, layout=layout, padding=2)
    dw = run(problem, config, tuple(x.shape), lambda tensor: tensor.copy_(x), lambda dy: dy.fill_(1))
    expected = F.unfold(x, 5, padding=2).sum(2).view_as(dw)
    assert expected.isinf().any() and expected.isfinite().any()
    torch.testing.assert_close(dw.float(), expected, rtol=0, atol=0)


def best_thin_guesses(problem, target, shape):
    best = {config.strategy: config for config in reversed(ranked_guesses(problem, target, shape))}
    return [best[name] for name in THIN]


def test_scratch_stays_within_its_limit():
    problem, shape = gradient(8192, 31, layout=LAST, padding=15), (4096, 8192, 512, 512)
    for config in best_thin_guesses(problem, H100, shape):
        assert plan(problem, config, H100, Call(shape)).schedule.scratch_bytes <= SCRATCH_BYTES


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["contiguous", LAST])
def test_offsets_past_four_billion_elements(layout):
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of GPU memory")
    problem, shape = gradient(64, (2, 5), "bfloat16", layout, stride=(8, 4)), (68, 64, 1000, 1002)
    best = {config.strategy: config for config in reversed(ranked_guesses(problem, default_backend().target, shape))}
    for name in best.keys() & THIN:
        check(problem, best[name], shape, fills=["integers"])
