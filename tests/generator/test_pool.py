"""What is particular to the forward pools. test_strategies.py runs them on random layers."""

import math

import pytest
import torch

from kgen.check.checker import check, default_backend
from kgen.check.operands import Operands
from kgen.generator import TARGETS, Config, is_legal, plan, ranked_guesses, spaces
from kgen.generator.plans import instantiate
from kgen.generator.pool.extents import PoolAxis
from kgen.generator.pool.walks import Walk
from kgen.problems import Call, Problem, make_layer
from kgen.problems.pytorch import pytorch_call


def pool(op, dtype="float32", layout="contiguous", pass_="forward", **args):
    return Problem(make_layer(op, args), dtype, layout, pass_=pass_)


def config(problem, strategy, **knobs):
    """Each knob that is not given takes its least value, but for bulk copies, which are used where there are any."""
    space = spaces(problem, default_backend().plan_target)[strategy]
    return Config.of(strategy, {name: values[-1 if name == "bulk" else 0] for name, values in space.items()} | knobs)


def runs_as_pytorch(problem, config, x):
    """Compares bits, with PyTorch on the CPU."""
    backend = default_backend()
    operands = Operands(problem, tuple(x.shape), backend.device)
    operands.tensors["x"].copy_(x)
    operands.poison()
    backend.bind(plan(problem, config, backend.plan_target, operands.call))(*operands.arguments)
    expected = pytorch_call(problem, tuple(x.shape), {"x": x.float()})()["y"].to(x.dtype)
    return torch.equal(*(y.cpu().contiguous().view(torch.int16) for y in (operands.tensors["y"], expected)))


EVERY_MERGE = [
    ("float32", "contiguous", "pool_staged", {"patch_h": 2, "patch_w": 3}),
    ("bfloat16", "contiguous", "pool_direct", {"patch_h": 2, "patch_w": 4, "vector": 4}),
    ("float16", "channels_last", "pool_direct", {"patch_h": 2, "patch_w": 2, "vector": 4}),
    ("float32", "contiguous", "pool_separable", {"vector": 4}),
    ("float16", "channels_last", "pool_separable", {"vector": 4}),
    ("bfloat16", "channels_last", "pool_split", {"parts": 8, "vector": 4}),
]


@pytest.mark.parametrize(("dtype", "layout", "strategy", "knobs"), EVERY_MERGE)
def test_the_first_of_two_zeros_wins(dtype, layout, strategy, knobs):
    problem = pool("max_pool2d", dtype, layout, kernel_size=(4, 5), stride=1, padding=1)
    x = torch.tensor([0.0, -0.0, -1.0])[torch.randint(3, (2, 8, 9, 12))].to(getattr(torch, dtype))
    assert runs_as_pytorch(problem, config(problem, strategy, **knobs), x)


@pytest.mark.parametrize(("dtype", "layout", "strategy", "knobs"), EVERY_MERGE)
def test_taps_follow_pytorch_on_ties_nan_and_minus_infinity(dtype, layout, strategy, knobs):
    args = {"kernel_size": (4, 5), "stride": 1, "padding": 2, "dilation": (2, 1), "return_indices": True}
    problem = pool("max_pool2d", dtype, layout, "forward_train", **args)
    check(problem, config(problem, strategy, **knobs), (2, 8, 9, 12), fills=("integers", "special", "-inf"))


@pytest.mark.parametrize("count_include_pad", [False, True])
def test_averages_round_as_a_division_does(count_include_pad):
    problem = pool("avg_pool2d", kernel_size=7, stride=1, padding=3, count_include_pad=count_include_pad)
    x = torch.randint(-50, 50, (2, 3, 12, 12)).float()
    assert runs_as_pytorch(problem, config(problem, "pool_direct"), x)


