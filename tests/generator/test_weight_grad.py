"""Weight and bias gradients, at the edges of their tiles and at sizes that random layers do not reach."""

import math

import pytest
import torch

from kgen.check.checker import check, default_backend
from kgen.check.operands import Operands
from kgen.generator import H100, TARGETS, Config, plan, ranked_guesses
from kgen.generator.strategy import SCRATCH_BYTES
from kgen.problems import Call, Problem, make_layer
from kgen.runtime import compile_cubin

FILLS = ("integers", "special")
UP = "conv_transpose1d"


def gradient(inputs, outputs, taps, dtype="float32", op="conv1d", layout="contiguous", tf32=True, **args):
    layer = make_layer(op, {"in_channels": inputs, "out_channels": outputs, "kernel_size": taps, **args})
    return Problem(layer, dtype, layout, tf32, "grad_weight")


def tensor(
    columns, warpgroups=1, repeats=1, units=8, pieces=1, helpers=64, blocks=1, paired=0, bulk=0, wgmma=0, mirror=0
):
    return Config.of("wgrad_tensor", locals())


def sliding(taps, lanes=8, rows=1, run=4, vector=1, waves=1):
    return Config.of("wgrad_sliding", locals())


def short(rows, columns, ways=2, steps=1):
    return Config.of("wgrad_short", locals())


def variants(config):
    """With mma.sync, and with wgmma and bulk copies where they run."""
    both = config.strategy == "wgrad_tensor" and default_backend().target.hopper
    return [config, *[Config.of(config.strategy, dict(config.knobs) | {"wgmma": 1, "bulk": 1})] * both]


def best_of_each_strategy(problem, target, shape):
    return list({config.strategy: config for config in reversed(ranked_guesses(problem, target, shape))}.values())


def run(problem, config, shape, x, dy):
    """dw, from operands that `x` and `dy` fill in place."""
    backend = default_backend()
    operands = Operands(problem, shape, backend.device)
    x(operands.tensors["x"])
    dy(operands.tensors["dy"])
    backend.bind(plan(problem, config, backend.plan_target, operands.call))(*operands.arguments)
    return operands.tensors["dw"].cpu()


# Each with the input length of one chunk, or of one team's runs.
TILES = {
    "tiles end inside a channel": (gradient(23, 40, 3, padding=1), tensor(24, units=16), 64),
    "a channel spans tiles": (gradient(2, 8, 150, op=UP, tf32=False, padding=9), tensor(8), 32),
    "pairs of positions": (gradient(40, 16, 1, "bfloat16"), tensor(16, units=8, pieces=2, paired=1), 32),
    "pairs of taps": (gradient(9, 5, 4, "float16", UP, stride=2, padding=2), tensor(16, pieces=8, paired=1), 8),
    "pieces shorter than a unit": (gradient(9, 5, 4, "bfloat16", UP, stride=2), tensor(16, pieces=32, paired=1), 2),
    "pairs of channels": (gradient(70, 8, 1, "float16", layout="channels_last"), tensor(8, paired=1), 64),
    "rows traded into pairs": (gradient(38, 24, 4, stride=2), tensor(24, repeats=2), 66),
    "a box for each tap": (gradient(6, 8, 3, dilation=90, padding=90), tensor(8, pieces=2), 16),
    "bias between windows": (gradient(8, 6, 2, op=UP, layout="channels_last", stride=5), tensor(8), 32),
    "eight stages, and a bias that fills the rest": (gradient(8, 24, 1), tensor(24, pieces=8), 32),
    "mapped padding": (gradient(7, 8, 3, layout="channels_last", padding=2, padding_mode="reflect"), tensor(8), 30),
    "mirrored": (
        gradient(40, 2, 7, "float16", padding=[(9, 2)], dilation=2, groups=2),
        tensor(24, paired=1, mirror=1),
        64,
    ),
    "items with no gaps": (gradient(22, 40, 3, "float16", padding=1, padding_mode="circular"), short(48, 24), 3),
    "no gaps, transposed": (gradient(18, 10, 4, op=UP, tf32=False, stride=3, groups=2), short(32, 16, 4, 2), 2),
    "depthwise": (gradient(5, 5, 4, "bfloat16", padding=3, groups=5), sliding(4, run=16), 125),
    "teams of warps": (gradient(3, 9, 11, stride=2, padding=5, groups=3), sliding(6, lanes=64, rows=2, run=2), 256),
    "bias past the windows": (gradient(3, 3, 19, op=UP, stride=3, output_padding=2, groups=3), sliding(7), 32),
    "across channels": (gradient(9, 9, 4, layout="channels_last", padding=3, groups=9), sliding(4, lanes=2), 8),
}


