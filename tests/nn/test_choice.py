import copy
import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn

import kgen
from kgen import cache
from kgen.cache import Winner
from kgen.generator import PYTORCH, default_config
from kgen.nn.inspection import layer_calls
from kgen.nn.passes import KernelWarning, StrictError
from kgen.runtime import CompileError, backend_for
from kgen.selection.kernels import KernelSet
from tests.nn.layers import assert_close, assert_same_training, conv, exact, network, pair, passes


def save(config, shape, problem, gpu, **fields):
    cache.save_winner(Winner(problem, gpu, shape, config, 1.0, **fields))


def win(model, x, which, make_config):
    """Stores a winner for each of the model's passes that is named in `which`."""
    target = backend_for(x.device).target
    for entry in [*layer_calls(model, x), *layer_calls(model, x.detach().requires_grad_(), backward=True)]:
        if entry.problem.pass_ in which:
            default = default_config(entry.problem, target, entry.shape)
            save(make_config(default), entry.shape, problem=entry.problem, gpu=target.name, runner_up=default)


def test_live_modules_use_a_new_winner_and_slices_do_not_use_an_exact_one(strict, x, launched):
    layer, reference = pair(conv(), strict)
    layer(x)
    win(layer, x, ["forward"], lambda default: replace(default, exact=True))
    for each in (x, torch.randn(2, 4, 30, device=strict)[..., :19]):
        assert_close(layer(each), reference(exact(each)))
    choices = [(step.choice.origin, step.choice.config.exact) for step in launched]
    assert choices == [("default", False), ("tuned", True), ("tuned", False)]


def test_construction_reads_the_winners(device, x, launched, monkeypatch):
    conv(kgen.nn, device=device)(x)
    with monkeypatch.context() as patch:  # as another process would store it
        patch.setattr(cache.store, "advance_generation", lambda: None)
        win(conv(device=device), x, ["forward", "grad_input"], lambda default: default)
    layer = conv(kgen.nn, device=device)
    monkeypatch.setattr(cache, "winners", None)
    layer(x.requires_grad_()).sum().backward()
    assert [step.choice.origin for step in launched] == ["default", "tuned", "tuned", "default"]


@pytest.mark.parametrize(
    ("won", "kernels"),
    [
        (["forward"], {"forward_train": 1, "grad_input": 4, "grad_weight": 2}),
        (["grad_input"], {"forward": 3, "forward_train": 1, "grad_input": 1, "grad_weight": 2}),
        (["forward_train", "grad_weight"], {"forward": 3, "forward_train": 1, "grad_input": 4}),
        (["forward", "forward_train", "grad_input", "grad_weight"], {}),
    ],
)
def test_each_pass_may_go_to_pytorch(device, x, launched, won, kernels):
    model, reference = pair(network().insert(1, nn.LeakyReLU(inplace=True)), device)
    win(model, x, won, lambda default: PYTORCH)
    assert_same_training(model, reference, x)
    assert {name: passes(launched).count(name) for name in passes(launched)} == kernels


@pytest.mark.parametrize("mode", ["strict", "deterministic"])
def test_kernels_run_where_pytorch_won_if_they_must(device, x, launched, monkeypatch, request, mode):
    layer = conv(kgen.nn, device=device).requires_grad_(False)
    win(layer, x, ["forward"], lambda default: PYTORCH)
    assert "PyTorch (tuned for this size; PyTorch was faster)" in kgen.explain(layer, x)
    assert not launched
    if mode == "strict":
        monkeypatch.setenv("KGEN_STRICT", "1")
    else:
        request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
        torch.use_deterministic_algorithms(True)
    layer(x)
    assert len(launched) == 1


@pytest.mark.parametrize("broken", ["every", "forward_train", "grad_input"])
def test_a_kernel_that_fails_costs_one_warning(device, x, monkeypatch, broken):
    def bind(kernels, *rest):
        if broken in ("every", kernels.problem.pass_):
            attempts.append(kernels.problem)
            raise CompileError(f"no compiler for {broken}")
        return working(kernels, *rest)

    attempts, working = [], KernelSet.bind
    monkeypatch.setattr(KernelSet, "bind", bind)
    model, reference = pair(network(), device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")  # PyTorch's own, which depend on the device
        warnings.simplefilter("always", KernelWarning)
        assert_same_training(model, reference, x)
        tried = copy.copy(attempts)
        assert_same_training(model, reference, x[..., :18].clone())
        assert attempts == tried
        assert any(f"no compiler for {broken}" in row.why for row in kgen.explain(model, x, backward=True).rows)
    assert [(each.category, "no compiler" in str(each.message)) for each in caught] == [(KernelWarning, True)]
    monkeypatch.setenv("KGEN_STRICT", "1")
    with pytest.raises(StrictError, match="no compiler"):
        assert_same_training(model, reference, x)
