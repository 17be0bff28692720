"""torch.compile(backend="kgen") from end to end, with Inductor's real program and kgen's real kernels."""

import functools
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.custom_graph_pass import CustomGraphPass

import kgen
import kgen.compile
from kgen import cache
from kgen.compile.launch import MAX_SIZES, SizeCache
from kgen.compile.rewrite import KgenPass, rewrite
from kgen.generator import PYTORCH
from kgen.generator.conv.tensor.tiling import Weights
from kgen.nn import aten
from kgen.problems.pytorch import tf32_allowed
from kgen.runtime import backend_for
from kgen.selection import choice
from tests.compile.support import Model, assert_as_accurate_as_eager, observed_calls, rewritten
from tests.generator.test_dense import config as dense_config


def compiled(model, **options):
    return torch.compile(model, backend="kgen", **{"fullgraph": True, **options})


def small_model(device):
    return nn.Sequential(nn.Conv1d(3, 4, 3, padding=1, padding_mode="reflect"), nn.LeakyReLU(0.2)).to(device)


def checked_calls(function, model, *inputs, backward=False):
    """Checks the results, and gives the passes that kernels ran."""
    with observed_calls() as calls:
        assert_as_accurate_as_eager(function, model, *inputs, backward=backward)
    return [call for call in calls if not call.fallback_reason]


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 20, device=device)


def test_one_graph_serves_every_size(device):
    def block(x, first, second):
        x = x.transpose(1, 2)
        gated = F.glu(first(F.pad(F.leaky_relu(x, 0.1), (2, 0), "reflect")), 1)
        return x + torch.sin(second(gated)[..., : x.shape[2]]) ** 2

    model = Model(block, nn.Conv1d(4, 8, 3), nn.Conv1d(4, 4, 3, padding=2, groups=4)).to(device)
    function = compiled(model, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, length in ((2, 21), (3, 5), (5, 300), (2, 21)):
            calls = checked_calls(function, model, torch.randn(batch, length, 4, device=device))
            assert [call.shape for call in calls] == [(batch, 4, length)] * 2


def test_a_float_attribute_is_a_constant_until_it_changes(device, x):
    model = small_model(device)
    function = compiled(model, dynamic=True)
    (call,) = checked_calls(function, model, x)
    assert not call.problem.fusion.epilogue.operands
    model[1].negative_slope = 0.3
    checked_calls(function, model, x)
    model[1].negative_slope = 0.4
    with torch._dynamo.config.patch(error_on_recompile=True):
        (call,) = checked_calls(function, model, x)
    assert [operand.axes for operand in call.problem.fusion.epilogue.operands] == [""]


@torch.no_grad()
def test_huge_numbers_nan_and_infinity_go_through_as_in_eager_mode(device):
    def block(x, alpha, layer):
        y = layer(F.pad(torch.sin(alpha * x) ** 2 + x.sigmoid(), (1, 1)))
        return F.silu(y), (y * x).clamp(max=6)

    model, alpha = (
        Model(block, nn.Conv1d(2, 2, 3, groups=2, device=device)),
        torch.tensor([[1.0], [2.0]], device=device),
    )
    x = torch.randn(1, 2, 40, device=device)
    x[..., 2::7] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -3e9, 1e5], device=device)
    with observed_calls() as calls:
        got = compiled(model)(x, alpha)
    assert calls[0].problem.fusion.prologue
    torch.testing.assert_close(got, model(x, alpha), equal_nan=True)


def test_a_converted_model_is_fused_too(device, x):
    model = kgen.convert(small_model(device))
    with torch.no_grad(), observed_calls() as calls:
        got = compiled(model)(x)
    assert [(call.problem.layer.padding_mode, bool(call.problem.fusion)) for call in calls] == [("reflect", True)]
    torch.testing.assert_close(got, model(x))


def test_layers_that_a_graph_break_leaves_outside_run_on_kgen_but_only_in_the_compiled_call(device, x):
    def stopping_early(x, *layers):
        for layer in layers:
            x = layer(x)
            if x.isnan().any():
                break
        return x

    model = Model(stopping_early, nn.Conv1d(3, 4, 3), nn.Conv1d(4, 2, 1)).to(device)
    function = compiled(model, fullgraph=False)
    function(x)
    calls = checked_calls(function, model, x, backward=True)  # which also runs the model itself, and in float64
    assert sorted((call.problem.layer.out_channels, call.problem.pass_) for call in calls) == [
        (2, "forward"),
        (2, "grad_input"),
        (2, "grad_weight"),
        (4, "forward"),
        (4, "grad_weight"),
    ]


@torch.no_grad()
def test_the_dispatcher_is_left_alone_until_the_first_break_and_then_serves_that_very_call(device, x):
    layer = nn.Conv1d(3, 3, 1, device=device)
    compiled(lambda x: layer(x))(x)
    assert not aten._libraries
    with observed_calls() as calls:
        compiled(lambda x: torch.compiler.disable(layer)(layer(x)), fullgraph=False)(x)
    assert [call.fallback_reason for call in calls] == ["", ""]


