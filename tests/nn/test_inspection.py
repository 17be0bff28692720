import copy
import functools
import random
import shutil
import types
from collections import Counter, OrderedDict
from unittest.mock import Mock

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import kgen
from kgen.cache import Winner
from kgen.generator import H100, PYTORCH, TARGETS
from kgen.nn.inspection import layer_calls
from kgen.nn.profiled import gpu_us_by_op
from kgen.runtime import compile_cubin
from kgen.tuner.jobs import Job, Outcome, Result
from kgen.tuner.model import Results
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


class Calibrated(nn.Module):
    """Changes every kind of state in its first call."""

    def __init__(self):
        super().__init__()
        self.conv, self.lazy = conv(), nn.LazyConv1d(4, 3, padding=1)
        self.ready, self.seen, self.noise = False, {"lengths": []}, torch.Generator().manual_seed(1)
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("table", torch.ones(2))

    def forward(self, x, cache):
        if not self.ready:
            self.scale.copy_(x.std())
            self.conv.weight.data.mul_(3)
            self.conv.bias.data = self.conv.bias.data + 1
            self.table, self.ready = torch.arange(x.shape[2]).to(x), True
        self.seen["lengths"].append(x.shape[2])
        cache.steps += 1
        x = x.mul_(cache.steps * len(self.seen["lengths"])) + torch.rand((), generator=self.noise)
        return self.lazy(self.conv(x / self.scale) + self.table)


LOOKS = {
    "explain": kgen.explain,
    "backward": functools.partial(kgen.explain, backward=True),
    "tune": layer_calls,
    "closure": lambda model, *inputs: kgen.explain(lambda *inputs: model(*inputs), *inputs),
}


@pytest.mark.parametrize("look", LOOKS)
def test_a_model_behaves_as_if_it_had_not_been_looked_at(device, x, look):
    def step(look):
        torch.manual_seed(0)
        model, inputs = kgen.convert(Calibrated().to(device)), (x.clone(), types.SimpleNamespace(steps=0))
        look(model, *inputs)
        assert type(model.lazy) is nn.LazyConv1d and all(each.grad is None for each in model.conv.parameters())
        return model(*inputs), model.state_dict()

    torch.testing.assert_close(step(LOOKS[look]), step(lambda *_: None), rtol=0, atol=0)


def test_a_model_that_raises_is_restored_too(device, x):
    model = Calibrated().to(device)
    with pytest.raises(AttributeError, match="steps"):
        kgen.explain(model, x, None)
    assert (model.ready, model.scale.item(), model.seen) == (False, 1, {"lengths": []})


@pytest.mark.parametrize("reentrant", [False, True])
def test_explain_agrees_with_a_profile_of_the_step(device, x, reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant).sin()

    model = nn.Sequential(conv(), Checkpointed(conv(), conv(), nn.MaxPool1d(3, 2, 1))).to(device)
    with kgen.enabled():
        with torch.profiler.profile() as profile:
            model(x).sum().backward()
        gradient = model[0].weight.grad.clone()
        rows = kgen.explain(model, x, backward=True).rows
    ran = Counter(event.name for event in profile.events() if event.name.startswith("kgen::"))
    assert Counter(f"kgen::{row.what}" for row in rows for _ in range(row.count)) == ran
    assert [row.name for row in rows if "grad_weight" in row.what] == ["1.1", "1.0", "0"]
    assert torch.equal(model[0].weight.grad, gradient)


