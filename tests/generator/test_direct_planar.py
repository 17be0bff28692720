"""The kernels for thin 2D layers, at the edges of their tiles and on layers that random draws seldom reach."""

import random
import re
from dataclasses import replace

import pytest

from kgen.check.checker import check, default_backend
from kgen.generator import H100, TARGETS, Config, plan
from kgen.generator.conv.direct import STRATEGIES
from kgen.generator.plans import legal_strategy
from kgen.ops import Fusion
from kgen.problems import Call, LayerError, Problem, make_layer
from kgen.runtime import compile_cubin, disassemble
from tests.expressions import expression
from tests.support import random_case

FILLS = ("integers", "special")
LAST = "channels_last"
NORM_AND_CLAMP = expression("mul x a0; add v0 a1; relu v1", "c", "c", dtype="float16")
SHIFTED = expression("add x 1", dtype="float16")  # would show on padding
RESIDUAL = expression("add x a0", "ncl float16", dtype="float16")


def layer(inputs, outputs, size, dtype="float16", layout="contiguous", op="conv2d", **args):
    args |= {"in_channels": inputs, "out_channels": outputs, "kernel_size": size}
    return Problem(make_layer(op, args), dtype, layout, tf32=True)


def depthwise(channels, size, *args, **more):
    return layer(channels, channels, size, *args, groups=channels, **more)


def transposed(*args, **more):
    return layer(*args, op="conv_transpose2d", **more)


def fused(problem, **fusion):
    return replace(problem, fusion=Fusion(**fusion))


def channels(width, run, rows=4, ahead=1, threads=64, prefetch=0):
    return Config.of("direct_channels", locals())


def planes(run, rows, width=1, threads=32):
    return Config.of("direct_planes", locals())


def banded(channels, repeats=1, blocks=2, turns=1, copies=0, prefetch=0):
    return Config.of("direct_banded", locals())


def large(channels, repeats=1, blocks=2, turns=1, copies=0, prefetch=0):
    return Config.of("direct_large", locals())


def groups(sets, sharers=1, rows=4, columns=7, stages=2):
    return Config.of("direct_groups", locals())


def stream(vectors=1, spread=8, threads=64):
    return Config.of("direct_stream", locals())


def scatter(vector, depth, threads=64):
    return Config.of("direct_scatter", locals())


def funnel(tiles, warps=2, waves=1):
    return Config.of("direct_funnel", locals())


# Each with the height and width of the input under one tile or strip.
TILES = {
    "channels, a block's weights wrap around": (
        fused(depthwise(296, 3, "float16", LAST, padding=1), prologue=SHIFTED, epilogue=NORM_AND_CLAMP),
        channels(2, 4, ahead=2, prefetch=1),
        (4, 4),
    ),
    "channels, a multiplier": (layer(4, 8, 7, "bfloat16", LAST, stride=2, padding=3, groups=4), channels(2, 3), (8, 6)),
    "channels, parts of transposed groups": (
        transposed(12, 12, 3, "float32", LAST, stride=2, padding=1, output_padding=1, groups=3),
        channels(2, 2, ahead=3),
        (4, 2),
    ),
    "channels, dilated": (
        depthwise(8, 3, "float16", LAST, dilation=(2, 3), padding=(2, 3), padding_mode="reflect"),
        channels(4, 2),
        (8, 6),
    ),
    "channels, a contiguous image": (
        replace(layer(3, 8, 3, stride=2, padding=1), output_layout=LAST),
        channels(2, 2),
        (8, 4),
    ),
    "planes, several in a tile": (fused(depthwise(21, 5, padding=2), prologue=SHIFTED), planes(7, 7), (7, 7)),
    "planes, parts of rows": (depthwise(2, 3, "float32", stride=2, padding=1), planes(1, 2), (8, 64)),
    "planes, a late epilogue": (fused(depthwise(3, 3, padding=1), epilogue=RESIDUAL), planes(1, 2), (4, 32)),
    "planes, transposed groups": (transposed(4, 6, 4, stride=2, padding=1, groups=2), planes(3, 4, width=3), (4, 12)),
    "planes, tiles of padding alone": (depthwise(2, 3, padding=(9, 70)), planes(1, 1), (3, 3)),
    "banded, 31 taps": (depthwise(2, 31, padding=15), banded(1, repeats=2, blocks=3, copies=1), (32, 24)),
    "banded, vectors": (
        depthwise(24, 7, "bfloat16", LAST, padding=3),
        banded(16, blocks=1, turns=4, prefetch=1),
        (16, 8),
    ),
    "banded, fused": (
        fused(depthwise(3, (3, 9), padding=(2, 4), padding_mode="circular"), prologue=SHIFTED, epilogue=RESIDUAL),
        banded(2),
        (16, 16),
    ),
    "banded, transposed and dilated": (transposed(2, 2, 5, dilation=(3, 2), groups=2), banded(2, 3), (16, 8)),
    "large, 31 taps": (
        depthwise(2, 31, "float32", padding=15),
        large(2, repeats=2, blocks=1, turns=2, copies=1),
        (32, 8),
    ),
    "large, vectors": (transposed(12, 12, (3, 13), "float32", LAST, dilation=2, groups=12), large(8), (16, 8)),
    "groups of 4": (layer(32, 32, 3, "float16", LAST, padding=1, groups=8), groups(2, 2), (4, 7)),
    "groups of 2, transposed": (transposed(8, 8, 3, "bfloat16", LAST, stride=2, groups=4), groups(1, stages=1), (3, 6)),
    "groups of 24": (
        fused(
            layer(48, 48, 3, "float16", LAST, stride=2, padding=1, padding_mode="reflect", groups=2), epilogue=RESIDUAL
        ),
        groups(1, columns=4, stages=3),
        (8, 8),
    ),
    "stream, runs across rows": (layer(1, 20, 3, "bfloat16", stride=2, padding=1), stream(), (4, 6)),
    "scatter": (transposed(8, 1, 3, "bfloat16", stride=2, padding=1), scatter(8, 4), (8, 56)),
    "scatter, shared filter rows": (transposed(4, 1, (11, 8), "float32", stride=(7, 5)), scatter(2, 4), (8, 14)),
    "funnel, vectors of channels": (transposed(40, 3, 7, "float16", LAST, stride=2, padding=3), funnel(1), (4, 13)),
    "funnel, vectors along rows": (fused(layer(16, 3, 3, padding=1), epilogue=RESIDUAL), funnel(2), (4, 28)),
    "funnel, TF32": (transposed(20, 2, 4, "float32", stride=2, padding=1), funnel(3), (3, 46)),
}


