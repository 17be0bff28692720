"""Depthwise convolutions that follow each other run as one kernel."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F

from kgen.compile import backend, costs
from kgen.nn.observers import observed_by
from kgen.ops import LayerError, make_layer
from tests.chains import bigvgan_in_pytorch, random_stage
from tests.support import SCALE


class Launches:
    """The layer of each kernel of kgen's that runs."""

    dry_run = False

    def __init__(self):
        self.layers = []

    def sees_this_thread(self):
        return True

    def watch(self, call):
        assert not call.fallback_reason
        self.layers.append(call.problem.layer)
        return contextlib.nullcontext()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


def run(compiled, *inputs):
    """Also gives the layers that kgen ran."""
    compiled(*inputs)
    with observed_by(launches := Launches()):
        return compiled(*inputs), launches.layers


def assert_one_chain_matches_float64(function, *inputs, stages=2):
    got, launches = run(torch.compile(function, backend=backend, fullgraph=True), *inputs)
    assert [len(getattr(layer, "stages", ())) for layer in launches] == [stages]
    torch.testing.assert_close(got, function(*(each.double() for each in inputs)).float(), rtol=1e-4, atol=1e-4)
    return launches[0]


def bigvgan_activation(channels, device):
    up, down, alpha, beta = (
        0.3 * torch.randn(shape, device=device) for shape in [(1, 1, 12)] * 2 + [(channels, 1)] * 2
    )
    up, down, alpha, beta = map(torch.nn.Parameter, (up, down, alpha, beta))  # their sizes then stay static
    return lambda x: bigvgan_in_pytorch(x, up, down, alpha, beta)


@torch.no_grad()
@pytest.mark.parametrize(("batch", "dynamic"), [(1, False), (2, True)])
def test_bigvgans_activation_is_one_kernel_at_every_length(device, batch, dynamic):
    model = bigvgan_activation(3, device)
    compiled = torch.compile(model, backend=backend, dynamic=dynamic)
    for length in (300, 57, 1001)[: 3 if dynamic else 1]:
        x = torch.randn(batch, 3, length, device=device)
        got, (layer,) = run(compiled, x)
        assert [(stage.padding, stage.crop, stage.shared_filter) for stage in layer.stages] == [
            ((5, 5), (15, 15), True),
            ((5, 6), (0, 0), True),
        ]
        assert "sin_squared" in layer.expressions[1].summary
        torch.testing.assert_close(got, model(x))


@torch.no_grad()
def test_under_autocast_it_reads_the_float32_input(device):
    model, x = bigvgan_activation(3, device), torch.randn(2, 3, 200, device=device)
    with torch.autocast(device, torch.bfloat16):
        got, (layer,) = run(torch.compile(model, backend=backend), x)
        eager = model(x)
    assert (layer.input_dtype, got.dtype) == ("float32", eager.dtype)
    assert (got - model(x)).abs().max() <= (eager - model(x)).abs().max()


def stage_in_pytorch(stage, x, w, bias):
    channels, bias = x.shape[1], bias if stage.bias else None
    w = w[:1].expand(channels, -1, -1) if stage.shared_filter else w
    x = F.pad(x, stage.padding, stage.padding_mode.replace("zeros", "constant")) if any(stage.padding) else x
    if stage.transposed:
        x = F.conv_transpose1d(x, w, bias, stage.stride, 0, stage.output_padding, channels, stage.dilation)
        return x[..., stage.crop[0] : x.shape[2] - stage.crop[1]]
    return F.conv1d(x, w, bias, stage.stride, 0, stage.dilation, channels)


@pytest.mark.parametrize("seed", range(int(6 * SCALE)))
def test_random_stages_with_work_around_them(device, monkeypatch, seed):
    monkeypatch.setattr(costs, "LAUNCH_US", 1000)  # so that one kernel is always the quicker
    rng, layer = random.Random(seed), None
    while layer is None:
        with contextlib.suppress(LayerError):
            stages = [random_stage(rng) for _ in range(rng.choice([2, 2, 3]))]
            layer = make_layer("depthwise_chain1d", {"in_channels": 3, "stages": stages})
    choices = [lambda x, a: x, lambda x, a: F.silu(x), lambda x, a: x * a + 1, lambda x, a: F.leaky_relu(x).tanh()]
    around, stages = [rng.choice(choices) for _ in range(len(stages) + 1)], layer.stages

    def function(x, scale, bias, *weights):
        x = around[0](x, scale)
        for stage, w, after in zip(stages, weights, around[1:], strict=True):
            x = after(stage_in_pytorch(stage, x, w, bias), scale)
        return x.clone()

    shapes = [(2, 3, layer.least_sizes[0] + 200), (2, 3, 1), (3,), *((3, 1, stage.kernel_size) for stage in stages)]
    inputs = (torch.randn(shape, device=device) for shape in shapes)
    assert_one_chain_matches_float64(function, *inputs, stages=len(stages))


def depthwise(x, w):
    return F.conv1d(x, w, padding="same", groups=x.shape[1])


def test_it_reads_a_slice_of_the_channels(device):
    x, w = torch.randn(2, 7, 100, device=device), torch.randn(3, 1, 5, device=device)
    assert_one_chain_matches_float64(lambda x, w: depthwise(depthwise(x[:, 1:4], w).relu(), w), x, w)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: [middle := depthwise(x, w).relu(), depthwise(middle, w)],
        lambda x, w: [depthwise(depthwise(x, w) + x, w)],
        lambda x, w: [depthwise(middle := depthwise(x, w), w) + middle],
    ],
    ids=["the middle is an output", "a full-size operand", "a residual from the middle"],
)
def test_two_kernels_where_one_cannot_do(device, function):
    x, w = torch.randn(2, 3, 100, device=device), torch.randn(3, 1, 5, device=device)
    got, launches = run(torch.compile(function, backend=backend), x, w)
    assert [layer.op for layer in launches] == ["conv1d"] * 2
    torch.testing.assert_close(got, function(x, w), rtol=1e-4, atol=1e-4)
