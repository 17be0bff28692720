"""2D convolutions in compiled graphs: what is folded into them, their layouts, and which stay with PyTorch."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code

from kgen import cache
from kgen.compile import costs
from kgen.compile.layout_plan import kgen_laid_out
from kgen.compile.rewrite import KgenPass, rewrite
from kgen.generator import PYTORCH, default_config
from kgen.ops import label
from kgen.runtime import backend_for
from tests.compile.support import Model, assert_as_accurate_as_eager, observed_calls, results_of, rewritten, steps

LAST = torch.channels_last


@pytest.fixture
def times(device, monkeypatch):
    """Stands in for the cost models: channels-last kernels win, unless `times` has PyTorch's time for the label."""
    pytorchs = {}
    monkeypatch.setattr(costs, "kernel_us", lambda _, *layouts: 100 + 100 * layouts.count("contiguous"))
    monkeypatch.setattr(costs, "pytorch_us", lambda site, *_: pytorchs.get(label(site.layer), 1000))
    return pytorchs


pytestmark = pytest.mark.usefixtures("times")


@pytest.fixture
def x(device):
    return torch.randn(2, 8, 9, 10, device=device)


def batch_norm(channels, **options):
    norm = nn.BatchNorm2d(channels, **options)
    for tensor in (norm.running_mean, norm.running_var, *norm.parameters()):
        tensor.data.uniform_(0.5, 2)
    return norm


def bottleneck(device):
    def block(x, first, norm, second, third, fourth):
        y = F.relu(norm(first(x)))
        return fourth(F.max_pool2d(F.relu(third(F.relu(second(y))) + y), 2))

    layers = nn.Conv2d(8, 6, 3, bias=False), batch_norm(6), nn.Conv2d(6, 6, 3, padding=1, groups=6), nn.Conv2d(6, 6, 1)
    return Model(block, *layers, nn.Conv2d(6, 4, 2)).to(device)


def layouts(calls):
    return [(call.problem.layout[:2], call.problem.output_layout[:2]) for call in calls]


def run_compiled(model, *inputs, backward=False, **options):
    """Checks it, and gives the passes that kernels ran and the names of Inductor's kernels."""
    function = torch.compile(model, backend="kgen", fullgraph=True, **options)
    _, programs = run_and_get_code(results_of, function, model, inputs, backward)
    with observed_calls() as calls:
        got = assert_as_accurate_as_eager(function, model, *inputs, backward=backward)
    assert got[0].stride() == model(*inputs).stride()
    assert not any(call.fallback_reason for call in calls)
    return calls, re.findall(r"^(\w+) = async_compile", "\n".join(programs), re.MULTILINE)


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("activation", [F.relu, F.relu6, F.hardswish, F.silu, F.gelu])
def test_batch_norm_is_one_multiply_add_before_the_activation(device, x, activation, affine):
    model = Model(lambda x, conv, norm: activation(norm(conv(x))), nn.Conv2d(8, 4, 3), batch_norm(4, affine=affine))
    found = rewritten(model.to(device, torch.bfloat16).eval(), x.bfloat16())
    epilogue = found.sites[0].fusion.epilogue
    each_element = [op for index, op in enumerate(steps(epilogue)) if epilogue.axes_of[f"v{index}"] == "ncl"]
    assert not found.left and each_element[:2] == ["mul", "add"] and "sub" not in each_element


def test_a_group_norm_reads_the_narrow_result(device, x):
    model = nn.Sequential(nn.Conv2d(8, 4, 3), nn.GroupNorm(2, 4)).to(device, torch.bfloat16)
    assert not rewritten(model, x.bfloat16()).sites[0].fusion


@pytest.mark.parametrize(("backward", "dynamic"), [(False, False), (False, True), (True, False)])
def test_a_large_group_norm_starts_from_each_channels_statistics(device, backward, dynamic):
    def block(x, weight, first, second):
        return second(F.silu(F.group_norm(first(x), 2) * weight + weight))  # decomposed as on a GPU

    model = Model(block, nn.Conv2d(2, 8, 1), nn.Conv2d(8, 2, 1)).to(device)
    model.layers[0].bias.data.mul_(30)  # so that most of a group's variance lies between its channels
    inputs = torch.randn(3, 2, 40, 30, device=device), nn.Parameter(torch.randn(8, 1, 1, device=device))
    found = rewritten(model, *inputs, backward=backward, dynamic=dynamic)
    (moments,) = found.graphs[0].find_nodes(op="call_function", target=torch.ops.aten.var_mean.correction)
    assert moments.meta["val"][0].shape[1] == 8
    stored = found.graphs[0].find_nodes(op="call_function", target=kgen_laid_out)
    assert backward or [node.meta["val"].shape[1:] for node in stored[:2]] == [(8, 1, 1)] * 2  # the scale and the shift


