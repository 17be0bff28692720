"""Pools in compiled graphs: which are taken, what is folded into them, and that the kernels then run."""

import pytest
import torch
import torch.nn.functional as F

from kgen.ops import label
from kgen.problems.pytorch import tf32_allowed
from tests.compile.support import Model, assert_as_accurate_as_eager, observed_calls, rewritten, steps


def randn(device, *shape, dtype=torch.float32, channels_last=False):
    """Seeded, and with a gradient."""
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(device, dtype)
    return (tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor).requires_grad_()


def stem(x, scale, shift):
    return F.max_pool2d(F.relu(x * scale + shift), 3, 2, 1)


POOLS = {
    "MaxPool1d(3, stride=2)": (lambda x: F.max_pool1d(x, 3, 2), (2, 4, 21)),
    "AvgPool1d(4, padding=1)": (lambda x: F.avg_pool1d(x, 4, padding=1), (4, 21)),
    "MaxPool2d(2, ceil_mode=True)": (lambda x: F.max_pool2d(x, 2, ceil_mode=True), (2, 4, 7, 9)),
    "MaxPool2d(2, stride=1, dilation=2)": (lambda x: F.max_pool2d(x, 2, 1, dilation=2), (4, 7, 9)),
    "AvgPool2d((1, 2), divisor_override=3)": (lambda x: F.avg_pool2d(x, (1, 2), divisor_override=3), (2, 4, 1, 9)),
    "MaxPool3d(2)": (lambda x: F.max_pool3d(x, 2), (2, 3, 4, 5, 6)),
    "AvgPool3d(3, stride=1)": (lambda x: F.avg_pool3d(x, 3, 1), (1, 3, 4, 5, 6)),
}


@pytest.mark.parametrize("name", POOLS)
def test_each_pool_and_its_gradient_take_their_neighbours(device, name):
    pool, shape = POOLS[name]
    found = rewritten(lambda x: pool(x.tanh()) * 3, randn(device, *shape), backward=True)
    forward, backward = found.sites
    assert [label(site.layer) for site in found.sites] == [name, name]
    assert (forward.pass_, backward.pass_) == ("forward_train" if "Max" in name else "forward", "grad_input")
    assert steps(forward.fusion.epilogue) == ["mul"] and backward.fusion.epilogue and not backward.fusion.prologue


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_stem_is_one_kernel(device, channels_last):
    x = randn(device, 2, 8, 9, 10, channels_last=channels_last)
    found = rewritten(stem, x, randn(device, 8, 1, 1), randn(device, 2, 8, 1, 1))
    (site,) = found.sites
    assert not found.left and steps(site.fusion.prologue) == ["mul", "add", "relu"]
    assert [operand.axes for operand in site.fusion.prologue.operands] == ["c", "nc"]


def test_a_mask_over_the_plane_is_folded_in_but_not_one_along_a_single_axis(device):
    def masked(x, plane, columns):
        return F.avg_pool2d(x * plane, 2) * columns

    found = rewritten(masked, randn(device, 2, 3, 8, 10), randn(device, 2, 1, 8, 10), randn(device, 5))
    (site,) = found.sites
    assert [operand.axes for operand in site.fusion.prologue.operands] == ["nl"]
    assert not site.fusion.epilogue and found.left == ["mul"]


@pytest.mark.parametrize("window", [2, 6])
def test_indices_follow_several_results(device, window):
    def pool(x):
        y, indices = F.max_pool2d(x.abs(), window, return_indices=True)
        return y.exp(), y > 1, indices

    (site,) = rewritten(pool, randn(device, 2, 3, 12, 13)).sites
    assert len(site.fusion.epilogue.results) == 2 and site.layer.return_indices == (window == 6)


def test_inductor_keeps_a_pool_that_it_pads_for_free(device):
    assert not rewritten(lambda x: F.max_pool1d(F.pad(x, (0, 1)), 2, 1), randn(device, 2, 3, 9)).sites


