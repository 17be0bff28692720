import copy
import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn

import kgen
from kgen import cache
from kgen.cache import Winner
from kgen.generator import H100, PYTORCH, TARGETS, Config, default_config, ranked_guesses
from kgen.nn import choice, steps
from kgen.nn.inspection import layer_calls
from kgen.nn.steps import KernelWarning, StrictError
from kgen.problems import Problem, make_layer
from kgen.runtime import CompileError, backend_for
from kgen.selection.choice import choose
from tests.nn.layers import assert_close, assert_same_training, conv, exact, network, pair, passes

PROBLEM = Problem(make_layer("conv1d", {"in_channels": 48, "out_channels": 80, "kernel_size": 3}), "float16")
SHAPE = (8, 48, 1000)


@pytest.fixture(scope="module")
def configs():
    return [each for each in ranked_guesses(PROBLEM, H100, SHAPE) if each != default_config(PROBLEM, H100, SHAPE)]


def save(config, shape=SHAPE, time_us=1.0, problem=PROBLEM, gpu=H100.name, **fields):
    cache.save_winner(Winner(problem, gpu, shape, config, time_us, **fields))


def chosen(shape=SHAPE, **options):
    found = choose(PROBLEM, shape, H100, **options)
    return found.origin, found.config


def test_the_order_of_preference(configs, monkeypatch):
    assert chosen() == ("default", default_config(PROBLEM, H100, SHAPE))
    save(configs[0], time_us=None)
    assert chosen() == ("estimate", configs[0])
    save(configs[1], (8, 48, 4000))
    assert chosen() == ("nearby", configs[1])
    save(configs[2], (8, 48, 700))
    assert chosen() == ("nearby", configs[2])
    shipped = Winner(PROBLEM, H100.name, SHAPE, configs[3], 0.1, shipped=True)
    monkeypatch.setattr(cache.store, "shipped_winners", lambda key: (shipped,))
    choice.refresh()
    assert chosen() == ("shipped", configs[3])
    save(configs[4])
    assert chosen() == ("tuned", configs[4])


def test_winners_of_other_problems_and_illegal_ones_are_passed_over(configs):
    save(configs[0], gpu=TARGETS["A100"].name)
    save(configs[0], problem=replace(PROBLEM, dtype="bfloat16"))
    save(Config.of(configs[0].strategy, {"removed_knob": 1}))
    save(Config("removed_strategy"), (8, 48, 999))
    assert chosen()[0] == "default"


def test_a_distant_winner_must_rival_the_default(configs):
    save(ranked_guesses(PROBLEM, H100, (64, 48, 100_000))[-1], (1, 48, 4))
    assert chosen((64, 48, 100_000))[0] == "default"
    assert chosen((1, 48, 8))[0] == "nearby"


def test_an_exact_winner_serves_only_its_size(configs):
    save(replace(configs[0], exact=True))
    assert chosen() == ("tuned", replace(configs[0], exact=True))
    assert chosen((8, 48, 1001)) == ("nearby", configs[0])


def test_pytorchs_win_carries_only_a_short_way(configs):
    save(PYTORCH, runner_up=configs[0])
    assert chosen() == ("tuned", PYTORCH)
    assert chosen(allow_pytorch=False) == ("tuned", configs[0])
    assert chosen((8, 48, 1100)) == ("nearby", PYTORCH)
    assert chosen((8, 48, 2000)) == ("nearby", configs[0])


def win(model, x, which, make_config):
    """Stores a winner for each of the model's passes that is named in `which`."""
    target = backend_for(x.device).target
    for entry in layer_calls(model, x, backward=True):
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
    def plan(problem, *rest):
        if broken in ("every", problem.pass_):
            attempts.append(problem)
            raise CompileError(f"no compiler for {broken}")
        return kgen.generator.plan(problem, *rest)

    attempts = []
    monkeypatch.setattr(steps, "plan", plan)
    model, reference = pair(network(), device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")  # PyTorch's own, which depend on the device
        warnings.simplefilter("always", KernelWarning)
        assert_same_training(model, reference, x)
        tried = copy.copy(attempts)
        assert_same_training(model, reference, x[..., :18].clone())
        assert attempts == tried
        assert f"CompileError: no compiler for {broken}" in kgen.explain(model, x, backward=True)
    assert [(each.category, "no compiler" in str(each.message)) for each in caught] == [(KernelWarning, True)]
    monkeypatch.setenv("KGEN_STRICT", "1")
    with pytest.raises(StrictError, match="no compiler"):
        assert_same_training(model, reference, x)