def test_explain_lists_what_kgen_has_no_kernels_for(device, x):
    layers = {
        "a\x1b[2J": nn.LPPool1d(2, 2),
        "b": nn.Unflatten(2, (1, 3, 3)),
        "c": nn.Conv3d(4, 2, 1, padding=(1, 0, 0)),
        "d": nn.FractionalMaxPool3d(1, output_size=1),
    }
    with kgen.enabled():
        text = kgen.explain(nn.Sequential(OrderedDict(layers)).to(device), x, backward=True)
    assert [(row.name[0], row.what.partition("(")[0], row.config == PYTORCH) for row in text.rows] == [
        ("a", "AvgPool1d", False),
        *((name, kind, True) for name, kind in (("c", "Conv3d"), ("d", "FractionalMaxPool3d"))),
        *((name, kind, True) for name, kind in (("d", "FractionalMaxPool3d"), ("c", "Conv3d"))),
    ]
    assert "\x1b" not in text and max(map(len, text.splitlines())) <= shutil.get_terminal_size((120, 24)).columns


def test_explain_inside_a_profile_says_what_it_leaves_out(device, x):
    with torch.profiler.profile():
        text = kgen.explain(conv(kgen.nn, device=device), x)
    assert "Another profiler is running" in text and text.endswith("1 of 1 on generated kernels")


@pytest.mark.gpu
def test_explain_times_each_layer_on_a_gpu(device, x):
    model = kgen.convert(nn.Sequential(conv(), nn.Tanh(), nn.AdaptiveMaxPool1d(2))).to(device)
    rows = kgen.explain(model, x, backward=True).rows
    assert all(row.time_us > 0 for row in rows) and 0 < sum(row.share for row in rows) < 1


def test_time_in_which_two_kernels_overlap_counts_once():
    def work(op, start_us, end_us, stream=7, kind=torch.autograd.DeviceType.CUDA, annotation=False):
        facts = {"linked_correlation_id": op, "start_ns": start_us * 1000, "end_ns": end_us * 1000, "device_type": kind}
        facts |= {"device_index": 0, "device_resource_id": stream, "is_user_annotation": annotation}
        return Mock(**{f"{name}.return_value": value for name, value in facts.items()})

    waits, on_host = work(2, 12, 130), work(1, 0, 5, kind=torch.autograd.DeviceType.CPU)
    events = [waits, work(1, 10, 110), work(2, 140, 145), work(3, 20, 50, stream=8), on_host]
    assert gpu_us_by_op([*events, work(4, 10, 145, annotation=True)]) == {1: 100, 2: 25, 3: 30}


def test_a_compiled_model_is_seen_as_it_runs(strict, x):
    torch.compiler.reset()
    model = torch.compile(kgen.convert(network().to(strict)), backend="aot_eager", fullgraph=True)
    assert kgen.explain(model, x, backward=True).endswith("9 of 9 on generated kernels")
    assert len(layer_calls(model, x)) == 4


def test_only_the_gradients_that_training_computes_are_tuned(device, x):
    model = nn.Sequential(conv().requires_grad_(False), nn.AvgPool1d(3, 2, 1), conv())
    for where in ("meta", device):
        entries = layer_calls(copy.deepcopy(model).to(where), x.to(where), backward=True)
        found = [(entry.name, entry.problem.pass_) for entry in entries]
        assert found == [("0", "forward"), ("1", "forward"), ("2", "forward"), ("2", "grad_weight")]


def test_a_padding_layer_is_tuned_as_it_runs_once_converted(device, x):
    layer = conv(padding_mode="reflect").to(device)
    assert layer_calls(layer, x)[0].problem.layer.padding_mode == "reflect"
    with kgen.enabled():
        assert layer_calls(layer, x)[0].shape == (2, 4, 21)


def test_tunes_result_prints_as_a_table():
    assert str(kgen.tune(nn.ReLU(), torch.zeros(1))).startswith("Nothing to tune")
    (entry,) = layer_calls(nn.Sequential(nn.Conv1d(96, 96, 7, dilation=9)), torch.zeros(1, 96, 100))
    winner = Winner(entry.problem, H100.name, entry.shape, PYTORCH, 12.5, 12.5)
    text = str(Results([Result(Job(entry, H100), Outcome.TUNED, winner)]))
    assert all(part in text for part in ("Conv1d(96, 96, 7, dilation=9)", "1x96x100", "PyTorch is faster", "12.5"))