def test_a_residual_is_added_once_before_a_large_group_norm(device):
    model = Model(lambda x, conv: F.group_norm(conv(x) + x, 2), nn.Conv2d(8, 8, 1)).to(device, torch.bfloat16)
    (site,) = rewritten(model, torch.randn(2, 8, 70, 70, device=device).bfloat16()).sites
    assert site.fusion.epilogue.results == (("v0", "bfloat16"),)


def test_a_squeeze_excite_block_leaves_inductor_nothing(device, x):
    def block(x, depthwise, reduce, expand, project):
        y = F.silu(depthwise(x))
        return project(y * expand(F.silu(reduce(y.mean((2, 3), keepdim=True)))).sigmoid()) + x

    layers = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Conv2d(8, 2, 1), nn.Conv2d(2, 8, 1), nn.Conv2d(8, 8, 1)
    found = rewritten(Model(block, *layers).to(device), x)
    assert not found.left and label(found.sites[1].layer) == "AdaptiveAvgPool2d(1)"
    assert [operand.axes for operand in found.sites[-1].fusion.prologue.operands] == ["nc"]


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
def test_padding_of_both_axes_becomes_the_layers_own(device, x, mode):
    model = Model(lambda x, conv: conv(F.pad(x, (0, 1, 2, 1), mode)), nn.Conv2d(8, 4, 3, stride=2, device=device))
    found = rewritten(model, x)
    assert not found.left and [axis.padding for axis in found.sites[0].layer.axes] == [(2, 1), (0, 1)]


def test_two_padding_modes_do_not_mix(device, x):
    model = Model(lambda x, conv: conv(F.pad(x, (0, 0, 1, 1), "reflect")), nn.Conv2d(8, 4, 3, padding=(0, 1)))
    assert rewritten(model.to(device), x).sites[0].layer.padding_mode == "zeros"


def test_a_crop_of_both_axes_is_less_padding(device, x):
    model = Model(lambda x, conv: conv(x)[:, :, :-2, 1:].relu(), nn.Conv2d(8, 4, 3, padding=2, device=device))
    found = rewritten(model, x)
    assert not found.left and [axis.padding for axis in found.sites[0].layer.axes] == [(2, 0), (1, 2)]


def test_a_contiguous_model_runs_channels_last_inside_and_copies_nothing(device, x):
    calls, kernels = run_compiled(bottleneck(device).eval(), x)
    assert layouts(calls) == [("co", "ch"), *[("ch", "ch")] * 3, ("ch", "co")] and not kernels
    assert calls[0].problem.weight_layout == "contiguous"


@pytest.mark.parametrize("disabled", [False, True])
def test_a_norms_vectors_are_passed_without_views(device, x, monkeypatch, disabled):
    model = nn.Sequential(nn.Conv2d(8, 4, 1), batch_norm(4)).to(device).eval()
    function = torch.compile(model, backend="kgen", fullgraph=True)
    _, (program,) = run_and_get_code(results_of, function, model, [x], False)
    assert "reinterpret_tensor(" not in program
    monkeypatch.setenv("KGEN_DISABLE", str(int(disabled)))
    assert_as_accurate_as_eager(function, model, x)


