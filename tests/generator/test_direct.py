"""The convolutions on the float32 units, at the edges of their tiles and at sizes that random layers do not reach."""

import random
from dataclasses import replace

import pytest
import torch

from kgen.check.checker import Checker, check, default_backend
from kgen.check.operands import Operands
from kgen.generator import H100, TARGETS, Config, plan, ranked_guesses
from kgen.generator.render import standalone
from kgen.problems import LAYOUTS, Call, Problem, make_layer
from kgen.runtime import compile_cubin
from tests.generator.test_direct_planar import funnel, scatter
from tests.support import random_case

FILLS = ("integers", "special")


def layer(op, inputs, outputs, taps, dtype="float32", layout="contiguous", tf32=False, **args):
    args |= {"in_channels": inputs, "out_channels": outputs, "kernel_size": taps}
    return Problem(make_layer({"conv": "conv1d", "transposed": "conv_transpose1d"}[op], args), dtype, layout, tf32)


def gather(threads=64, channels=1, columns=1, depth=1, spread=0):
    return Config.of("direct_gather", locals())


def window(warps=2, channels=1, columns=3, depth=1, spread=0):
    return Config.of("direct_window", locals())


def stream(threads=64, vectors=1, spread=0):
    return Config.of("direct_stream", locals())


def across(warps=4, width=2, run=8):
    return Config.of("direct_across", locals())


def frames(warps=2, b_rows=4, a_rows=2, chunk=16):
    return Config.of("direct_frames", locals())


def toeplitz(channels, columns, repeats, warps=2, shares=0, depth=1, spread=0, copies=1, vectors=1):
    return Config.of("direct_toeplitz", locals())


def small(warps, slices, depth, row_tiles=1, column_tiles=2):
    return Config.of("direct_small", locals())


def best_guesses(problem, target, shape):
    """The best of each strategy of this family."""
    guesses = reversed(ranked_guesses(problem, target, shape))
    return list({config.strategy: config for config in guesses if config.strategy.startswith("direct_")}.values())


# Each with the input length of one tile.
TILES = {
    "gather, last channels overlap": (layer("conv", 4, 5, 3, padding=1), gather(channels=4, columns=2, depth=4), 128),
    "gather, split phases": (layer("transposed", 24, 2, 6, stride=4), gather(channels=2, depth=2, spread=1), 24),
    "gather, split taps": (layer("conv", 1, 2, 70, padding=35), gather(channels=2, columns=2, spread=1), 48),
    "gather, phases without taps": (layer("transposed", 2, 1, 40, stride=18, dilation=4), gather(columns=4), 8),
    "window, chunks": (layer("conv", 3, 3, 301, padding=300, groups=3), window(columns=12), 84),
    "window, transposed chunks": (layer("transposed", 2, 4, 251, stride=10), window(channels=4, columns=3), 71),
    "window, split": (layer("conv", 10, 3, 5, "float16", padding=2), window(4, 2, 3, 2, spread=32), 96),
    "window, channels last": (
        layer("conv", 6, 2, 4, layout="channels_last", stride=2, padding=1, padding_mode="reflect"),
        window(channels=2, depth=3),
        192,
    ),
    "toeplitz, odd shifts": (layer("conv", 3, 3, 31, "float16", padding=15, groups=3), toeplitz(1, 16, 1), 128),
    "toeplitz, skipped chunks": (layer("transposed", 2, 2, 300, groups=2), toeplitz(1, 16, 1), 85),
    "toeplitz, split": (layer("conv", 10, 1, 75, tf32=True, padding=37), toeplitz(1, 16, 1, 4, depth=2, spread=8), 128),
    "toeplitz, last channels overlap": (
        layer("conv", 4, 40, 41, tf32=True, stride=2, padding=20, groups=2),
        toeplitz(16, 2, 3, shares=1),
        192,
    ),
    "toeplitz, rows of zeros": (
        layer("transposed", 3, 1, 61, stride=10, padding=7),
        toeplitz(1, 4, 1, copies=0, vectors=0),
        27,
    ),
    "toeplitz, dilated and reflected": (
        layer("conv", 6, 4, 9, "bfloat16", "channels_last", dilation=3, padding=12, padding_mode="reflect"),
        toeplitz(4, 4, 2, 4, shares=1, depth=3, copies=0),
        256,
    ),
    "small, a ragged last piece": (layer("conv", 44, 5, 3, "float16", stride=2, padding=1), small(2, 2, 4), 16),
    "small, cropped phases": (layer("transposed", 16, 3, 12, tf32=True, stride=6, padding=8), small(4, 2, 2, 2), 8),
    "small, vectors of channels": (
        layer("conv", 32, 40, 2, "bfloat16", "channels_last", padding=1, padding_mode="circular"),
        small(2, 1, 8),
        7,
    ),
    "small, rows of one element": (layer("transposed", 64, 24, 1, "float16"), small(2, 2, 8, 2, 1), 2),
    "funnel, phases": (layer("transposed", 80, 1, 16, tf32=True, stride=8), funnel(1), 13),
    "funnel, channels last": (layer("conv", 40, 2, 7, "float16", "channels_last", padding=3), funnel(2), 26),
    "scatter": (layer("conv", 8, 2, 7, padding=3), scatter(2, 4), 121),
    "stream, halves": (layer("conv", 5, 5, 4, "bfloat16", padding=3, groups=5), stream(vectors=2), 32),
    "stream, any phase": (layer("transposed", 3, 3, 7, stride=3, padding=2, groups=3), stream(vectors=4), 16),
    "stream, one input": (layer("conv", 1, 37, 10, "float16", stride=5), stream(spread=8), 85),
    "stream, circular": (layer("conv", 4, 6, 5, padding=4, padding_mode="circular", groups=2), stream(spread=8), 16),
    "frames": (layer("conv", 1, 21, 50, stride=40, padding=25, padding_mode="reflect"), frames(), 1240),
    "frames, ragged phases": (layer("transposed", 20, 2, 100, stride=40, padding=47), frames(), 16),
    "frames, phases without taps": (
        layer("transposed", 16, 2, 9, "float16", "channels_last", stride=16, groups=2),
        frames(),
        16,
    ),
    "frames, groups": (layer("conv", 4, 32, 32, "bfloat16", "channels_last", padding=16, groups=2), frames(), 31),
    "across, groups": (layer("conv", 26, 39, 3, "float16", "channels_last", padding=1, groups=13), across(width=1), 16),
    "across": (layer("conv", 70, 70, 4, "bfloat16", "channels_last", padding=3, groups=70), across(), 14),
    "across, transposed": (layer("transposed", 5, 5, 4, layout="channels_last", stride=2, groups=5), across(), 12),
}


