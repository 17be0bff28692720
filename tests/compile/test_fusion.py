"""Which work goes into which kernel. Every rewritten graph is also checked against float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kgen.compile import costs
from tests.compile.support import Model, Rewriting, rewritten, steps


def conv(device, *sizes, **arguments):
    return nn.Conv1d(*(sizes or (4, 4, 3)), **{"padding": 0 if sizes else 1, **arguments}, device=device)


@pytest.fixture
def x(device):
    return torch.randn(2, 4, 20, device=device)


@pytest.mark.parametrize(
    ("activation", "cheap_form"),
    [
        (F.silu, "silu"),
        (F.gelu, "gelu"),
        (lambda x: F.gelu(x, approximate="tanh"), "gelu_tanh"),
        (lambda x: x + torch.sin(x) ** 2, "sin_squared"),
    ],
)
def test_decomposed_activations_take_their_cheap_form_on_both_sides(device, x, activation, cheap_form):
    graphs = rewritten(Model(lambda x, layer: activation(layer(activation(x))), conv(device).bfloat16()), x.bfloat16())
    (site,) = graphs.sites
    assert cheap_form in steps(site.fusion.prologue)
    assert cheap_form in steps(site.fusion.epilogue)
    assert graphs.left == []


def test_a_value_needed_raw_and_activated_is_written_once(device, x):
    def block(x, first, second):
        x = first(x)
        return second(F.leaky_relu(x, 0.1)) + x

    graphs = rewritten(Model(block, conv(device), conv(device)), x)
    first, second = graphs.sites
    assert not first.fusion
    assert second.fusion.prologue
    assert [operand.axes for operand in second.fusion.epilogue.operands] == ["ncl"]
    assert graphs.left == []


def test_a_stream_of_residual_sums_is_written_before_it_has_many_terms(device, monkeypatch):
    def stream(x, matrix, layer):
        for _ in range(6):
            x = x + layer(x) @ matrix
        return x

    monkeypatch.setattr(costs, "LAUNCH_US", 0)  # as if the tensors were large
    monkeypatch.setattr(costs, "prologue_us", lambda *_: 1e-6)
    inputs = torch.randn(2, 4, 20, device=device), torch.randn(20, 20, device=device) / 5
    prologues = [site.fusion.prologue for site in rewritten(Model(stream, conv(device)), *inputs).sites]
    assert max(len(each.operands) for each in prologues if each) == 1


def test_a_costly_activation_is_a_second_result(device, x, monkeypatch):
    def block(x, first, second):
        x = first(x)
        return second(x + torch.sin(x) ** 2), x

    monkeypatch.setattr(costs, "ALLOCATION_US", 0)  # as for a large input
    graphs = rewritten(Model(block, conv(device, 4, 32, 1), conv(device, 32, 512, 1)), x)
    first, second = graphs.sites
    assert len(first.fusion.epilogue.results) == 2
    assert not second.fusion.prologue
    assert graphs.left == []


def test_the_last_branch_adds_up_all_branches(device, x):
    graphs = rewritten(
        Model(lambda x, *layers: sum(layer(x) for layer in layers) / 3, *(conv(device) for _ in "abc")), x
    )
    assert [len(site.fusion.epilogue.operands) if site.fusion.epilogue else 0 for site in graphs.sites] == [0, 1, 1]
    assert graphs.left == []


def test_slices_that_would_have_to_be_copied_are_added_up_by_inductor(device, x):
    def wavenet_streams(x, wide, first, second):
        residual, *skips = wide.chunk(3, 1)
        return second(first(x + residual)) + (skips[0] + skips[1])

    model = Model(wavenet_streams, conv(device), conv(device))
    graphs = rewritten(model, x, torch.randn(2, 12, 20, device=device))
    assert not graphs.sites[0].fusion
    assert len(graphs.sites[1].fusion.epilogue.operands) == 1
    assert graphs.left == ["add", "add"]


def test_batch_norm_film_and_a_mask_are_operands(device, x):
    norm = nn.BatchNorm1d(4, device=device).eval()
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    model = Model(lambda x, film, mask, layer, norm: (norm(layer(x)) * film).masked_fill(mask, 0), conv(device), norm)
    graphs = rewritten(model, x, torch.randn(2, 4, 1, device=device), torch.rand(2, 1, 20, device=device) < 0.5)
    assert sorted(operand.axes for operand in graphs.sites[0].fusion.epilogue.operands) == [*"cccc", "nc", "nl"]
    assert graphs.left == []


@pytest.mark.parametrize("gate", [lambda x: F.glu(x, 1), lambda x: x[:, :2].tanh() * x[:, 2:].sigmoid()])
def test_a_gate_is_the_next_layers_prologue(device, x, gate):
    graphs = rewritten(Model(lambda x, first, second: second(gate(first(x))), conv(device), conv(device, 2, 4, 1)), x)
    assert [operand.axes for operand in graphs.sites[1].fusion.prologue.operands] == ["ncl"]
    assert graphs.left == []


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_becomes_the_layers_own_and_comes_after_the_prologue(device, x, mode, dynamic):
    model = Model(lambda x, layer: layer(F.pad(x.sigmoid(), (3, 1), mode)), conv(device, 4, 4, 5))
    graphs = rewritten(model, x, dynamic=dynamic)
    (site,) = graphs.sites
    assert (site.layer.row.padding, site.layer.padding_mode) == ((3, 1), mode.replace("constant", "zeros"))
    assert steps(site.fusion.prologue) == ["sigmoid"]
    assert set(graphs.left) <= {"sym_size"}


@pytest.mark.parametrize(
    "pad",
    [
        lambda x: F.pad(x, (1, 1), value=1),
        lambda x: F.pad(x, (1, 1)).sigmoid(),
        lambda x: F.pad(x, (1, 1), "reflect").flip(1),
        lambda x: torch.cat([x[..., :2], x], 2),
        lambda x: torch.cat([x[:, :2], x[:, 2:].exp()], 1),
        lambda x: F.pad(x[:, :3], (1, 1, 0, 1)),
    ],
)
def test_other_margins_stay_in_the_graph(device, x, pad):
    graphs = rewritten(Model(lambda x, layer: layer(pad(x)), conv(device, 4, 4, 3)), x)
    assert graphs.sites[0].layer.row.padding == (0, 0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_causal_crop_is_less_padding(device, x, dynamic):
    model = Model(lambda x, layer: F.silu(layer(x)[..., : x.shape[2]]), conv(device, 4, 4, 4, padding=3, groups=4))
    graphs = rewritten(model, x, dynamic=dynamic)
    assert graphs.sites[0].layer.row.padding == (3, 0)
    assert graphs.left == []


def test_a_transposed_layer_crops_in_all_three_passes(device, x):
    model = Model(lambda x, layer: layer(x)[..., 1:-3] * 2, nn.ConvTranspose1d(4, 4, 8, 4, device=device))
    graphs = rewritten(model, x.requires_grad_(), backward=True)
    assert [site.layer.row.padding for site in graphs.sites] == [(1, 3)] * 3


def test_a_transposed_copy_asks_for_channels_last(device, x):
    graphs = rewritten(Model(lambda x, layer: layer(x).relu().transpose(1, 2).contiguous(), conv(device)), x)
    assert graphs.sites[0].wanted_layout == "channels_last"
    assert graphs.left == []


def test_work_that_needs_a_reduction_of_the_result_is_left(device, x):
    graphs = rewritten(Model(lambda x, layer: (y := layer(x).relu()) - y.mean(2, keepdim=True), conv(device)), x)
    assert steps(graphs.sites[0].fusion.epilogue) == ["relu"]
    assert graphs.left == ["mean", "sub"]


def test_an_unknown_op_ends_the_chain(device, x):
    graphs = rewritten(Model(lambda x, layer: layer(x).relu().atan(), conv(device)), x)
    assert "atan" in graphs.left


def test_a_chain_beyond_the_limits_is_split(device, x):
    def long_chain(x, *operands):
        x = operands[-1](x)
        for operand in operands[:-1] * 6:
            x = (x * operand).tanh()
        return x

    graphs = rewritten(Model(long_chain, conv(device)), x, *torch.randn(14, 4, 1, device=device))
    assert len(graphs.sites) == 1


def test_a_costly_prologue_of_a_wide_layer_gets_its_own_pass(device, monkeypatch):
    monkeypatch.setattr(costs, "LAUNCH_US", 0)  # as for a large input
    x = torch.randn(2, 16, 20, device=device)
    wide, narrow = (rewritten(nn.Sequential(nn.SiLU(), conv(device, 16, out, 1)), x) for out in (2048, 16))
    assert not wide.sites[0].fusion
    assert narrow.sites[0].fusion.prologue


def test_masks_and_accumulated_gradients_go_into_the_gradient_kernels(device, x):
    def block(x, first, second, third):
        x = first(x)
        return third(F.leaky_relu(second(F.leaky_relu(x, 0.1)), 0.1)) + x

    graphs = rewritten(Model(block, *(conv(device) for _ in "abc")), x, backward=True)
    epilogues = [site.fusion.epilogue for site in graphs.sites if site.pass_ == "grad_input"]
    assert [[operand.dtype for operand in each.operands] for each in epilogues] in (
        [["bool"], ["bool", "float32"]],
        [["bool"], ["float32", "bool"]],
    )
    assert graphs.left == []


@pytest.mark.parametrize("autocast", [True, False])
def test_the_gradient_of_snakes_alpha_is_one_sum(device, autocast):
    def block(x, alpha, first, second):
        y = first(x)
        return second(y + (alpha + 1e-9).reciprocal() * torch.sin(alpha * y).pow(2))

    model = Model(block, *(nn.Conv1d(16, 16, 3, device=device) for _ in range(2)))
    x, alpha = torch.randn(2, 16, 30, device=device), (torch.rand(1, 16, 1, device=device) + 0.5).requires_grad_()
    with torch.autocast(device, torch.bfloat16, enabled=autocast), pytest.MonkeyPatch.context() as patch:
        patch.setattr(costs, "ALLOCATION_US", 0)  # as if the tensors were large
        found = rewritten(model, x, alpha, backward=True)
    (gradient,) = [site for site in found.sites if site.pass_ == "grad_input"]
    assert found.left.count("sum") == 1 and not {"sin", "cos"} & set(found.left)
    assert [dtype for _, dtype in gradient.fusion.epilogue.results] == [gradient.dtype] * 2
    assert "sin_squared" not in steps(gradient.fusion.epilogue)


def test_the_bias_gradient_that_inductor_splits_off_is_taken_back(device, x):
    def gradients(x, dy, w):
        geometry = ([1], [1], [1], False, [0], 1)
        _, dw, _ = torch.ops.aten.convolution_backward(dy, x, w, [4], *geometry, [False, True, False])
        return dy.sum([0, 2]), dw

    graphs = rewritten(gradients, x, torch.randn_like(x), torch.randn(4, 4, 3, device=device))
    assert graphs.sites[0].layer.bias
    assert graphs.left == []


def test_a_frozen_weight_has_no_gradient_pass(device, x):
    layer = conv(device)
    layer.weight.requires_grad_(False)
    graphs = rewritten(layer, x.requires_grad_(), backward=True)
    assert [site.pass_ for site in graphs.sites] == ["forward", "grad_input"]


def test_autocast_and_weight_norm_take_no_kernel_of_inductors(device, x):
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(conv(device)), nn.ReLU(), conv(device))
    with torch.autocast(device, torch.bfloat16):
        graphs = rewritten(model, x)
    assert [(site.fusion.input_dtype, site.fusion.bias_dtype) for site in graphs.sites] == [
        ("float32", "float32"),
        (None, "float32"),
    ]
    assert graphs.left == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dim", [0, 1, None])
def test_only_a_weight_norm_by_rows_is_gathered(device, x, dtype, dim):
    layer = nn.utils.parametrizations.weight_norm(conv(device, dtype=dtype), dim=dim)
    layer.parametrizations.weight.original0.data.uniform_(0.5, 2)
    assert (rewritten(layer, x.to(dtype)).left == []) == (dim == 0)


def test_a_comparison_rounds_its_number_as_pytorch_does(device):
    x, w = torch.full((1, 1, 8), 0.1, device=device).half(), torch.ones(1, 1, 1, device=device).half()
    function = torch.compile(lambda x, w: F.conv1d(x * (x == 0.1), w), backend=(graphs := Rewriting()))
    assert torch.equal(function(x, w), x)
    assert graphs.left == []


def test_eager_rounding_turns_elementwise_fusion_off(device, x):
    graphs = rewritten(nn.Sequential(nn.SiLU(), conv(device), nn.SiLU()), x, emulate_precision_casts=True)
    assert not graphs.sites[0].fusion
