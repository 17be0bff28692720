import json
from pathlib import Path

import pytest
import torch

import kgen
from kgen.nn import functional
from kgen.nn.passes import LayerPass
from tests.nn import record_conv2d_strides
from tests.nn.layers import assert_same_training, pair
from tests.nn.record_strides import observed_strides

RECORDED = json.loads(Path(__file__).with_name("cuda_strides.json").read_bytes())


@pytest.mark.parametrize("op", functional.__all__)
def test_strides_are_those_recorded_on_cuda(strict, monkeypatch, op):
    monkeypatch.setattr(LayerPass, "load", lambda *_: lambda *operands: None)  # values do not matter
    for case in (case for case in RECORDED if case["op"] == op):
        (y, dx), (expected_y, expected_dx) = observed_strides(case, functional, strict), case["expected"]
        assert y == expected_y, case
        if (op, len(case["shape"])) != ("max_pool3d", 4):  # whose gradient kgen leaves channels-last
            assert dx == expected_dx, case


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_2d_convolutions_and_their_gradients_have_the_strides_recorded_on_cuda(strict, monkeypatch):
    monkeypatch.setattr(LayerPass, "load", lambda *_: lambda *operands: None)
    recorded = json.loads(Path(__file__).with_name("cuda_conv2d_strides.json").read_bytes())
    assert len(recorded) == len(list(record_conv2d_strides.cases()))
    for case in recorded:
        assert record_conv2d_strides.observed_strides(case, kgen.nn, strict) == case["expected"], case


@pytest.mark.parametrize("compiled", [False, True])
def test_a_transposed_single_channel_gives_channels_last(strict, compiled):
    layer, reference = pair(torch.nn.Conv1d(1, 4, 3), strict)
    layer = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else layer
    x = torch.randn(2, 19, 1, device=strict).transpose(1, 2)
    assert layer(x).stride() == (68, 1, 4)
    assert_same_training(layer, reference, x)


@pytest.mark.parametrize("kind", [kgen.nn.AvgPool3d, kgen.nn.MaxPool3d])
def test_channels_last_volumes(strict, kind):
    x = torch.randn(2, 4, 5, 6, 3, device=strict).movedim(-1, 1)
    for each in (x, x[0], x[:, :, 1:]):
        assert_same_training(*pair(kind(2), strict), each)


def test_a_single_position_may_grow_into_a_channels_last_output(strict):
    x = torch.randn(2, 1, 4, device=strict).mT.requires_grad_()
    y, indices = functional.max_pool1d(x, 2, 1, 1, return_indices=True)
    assert y.stride() == indices.stride() == (8, 1, 4)
    assert torch.equal(y, x.expand(-1, -1, 2)) and not indices.any()
    assert torch.equal(torch.autograd.grad(y, x, y)[0], 2 * x)
