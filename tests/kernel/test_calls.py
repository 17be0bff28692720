import copy
import math

import numpy
import pytest
import torch

import kgen
from kgen import cache
from kgen.cache import Winner
from kgen.generator import PYTORCH, Config
from kgen.nn.inspection import layer_calls
from kgen.runtime import backend_for
from tests.kernel.templates import SIGNATURE, elementwise

# It writes its knob, so a test sees which config ran, and that the reference did not.
TELLING = "if (i < n) y[i] = {{ threads }};"


def save_winner(kernel, x, config):
    entry = kernel.entry(x)
    config = config if config == PYTORCH else Config.of("template", config)
    runner_up = Config.of("template", {"threads": 32}) if config == PYTORCH else None
    gpu = backend_for(x.device).target.name
    cache.save_winner(Winner(entry.problem, gpu, entry.shape, config, 1.0, runner_up=runner_up))


def test_a_call_runs_the_nearest_winner_or_else_the_first_values(device, monkeypatch):
    kernel = elementwise(TELLING, knobs={"threads": [128, 32, 64]})
    small, large = torch.zeros(10, device=device), torch.zeros(3000, device=device)
    assert kernel(small)[0] == 128
    save_winner(kernel, small, {"threads": 32})
    assert kernel(small)[0] == kernel(large)[0] == 32
    save_winner(kernel, large[:2000], {"threads": 64})
    assert (kernel(small)[0], kernel(large)[0]) == (32, 64)
    assert kernel(small.half())[0] == 128 and cache.all_trials() == []

    monkeypatch.delenv("KGEN_STRICT")
    save_winner(kernel, small, PYTORCH)
    assert kernel(small)[0] == 0


def test_an_edit_to_the_template_or_a_function_leaves_only_that_kernels_winners_unused(device):
    x, other = torch.zeros(10, device=device), elementwise(TELLING, name="other")
    for kernel in (elementwise(TELLING), other):
        save_winner(kernel, x, {"threads": 32})
    assert elementwise(TELLING)(x)[0] == 32
    assert elementwise(TELLING + " // edited")(x)[0] == 64
    assert elementwise(TELLING, reference=lambda x: x * 3)(x)[0] == 64
    assert other(x)[0] == 32


def test_the_default_is_the_first_legal_combination_and_knobs_take_any_values(device):
    knobs = {"threads": [64, 32], "TYPE": ["int", "short"], "negate": [False, True], "gain": [0.5, 2.0]}
    kernel = elementwise(
        "if (i < n) y[i] = sizeof({{ TYPE }}) * {{ gain }} * ({{ negate }} ? -1 : 1);",
        knobs=knobs,
        legal=lambda TYPE, negate: TYPE == "short" and negate,
    )
    assert kernel(torch.zeros(3, device=device)).tolist() == [-1.0] * 3


@pytest.mark.parametrize("factor", [3.0, 3, True, -1e-7, math.inf, numpy.float32(0.5)])
def test_keyword_arguments_are_c_literals(device, factor):
    x = torch.randn(70, device=device)
    assert torch.equal(elementwise("if (i < n) y[i] = x[i] * {{ factor }};")(x, factor=factor), x * float(factor))


def test_jinja_macros_and_continued_lines_survive_the_line_numbers(device):
    head = "{% macro twice(v) %}\n{{ v }} +\n{{ v }}\n{% endmacro %}\n#define SUM(v) \\\n"
    head += "{% for k in range(2) %} v + \\\n{% endfor %} 0"
    kernel = elementwise("if (i < n) y[i] = ({{ twice('x[i]') | trim }}) * 10 + SUM(x[i]);", head=head)
    assert kernel(torch.ones(1, device=device)) == 22


def test_a_float_may_have_its_suffix_in_the_template_and_differs_from_an_equal_int(device):
    x = torch.ones(1, device=device)
    assert elementwise("y[0] = {{ factor }}f;")(x, factor=2.5) == 2.5
    halving = elementwise("y[0] = {{ factor }} / 2;")
    assert (halving(x, factor=3), halving(x, factor=3.0)) == (1, 1.5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.int64, torch.uint8])
def test_every_dtype(device, dtype):
    x = (torch.rand(70, device=device) * 50).to(dtype)
    assert torch.equal(elementwise()(x), x * 2)


@pytest.mark.parametrize(
    ("dtype", "header", "name"), [(torch.float16, "cuda_fp16.h", "half"), (torch.bfloat16, "cuda_bf16.h", "bfloat16")]
)
def test_the_toolkits_half_precision_headers(device, dtype, header, name):
    body = f"if (i < n) y[i] = __hadd(x[i], __float2{name}(__{name}2float(x[i])));"
    kernel, x = elementwise(body, head=f"#include <{header}>"), torch.randn(70, device=device).to(dtype)
    assert torch.equal(kernel(x), x * 2)
    target = backend_for(x.device).target
    assert kgen.runtime.compile_cubin(kgen.source(kernel, x), target).cubin.startswith(b"\x7fELF")


def test_inputs_arrive_contiguous_and_aligned_and_empty_ones_launch_nothing(device):
    kernel = elementwise("if (i < n) y[i] = x[i] * 2 + (unsigned long long)x % 16;")
    x = torch.randn(6, 7, device=device)
    for view in (
        x.T,
        x.flatten()[1:],
        x[:, :1].expand(6, 3),
        x[0, 0],
        x[:0],
        torch.complex(x[0, :1], x[1, :1]).conj().imag,
    ):
        y = kernel(view)
        assert torch.equal(y, view * 2) and y.is_contiguous()


