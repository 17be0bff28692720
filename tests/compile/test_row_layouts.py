"""Tensors that only pass between 1D convolutions take the layout that is estimated to be quicker."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kgen.compile import backend, costs, row_layouts
from tests.compile.support import Model, assert_as_accurate_as_eager, observed_calls, rewritten

LAST, CONTIGUOUS = "channels_last", "contiguous"


@pytest.fixture(autouse=True)
def only_thin_layers_prefer_contiguous(device, monkeypatch):
    def kernel_us(site, *layouts):
        return 10 + 2 * layouts.count(LAST) if site.layer.family == "thin" else 10 - layouts.count(LAST)

    monkeypatch.setattr(costs, "fused_kernel_us", kernel_us)
    monkeypatch.setattr(row_layouts, "LEAST_TRAFFIC_US", 0)


def dense_layers(count):
    return [nn.Conv1d(16, 16, 3, padding=1) for _ in range(count)]


def planned(model, x, **options):
    return [site.output_layout for site in rewritten(model.to(x), x, **options).sites]


@pytest.fixture
def x(device):
    return torch.randn(2, 16, 21, device=device).bfloat16()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_decoder_runs_channels_last_inside_and_copies_nothing(x, dynamic):
    def decoder(x, first, up, inner, outer, last):
        y = up(first(x).relu())
        return last(y + outer(inner(F.leaky_relu(y)).tanh()))

    model = Model(decoder, *dense_layers(1), nn.ConvTranspose1d(16, 16, 3, 2, 1), *dense_layers(3)).to(x)
    with observed_calls() as calls:
        (y,) = assert_as_accurate_as_eager(torch.compile(model, backend=backend, dynamic=dynamic), model, x)
    assert y.is_contiguous()
    assert [call.problem.layout for call in calls] == [CONTIGUOUS, *[LAST] * 4]
    assert [call.problem.output_layout for call in calls] == [*[LAST] * 4, CONTIGUOUS]
    assert [operand.layout for operand in calls[3].problem.fusion.epilogue.operands] == [LAST]


def test_the_layout_changes_in_a_layer_that_is_quick_at_it(x):
    model = nn.Sequential(nn.Conv1d(1, 16, 3), *dense_layers(3))
    assert planned(model, x[:, :1]) == [CONTIGUOUS, LAST, LAST, ""]


def test_rows_of_whole_words_are_priced_only_for_a_layer_that_strides(x):
    model = nn.Sequential(*dense_layers(2), nn.Conv1d(16, 16, 2, 2), *dense_layers(1))
    assert planned(model, x[..., :20].contiguous()) == ["", LAST, "", ""]


def test_a_tensor_that_anything_else_reads_is_not_planned(x):
    def returning_the_middle(x, first, second, third):
        return third(middle := second(first(x))), middle

    assert planned(Model(returning_the_middle, *dense_layers(3)), x) == [LAST, "", ""]
    assert not any(planned(nn.Sequential(*dense_layers(3)), x, backward=True))  # its tensors are saved


def test_a_sum_with_the_graphs_input_keeps_that_layout(x):
    model = Model(lambda x, first, second, third: third(second(first(x)) + x), *dense_layers(3))
    assert planned(model, x) == [LAST, "", ""]


def test_a_result_that_is_a_weight_is_not_planned(x):
    model = Model(lambda x, layer: F.conv1d(x, layer(x)), nn.Conv1d(16, 16, 19))
    assert planned(model, x) == ["", ""]