def test_a_channels_last_model_stays_so_at_any_size(device):
    model = bottleneck(device).eval().to(memory_format=LAST)
    function = torch.compile(model, backend="kgen", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in (2, 8, 11, 13), (3, 8, 15, 9):
            with observed_calls() as calls:
                assert_as_accurate_as_eager(function, model, torch.randn(shape, device=device).to(memory_format=LAST))
            assert layouts(call for call in calls if call.problem.is_conv2d) == [("ch", "ch")] * 4


def test_training_saves_channels_last_tensors_and_gives_gradients_their_parameters_strides(device, x):
    model = bottleneck(device)
    calls, _ = run_compiled(model, x, backward=True)
    inner = [call for call in calls if call.problem.is_conv2d and call.problem.layer.weight_shape[0] == 6][1:-1]
    assert set(layouts(inner)) == {("ch", "ch")} and len(inner) == 6
    assert calls[-1].problem.pass_ == "grad_weight" and calls[-1].problem.weight_layout == "contiguous"
    gradients = results_of(torch.compile(model, backend="kgen", fullgraph=True), model, [x], backward=True)[1:]
    assert all(each.is_contiguous() for each in gradients)


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True])
def test_cuda_graphs_replay_it(backward):
    model = bottleneck("cuda").eval()
    function = torch.compile(model, backend="kgen", fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        with observed_calls() as calls:
            assert_as_accurate_as_eager(function, model, torch.randn(2, 8, 9, 10, device="cuda"), backward=backward)
    assert not calls  # a replay runs no Python


def test_an_op_that_reads_strides_still_sees_eager_modes(device, x):
    def model(x, first, second, third):
        y = second(F.group_norm(first(x), 2)).relu()
        return third(y) + y.as_strided((4, 1, 1), (7, 1, 1))

    run_compiled(Model(model, nn.Conv2d(8, 4, 1), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 1)).to(device), x)


def test_a_returned_slice_keeps_its_strides(device, x):
    def model(x, first, second, third):
        y = second(first(x))
        return y[..., ::2], third(y), third(y.relu())

    model = Model(model, nn.Conv2d(8, 4, 1), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 1)).to(device)
    with torch.no_grad(), observed_calls() as calls:
        got = torch.compile(model, backend="kgen", fullgraph=True)(x)
        torch.testing.assert_close(got, model(x), check_stride=True)
    assert calls[1].problem.output_layout == "channels_last"


def test_pytorch_keeps_a_layer_that_it_wins_and_follows_the_plan(device, x, times):
    times["Conv2d(6, 6, 3, padding=1, groups=6)"] = 1
    calls, _ = run_compiled(bottleneck(device).eval(), x, options={"layout_optimization": False})
    assert layouts(calls) == [("co", "ch"), *[("ch", "ch")] * 2, ("ch", "co")]


def test_a_pass_that_is_shorter_than_a_call_of_cudnn_is_taken(device, x, times, monkeypatch):
    times["Conv2d(8, 4, 3)"] = 1
    monkeypatch.setattr(costs, "kernel_us", lambda *_: 20)
    assert rewritten(nn.Conv2d(8, 4, 3, device=device), x).sites


@pytest.mark.parametrize(("axis", "is_taken"), [(0, False), (2, True)])
def test_pytorch_keeps_a_layer_at_any_batch_but_not_at_any_height(device, x, times, axis, is_taken):
    times["Conv2d(8, 4, 3)"] = 1
    torch._dynamo.mark_dynamic(x, axis)
    assert bool(rewritten(nn.Conv2d(8, 4, 3, device=device), x).sites) == is_taken


@pytest.mark.parametrize("view", [lambda x: x[:, 2:6], lambda x: x[:, :4, 1:], lambda x: x[:, 4:, :, :-1]])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, LAST])
def test_a_slice_is_read_in_place_if_its_planes_are_whole(device, x, view, memory_format):
    x = view(x.to(memory_format=memory_format))
    (call,), kernels = run_compiled(nn.Conv2d(4, 4, 3, device=device), x)
    assert bool(call.call.x_strides) == (x.shape[3] == 10) == (not kernels)


def test_the_weight_of_a_layer_that_pytorch_keeps_is_cast_with_the_others(device, x, times):
    times["Conv2d(4, 4, 3, bias=False)"] = 1
    model = nn.Sequential(nn.Conv2d(8, 4, 1), nn.Conv2d(4, 4, 3, bias=False)).to(device, memory_format=LAST)
    with torch.autocast(device, torch.bfloat16):
        assert rewritten(model, x.to(torch.bfloat16, memory_format=LAST)).left == ["convolution"]