@torch.no_grad()
def test_a_size_that_was_put_into_a_tensor_breaks_only_other_backends_graphs(device, x):
    def gated(x, first, second):
        half, y = torch.IntTensor([2])[0], first(x)
        return second(y[:, :half].tanh() * y[:, half:].sigmoid())

    model = Model(gated, nn.Conv1d(3, 4, 3), nn.Conv1d(2, 2, 1)).to(device)
    with torch._dynamo.error_on_graph_break(True):
        assert any(call.problem.fusion for call in checked_calls(compiled(model, fullgraph=False), model, x))
        with pytest.raises(torch._dynamo.exc.Unsupported, match="item"):
            torch.compile(model, backend="eager")(x)


@torch.no_grad()
def test_a_size_that_depends_on_data_is_read_in_each_call(device, x):
    def cropping(x, added, layer):
        length = torch.tensor(5)
        length += added  # after which Dynamo no longer knows its value
        return layer(x[..., :length])

    model = Model(cropping, nn.Conv1d(3, 4, 3, device=device))
    function = compiled(model, fullgraph=False)
    for added in (2, 7, 2):
        assert [call.shape[2] for call in checked_calls(function, model, x, torch.tensor(added))] == [5 + added]


@torch.no_grad()
def test_results_have_eager_modes_strides_and_share_no_memory(device, x):
    def copies(x, layer):
        y = layer(x)
        return y, y.clone(), y.relu(), y.relu(), y.transpose(1, 2).contiguous(), y.as_strided((4, 5), (1, 7))

    model = Model(copies, nn.Conv1d(3, 4, 3, device=device))
    got, expected = compiled(model)(x), model(x)
    torch.testing.assert_close(got, expected, check_stride=True)
    assert len({each.data_ptr() for each in got[:5]}) == 5


@torch.no_grad()
def test_a_mutated_input_is_read_before_it_changes(device, x):
    def streaming(x, state, first, second):
        y = first(x + state)
        state.copy_(x)
        first.weight.mul_(2)
        return second(y) + state

    models = [Model(streaming, nn.Conv1d(3, 3, 3, padding=1), nn.Conv1d(3, 3, 1)).to(device) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    states = [torch.ones_like(x) for _ in models]
    for function, state in zip((compiled(models[0]), models[1]), states, strict=True):
        state += function(x, state) + function(x * 2, state)
    torch.testing.assert_close(*states)


@torch.no_grad()
def test_layers_in_a_branch_run(device, x):
    model = Model(lambda x, layer: torch.cond(x[0, 0, 0] > 0, layer, lambda x: -layer(x), (x,)), small_model(device))
    function = compiled(model)
    for signed in (x, -x):
        with observed_calls() as calls:
            got = function(signed)
        assert len(calls) == 1
        torch.testing.assert_close(got, model.layers[0](signed) * signed[0, 0, 0].sign())


@pytest.mark.parametrize("view", [lambda x: x[:, :, 2:-3], lambda x: x[:, :, ::2], lambda x: x[:1].expand(3, -1, -1)])
def test_an_input_may_have_any_strides(device, x, view):
    model = small_model(device)
    assert len(checked_calls(compiled(model), model, view(x))) == 1


def test_what_kgen_has_no_kernel_for_stays_with_inductor(device, x):
    assert not rewritten(small_model(device).double(), x.double()).sites
    assert not rewritten(nn.Conv3d(3, 2, 1, device=device), x[..., None, None]).sites
    assert not rewritten(small_model(device), x[:0]).sites


@torch.no_grad()
def test_settings_are_read_in_each_call(device, monkeypatch):
    model, x = nn.Conv1d(16, 16, 1, device=device), torch.randn(2, 16, 9, device=device)
    function = compiled(model)
    with observed_calls() as calls:
        function(x)
        with tf32_allowed(True):
            function(x)
        monkeypatch.setenv("KGEN_DISABLE", "1")
        torch.testing.assert_close(function(x), model(x))
    assert [(call.problem.tf32, bool(call.fallback_reason)) for call in calls] == [(0, 0), (1, 0), (0, 1)]


def test_pytorch_keeps_a_layer_that_it_won_and_the_cache_key_changes(device, x):
    model, key = small_model(device), KgenPass(rewrite).uuid()
    (call,) = checked_calls(compiled(model[0]), model[0], x)
    plain = replace(call.problem, layer=replace(call.problem.layer, padding_mode="zeros"))
    cache.save_winner(cache.Winner(plain, backend_for(x.device).target.name, call.shape, PYTORCH, 1.0, 1.0))
    layer = nn.Conv1d(3, 4, 3, padding=1, device=device)
    assert "convolution" in rewritten(layer, x).left
    assert rewritten(layer, x, dynamic=True).sites
    assert KgenPass(rewrite).uuid() != key


def test_no_estimate_gives_a_layer_of_changing_length_to_pytorch(device, x, monkeypatch):
    monkeypatch.setattr(choice, "pytorch_us", lambda *_: 1e-3)
    layer = nn.Conv1d(3, 5, 2, device=device)
    with observed_calls() as calls, kgen.enabled():
        layer(x)
    assert calls[0].fallback_reason
    assert len(checked_calls(compiled(layer, dynamic=True), layer, x)) == 1


def test_options_reach_inductor_and_a_users_pass_runs_first(device, x):
    class Counting(CustomGraphPass):
        def __call__(self, graph):
            seen.extend(graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default))

        def uuid(self):
            return None

    model, seen = small_model(device), []
    assert checked_calls(compiled(model, options={"post_grad_custom_post_pass": Counting()}), model, x)
    assert len(seen) == 1
    assert KgenPass(rewrite, Counting()).uuid() is None
    torch.compiler.reset()
    with pytest.raises(Exception, match="Unexpected optimization option no_such"):
        compiled(model, options={"no_such": True})(x)


