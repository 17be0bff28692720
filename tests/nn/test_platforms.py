"""Where kgen cannot run, it stays out of the way."""

import subprocess
import sys
from collections import Counter

import pytest
import torch

import kgen
from kgen.nn import plans, settings
from tests.nn.layers import network

ELSEWHERE = """
import sys, torch
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "cuda", "cuda.bindings"]))  # importing them now fails
sys.platform = "darwin"
import kgen
kgen.enable()
model = kgen.convert(torch.nn.Sequential(kgen.nn.Conv1d(2, 2, 3), torch.nn.MaxPool1d(2)))
model(torch.ones(1, 2, 8)).sum().backward()
assert model[0].bias.grad.tolist() == [3, 3]
assert kgen.explain(model, torch.ones(1, 2, 8)).endswith("0 of 2 on generated kernels")
"""


def test_a_system_without_cudas_bindings_or_posixs_modules_runs_pytorch():
    subprocess.run([sys.executable, "-c", ELSEWHERE], check=True)


@pytest.fixture
def old_gpu(device, monkeypatch):
    """The device counts as an unsupported GPU."""
    reason = settings.Settings.fallback_reason
    monkeypatch.setattr(settings, "unsupported", lambda index: "this GPU is unsupported: it is too old")
    monkeypatch.setattr(
        settings.Settings, "fallback_reason", lambda self, _, dtype: reason(self, torch.device("cuda:0"), dtype)
    )
    settings._unsupported.cache_clear()
    yield device
    settings._unsupported.cache_clear()
    plans.call_plans.clear(), plans.layer_plans.clear()


def test_an_unsupported_gpu_makes_pytorchs_own_calls(old_gpu, x):
    def calls(model):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            torch.autograd.grad(model(x.requires_grad_()).sum(), [x, *model.parameters()])
        return Counter(event.name for event in profile.events() if event.name.startswith(("aten::", "kgen")))

    model = network().to(old_gpu)
    assert calls(model) == calls(kgen.convert(model))
    assert all("too old" in row.why for row in kgen.explain(model, x).rows)


def test_an_unsupported_gpus_compiled_graph_has_no_op_of_kgens(old_gpu, x):
    torch.compiler.reset()
    graphs = []
    torch.compile(kgen.convert(network().to(old_gpu)), backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert "conv1d" in graphs[0].code and "kgen" not in graphs[0].code
