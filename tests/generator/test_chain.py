"""The depthwise chain's kernel. test_strategies.py runs it on random chains as well."""

import random

import pytest

from kgen.check.checker import Checker, default_backend
from kgen.check.operands import Operands
from kgen.generator import H100, Config, default_config, is_legal, plan
from kgen.ops import make_layer
from kgen.problems import Call, Problem
from kgen.runtime import compile_cubin
from tests.chains import bigvgan_activation, random_chain_call
from tests.support import SCALE, random_case


def check_lengths(problem, config, lengths, fills=("normal",), **options):
    backend = default_backend()
    for length in lengths:
        operands = Operands(problem, (2, problem.layer.channels, length), backend.device, **options)
        Checker(operands).check(backend.bind(plan(problem, config, backend.plan_target, operands.call)), fills)


@pytest.mark.parametrize(("dtype", "periods"), [("float32", 4), ("float32", 8), ("bfloat16", 8)])
def test_bigvgans_activation_around_every_multiple_of_a_tile(device, dtype, periods):
    config = Config.of("depthwise_chain", {"threads": 64, "periods": periods, "tiles": 2})
    tile = {4: 28 * 4, 8: 30 * 8}[periods]
    lengths = [1, 2, 9, 10, 11, 12, *(count * tile + more for count in (1, 2, 3) for more in (-1, 0, 1, 4, 5, 6, 8))]
    check_lengths(bigvgan_activation(2, dtype), config, lengths)
    check_lengths(bigvgan_activation(2, dtype), config, [1000], ("integers", "special"), misalign=(1, 2), sliced=True)


def test_random_chains_at_their_shortest_and_at_many_tiles(device):
    rng = random.Random(0)
    for _ in range(int(10 * SCALE)):
        problem, config, _ = random_case(rng, "depthwise_chain", H100)
        (least,) = problem.layer.least_sizes
        config = Config(config.strategy, config.knobs)
        check_lengths(problem, config, [least, least + 7, (least + 1500) // 8 * 8], misalign=rng.choice([0, 0, 3]))


def test_every_chain_within_the_limits_has_a_default():
    def widest(*strides):
        stages = [{"kernel_size": 2, "dilation": 31, "stride": abs(each), "transposed": each > 0} for each in strides]
        return Problem(make_layer("depthwise_chain1d", {"in_channels": 2, "stages": stages}), "float16"), (1, 2, 4000)

    rng = random.Random(0)
    extremes = [widest(-8, 1, 1), widest(1, 1, 1), widest(-8, 1, 8), widest(8, 1, -8), widest(-2, -2, -2)]
    for problem, shape in extremes + [random_chain_call(rng) for _ in range(20)]:
        assert is_legal(problem, default_config(problem, H100, shape), H100)


def test_bigvgans_default_kernel_does_not_spill():
    problem, shape = bigvgan_activation(96), (4, 96, 30000)
    source = plan(problem, default_config(problem, H100, shape), H100, Call(shape)).source
    assert compile_cubin(source, H100).spill_bytes == 0
