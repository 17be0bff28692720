"""A norm after a small convolution takes its statistics from the layer's input."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kgen.compile import backend, costs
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
    "instances": lambda: (nn.Conv1d(1, 32, 2), nn.InstanceNorm1d(32), (2, 1, 40)),
    "planes": lambda: (nn.Conv2d(1, 64, (2, 3), (2, 1), (0, 1)), nn.GroupNorm(32, 64), (2, 1, 11, 9)),
}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_any_window_and_any_group_of_channels(device, name, backward):
    *layers, shape = CASES[name]()
    graphs = rewritten(nn.Sequential(*layers).to(device), torch.randn(shape, device=device) + 1, backward=backward)
    assert "var_mean" not in graphs.left


def test_inductor_compiles_it_for_every_size(device):
    model = nn.Sequential(nn.Conv1d(1, 64, 5, 3, padding=1), nn.GroupNorm(64, 64), nn.GELU()).to(device)
    function = torch.compile(model, backend=backend, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True), observed_calls() as calls:
        for batch, length in ((2, 100), (3, 1700), (5, 9)):
            assert_as_accurate_as_eager(function, model, torch.randn(batch, 1, length, device=device))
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
    model = Model(lambda x, layer: function(layer(x)), nn.Conv1d(1, 32, 3, device=device))
    assert "var_mean" in rewritten(model, torch.randn(2, 1, 42, device=device)).left


def test_a_wide_window_costs_more_than_reading_the_output(device):
    model = nn.Sequential(nn.Conv1d(8, 32, 3), nn.GroupNorm(32, 32)).to(device)
    assert "var_mean" in rewritten(model, torch.randn(2, 8, 42, device=device)).left


@torch.no_grad()
def test_a_filter_that_rejects_most_of_the_signal_and_a_nan_in_one_item(device):
    def statistics(x, w):
        return torch.var_mean(F.conv1d(x, w), 2, correction=0)

    x = 1000 + torch.randn(2, 1, 400, device=device) / 10
    x[1, 0, 77] = torch.nan
    w = torch.tensor([1.0, -2, 1], device=device).repeat(32, 1, 1)
    variance, mean = torch.compile(statistics, backend=(graphs := Rewriting()))(x, w)
    assert "var_mean" not in graphs.left
    exact = [each.float() for each in statistics(x.double(), w.double())]
    torch.testing.assert_close([variance, mean], exact, rtol=1e-6, atol=1e-9, equal_nan=True)
