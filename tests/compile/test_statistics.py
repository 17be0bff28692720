"""A norm after a small convolution takes its statistics from the layer's input."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

from kgen.compile import backend, costs
from kgen.compile.epilogue import _Region
from tests.compile.support import Model, Rewriting, assert_as_accurate_as_eager, observed_calls, rewritten, steps

pytestmark = pytest.mark.usefixtures("every_layer_is_kgens")


@pytest.fixture(autouse=True)
def small_tensors_count_as_large(monkeypatch):
    monkeypatch.setattr(costs, "HELD_ROW", 16)
    monkeypatch.setattr(costs, "LAUNCH_US", 0)
    monkeypatch.setattr(costs, "FLOAT64_TILE", 1)


def group_norm_as_on_a_gpu(y):
    grouped = y.float().view(y.shape[0], y.shape[1], 1, -1)
    variance, mean = torch.var_mean(grouped, (2, 3), correction=0, keepdim=True)
    return ((grouped - mean) * (variance + 1e-5).rsqrt()).view(y.shape).to(y.dtype)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("norm", [group_norm_as_on_a_gpu, lambda y: F.group_norm(y, 64)])
def test_the_layers_epilogue_normalises(device, norm, dynamic):
    model = Model(lambda x, layer: F.gelu(norm(layer(x))), nn.Conv1d(1, 64, 10, 5)).to(device, torch.bfloat16)
    (site,) = rewritten(model, torch.randn(2, 1, 203, device=device).bfloat16(), dynamic=dynamic).sites
    assert "gelu" in steps(site.fusion.epilogue)


CASES = {
    "groups": lambda: (nn.Conv1d(2, 64, 3, 2, padding=3, dilation=2), nn.GroupNorm(4, 64), (3, 2, 71)),
    "one group": lambda: (nn.Conv1d(1, 32, 4, bias=False), nn.GroupNorm(1, 32), (1, 1, 30)),
    "instances": lambda: (nn.Conv1d(1, 32, 2), nn.GroupNorm(32, 32), (2, 1, 40)),
    "planes": lambda: (nn.Conv2d(1, 64, (2, 3), (2, 1), (0, 1)), nn.GroupNorm(32, 64), (2, 1, 11, 9)),
}


@pytest.mark.parametrize("name", CASES)
def test_any_window_and_any_group_of_channels(device, name):
    *layers, shape = CASES[name]()
    graphs = rewritten(nn.Sequential(*layers).to(device).half(), torch.randn(shape, device=device).half() + 1)
    assert "var_mean" not in graphs.left


def normalised(x, layer):
    return F.group_norm(layer(x), 32)


USES = {
    "inference": normalised,
    "training": normalised,
    "autocast": normalised,
    "disabled": normalised,
    "nothing fuses": normalised,
    "groups": lambda x, layer: F.group_norm(layer(x), 1),
    "output kept": lambda x, layer: (F.group_norm(y := layer(x), 32), y),
    "next layer": lambda x, layer: F.conv1d(normalised(x, layer), x.new_ones(1, 32, 1) / 32),
    "computed input": lambda x, layer: normalised(x * 1.1, layer),
}


@pytest.mark.parametrize("use", USES)
def test_silence_and_a_constant_are_normalised_to_zero(device, monkeypatch, use):
    """A rounding that the statistics know nothing of would give up to 0.4."""
    layer = nn.Conv1d(1, 32, 10, 5, device=device).requires_grad_(False)
    layer.weight[:], layer.bias[:] = 0.123, 0.321
    x = torch.tensor([0, 0.7], device=device).view(2, 1, 1).repeat(1, 1, 203)
    if use != "autocast":
        layer, x = layer.bfloat16(), x.bfloat16()
    if use == "nothing fuses":
        monkeypatch.setattr(_Region, "cuts", lambda region: iter([[[region.output]]]))
    function = torch.compile(Model(USES[use], layer.requires_grad_(use == "training")), backend=backend)
    with torch.autocast(device, torch.bfloat16, enabled=use == "autocast"):
        if use == "disabled":
            function(x)
            monkeypatch.delenv("KGEN_STRICT")
            monkeypatch.setenv("KGEN_DISABLE", "1")
        assert tree_leaves(function(x))[0].abs().max() < 1e-3


def test_inductor_compiles_it_for_every_size(device):
    model = nn.Sequential(nn.Conv1d(1, 64, 5, 3, padding=1), nn.GroupNorm(64, 64), nn.GELU()).to(device).half()
    function = torch.compile(model, backend=backend, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True), observed_calls() as calls:
        for batch, length in ((2, 100), (3, 1700), (5, 9)):
            assert_as_accurate_as_eager(function, model, torch.randn(batch, 1, length, device=device).half())
    assert [bool(call.problem.fusion.epilogue) for call in calls] == [True] * 3


@pytest.mark.parametrize(
    "function",
    [
        lambda y: torch.var_mean(y, 2),
        lambda y: torch.var_mean(y, (0, 2), correction=0),
        lambda y: torch.var_mean(y.view(2, -1, 20), 2, correction=0),
        lambda y: torch.var_mean(y.view(2, -1, 160), 1, correction=0),
        lambda y: torch.var_mean(y.relu(), 2, correction=0),
    ],
)
def test_other_statistics_are_taken_from_the_output(device, function):
    model = Model(lambda x, layer: function(layer(x).float()), nn.Conv1d(1, 32, 3, device=device).half())
    assert "var_mean" in rewritten(model, torch.randn(2, 1, 42, device=device).half()).left


def test_float32_takes_them_from_the_output_since_tf32_may_round_it(device):
    model = nn.Sequential(nn.Conv1d(1, 32, 3), nn.GroupNorm(32, 32)).to(device)
    assert "var_mean" in rewritten(model, torch.randn(2, 1, 42, device=device)).left


def test_a_wide_window_costs_more_than_reading_the_output(device):
    model = nn.Sequential(nn.Conv1d(8, 32, 3), nn.GroupNorm(32, 32)).to(device).half()
    assert "var_mean" in rewritten(model, torch.randn(2, 8, 42, device=device).half()).left


@torch.no_grad()
def test_a_filter_that_rejects_most_of_the_signal_and_a_nan_in_one_item(device):
    def statistics(x, w, dtype=torch.float32):
        return torch.var_mean(F.conv1d(x, w).to(dtype), 2, correction=0)

    x = (1000 + torch.randn(2, 1, 400, device=device)).half()
    x[1, 0, 77] = torch.nan
    w = torch.tensor([1.0, -2, 1], device=device).repeat(32, 1, 1).half()
    variance, mean = torch.compile(statistics, backend=(graphs := Rewriting()))(x, w)
    assert "var_mean" not in graphs.left
    exact = [each.float() for each in statistics(x.double(), w.double(), torch.float64)]
    torch.testing.assert_close([variance, mean], exact, rtol=1e-6, atol=1e-9, equal_nan=True)
