"""kgen.enable() and kgen.enabled(): what they reach, and what they leave alone."""

import copy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import kgen
from kgen.nn import aten
from tests.nn.layers import assert_close, assert_same_training, conv, exact, network, passes

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def with_reference(model, device):
    reference = copy.deepcopy(model).double()
    return model.to(device), reference


def test_enable_lasts_until_disable(strict, x, launched):
    model, reference = with_reference(network(), strict)
    kgen.enable(), kgen.enable()
    assert_same_training(model, reference, x)
    assert len(launched) == 10
    kgen.disable()
    assert_same_training(model, reference, x)
    assert len(launched) == 10


def test_blocks_nest_decorate_and_end_on_an_error(strict, x, launched):
    layer = conv().to(strict)
    decorated = kgen.enabled()(lambda depth: decorated(depth - 1) + layer(x) if depth else layer(x))
    decorated(2)
    with pytest.raises(RuntimeError, match="channels"), kgen.enabled():
        layer(x[:, :3])
    layer(x)
    assert len(launched) == 3
    kgen.enable()
    decorated(0), layer(x)
    assert len(launched) == 5


def test_a_blocks_gradients_run_on_kgen_after_it_has_ended(strict, x, launched):
    layer = conv().to(strict)
    with kgen.enabled():
        inside = layer(x).relu_()
    (inside + layer(x)).sum().backward()
    assert passes(launched) == ["forward", "grad_weight"]


def test_a_result_may_be_dropped_before_its_block_ends(strict, x, launched):
    with kgen.enabled():
        F.max_pool1d(x.requires_grad_(), 3, 2, 1)
    assert passes(launched) == ["forward_train"]


def test_every_thread_is_covered(strict, x, launched):
    model, reference = with_reference(network(), strict)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(threading.get_ident).result()  # the thread is older than the block
        with kgen.enabled():
            pool.submit(assert_same_training, model, reference, x).result()
    assert len(launched) == 10


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_recompute_on_kernels(device, x, launched, reentrant):
    model, reference = with_reference(network(), device)
    kgen.enable()
    checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).sin().sum().backward()
    reference(source := exact(x)).sin().sum().backward()
    assert_close([x.grad, model[0].weight.grad], [source.grad, reference[0].weight.grad])
    assert len(launched) == 13 + reentrant  # the other kind stops once it has what the gradients need


def test_offloaded_indices_give_the_same_gradient(device, x, launched, monkeypatch):
    def gradient():
        with kgen.enabled(), torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
            return torch.autograd.grad(F.max_pool1d(x.requires_grad_(), 3, 2, 1).sin().sum(), x)

    expected = torch.autograd.grad(F.max_pool1d(x.requires_grad_(), 3, 2, 1).sin().sum(), x)
    assert_close(gradient(), expected)
    monkeypatch.setenv("KGEN_STRICT", "1")
    assert_close(gradient(), expected)
    assert passes(launched) == ["forward_train", "forward_train", "grad_input"]


def test_a_gradient_follows_indices_that_were_edited(strict, x):
    def gradient():
        y, indices = F.max_pool2d(x, 2, return_indices=True)
        indices.copy_(F.max_pool2d(-x, 2, return_indices=True)[1])
        return torch.ops.aten.max_pool2d_with_indices_backward(y.detach(), x.detach(), 2, 2, 0, 1, False, indices)

    x.requires_grad_()
    assert_close(kgen.enabled()(gradient)(), gradient())


