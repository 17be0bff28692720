"""Adaptive pools through every eager way in. test_samples.py runs PyTorch's own samples and error inputs on them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import kgen
from kgen.generator import H100, default_configs, plan
from kgen.nn import functional, layouts
from kgen.problems import Call, Problem, make_layer
from tests.nn.layers import assert_close, assert_same_training, exact, pair, passes
from tests.nn.test_autograd import penalty_gradients
from tests.nn.test_switches import PROGRAMS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def pools():
    """One of each way through the dispatcher: a max pool, an average, and a mean."""
    return nn.Sequential(nn.AdaptiveMaxPool2d((None, 5)), nn.AdaptiveAvgPool2d((8, 3)), nn.AdaptiveAvgPool2d(1))


each_pool = pytest.mark.parametrize("index", range(3))


@pytest.fixture
def x(device):
    return torch.randn(2, 4, 6, 7, device=device)


def test_training_runs_every_pass_on_kernels(strict, x, launched):
    model, reference = pools(), pools()
    with kgen.enabled():
        y = model(x.requires_grad_())
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(reference(e := exact(x)).sum(), e))
    assert passes(launched) == ["forward_train", "forward", "forward", *["grad_input"] * 3]


def test_every_way_in_runs_the_same_problems(strict, x, launched):
    """So that what one of them records and tunes serves the others."""
    expected = pools()(exact(x))
    own = nn.Sequential(
        kgen.nn.AdaptiveMaxPool2d((None, 5)), kgen.nn.AdaptiveAvgPool2d((8, 3)), kgen.nn.AdaptiveAvgPool2d(1)
    )
    for model in (kgen.enabled()(pools()), kgen.convert(pools()), own):
        assert_close(model(x), expected)
    problems = [call.problem for call in launched]
    assert problems == problems[:3] * 3
    assert [problem.layer.output_size for problem in problems[:3]] == [(None, 5), (8, 3), (1, 1)]


def test_other_means_are_left_alone(strict, x, launched):
    with kgen.enabled():
        assert x.requires_grad_().mean((2, 3), keepdim=True).grad_fn.name() == "MeanBackward1"
    assert not launched


def test_a_pool_outside_a_scope_is_pytorchs(strict, x, launched):
    with kgen.enabled():
        pass
    y = pools()(x.requires_grad_())
    y.sum().backward()
    assert y.grad_fn.name() == "MeanBackward1" and not launched


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_whoever_can_see_the_indices_gets_them(strict, x, mode):
    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            seen.extend(result[1:] if isinstance(result, tuple) else ())
            return result

    seen, expected = [], F.adaptive_max_pool2d(exact(x), 3, return_indices=True)[1]
    with kgen.enabled(), mode():
        x = x.clone().requires_grad_(mode is torch.enable_grad)
        seen += [F.adaptive_max_pool2d(x, 3, return_indices=True)[1], torch.ops.aten.adaptive_max_pool2d(x, 3)[1]]
        seen += [functional.adaptive_max_pool2d(x, 3, True)[1]]
        with Spy():
            F.adaptive_max_pool2d(x, 3)
    assert len(seen) == 4 and all(indices.cpu().equal(expected) for indices in seen)


def test_a_mean_saves_nothing_so_its_input_may_be_modified(strict, x):
    def gradient(pool, leaf):
        hidden = leaf * 2
        y = pool(hidden, 1)
        hidden.zero_()
        return torch.autograd.grad(y.square().sum(), leaf)

    assert_close(
        gradient(functional.adaptive_avg_pool2d, x.requires_grad_()), gradient(F.adaptive_avg_pool2d, exact(x))
    )


@each_pool
def test_double_backward(strict, x, index):
    model, reference = pair(pools()[index], strict)
    assert_close(penalty_gradients(model, x), penalty_gradients(reference, exact(x)), 1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_recompute_outside_the_scope(strict, x, reentrant):
    with kgen.enabled():
        y = checkpoint(lambda x: pools()(x).sin(), x.requires_grad_(), use_reentrant=reentrant)
    y.sum().backward()
    assert_close([x.grad], torch.autograd.grad(pools()(e := exact(x)).sin().sum(), e))


def test_function_transforms_and_batched_gradients(strict, x):
    def derivatives(model, x):
        per_sample = torch.func.vmap(torch.func.grad(lambda each: model(each).sin().sum()))(x)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent
        return per_sample, tangent, torch.autograd.functional.jacobian(model, x, vectorize=True)

    assert_close(derivatives(kgen.enabled()(pools()), x), derivatives(pools(), exact(x)))


def test_dispatch_modes_see_pytorchs_ops(strict, x):
    class Ops(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.seen.append(str(op))
            return op(*args, **(kwargs or {}))

    def ops(model):
        with Ops() as mode:
            mode.seen = []
            torch.autograd.grad(model(x).sum(), x)
        return mode.seen

    x.requires_grad_()
    assert ops(kgen.convert(pools())) == ops(pools())


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_are_right_with_kgen_and_without(strict, x, launched, name):
    if name in ("trace", "script") and not hasattr(torch.jit, name):
        pytest.skip("this PyTorch has no TorchScript")
    torch.compiler.reset()
    model = pools()
    model[0].output_size = (6, 5)  # TorchScript takes no None
    with kgen.enabled():
        program = PROGRAMS[name](copy.deepcopy(model), x)
        launched.clear()
        assert_same_training(program, model, x)
    assert "forward_train" in passes(launched) or name in ("decomposed", "aot_eager")
    launched.clear()
    assert_same_training(program, model, x)
    assert not launched


def test_a_converted_model_compiles_once_for_all_sizes(strict, x, launched):
    torch.compiler.reset()
    model, reference = pair(pools(), strict)
    model = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_training(model, reference, x)
    assert len(launched) == 6
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_training(model, reference, torch.randn(3, 4, 11, 9, device=strict))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Avg", "Max"])
@pytest.mark.parametrize("size", [1, 2])
def test_channels_last_input_is_read_in_place(strict, monkeypatch, kind, rank, size):
    x = torch.randn(2, *[3] * rank, 8, device=strict).movedim(-1, 1)
    monkeypatch.setattr(layouts, "with_strides", None)
    assert_close(
        *(
            layer(each)
            for layer, each in zip(
                pair(getattr(nn, f"Adaptive{kind}Pool{rank}d")(size), strict), (x, exact(x)), strict=True
            )
        )
    )


def test_a_mean_that_would_need_a_copy_is_pytorchs_unless_strict(device, x, launched, monkeypatch):
    model, reference = pair(nn.AdaptiveAvgPool2d(1), device)
    assert_same_training(model, reference, x[:, :, 1:])
    assert not launched and "not dense" in kgen.explain(model, x[:, :, 1:])
    monkeypatch.setenv("KGEN_STRICT", "1")
    assert_same_training(model, reference, x[:, :, 1:])
    assert passes(launched) == ["forward", "grad_input"]


@pytest.mark.parametrize("size", [(3,), (3, 3, 3), None, -1, 2.0, (True, 2.5)])
@pytest.mark.parametrize("op", ["adaptive_avg_pool2d", "adaptive_max_pool2d"])
def test_a_bad_output_size_raises_pytorchs_error(strict, x, op, size):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as expected:
        getattr(F, op)(x, size)
    with pytest.raises(expected.type) as raised:
        getattr(functional, op)(x, size)
    assert str(raised.value) == str(expected.value)


@each_pool
def test_explain_lists_both_passes_under_the_modules_name(strict, x, index):
    rows = kgen.explain(kgen.convert(nn.Sequential(pools()[index])), x.requires_grad_(), backward=True).rows
    assert [(row.name, row.config.strategy.startswith("adaptive")) for row in rows] == [("0", True)] * 2


def test_output_sizes_share_their_kernels():
    """As where a model pools to the size of another tensor, or `interpolate` averages areas."""

    def sources(size):
        problem = Problem(make_layer("adaptive_avg_pool2d", {"output_size": size}))
        return {plan(problem, config, H100, Call((1, 1, 9, 9))).source for config in configs}

    configs = default_configs(Problem(make_layer("adaptive_avg_pool2d", {"output_size": 7})), H100)
    assert sources(7) == sources((20, 31)) == sources((None, 2))
