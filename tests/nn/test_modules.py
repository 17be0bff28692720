import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kgen
from kgen.nn import functional, plans
from kgen.nn.conv_plan import conv_plan
from kgen.nn.passes import StrictError
from kgen.problems.pytorch import tf32_allowed
from tests.nn.layers import assert_close, assert_same_training, conv, exact, network, pair, passes, transposed


@pytest.mark.parametrize("name", [name for name in kgen.nn.__all__ if name != "functional"])
def test_a_module_stands_in_for_pytorchs(name):
    ours, theirs = getattr(kgen.nn, name), getattr(nn, name)
    assert issubclass(ours, theirs)
    assert inspect.signature(ours) == inspect.signature(theirs)
    args = (2, 2, 2) if "Conv" in name else (2,)
    layer, reference = ours(*args), theirs(*args)
    assert repr(layer) == repr(reference)
    assert vars(layer).keys() == vars(reference).keys()
    reference.load_state_dict(layer.state_dict())
    x = torch.randn(2, 2, *[4] * int(name[-2]))
    assert torch.equal(layer(x), reference(x))
    if hasattr(torch.jit, "script"):
        assert torch.equal(torch.jit.script(layer)(x), reference(x))


def test_imports_are_lazy_and_construction_does_not_start_cuda():
    program = """
import sys, kgen, kgen.selection.choice
assert "torch" not in sys.modules
kgen.convert(kgen.nn.Conv1d(2, 2, 3))
assert not {"optuna", "torch._dynamo", "sqlite_utils", "kgen.runtime.gpu"} & set(sys.modules)
assert not sys.modules["torch"].cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_every_pass_runs_a_kernel(strict, x, launched):
    assert_same_training(*pair(network(), strict), x)
    assert sorted(passes(launched)) == ["forward"] * 3 + ["forward_train"] + ["grad_input"] * 4 + ["grad_weight"] * 2


def test_cpu_tensors_run_pytorch(launched, monkeypatch):
    monkeypatch.setenv("KGEN_STRICT", "1")
    assert_same_training(*pair(network(), "cpu"), torch.randn(2, 4, 19))
    assert not launched


def test_disable_is_read_at_each_call(strict, x, launched, monkeypatch):
    layer = conv(kgen.nn, device=strict)
    for value, launches in (("0", 1), ("1", 1), ("", 2)):
        monkeypatch.setenv("KGEN_DISABLE", value)
        layer(x)
        assert len(launched) == launches


def test_float64_and_empty_inputs_run_pytorch(strict, x, launched):
    model, reference = pair(network(), strict)
    assert_same_training(model, reference, x[:0])
    assert_same_training(model.double(), reference, x.double())
    assert not launched


def test_a_complex_convolution_is_pytorchs_sum_of_real_ones(strict, x):
    layer = conv(kgen.nn, device=strict, dtype=torch.complex64)
    expected = F.conv1d(x * (1 + 2j), layer.weight, layer.bias, padding=1)
    torch.testing.assert_close(layer(x * (1 + 2j)), expected, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_uneven_same_padding(strict, x, mode):
    assert_same_training(*pair(nn.Conv1d(4, 2, 4, padding="same", padding_mode=mode), strict), x)


def test_output_size_and_unbatched_input(strict, x):
    layer, reference = pair(transposed(), strict)
    assert_close(layer(x[0], output_size=[40]), reference(exact(x[0]), output_size=[40]))
    with pytest.raises(ValueError, match="valid sizes"):
        layer(x, output_size=[41])
    assert_same_training(*pair(network(), strict), x[0])


VIEWS = {
    "slice": (lambda t: t[:, 1:5, 2:21], True),
    "channels_last": (lambda t: t[:, :4, :19].mT.contiguous().mT, True),
    "channels_last slice": (lambda t: t.mT.contiguous().mT[:, 1:5, 2:21], True),
    "every other": (lambda t: t[:, :4, ::2], False),
    "expanded": (lambda t: t[:1, :4].expand(3, -1, -1), False),
    "time first": (lambda t: t[:, :4].permute(2, 0, 1).contiguous().permute(1, 2, 0), False),
}


@pytest.mark.parametrize("view", VIEWS)
def test_strided_input(strict, launched, view):
    make, read_in_place = VIEWS[view]
    x = make(torch.randn(2, 6, 24, device=strict))
    layer, reference = pair(conv(), strict)
    assert_same_training(layer, reference, x)
    assert (conv_plan("conv1d", (1, 1, 1, 1, "zeros"), x, layer.weight, True).x_copy is None) == read_in_place
    assert_same_training(*pair(nn.MaxPool1d(3, 2, 1), strict), x)


def test_strided_parameters(strict, x):
    big, bias = torch.randn(8, 4, 3, device=strict), torch.randn(8, device=strict)[::2]
    for w in (big[:1].expand(4, -1, -1), big[::2], big[:4].transpose(0, 1), torch._neg_view(big[:4])):
        w = w.detach().requires_grad_()
        inputs = [x.requires_grad_(), w]
        references = [exact(tensor) for tensor in inputs]
        y, expected = functional.conv1d(*inputs, bias, padding=1), F.conv1d(*references, exact(bias), padding=1)
        assert_close(y, expected)
        assert_close(torch.autograd.grad(y.sum(), inputs), torch.autograd.grad(expected.sum(), references))


def test_attributes_and_weights_are_read_at_each_call(strict, x):
    layer, reference = pair(conv(), strict)
    edits = [
        lambda m: None,
        lambda m: m.weight.data.mul_(2),
        lambda m: setattr(m, "weight", nn.Parameter(m.weight.flip(0))),
        lambda m: setattr(m, "stride", [2]),
        lambda m: m.stride.__setitem__(0, 1),
        lambda m: setattr(m, "bias", None),
    ]
    for edit in edits:
        edit(layer), edit(reference)
        assert_close(layer(x), reference(exact(x)))


def test_arguments_in_any_form_that_pytorch_takes(strict, x):
    expected = F.avg_pool1d(x, 3, 2, 1)
    for kernel in (3, [3], torch.Size([3]), numpy.int64(3), torch.tensor(3)):
        assert_close(functional.avg_pool1d(x, kernel, 2, 1), expected)


BAD_CALLS = {
    "float kernel": lambda f, x, w: f.avg_pool1d(x, 3.0, 2, 1),
    "true for one": lambda f, x, w: f.avg_pool1d(x, 3, 2, True),
    "zero for false": lambda f, x, w: f.avg_pool1d(x, 3, 2, 1, 0),
    "window too wide": lambda f, x, w: f.max_pool1d(x, 20),
    "padding too wide": lambda f, x, w: f.max_pool1d(x, 3, 1, 2),
    "zero divisor": lambda f, x, w: f.avg_pool2d(x, 2, divisor_override=0),
    "too few axes": lambda f, x, w: f.max_pool3d(x, 1),
    "no tensor": lambda f, x, w: f.avg_pool1d([1.0], 1),
    "channels": lambda f, x, w: f.conv1d(x[:, :3], w),
    "groups": lambda f, x, w: f.conv1d(x, w, groups=3),
    "weight dtype": lambda f, x, w: f.conv1d(x, w.half()),
    "weight axes": lambda f, x, w: f.conv1d(x, w[0]),
    "no weight": lambda f, x, w: f.conv1d(x, None),
    "bias size": lambda f, x, w: f.conv1d(x, w, x.new_zeros(3), padding=1),
    "bias dtype": lambda f, x, w: f.conv1d(x, w, x.new_zeros(4).half(), padding=1),
    "padding word": lambda f, x, w: f.conv1d(x, w, padding="reflect"),
    "strided same": lambda f, x, w: f.conv1d(x, w, stride=2, padding="same"),
    "output padding": lambda f, x, w: f.conv_transpose1d(x, w, output_padding=1),
    "all cropped": lambda f, x, w: f.conv_transpose1d(x, w, padding=11),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_calls_raise_what_pytorch_raises(strict, x, name):
    w = torch.randn(4, 4, 3, device=strict)
    functional.avg_pool1d(x, 3, 2, 1)  # an equal but valid key must not let the bad one through
    with pytest.raises((RuntimeError, TypeError, IndexError, ValueError)) as expected:
        BAD_CALLS[name](F, x, w)
    with pytest.raises(expected.type) as got:
        BAD_CALLS[name](functional, x, w)
    assert str(got.value)[:50] == str(expected.value)[:50]


def test_strict_refuses_a_valid_call_that_kernels_cannot_take(strict, x, monkeypatch):
    monkeypatch.setattr("kgen.ops.conv.MAX_CONV_BATCH", 1)
    layer = kgen.nn.Conv1d(4, 5, 2, device=strict)
    with pytest.raises(StrictError, match="batch of 2"):
        layer(x)
    monkeypatch.delenv("KGEN_STRICT")
    assert_close(layer(x), F.conv1d(x, layer.weight, layer.bias))


def test_tf32_follows_both_sets_of_flags(strict, x, launched):
    layer = conv(kgen.nn, device=strict)
    try:
        for allowed in (False, True):
            torch.backends.cudnn.allow_tf32 = allowed
            layer(x)
    finally:
        torch.backends.cudnn.allow_tf32 = True
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    layer(x)
    with tf32_allowed(True):
        y = layer(x)
    y.sum().backward()
    assert [step.problem.tf32 for step in launched] == [False, True, False, True, False]


def test_nvidias_override_turns_tf32_off(strict, x, launched, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    with tf32_allowed(True):
        conv(kgen.nn, device=strict)(x)
    assert [step.problem.tf32 for step in launched] == [False]


def test_autocast(strict, x, launched):
    layer, reference = pair(conv(), strict)
    with torch.autocast(strict, torch.bfloat16):
        y = layer(x)
        assert kgen.nn.AvgPool1d(3, 2, 1)(x).dtype == torch.float32
    y.sum().backward()
    reference(exact(x)).sum().backward()
    assert (y.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert [step.problem.dtype for step in launched] == ["bfloat16", "float32", "bfloat16"]
    assert_close([y, layer.weight.grad], [reference(exact(x)), reference.weight.grad], 0.05)


def test_inference_mode_threads_and_meta_construction(strict, x, launched):
    reference = network().double()
    with torch.device("meta"):
        model = kgen.convert(network())
        assert model(torch.empty(2, 4, 19)).shape == reference(exact(x)).shape
    model.to_empty(device=strict).load_state_dict(reference.state_dict())
    inputs = [x[..., :length].clone() for length in range(8, 20)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(torch.inference_mode()(model), inputs))
    assert_close(outputs, [reference(exact(each)) for each in inputs])
    assert passes(launched) == ["forward"] * 48


def test_1000_lengths_take_four_kernels_and_bounded_memory(strict, launched, monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 50)
    plans.call_plans.clear()
    layer = conv(kgen.nn, device=strict)
    with torch.inference_mode():
        for length in range(1, 1001):  # slices, since a dense input of a new length makes no plan
            layer(torch.zeros(1, 4, 1 + (length if strict == "cpu" else length**2), device=strict)[..., 1:])
    assert len(launched) == 1000
    assert len({step.choice.config for step in launched}) <= 4
    assert len(plans.call_plans) == 50


@pytest.mark.gpu
def test_side_streams_and_graph_capture(strict, x):
    model, reference = pair(network(), strict)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert_same_training(model, reference, x)
    torch.cuda.synchronize()
    x = torch.zeros(2, 4, 33, device=strict)  # a new size, prepared during the capture
    with torch.cuda.graph(graph):
        y = model(x)
        y.sum().backward()
    x.normal_()
    graph.replay()
    expected = reference(exact(x))
    expected.sum().backward()
    assert_close([y, model[0].weight.grad], [expected, reference[0].weight.grad])


def test_forked_data_loader(strict, x):
    layer = kgen.nn.AvgPool1d(3, 2, 1)
    expected = layer(x)
    loader = torch.utils.data.DataLoader(
        list(x.cpu()), batch_size=None, collate_fn=layer, num_workers=1, multiprocessing_context="fork"
    )
    assert_close(torch.stack(list(loader)), expected)


def test_a_window_that_follows_the_length_stops_compiling(device, launched, monkeypatch):
    monkeypatch.setenv("KGEN_SHIPPED", "0")  # a window that has a winner always runs
    for length in [*range(2, 12), 2]:
        x = torch.randn(1, 11, length, device=device)
        assert torch.equal(functional.max_pool1d(x, length), x.amax(2, keepdim=True))
    assert [step.call.shape[2] for step in launched] == [2, 3, 4, 2]