def test_explain_names_the_fused_layer(device, x):
    text = kgen.explain(compiled(small_model(device)), x)
    assert "0: Conv1d(3, 4, 3, padding=1, padding_mode='reflect')" in text
    assert "fused layer >" in text


def dense_block(device):
    layers = [nn.utils.parametrizations.weight_norm(nn.Conv1d(128, 128, 7, padding=3)) for _ in range(2)]
    return Model(lambda x, first, second: second(first(x).relu()) + x, *layers).to(device, torch.bfloat16)


@torch.no_grad()
def test_weights_are_prepared_together_and_again_in_each_call(device, monkeypatch):
    monkeypatch.setattr(choice, "best_guess", lambda problem, *_: dense_config(problem, weights=Weights.PACKED))
    model, x = dense_block(device), torch.randn(1, 128, 100, device=device).bfloat16()
    function = compiled(model)
    function(x)
    for parameter in model.parameters():
        parameter.data.mul_(torch.rand_like(parameter) + 0.5)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        assert_as_accurate_as_eager(function, model, x)
    names = [event.name.split("(")[0] for event in profiler.events() if event.name.startswith("kgen::")]
    assert names == ["kgen::derive_weights", "kgen::pack_layers", "kgen::Conv1d", "kgen::Conv1d"]


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True])
def test_cuda_graphs_replay_it(backward):
    model = dense_block("cuda")
    function = compiled(model, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(2, 128, 200, device="cuda").bfloat16()
        with observed_calls() as calls:
            assert_as_accurate_as_eager(function, model, x, backward=backward)
    assert not calls  # a replay runs no Python


CACHED_RUN = """
import torch, kgen.compile
from torch._dynamo.utils import counters
torch.backends.cudnn.allow_tf32 = False
model = torch.nn.Sequential(torch.nn.Conv1d(3, 4, 3), torch.nn.ReLU()).to("{device}")
x = torch.randn(2, 3, 20, device="{device}")
with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
    torch.testing.assert_close(torch.compile(model, backend="kgen")(x), model(x))
print(counters["inductor"]["fxgraph_cache_hit"], sum(e.name.startswith("kgen::Conv1d") for e in profiler.events()))
"""


def test_a_new_process_finds_the_program_in_inductors_cache(device, tmp_path):
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    command = [sys.executable, "-c", CACHED_RUN.format(device=device)]
    runs = [subprocess.run(command, env=environment, capture_output=True, text=True) for _ in range(2)]
    assert [run.stdout.split() for run in runs] == [["0", "1"], ["1", "1"]], runs[-1].stderr


def test_inductor_compiles_alone_if_pytorch_lacks_a_private_name(device, x, monkeypatch):
    monkeypatch.setattr(kgen.compile, "_entry", functools.cache(kgen.compile._entry.__wrapped__))
    with monkeypatch.context() as changed:
        changed.delattr("torch._inductor.ir.FlexibleLayout.fill_ordered")
        for name in ("entry", "inductor"):
            changed.delitem(sys.modules, f"kgen.compile.{name}", raising=False)
            changed.delattr(kgen.compile, name, raising=False)
        with pytest.warns(RuntimeWarning, match=r"Inductor compiles every layer.*fill_ordered"):
            kgen.compile._entry()
    layer = nn.Conv1d(3, 4, 3, bias=False, device=device)
    assert not checked_calls(compiled(layer), layer, x)


def test_only_sizes_that_repeat_are_kept():
    kept = SizeCache()
    for size in (1, 2, 3, 3):
        assert kept.offer(size, -size) == -size
    assert kept == {1: -1, 3: -3}
    for size in range(4 * MAX_SIZES):
        kept.offer(size // 2, None)
    assert len(kept) <= MAX_SIZES