@pytest.mark.parametrize(("problem", "config", "tile"), TILES.values(), ids=TILES)
def test_planes_around_a_tile(problem, config, tile):
    rows, columns = tile
    sizes = ((rows - 1, columns + 1), (rows, columns), (rows + 1, columns - 1), (2 * rows + 1, 2 * columns))
    for size, placement in zip(sizes, ({"sliced": True}, {}, {"misalign": (1, 3, 0, 5)}, {}), strict=True):
        check(problem, config, (2, problem.layer.in_channels, *size), fills=FILLS, **placement)


def test_a_tall_plane_is_cut_into_bands_of_several_rows():
    problem, config, shape = depthwise(64, 5, "float16", LAST, padding=2), channels(2, 4, rows=8), (2, 64, 45, 21)
    sizes = legal_strategy(problem, config, default_backend().plan_target).schedule(Call(shape)).sizes
    assert sizes.bands > 1
    check(problem, config, shape, fills=FILLS)


@pytest.mark.parametrize("gpu", ["H100", "A10"])
def test_a_legal_tile_of_planes_fits_at_every_size(gpu):
    rng, target, checked = random.Random(gpu), TARGETS[gpu], 0
    for _ in range(40):
        problem, config, shape = random_case(rng, "direct_planes", target, planar=True)
        strategy = legal_strategy(problem, config, target)
        for _ in range(60):
            size = (rng.choice([1, 300]), shape[1], *(int(2 ** rng.uniform(0, 12)) for _ in range(2)))
            try:
                problem.layer.output_shape(size)
            except LayerError:
                continue
            schedule, checked = strategy.schedule(Call(size)), checked + 1
            sizes = schedule.sizes
            assert schedule.launches[0].shared_bytes <= target.shared_bytes, (problem, config, size)
            assert sizes.strips * sizes.bands * sizes.channels // strategy.knobs.width <= strategy.knobs.threads
    assert checked > 1000


@pytest.mark.parametrize("strategy", [*(kind.name for kind in STRATEGIES), "depthwise_chain"])
def test_no_load_is_moved_before_the_wait_for_the_previous_launch(strategy):
    """The compiler may take loads of read-only memory to be free of any order."""
    problem, config, shape = random_case(random.Random(0), strategy, H100, fused=True)
    code = disassemble(compile_cubin(plan(problem, config, H100, Call(shape)).source, H100).cubin)
    assert re.findall(r"ACQBULK|LDG|UBLKCP", code)[0] == "ACQBULK"
