"""A repeated call takes a shortcut, and anything that differs from the first call does not."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import kgen
from kgen.nn import aten, convolution, dispatch, max_pool
from tests.nn.layers import assert_close, assert_same_training, conv, exact, network, passes


@pytest.fixture(params=["convert", "enable"])
def pair(request, strict):
    """Gives a model on kgen, and the original in float64 on the CPU."""

    def on_kgen(model):
        reference = copy.deepcopy(model).double()
        if request.param == "enable":
            kgen.enable()
        return (kgen.convert(model) if request.param == "convert" else model).to(strict), reference

    return on_kgen


def test_a_repeat_looks_up_no_plan(pair, x, launched, monkeypatch):
    model, reference = pair(network())
    with torch.no_grad():
        model(x)
        for module, name in ((dispatch, "conv_plan"), (convolution, "conv_plan"), (dispatch, "pool_plan")):
            monkeypatch.setattr(module, name, None)
        for module in (aten, max_pool):
            monkeypatch.setattr(module, "pool_plan", None)
        y = model(2 * x)
    monkeypatch.undo()
    assert passes(launched) == ["forward"] * 8
    assert_close(y, reference(exact(2 * x)))


def test_a_repeated_training_step_is_right(pair, x, launched):
    model, reference = pair(network())
    for scale in (1, 2, 3):
        assert_same_training(model, reference, scale * x)
    assert passes(launched) == passes(launched)[:10] * 3


def test_inputs_of_one_size_do_not_share_a_shortcut(pair, x):
    model, reference = pair(network())
    wider = torch.randn(2, 4, 38, device=x.device)
    with torch.no_grad():
        for each in [x, x.mT.contiguous().mT, x.view(1, 4, 38), wider[..., :19], wider[..., ::2], x._neg_view()] * 2:
            assert_close(model(each), reference(exact(each)))


def test_a_repeat_follows_grad_mode_autocast_modes_and_settings(pair, x, launched, monkeypatch):
    layer, _ = pair(conv())
    with torch.no_grad():
        assert not any(layer(x).requires_grad for _ in range(2))
        with torch.autocast(x.device.type, torch.bfloat16):
            assert layer(x).dtype == torch.bfloat16
        with FlopCounterMode(display=False) as counter:
            layer(x)
        assert counter.get_total_flops() > 0
    assert layer(x).requires_grad
    monkeypatch.setenv("KGEN_DISABLE", "1")
    launched.clear()
    with torch.no_grad():
        layer(x)
    assert not launched


def test_a_repeat_checks_the_bias_and_the_types_of_arguments(pair, x):
    layer, _ = pair(conv())
    with torch.no_grad():
        for _ in range(2):
            layer(x)
        layer.stride = (1.0,)
        with pytest.raises(TypeError):
            layer(x)
        layer.stride, layer.bias = (1,), nn.Parameter(layer.bias[:3])
        with pytest.raises(RuntimeError, match="bias"):
            layer(x)