@pytest.mark.parametrize("bulk", [False, True])
def test_tiles_of_every_kind_at_any_alignment(bulk):
    problem = pool("max_pool3d", "float16", pass_="forward_train", kernel_size=(2, 3, 3), stride=1, padding=(0, 1, 1))
    knobs = {"patch_h": 2, "patch_w": 3} | ({} if bulk else {"bulk": 0})
    staged, target = config(problem, "pool_staged", **knobs), default_backend().plan_target
    kinds = set()
    for width in (1, 2, 3, 4, 47, 191, 192, 193, 400):
        for shape in ((1, 5, 3, 2, width), (2, 1, 9, 4, width), (1, 1, 3, 13, width)):
            check(problem, staged, shape, fills=("integers",), misalign=(width % 8, 3, 0, 5))
            kinds.add(plan(problem, staged, target, Call(shape)).schedule.sizes.whole)
    assert kinds == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("problem", "shape", "strategy", "knobs"),
    [
        (pool("avg_pool1d", kernel_size=301, stride=2, padding=150), (1, 3, 700), "pool_staged", {"patch_w": 5}),
        (
            pool("max_pool1d", pass_="forward_train", kernel_size=300, stride=1, padding=99, dilation=2),
            (1, 2, 650),
            "pool_direct",
            {"patch_w": 8},
        ),
        (
            pool("max_pool2d", "bfloat16", "channels_last", "forward_train", kernel_size=17, stride=1, padding=8),
            (1, 4, 19, 21),
            "pool_direct",
            {"patch_h": 2, "patch_w": 2, "vector": 2},
        ),
        (
            pool("max_pool2d", pass_="forward_train", kernel_size=101, stride=1, padding=50),
            (1, 1, 12, 18),
            "pool_separable",
            {"patch_h": 7, "patch_w": 5},
        ),
    ],
)
def test_windows_too_large_to_unroll(problem, shape, strategy, knobs):
    looped = config(problem, strategy, **knobs)
    assert any(walk.unroll for walk in instantiate(problem, looped, default_backend().plan_target).patch.walks)
    check(problem, looped, shape, fills=("normal", "integers", "special"))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("op", ["avg_pool3d", "max_pool3d"])
def test_separable_tiles_below_at_and_above_their_size(op, layout):
    args = {"kernel_size": (2, 7, 5), "stride": (1, 2, 1), "padding": (1, 3, 2), "ceil_mode": True}
    problem = pool(op, "bfloat16", layout, "forward_train" if op == "max_pool3d" else "forward", **args)
    separable = config(problem, "pool_separable", patch_d=2, vector=2)
    for shape in ((5, 4, 2, 7, 5), (1, 68, 3, 8, 8), (1, 3, 5, 9, 9), (1, 4, 2, 40, 132)):
        for misalign in (0, 1):
            check(problem, separable, shape, fills=("integers",), misalign=misalign)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_teams_of_several_warps(layout):
    problem = pool("max_pool2d", "float16", layout, "forward_train", kernel_size=(12, 20))
    split = config(problem, "pool_split", threads=512, parts=64, vector=8)
    for shape in ((3, 8, 12, 20), (1, 3, 12, 20), (1, 8, 25, 41)):
        for misalign in (0, 1):
            check(problem, split, shape, fills=("integers", "special"), misalign=misalign)


def test_a_walk_reads_each_position_once():
    for kernel, stride, dilation, outputs in torch.cartesian_prod(*[torch.arange(1, 7)] * 4).tolist():
        positions = {o * stride + tap * dilation for o in range(outputs) for tap in range(kernel)}
        assert Walk(PoolAxis(kernel, stride, 0, dilation), outputs).reads == len(positions)


@pytest.mark.parametrize("gpu", ["H100", "A10"])
@pytest.mark.parametrize(
    ("problem", "shape"),
    [
        (pool("max_pool3d", layout="channels_last", kernel_size=1000), (1, 8, 1000, 1000, 1000)),
        (pool("max_pool1d", kernel_size=3, stride=1, dilation=10**6), (2, 2, 2**22)),
        (pool("avg_pool2d", kernel_size=2, stride=30000), (1, 1, 30000, 30000)),
        (pool("max_pool2d", "float16", "channels_last", kernel_size=99, stride=1), (1, 4096, 2000, 2000)),
        (pool("avg_pool1d", "float16", kernel_size=1), (2**20, 2**13, 1)),
    ],
)
def test_extreme_layers_get_launches_that_fit(problem, shape, gpu):
    target = TARGETS[gpu]
    guesses = ranked_guesses(problem, target, shape)
    assert guesses
    for guess in guesses:
        (launch,) = instantiate(problem, guess, target).schedule(Call(shape)).launches
        assert launch.shared_bytes <= target.shared_bytes
        assert 0 < launch.blocks < 2**31


@pytest.mark.gpu
def test_more_threads_than_32_bits_count():
    problem, shape = pool("max_pool1d", "float16", kernel_size=1), (2**11 + 1, 2**10, 1025)
    direct, backend = config(problem, "pool_direct", threads=256), default_backend()
    assert math.prod(shape) > 2**31
    assert is_legal(problem, direct, backend.plan_target)
    x = torch.randn(shape, dtype=torch.float16, device="cuda")
    y = torch.zeros_like(x)
    backend.bind(plan(problem, direct, backend.plan_target, Call(shape)))(x, y, None, None)
    assert torch.equal(x, y)