@pytest.mark.parametrize(("problem", "config", "tile"), TILES.values(), ids=TILES)
def test_lengths_around_a_tile(problem, config, tile):
    for length in (tile - 1, tile, tile + 1, 3 * tile, 5 * tile + 2):
        for misalign in (0, (1, 3, 0, 5)):
            check(problem, config, (2, problem.layer.in_channels, length), fills=FILLS, misalign=misalign)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("inputs", "dtype"), [(1, "float32"), (2, "bfloat16")])
def test_one_channel_that_is_channels_last_has_rows_that_start_anywhere(inputs, dtype, layout):
    """Its outputs are neighbours in memory, as if it were contiguous. Mono audio that was transposed gives these."""
    problem = replace(layer("conv", inputs, 1, 3, dtype, layout, padding=1), output_layout="channels_last")
    for config in best_guesses(problem, default_backend().target, shape := (3, inputs, 257)):
        check(problem, config, shape, fills=["integers"])


def check_without_second_sums(problem, config, shape):
    backend = default_backend()
    operands = Operands(problem, shape, backend.device, misalign=(1, 3, 0, 5))
    planned = plan(problem, config, backend.plan_target, operands.call)
    source, test = standalone(planned.source, keep=("lib/ptx.cuh", "lib/types.cuh")), "value - value == 0.0f"
    assert source.count(test) == 1
    Checker(operands, keep=False).check(backend.bind(replace(planned, source=source.replace(test, "true"))), ["normal"])


@pytest.mark.parametrize("strategy", ["direct_toeplitz", "direct_banded", "direct_groups"])
def test_finite_inputs_need_no_second_sum(strategy):
    """Shared memory that is read too early holds NaNs in the emulator. Summing those outputs again would hide that."""
    for seed in range(4):
        check_without_second_sums(*random_case(random.Random(seed), strategy, default_backend().target))
    for problem, config, tile in TILES.values():
        if config.strategy == strategy:
            check_without_second_sums(problem, config, (2, problem.layer.in_channels, 3 * tile + 1))


EXTREMES = {
    "ten thousand taps": (layer("conv", 1, 1, 10_000), 10_020),
    "a thousand taps": (layer("conv", 2, 2, 1025, "float16", padding=512, groups=2), 150),
    "stride of a thousand": (layer("transposed", 3, 1, 2500, stride=1000), 3),
    "dilation in the thousands": (layer("conv", 2, 3, 3, dilation=4096, padding=4096, padding_mode="replicate"), 90),
    "padding wider than a tile": (layer("conv", 2, 2, 3, padding=700, groups=2), 5),
}


@pytest.mark.parametrize(("problem", "length"), EXTREMES.values(), ids=EXTREMES)
def test_extreme_layers_and_their_input_gradients(problem, length):
    for pass_, shape in problem.training_passes((1, problem.layer.in_channels, length))[:2]:
        configs = best_guesses(pass_, H100, shape)
        assert configs
        for config in configs:
            check(pass_, config, shape, fills=["integers"])


@pytest.mark.parametrize("op", ["conv", "transposed"])
def test_code_stays_small_for_huge_layers(op):
    problem, shape = layer(op, 1000, 1000, 100_000, stride=1000), (1, 1000, 200_000)
    target = TARGETS["A10"]
    sources = [plan(problem, config, target, Call(shape)).source for config in best_guesses(problem, target, shape)]
    assert max(len(compile_cubin(source, target).cubin) for source in sources) < 100_000


@pytest.mark.gpu
def test_more_threads_than_an_int_counts():
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of GPU memory")
    check(layer("conv", 3, 3, 1, "float16", groups=3), gather(256), (750, 3, 1_000_003), fills=["integers"])