@pytest.mark.parametrize(("after", "is_taken"), [(F.relu, True), (lambda y: y - y.mean(1, keepdim=True), False)])
def test_the_pass_that_fusion_saves_counts_against_pytorch(device, x, times, after, is_taken):
    times["Conv2d(8, 4, 3, bias=False)"] = 110
    model = Model(lambda x, conv: after(conv(x)), nn.Conv2d(8, 4, 3, bias=False, device=device))
    assert bool(rewritten(model, x.to(memory_format=LAST)).sites) == is_taken


@pytest.mark.parametrize("pytorch_won", [True, False])
def test_tuning_overrules_the_estimate_and_changes_the_cache_key(device, x, times, pytorch_won):
    layer, x, key = nn.Conv2d(8, 4, 1, device=device), x.to(memory_format=LAST), KgenPass(rewrite).uuid()
    problem, target = rewritten(layer, x).sites[0].problem("channels_last"), backend_for(x.device).target
    times[label(problem.layer)] = 1000 if pytorch_won else 1
    config = PYTORCH if pytorch_won else default_config(problem, target, tuple(x.shape))
    cache.save_winner(cache.Winner(problem, target.name, tuple(x.shape), config, 1.0, 1.0))
    assert bool(rewritten(layer, x).sites) != pytorch_won
    assert KgenPass(rewrite).uuid() != key


def convnext_block(device):
    def block(x, depthwise, norm, first, second):
        y = second(F.gelu(first(norm(depthwise(x).permute(0, 2, 3, 1)))))
        return x + y.permute(0, 3, 1, 2) * 0.5

    layers = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)
    return Model(block, *layers).to(device)


def test_linear_layers_over_channels_take_their_activation_and_residual(device, x):
    calls, _ = run_compiled(convnext_block(device).bfloat16(), x.to(torch.bfloat16, memory_format=LAST))
    assert [call.problem.fusion.epilogue.summary for call in calls[1:]] == ["gelu", "mul add"]


@pytest.mark.parametrize(
    ("summand", "sites"), [(lambda y, bias: bias, 2), (lambda y, bias: y, 1), (lambda y, bias: 2, 1)]
)
def test_only_a_vector_that_is_added_to_the_product_is_its_bias(device, x, summand, sites):
    def model(x, weight, bias, conv):
        y = conv(x).permute(0, 2, 3, 1).reshape(-1, 8) @ weight.t()
        return (y + summand(y, bias)).view(2, 9, 10, 4).relu()

    inputs = (each.bfloat16() for each in (x.to(memory_format=LAST), x[0, :4, 0, :8].clone(), x[1, 0, 0, :4].clone()))
    options = {"pattern_matcher": False}  # which would make an addmm of it on the CPU
    assert (
        len(rewritten(Model(model, nn.Conv2d(8, 8, 1).to(device, torch.bfloat16)), *inputs, **options).sites) == sites
    )


def test_linear_layers_train_under_autocast_and_stay_with_cublas_in_float32(device, x):
    model = convnext_block(device)
    assert len(rewritten(model, x).sites) == 1
    with torch.autocast(device, torch.bfloat16):
        assert "Conv2d(16, 8, 1)" in [label(site.layer) for site in rewritten(model, x, backward=True).sites]


def test_autocast_keeps_the_weights_layout(device, x):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.LeakyReLU(), nn.Conv2d(8, 8, (3, 1))).to(device, memory_format=LAST)
    with torch.autocast(device, torch.bfloat16):
        calls, _ = run_compiled(model, x.to(memory_format=LAST), backward=True)
    assert {call.problem.weight_layout for call in calls} == {"channels_last"}


def test_strided_layers_serve_planes_of_any_size(device):
    def model(x, down, again, up):
        y = F.silu(down(x))
        return up(again(y) * y.var((2, 3), keepdim=True)).permute(0, 2, 3, 1)

    layers = nn.Conv2d(8, 4, 3, 2, 1), nn.Conv2d(4, 4, 3, 2, 1), nn.ConvTranspose2d(4, 2, 4, 2, 1)
    model = Model(model, *layers).to(device)
    function = torch.compile(model, backend="kgen", fullgraph=True, dynamic=True)
    for shape in (2, 8, 11, 13), (3, 8, 18, 15):
        with observed_calls() as calls:
            assert_as_accurate_as_eager(function, model, torch.randn(shape, device=device), backward=True)
        assert sum(call.problem.is_conv2d for call in calls) == 8
