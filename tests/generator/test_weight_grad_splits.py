"""How a weight gradient starts beside the input gradient, and how its splits end."""

from dataclasses import replace

import pytest
import torch

import kgen
from kgen.check.checker import Checker, check, default_backend
from kgen.check.operands import Operands
from kgen.generator import plan
from kgen.problems import Call
from tests.generator.test_weight_grad import FILLS, gradient, short, sliding, tensor


@pytest.mark.parametrize("config", [tensor(16), sliding(3), short(32, 16)], ids=lambda config: config.strategy)
@pytest.mark.parametrize("shape", [(1, 6, 20), (8, 6, 900)], ids=["one split", "several"])
def test_an_early_start_writes_only_after_its_wait(config, shape):
    """The emulator refuses an earlier write. Even an exact config takes the flag at run time, in one binary."""
    problem, backend, early = gradient(6, 11, 3), default_backend(), Call(shape, starts_early=1)
    for each in (config, replace(config, exact=True)):
        planned = plan(problem, each, backend.plan_target, early)
        assert planned.source == plan(problem, each, backend.plan_target, Call(shape)).source
        Checker(Operands(problem, shape, backend.device), keep=False).check(backend.bind(planned), FILLS)


@pytest.mark.gpu
def test_gradients_that_run_beside_each_other_keep_their_bits():
    """In a CUDA graph the launches follow closely. Each dy comes from the input gradient just before."""
    torch.manual_seed(0)
    layers = [
        kgen.nn.Conv1d(96, 96, taps, padding="same", groups=groups) for taps, groups in ((3, 1), (31, 96), (5, 96))
    ]
    model = torch.nn.Sequential(*layers * 4).cuda()
    x = torch.randn(8, 96, 501, device="cuda", requires_grad=True)

    def gradients():
        return torch.autograd.grad(model(x).sum(), [x, *model.parameters()])

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradients()
    with torch.cuda.graph(graph, stream=stream):
        replayed = gradients()
    for _ in range(20):
        x.detach().normal_()
        graph.replay()
        torch.cuda.synchronize()
        torch.testing.assert_close(replayed, gradients(), rtol=0, atol=0)


def test_partial_sums_are_dropped_only_once_they_are_read():
    """That happens where x spans more than L2 holds, as this slice does. The emulator poisons what is dropped."""
    problem, config, shape, backend = gradient(6, 11, 3), tensor(16), (2, 6, 3000), default_backend()
    operands = Operands(problem, shape, backend.device)
    operands.fill("integers")
    x, dy, dw, dbias = operands.arguments
    spread = x.new_empty_strided(shape, (2**24, 3000, 1)).copy_(x)
    planned = plan(problem, config, backend.plan_target, Call(shape, spread.stride()))
    assert planned.schedule.sizes.splits > 1
    backend.bind(planned)(spread, dy, dw, dbias)
    expected = torch.nn.grad.conv1d_weight(x.double(), dw.shape, dy.double())
    assert dw.equal(expected.float()) and dbias.equal(dy.sum((0, 2)))


@pytest.mark.parametrize("channels", [3, 8, 13])
def test_fillers_among_the_partial_sums_reach_no_weight(channels):
    problem = gradient(14, 2 * channels, 5, "bfloat16", groups=2)
    check(problem, tensor(8 if channels <= 8 else 16), (8, 14, 900), fills=FILLS)
