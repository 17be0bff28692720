"""A repeated call takes a shortcut, and anything that differs from the first call does not."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import kgen
from kgen.nn import adaptive_pool, aten, convolution, dispatch, max_pool
from kgen.nn.choice import refresh
from tests.nn.layers import assert_close, assert_same_training, conv, exact, network, passes


@pytest.fixture
def forbid_plans(monkeypatch):
    def forbid():
        for module in (dispatch, convolution):
            monkeypatch.setattr(module, "conv_plan", None)
        for module in (dispatch, aten, max_pool, adaptive_pool):
            monkeypatch.setattr(module, "pool_plan", None)

    return forbid


@pytest.fixture(params=["convert", "enable"])
def pair(request, strict):
    """Gives a model on kgen, and the original in float64 on the CPU."""

    def on_kgen(model):
        reference = copy.deepcopy(model).double()
        if request.param == "enable":
            kgen.enable()
        return (kgen.convert(model) if request.param == "convert" else model).to(strict), reference

    return on_kgen


def test_repeats_and_new_sizes_look_up_no_plan(pair, x, launched, forbid_plans):
    model, reference = pair(network())
    inputs = [2 * x, *(torch.randn(shape, device=x.device) for shape in [(2, 4, 33), (1, 4, 8), (3, 4, 19)] * 3)]
    with torch.no_grad():
        model(x)
        forbid_plans()
        for each in inputs:
            assert_close(model(each), reference(exact(each)))
    assert passes(launched) == ["forward"] * 4 * 11


def test_repeats_that_are_passed_on_look_up_no_plan(pair, x, launched, forbid_plans, monkeypatch):
    monkeypatch.setenv("KGEN_DISABLE", "1")
    model, reference = pair(network().append(nn.AdaptiveAvgPool1d(1)))
    with torch.no_grad():
        model(x)
        forbid_plans()
        assert_close(model(2 * x), reference(exact(2 * x)))
    assert not launched


def test_a_repeated_training_step_looks_up_no_plan(pair, x, forbid_plans):
    model, reference = pair(network().append(nn.AdaptiveAvgPool1d(1)))
    assert_same_training(model, reference, x)
    forbid_plans()
    assert_same_training(model, reference, 2 * x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4),
        lambda: nn.MaxPool2d(3, 2, 1),
        lambda: nn.AvgPool2d(2),
        lambda: nn.AdaptiveAvgPool2d((2, 3)),
        lambda: nn.AdaptiveAvgPool2d(1),
    ],
)
def test_a_new_size_runs_what_its_own_plan_would(pair, strict, launched, make):
    layer, reference = pair(make())

    def outcome(x):
        try:
            y = layer(x)
        except RuntimeError as error:
            return str(error)
        assert_close(y, reference(exact(x)))
        return y.stride(), launched.pop()

    shapes = [(2, 4, 5, 6), (1, 4, 7, 4), (2, 4, 2, 2), (3, 4, 2, 9), (2, 4, 1, 7), (2, 4, 1, 4), (2, 4, 1, 1)]
    inputs = [torch.randn(shape, device=strict) for shape in shapes]
    inputs += [each.to(memory_format=torch.channels_last) for each in inputs]
    with torch.no_grad():
        in_a_row = list(map(outcome, inputs))
        for each, got in zip(inputs, in_a_row, strict=True):
            refresh()  # which drops every shortcut
            assert got == outcome(each)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_a_traced_call_is_no_repeat(pair, x):
    layer, reference = pair(conv())
    with torch.no_grad():
        layer(x)
        for _ in range(2):
            assert_close(torch.jit.trace(layer, x, check_trace=False)(2 * x), reference(exact(2 * x)))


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


@pytest.mark.parametrize("input_gradient", [True, False])
def test_a_weight_gradient_starts_early_only_after_kgens_input_gradient(pair, x, launched, input_gradient):
    layer, _ = pair(conv())
    for _ in range(2):
        layer(x.requires_grad_(input_gradient)).backward(torch.ones_like(x))
    early = [each.call.starts_early for each in launched if each.problem.pass_ == "grad_weight"]
    assert early == [1 if input_gradient else None] * 2


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("bias", [False, True])
def test_a_repeat_that_is_passed_on_gives_pytorchs_own_bits(device, monkeypatch, layout, bias):
    layer = nn.Conv2d(16, 32, 3, (2, 1), (0, 2), (1, 2), 2, bias).to(device, memory_format=layout)
    dense = torch.randn(2, 16, 9, 12, device=device)
    inputs = [dense, dense.to(memory_format=torch.channels_last), dense[..., 1:]]
    with torch.no_grad():
        expected = list(map(layer, inputs))
        monkeypatch.setenv("KGEN_DISABLE", "1")
        kgen.enable()
        for x, y in [*zip(inputs, expected, strict=True)] * 2:
            torch.testing.assert_close(layer(x), y, rtol=0, atol=0, check_stride=True)
