"""2D convolutions through the eager interfaces."""

import pytest
import torch
from torch import nn

import kgen
from kgen.generator import PYTORCH
from kgen.nn import layouts
from kgen.nn.inspection import layer_calls
from kgen.problems.files import Entry, parse_entry, problem_json
from kgen.selection import choice
from tests.nn.layers import assert_close, assert_same_training, exact, pair, passes, results

LAST = torch.channels_last


def conv(**changes):
    return nn.Conv2d(4, 6, (3, 2), **{"stride": (1, 2), "padding": (1, 2), "dilation": (2, 1), **changes})


def transposed():
    return nn.ConvTranspose2d(4, 6, (2, 3), stride=(2, 3), padding=(0, 1), output_padding=(1, 2), groups=2)


@pytest.fixture
def image(device):
    return torch.randn(2, 4, 7, 9, device=device)


@pytest.fixture
def no_copies(monkeypatch):
    def with_strides(tensor, strides):
        assert layouts.same_order(tensor.shape, tensor.stride(), strides)
        return tensor

    monkeypatch.setattr(layouts, "with_strides", with_strides)


@pytest.mark.parametrize(("last_input", "last_weight"), [(False, False), (True, True), (True, False), (False, True)])
def test_each_mix_of_layouts_runs_in_place_and_as_its_layer_file_says(
    strict, image, launched, no_copies, last_input, last_weight
):
    layer, reference = pair(conv().to(memory_format=LAST) if last_weight else conv(), strict)
    x = (image.contiguous(memory_format=LAST) if last_input else image).requires_grad_()
    y = layer(x)
    dy = torch.randn_like(y)
    expected = reference(exact_x := exact(x))
    assert_close(y, expected)
    assert_close(
        torch.autograd.grad(y, [x, *layer.parameters()], dy),
        torch.autograd.grad(expected, [exact_x, *reference.parameters()], exact(dy)),
    )
    entries = [Entry(step.problem, step.shape) for step in launched]
    assert entries == entries[0].training_passes()
    assert [parse_entry(problem_json(each.problem, each.shape)) for each in entries] == entries


@pytest.mark.parametrize(("make", "dtype"), [(conv, torch.bfloat16), (transposed, torch.float16)])
def test_half_precision_and_a_dy_in_another_layout(strict, image, make, dtype):
    layer, reference = pair(make().to(dtype, memory_format=LAST), strict)
    assert_same_training(layer, reference, image.to(dtype, memory_format=LAST), 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_kernel_pads_in_inference(strict, image, launched, mode):
    layer, reference = pair(conv(padding_mode=mode), strict)
    with torch.no_grad():
        assert_close(layer(image), reference(exact(image)))
    assert [step.problem.layer.padding_mode for step in launched] == [mode]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_uneven_same_padding(strict, image):
    layer, reference = pair(conv(stride=1, padding="same"), strict)
    with torch.no_grad():
        assert_close(layer(image), reference(exact(image)))


def test_output_size_and_unbatched_input(strict, image):
    layer, reference = pair(transposed(), strict)
    assert_close(layer(image[0], output_size=[15, 27]), reference(exact(image[0]), output_size=[15, 27]))


VIEWS = {
    "channels": (lambda t: t[:, 1:5], True),
    "rows": (lambda t: t[:, :4, 2:9], True),
    "channels_last channels": (lambda t: t.contiguous(memory_format=LAST)[:, 1:5], True),
    "channels_last rows": (lambda t: t.contiguous(memory_format=LAST)[:, :4, 2:9], True),
    "columns": (lambda t: t[:, :4, :, 1:10], False),
    "channels_last columns": (lambda t: t.contiguous(memory_format=LAST)[:, :4, :, 1:10], False),
    "transposed": (lambda t: t[:, :4].mT, False),
    "expanded": (lambda t: t[:1, :4].expand(3, -1, -1, -1), False),
}


@pytest.mark.parametrize("view", VIEWS)
def test_strided_input(strict, launched, view):
    make, is_read_in_place = VIEWS[view]
    assert_same_training(*pair(conv(), strict), make(torch.randn(2, 6, 10, 11, device=strict)))
    assert (launched[0].call.x_strides is not None) == is_read_in_place


def test_strided_weights(strict, image):
    big = torch.randn(12, 4, 3, 2, device=strict)
    layer, reference = pair(conv(), strict)
    last = big.contiguous(memory_format=LAST)
    for w in (big[::2], last[::2], big[:1].expand(6, -1, -1, -1), big[:6].mT.contiguous().mT):
        layer.weight, reference.weight = nn.Parameter(w), nn.Parameter(exact(w))
        assert_same_training(layer, reference, image)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_converted_layer_in_another_backends_graph(strict, image, launched, dynamic):
    layer, reference = pair(conv().to(memory_format=LAST), strict)
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_same_training(compiled, reference, image)
    assert passes(launched) == ["forward", "grad_input", "grad_weight"]
    assert [each.stride() for each in results(compiled, image)] == [each.stride() for each in results(layer, image)]


def test_a_plane_past_the_limit_is_pytorchs():
    x = torch.empty(1, 4, 2**14, 2**14, device="meta")
    assert len(layer_calls(conv().to("meta"), x[..., :9])) == 1
    assert layer_calls(conv().to("meta"), x) == []


def test_pytorch_runs_where_it_is_expected_to_be_faster(device, image, launched, monkeypatch):
    monkeypatch.setattr(choice, "pytorch_us", lambda problem, *_: 1e9 if problem.pass_ == "grad_input" else 1e-3)
    monkeypatch.setattr(choice, "SHORT_PASS_SLACK_US", 0)
    layer, reference = pair(conv(), device)
    for _ in range(2):
        assert_same_training(layer, reference, image)
    assert passes(launched) == ["grad_input"] * 2
    (row,) = kgen.explain(layer, image).rows
    assert (row.config, row.advice) == (PYTORCH, "run kgen.tune at this size") and "expected to be" in row.why
    assert "__global__" in kgen.source(layer, image)


def test_a_dry_run_on_meta_tensors_follows_the_layouts_of_a_gpu():
    model = nn.Sequential(conv(), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 4, 3)).to("meta", memory_format=LAST)
    calls = layer_calls(model, torch.empty(2, 4, 9, 9, device="meta"), backward=True)
    assert [(each.name, each.problem.pass_, each.problem.layout) for each in calls] == [
        ("0", "forward", "contiguous"),
        *(("3", pass_, "channels_last") for pass_ in ("forward", "grad_input", "grad_weight")),
        ("0", "grad_weight", "contiguous"),
    ]