@pytest.mark.parametrize(
    ("channels_last", "dtype", "dynamic"), [(False, torch.float32, True), (True, torch.bfloat16, False)]
)
def test_a_training_step_runs_in_fused_kernels(device, channels_last, dtype, dynamic):
    def model(x, residual):
        return F.silu(F.avg_pool2d(F.max_pool2d(F.relu(x), 2), 2) + residual)

    compiled = torch.compile(model, backend="kgen", fullgraph=True, dynamic=dynamic)
    for batch, height in ((2, 12), (3, 20))[: 1 + dynamic]:
        shapes = (batch, 8, height, 16), (batch, 8, height // 4, 4)
        inputs = [randn(device, *shape, dtype=dtype, channels_last=channels_last) for shape in shapes]
        with observed_calls() as calls:
            assert_as_accurate_as_eager(compiled, model, *inputs, backward=True)
        problems = [call.problem for call in calls if not call.fallback_reason]
        assert [each.pass_ for each in problems] == ["forward_train", "forward", "grad_input", "grad_input"]
        assert problems[1].fusion.epilogue and problems[3].fusion.epilogue
        assert {each.channels_last for each in problems} == {channels_last}


def test_a_tower_of_convolutions_and_pools_trains_at_any_length(device):
    def tower(x, first, second):
        return F.avg_pool1d(second(F.gelu(F.max_pool1d(F.relu(first(x)), 3, 2, 1))), 2)

    model = Model(tower, torch.nn.Conv1d(4, 6, 3, padding=1), torch.nn.Conv1d(6, 5, 3, padding=1)).to(device)
    compiled = torch.compile(model, backend="kgen", fullgraph=True, dynamic=True)
    for shape in ((2, 4, 40), (3, 4, 57)):
        with observed_calls() as calls, tf32_allowed(False):
            assert_as_accurate_as_eager(compiled, model, randn(device, *shape), backward=True)
        assert sum(call.problem.layer.family == "pool" and not call.fallback_reason for call in calls) == 4


@pytest.mark.parametrize("dynamic_axes", [(0, 1, 2), (1, 2, 3)])
def test_a_view_of_a_result_whose_sizes_vary(device, dynamic_axes):
    def model(x):
        return F.avg_pool2d(x, 3, 2, 1).permute(0, 2, 3, 1)

    x = randn(device, 2, 5, 12, 16)
    torch._dynamo.mark_dynamic(x, dynamic_axes)
    with observed_calls() as calls:
        assert_as_accurate_as_eager(torch.compile(model, backend="kgen", fullgraph=True), model, x)
    assert len(calls) == 1


ADAPTIVE_POOLS = {
    "AdaptiveAvgPool1d(4)": (lambda x: F.adaptive_avg_pool1d(x, 4), (2, 3, 21)),
    "AdaptiveAvgPool2d((3, 4))": (lambda x: F.adaptive_avg_pool2d(x, (3, 4)), (3, 7, 9)),
    "AdaptiveAvgPool3d(2)": (lambda x: F.adaptive_avg_pool3d(x, 2), (2, 3, 5, 3, 7)),
    "AdaptiveMaxPool2d(4)": (lambda x: F.adaptive_max_pool2d(x, 4), (2, 3, 7, 9)),
    "AdaptiveMaxPool3d(2)": (lambda x: F.adaptive_max_pool3d(x, 2), (2, 3, 5, 3, 7)),
}


@pytest.mark.parametrize("name", ADAPTIVE_POOLS)
def test_each_adaptive_pool_and_its_gradient_take_their_neighbours(device, name):
    pool, shape = ADAPTIVE_POOLS[name]
    forward, backward = rewritten(lambda x: pool(x.tanh()) * 3, randn(device, *shape), backward=True).sites
    assert label(backward.layer) == name and backward.pass_ == "grad_input"
    assert steps(forward.fusion.epilogue) == ["mul"] and backward.fusion.epilogue


@pytest.mark.parametrize(
    ("function", "is_taken"),
    [
        (lambda x: F.adaptive_avg_pool2d(x.relu(), 1).flatten(1), True),
        (lambda x: x.amax((2, 3)).exp(), True),
        (lambda x: x - x.mean((2, 3), keepdim=True), False),
        (lambda x: x.mean((2, 3)) + x.amax((2, 3)), False),
        (lambda x: x.mean((1, 2)), False),
    ],
)
def test_a_reduction_of_planes_is_a_pool_unless_inductor_shares_its_kernel(device, function, is_taken):
    found = rewritten(function, randn(device, 2, 3, 7, 9))
    assert (len(found.sites), bool(found.left)) == (is_taken, not is_taken)


@pytest.mark.parametrize("channels_last", [False, True])
def test_adaptive_pools_train_at_any_size(device, channels_last):
    def model(x):
        return F.adaptive_avg_pool2d(x.relu(), (3, None)), F.adaptive_avg_pool2d(x * 2, 1)

    compiled = torch.compile(model, backend="kgen", fullgraph=True, dynamic=True)
    for shape in (2, 4, 7, 9), (3, 4, 11, 6):
        with observed_calls() as calls:
            assert_as_accurate_as_eager(
                compiled, model, randn(device, *shape, channels_last=channels_last), backward=True
            )
        assert sum(not call.fallback_reason for call in calls) >= 2
