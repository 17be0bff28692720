import copy
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kgen
from kgen.generator import PYTORCH, TARGETS
from kgen.nn.inspection import layer_calls
from kgen.runtime import compile_cubin
from tests.nn.layers import conv, network


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.utils.spectral_norm(conv(padding_mode="reflect"))
        self.rest = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, times=1):
        self.calls = self.calls + 1 + 0 * random.random() * numpy.random.random()
        for _ in range(times):
            x = self.rest(self.conv(x))
        return F.max_pool1d(x, 3, 2, 1)


def random_numbers(device):
    return [torch.rand(1).item(), torch.rand(1, device=device).item(), random.random(), numpy.random.random()]


def seed():
    torch.manual_seed(1), random.seed(1), numpy.random.seed(1)


def test_layer_calls_counts_each_pass_and_leaves_no_trace(device, x, launched):
    model = Stateful().to(device)
    loss, state = model(x).sum(), copy.deepcopy(model.state_dict())
    seed()
    expected = random_numbers(device)
    seed()
    entries = layer_calls(model, x, times=3, backward=True)
    assert random_numbers(device) == expected
    assert [(entry.name, entry.problem.pass_, entry.shape, entry.count) for entry in entries] == [
        ("conv", "forward", (2, 4, 21), 3),
        ("", "forward_train", (2, 4, 19), 1),
        ("", "grad_input", (2, 4, 19), 1),
        ("conv", "grad_input", (2, 4, 21), 2),  # the model's own input needs none
        ("conv", "grad_weight", (2, 4, 21), 3),
    ]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (type(model.conv), model.conv.weight_orig.grad, launched) == (nn.Conv1d, None, [])
    assert not model.conv._forward_hooks and len(model.conv._forward_pre_hooks) == 1
    loss.backward()  # nothing that it saved has changed


def test_explain_says_what_ran_and_why(device, x, monkeypatch):
    model = nn.Sequential(kgen.convert(conv()), nn.AvgPool1d(3, 2, 1)).to(device)
    first, second = kgen.explain(model, x).rows
    assert (first.name, first.shape, first.config != PYTORCH) == ("0", (2, 4, 19), True)
    assert first.why.startswith("default")
    assert (second.name, second.config, "kgen.enable()" in second.advice) == ("1", PYTORCH, True)
    with kgen.enabled():
        text = kgen.explain(model, x, backward=True)
    assert text.startswith("0: Conv1d(4, 4, 3, padding=1), float32 on 2x4x19\n")
    assert f"kernel {first.config} (default" in " ".join(text.split())
    assert text.endswith("4 of 4 on generated kernels")
    assert "PyTorch (the input is empty)" in kgen.explain(model, x[:0])
    assert "PyTorch (kgen has no float64 kernels)" in kgen.explain(copy.deepcopy(model).double(), x.double())
    monkeypatch.delenv("KGEN_EMULATE", raising=False)
    assert "PyTorch (the input is a CPU tensor)" in kgen.explain(model.cpu(), x.cpu())
    monkeypatch.setenv("KGEN_DISABLE", "1")
    assert "PyTorch (KGEN_DISABLE is set)" in kgen.explain(model, x.cpu())


def test_source_is_what_runs(strict, x, launched):
    layer = conv(kgen.nn, device=strict)
    layer(x)
    text = kgen.source(layer, x)
    assert str(launched[0].problem) in text and str(launched[0].choice.config) in text
    assert "#include" not in text


def test_source_needs_no_gpu_and_compiles():
    text = kgen.source(nn.MaxPool2d(2), torch.empty(8, 64, 512, 512, device="meta"), "grad_input", gpu="A100")
    assert compile_cubin(text, TARGETS["A100"]).cubin
    with pytest.raises(ValueError, match="calls 4"):
        kgen.source(network(), torch.zeros(2, 4, 19))
    with pytest.raises(ValueError, match="float64"):
        kgen.source(conv().double(), torch.zeros(2, 4, 19).double())