@pytest.mark.parametrize(("problem", "config", "tile"), TILES.values(), ids=TILES)
def test_lengths_around_a_tile(problem, config, tile):
    for variant in variants(config):
        for length, misalign in ((tile - 1, 0), (tile, 0), (tile, (1, 3, 1, 0)), (tile + 1, 0), (9 * tile + 2, 2)):
            check(problem, variant, (3, problem.layer.in_channels, length), fills=FILLS, misalign=misalign)


EXTREMES = {
    "ten thousand taps": (gradient(1, 1, 10_000), 10_020),
    "stride of a thousand": (gradient(3, 1, 2500, op=UP, stride=1000), 3),
    "dilation in the thousands": (gradient(6, 8, 3, dilation=4096, padding=4096, padding_mode="replicate"), 90),
    "bias far past the first tap": (gradient(8, 6, 3, op=UP, dilation=700, output_padding=699), 20),
}


@pytest.mark.parametrize(("problem", "length"), EXTREMES.values(), ids=EXTREMES)
def test_extreme_layers(problem, length):
    shape = (2, problem.layer.in_channels, length)
    for config in best_of_each_strategy(problem, default_backend().target, shape):
        check(problem, config, shape, fills=["integers"])


@pytest.mark.parametrize("config", [tensor(8), sliding(8)], ids=str)
def test_the_ends_of_a_row_reach_only_their_own_taps(config):
    def plant(x):
        x.fill_(1)
        x[:, :, 0], x[:, :, -1] = math.nan, -math.inf

    dw = run(gradient(2, 8, 8), config, (2, 2, 20), plant, lambda dy: dy.fill_(1))
    expected = torch.tensor([math.nan, *[26.0] * 6, -math.inf]).expand_as(dw)
    torch.testing.assert_close(dw, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("x", "dy"), [(math.inf, 1.0), (-1.0001, math.inf), (math.inf, -math.inf), (1.0001, 3.0003)])
def test_three_tf32_products_stand_for_a_float32_one(x, dy):
    dw = run(gradient(8, 8, 1, tf32=False), tensor(8), (1, 8, 4), lambda t: t.fill_(x), lambda t: t.fill_(dy))
    torch.testing.assert_close(dw, torch.full_like(dw, 4 * x * dy), rtol=2**-20, atol=0)


@pytest.mark.parametrize("channels", [64, 1024, 4096])
def test_scratch_stays_within_its_limit(channels):
    problem, shape = gradient(channels, channels, 3), (64, channels, 2**20)
    for config in best_of_each_strategy(problem, H100, shape):
        assert plan(problem, config, H100, Call(shape)).schedule.scratch_bytes <= SCRATCH_BYTES


def test_code_stays_small_for_huge_layers():
    problem, shape, target = gradient(1000, 1, 100_000, op=UP, stride=1000), (16, 1000, 100), TARGETS["A10"]
    for config in best_of_each_strategy(problem, target, shape):
        assert len(compile_cubin(plan(problem, config, target, Call(shape)).source, target).cubin) < 200_000


@pytest.mark.gpu
@pytest.mark.parametrize(("tf32", "bound"), [(True, 6e-4), (False, 1e-4)])
def test_long_sums_do_not_drift(tf32, bound):
    """Tensor cores truncate as they add, which errs the same way each time when all products are positive."""
    problem, shape = gradient(32, 32, 1, tf32=tf32), (16, 32, 2**20)
    config = ranked_guesses(problem, default_backend().target, shape)[0]
    dw = run(problem, config, shape, lambda x: x.uniform_(0.5, 1.5), lambda dy: dy.fill_(1))
    assert abs(dw.double().mean() / 2**24 - 1) < bound  # the mean of the draws is within 4e-5 of 1


@pytest.mark.gpu
def test_offsets_past_four_billion_elements():
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of GPU memory")
    problem, shape = gradient(64, 2, 1, "bfloat16", stride=4), (68, 64, 1_000_003)
    for config in best_of_each_strategy(problem, default_backend().target, shape):
        check(problem, config, shape, fills=["integers"])
