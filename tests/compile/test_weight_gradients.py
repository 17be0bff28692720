"""What a backward graph fuses into its weight gradients, and the one launch for weight norm."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

from kgen.compile import backend, weight_gradients
from kgen.compile.launch_weights import WeightNormBackward
from tests.compile.support import Rewriting, assert_as_accurate_as_eager, observed_calls, results_of, rewritten


def weight_gradient_fusions(rewriting):
    return [site.fusion for site in rewriting.sites if site.pass_ == "grad_weight"]


def normalised_layers(device):
    layers = nn.Conv1d(4, 6, 3), nn.ConvTranspose1d(6, 5, 4, stride=2, bias=False), nn.Conv1d(5, 1, 1)
    return nn.Sequential(*map(weight_norm, layers)).to(device)


class Recomputed(nn.Module):
    """The backward pass computes the layer's input again."""

    def __init__(self, layer, activation):
        super().__init__()
        self.layer, self.activation = layer, activation

    def forward(self, *inputs):
        return checkpoint(lambda *given: self.layer(self.activation(*given)), *inputs, use_reentrant=False)


def test_autocast_and_weight_norm_leave_no_work_on_the_gradients(device):
    with torch.autocast(device, torch.bfloat16):
        rewriting = rewritten(normalised_layers(device), torch.randn(2, 4, 20, device=device), backward=True)
    fusions = weight_gradient_fusions(rewriting)
    assert [fusion.epilogue.results for fusion in fusions] == [(("x", "float32"),)] * 3
    assert [fusion.bias_dtype for fusion in fusions] == ["float32", None, "float32"]
    targets = [node.target for node in rewriting.graphs[-1].nodes]
    assert targets.count(weight_gradients.kgen_norm_gradients) == 1
    assert not {weight_gradients.NORM_BACKWARD, weight_gradients.CAST} & set(targets)


def test_compiled_gradients_are_right_in_several_launches(device, monkeypatch):
    monkeypatch.setattr(weight_gradients, "MOST_NORMS", 2)
    model, x = normalised_layers(device), torch.randn(2, 4, 20, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_as_accurate_as_eager(torch.compile(model, backend=backend, fullgraph=True), model, x, backward=True)


def test_a_norm_whose_gradient_needs_another_keeps_its_own_launch(device):
    def twice(x, v, inner_gain, outer_gain):
        return F.conv1d(x, torch._weight_norm(torch._weight_norm(v, inner_gain, 0) + 1, outer_gain, 0))

    shapes = (2, 4, 9), (5, 4, 3), (5, 1, 1), (5, 1, 1)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    assert rewritten(twice, *inputs, backward=True).left.count("_weight_norm_interface_backward") == 1


def test_a_norm_along_the_last_axis_is_left_to_pytorch(device):
    model = weight_norm(nn.Conv1d(3, 3, 3), dim=2).to(device)
    assert "_weight_norm_interface_backward" in rewritten(model, torch.randn(2, 3, 9).to(device), backward=True).left


def test_a_recomputed_activation_is_a_prologue(device):
    model = Recomputed(nn.Conv1d(8, 8, 3, padding=1), lambda x, gate: F.leaky_relu(x, 0.1) * gate + 1).to(device)
    x, gate = torch.randn(2, 2, 30, 8, device=device).transpose(2, 3)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert_as_accurate_as_eager(compiled, model, x, gate, backward=True)
    with observed_calls() as calls, torch.autograd.set_multithreading_enabled(False):
        results_of(compiled, model, (x, gate), backward=True)
    (problem,) = [call.problem for call in calls if call.problem.pass_ == "grad_weight"]
    assert problem.channels_last and problem.fusion.full_size_names("p") == ["p0"]


def test_a_prologue_that_would_slow_the_gradient_keeps_its_own_pass(device):
    """Each of the many tiles that read an element would compute it again."""
    model = Recomputed(nn.ConvTranspose1d(64, 64, 16), lambda x: x.abs().pow(1.7).erf().log1p().tanh())
    rewriting = rewritten(model.to(device), torch.randn(2, 64, 4000, device=device), backward=True)
    assert [fusion.prologue for fusion in weight_gradient_fusions(rewriting)] == [None]


class Padded(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.first, self.second, self.mode = nn.Conv1d(4, 6, 3), nn.Conv1d(6, 5, 4), mode

    def forward(self, x):
        return self.second(F.pad(F.elu(self.first(F.pad(x, (2, 0)))), (3, 1), self.mode))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_folds_into_both_halves_of_a_training_step(device, mode, dynamic):
    rewriting = rewritten(Padded(mode).to(device), torch.randn(2, 4, 20, device=device), dynamic=dynamic, backward=True)
    rows = {site.pass_: site.layer.row for site in rewriting.sites if site.layer.out_channels == 5}
    for pass_ in ("forward", "grad_weight"):
        assert (rows[pass_].padding, rows[pass_].padding_mode) == ((3, 1), mode.replace("constant", "zeros"))


def test_a_padded_input_may_be_overwritten_before_the_backward_pass(device):
    model, x = Padded("constant").to(device), torch.randn(2, 4, 20, device=device)
    expected = torch.autograd.grad(model(x).sum(), model.parameters())
    y = torch.compile(model, backend=Rewriting(), fullgraph=True)(x)
    x.zero_()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), model.parameters()), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weight_norm_backward_matches_float64(device, monkeypatch, dtype, has_kernel):
    monkeypatch.setenv("KGEN_STRICT" if has_kernel else "KGEN_DISABLE", "1")
    tensors, expected, kind = [], [], getattr(torch, dtype)
    for shape in (5, 70, 7), (3, 911, 3), (2, 1, 2), (1, 2, 3, 3):
        rows = (shape[0], *[1] * (len(shape) - 1))
        dw, v, g = (torch.randn(size, device=device).to(kind) for size in (shape, shape, rows))
        exact_v, exact_g = (each.double().requires_grad_() for each in (v, g))
        norms = exact_v.flatten(1).norm(dim=1).view(rows)
        expected += torch.autograd.grad(exact_v * exact_g / norms, (exact_v, exact_g), dw.double())
        tensors += [dw, v, g, norms.detach().float()]
    got = WeightNormBackward([tuple(each.shape) for each in expected], dtype, str(dw.device)).run(*tensors)
    torch.testing.assert_close(got, [each.to(kind) for each in expected])