def test_several_inputs_and_outputs_with_scratch_shared_memory_and_a_grid_of_three_axes(device):
    source = """
    #include "lib/common.cuh"
    extern "C" __global__ void kernel(const float* x, const long long* order, float* moved, bool* above,
                                      float* scratch, long long count, float limit) {
      extern __shared__ float staged[];
      static __shared__ __align__(16) float first;
      const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
      const int start = ((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * count;
      staged[thread] = scratch[start + thread] = load(x + start + thread);
      if (thread == 0) first = x[start];
      __syncthreads();
      moved[start + thread] = staged[order[thread]] + first + __shfl_xor_sync(~0u, (float)thread, 1);
      above[start + thread] = scratch[start + thread] > limit;
    }"""

    def reference(x, order, *, limit):
        return x[..., order] + x[..., :1] + (torch.arange(64, device=x.device) ^ 1), x > limit

    def launch(x, order, *, limit):
        return kgen.Launch(x.shape[2::-1], (8, 4, 2), [64, limit], shared_bytes=256, scratch_bytes=x.nbytes)

    kernel = kgen.Kernel(source, reference=reference, launch=launch)
    for sizes in ((2, 3, 4), (3, 2, 1)):
        inputs = torch.randn(*sizes, 64, device=device), torch.randperm(64, device=device)
        torch.testing.assert_close(kernel(*inputs, limit=0.5), reference(*inputs, limit=0.5))


def test_without_the_emulator_cpu_tensors_run_the_reference_and_get_a_new_tensor(monkeypatch):
    monkeypatch.delenv("KGEN_STRICT")
    x = torch.randn(5)
    y = elementwise(TELLING, reference=lambda x: x)(x)
    assert torch.equal(y, x) and y.data_ptr() != x.data_ptr()


def test_source_explain_and_the_profiler_see_the_call(device):
    kernel, x = elementwise(TELLING + " // {{ factor }}", name="telling"), torch.zeros(5, device=device)
    assert "y[i] = 64; // 3.0f" in kgen.source(kernel, x, factor=3.0)
    (row,) = kgen.explain(kernel, x, factor=3.0).rows
    assert "telling" in row.what and row.config == Config.of("template", {"threads": 64})
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        copy.deepcopy(kernel)(x, factor=3.0)
    assert sum(event.name.startswith("kgen::Kernel(telling") for event in profile.events()) == 1


def test_tracers_that_know_only_pytorchs_ops_get_the_reference_and_export_keeps_the_kernel(device):
    kernel, x = elementwise(TELLING), torch.ones(3, device=device)

    class Model(torch.nn.Module):
        def forward(self, x):
            return kernel(x)

    assert torch.fx.symbolic_trace(Model())(x)[0] == torch.vmap(kernel)(x[None])[0, 0] == 2
    assert torch.export.export(Model(), (x,)).module()(x)[0] == 64


def product(**options):
    return elementwise(
        "if (i < n) y[i] = x[i] * w[i] * w[i];",
        SIGNATURE.replace("x,", "x, const {{ T }}* w,"),
        reference=lambda x, w: x * w * w,
        **options,
    )


def test_the_gradient_comes_from_the_reference_to_any_order(device):
    x, w = (torch.randn(5, device=device, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(product(), (x, w)) and torch.autograd.gradgradcheck(product(), (x, w))
    torch.testing.assert_close(torch.autograd.grad(product()(x, x).sum(), x)[0], 3 * x * x)
    torch.testing.assert_close(torch.func.grad(lambda x: product()(x, w).sum())(x), w * w)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_gradient_may_be_another_kernel(device, compiled):
    signature = "const float* x, const float* y, const float* dy, float* dx, long long n"
    marked = elementwise(
        "if (i < n) dx[i] = dy[i] * {{ factor }} + y[i];", signature, reference=lambda x, y, dy, **_: x
    )
    kernel = elementwise(gradient=marked)
    x = torch.randn(5, device=device, requires_grad=True)

    def loss(x):
        return kernel(x, factor=7).sum()

    (torch.compile(loss, backend="aot_eager", fullgraph=True) if compiled else loss)(x).backward()
    torch.testing.assert_close(x.grad, 7 + 2 * x.detach())
    assert [len(entry.problem.layer.dtypes) for entry in layer_calls(loss, x, backward=True)] == [1, 3]


def test_under_torch_compile_it_is_one_graph_for_any_size_and_follows_its_keyword_arguments(device):
    kernel = elementwise(
        "if (i < n) y[i] = x[i] * {{ factor }} + {{ threads }};", reference=lambda x, factor: x * factor
    )
    compiled = torch.compile(lambda x, factor: kernel(x.sin(), factor=factor).T + 1, fullgraph=True, dynamic=True)
    for rows, factor in ((3, 2.0), (5, 2.0), (5, 0.5)):
        x = torch.randn(rows, 7, device=device, requires_grad=True)
        y = compiled(x, factor)
        torch.testing.assert_close(y, (x.sin() * factor + 65).T)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], x.cos() * factor)


@pytest.mark.gpu
def test_a_cuda_graph_captures_a_first_call():
    kernel, x, graph = elementwise(name="captured"), torch.zeros(1000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = kernel(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, x * 2)


def test_a_repeated_call_still_copies_views_records_gradients_and_shows_in_the_profiler(device):
    kernel, x = elementwise(), torch.randn(6, 6, device=device)
    first, second = kernel(x), kernel(x)
    assert torch.equal(second, x * 2) and first.data_ptr() != second.data_ptr()
    assert torch.equal(kernel(x.T), x.T * 2)
    assert kernel(x.clone().requires_grad_()).requires_grad
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        kernel(x)
    assert any(event.name.startswith("kgen::") for event in profile.events())