PROGRAMS = {
    "trace": lambda model, x: torch.jit.trace(model, x),
    "script": lambda model, x: torch.jit.script(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "decomposed": lambda model, x: torch.export.export(model, (x,)).run_decompositions().module(),
    "aot_eager": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_run_on_kernels_and_do_not_need_them(strict, x, launched, name):
    if name in ("trace", "script") and not hasattr(torch.jit, name):
        pytest.skip("this PyTorch has no TorchScript")
    torch.compiler.reset()
    model, reference = with_reference(network(), strict)
    with kgen.enabled():
        program = PROGRAMS[name](model, x)
        launched.clear()
        assert_same_training(program, reference, x)
    assert passes(launched).count("grad_weight") == 2
    assert sum(call.problem.pass_.startswith("forward") for call in launched) == 4
    launched.clear()
    assert_same_training(program, reference, x)
    assert not launched


FIRST_TRACED_CALL = """
import sys, torch, kgen
x = torch.ones(2, 4, 19, device=sys.argv[1])
program = torch.jit.trace(torch.nn.Conv1d(4, 4, 3, padding=1).to(x.device), x)
kgen.enable()
with getattr(torch, sys.argv[2])(), torch.autograd.profiler.profile() as profile:
    program(x)
assert sum(event.name.startswith("kgen::") for event in profile.function_events) == 1
"""


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_the_first_traced_call_of_a_process_runs_on_kernels(strict, mode):
    subprocess.run([sys.executable, "-c", FIRST_TRACED_CALL, strict, mode], check=True)


def test_inductors_convolutions_run_on_kernels(strict, x, launched):
    torch.compiler.reset()
    layer, reference = with_reference(conv(bias=False), strict)  # with nothing to fuse, Inductor is quick
    kgen.enable()
    assert_same_training(torch.compile(layer, fullgraph=True), reference, x)
    assert passes(launched) == ["forward", "grad_input", "grad_weight"]


def test_dynamo_compiles_nothing_of_the_dispatchers_kernels(strict, x, launched):
    graphs, layer = [], conv().to(strict)

    @torch.compiler.disable(recursive=False)
    def eager(x):
        return torch.max_pool1d(torch.conv1d(x, layer.weight, layer.bias, 1, 1), 3, 2, 1)

    torch.compiler.reset()
    with kgen.enabled():
        torch.compile(lambda x: eager(x).sin(), backend=lambda graph, _: graphs.append(graph) or graph)(x[::1, :, ::2])
    assert (len(graphs), len(launched)) == (1, 2)


def test_a_max_pool_compiles_in_inference_mode(strict, x):
    torch.compiler.reset()
    with kgen.enabled(), torch.inference_mode():
        got = torch.compile(nn.MaxPool2d(2), backend="aot_eager", fullgraph=True, dynamic=True)(x)
    assert torch.equal(got, F.max_pool2d(x, 2))


def test_other_convolutions_are_pytorchs(strict, x, launched):
    layer, reference = with_reference(nn.Conv3d(4, 4, (1, 1, 3)), strict)
    kgen.enable()
    assert_same_training(layer, reference, x[:, :, None, None])
    assert not launched


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_max_pool_that_is_passed_on_is_pytorchs(device, launched, mode, rank):
    x = torch.randn(2, 3, *[7] * rank, device=device, dtype=torch.float64, requires_grad=True)
    with kgen.enabled(), mode():
        got = getattr(F, f"max_pool{rank}d")(x, 3, 2, 1, ceil_mode=True)
        expected, _ = getattr(F, f"max_pool{rank}d_with_indices")(x, 3, 2, 1, ceil_mode=True)
    assert torch.equal(got, expected) and type(got.grad_fn) is type(expected.grad_fn) and not launched


def test_a_weight_that_follows_the_length_stops_compiling(device, launched):
    kgen.enable()
    for length in range(512, 518):
        signal = torch.randn(1, 1, length, device=device)
        assert_close(F.conv1d(signal, signal), signal.square().sum(2, keepdim=True), 1e-4)
    assert len(launched) == 3


def test_the_profiler_shows_one_range_for_each_pass(strict, x):
    model = network().to(strict)
    with kgen.enabled(), torch.profiler.profile() as profile:
        model(x).sum().backward()
    names = [event.name for event in profile.events() if event.name.startswith("kgen::")]
    assert len(names) == 9
    assert "kgen::MaxPool1d(3, stride=2, padding=1), float32, grad_input" in names


def test_uninstalling_gives_pytorch_its_kernels_back(device, x, launched):
    layer = conv(device=device)
    kgen.enable()
    aten.uninstall()
    layer(x)
    assert not launched
    kgen.enable()
    layer(x)
    assert len(launched) == 1


@pytest.mark.parametrize("pool", [nn.MaxPool1d(2), nn.AdaptiveAvgPool1d(2)], ids=str)
def test_a_pool_compiled_after_uninstalling_has_its_gradient(device, x, pool):
    def gradient(function):
        torch.compiler.reset()
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(function(leaf).square().sum(), leaf)[0]

    def compiled(x):
        return torch.compile(lambda x: pool(x) * 1, backend="aot_eager")(x)

    with kgen.enabled():
        gradient(compiled)
    aten.uninstall()
    torch.testing.assert_close(gradient(compiled), gradient(pool))
