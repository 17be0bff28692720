import re

import pytest
import torch

import kgen
from kgen.check.errors import WrongResult
from kgen.generator import H100, default_config
from kgen.ops.template import KernelError
from kgen.runtime import CompileError, Emulator, LaunchError, compile_cubin
from kgen.tuner.check import check
from tests.kernel.templates import DOUBLE, SIGNATURE, elementwise

# Its four lines become many, so the rendered source's numbers are not the template's.
UNROLLED = '#include "lib/common.cuh"\n{% for k in range(9) %}\nconstexpr int c{{ k }} = {{ k }};\n{% endfor %}'


def checked(kernel, x, **keywords):
    entry = kernel.entry(*x if isinstance(x, tuple) else [x], **keywords)
    check(entry.problem, default_config(entry.problem, H100, entry.shape), entry.shape, fills=["normal"])


@pytest.mark.parametrize(
    ("body", "cause"), [("y[i] = {{ thread }};", "'thread' is undefined"), ("y[i] = x[i] * missing;", "missing")]
)
def test_a_jinja_or_cuda_error_shows_the_templates_own_line(device, body, cause):
    with pytest.raises(CompileError) as caught:
        elementwise(body, head=UNROLLED)(torch.ones(3, device=device))
    first, line = str(caught.value).splitlines()
    assert first.startswith("the template, line 7: ") and cause in first and line.strip() == body


def test_nvrtcs_errors_are_explained_as_well():
    for kernel, expected in (
        (elementwise("y[i] = missing;", head=UNROLLED), 'line 7: identifier "missing" is undefined'),
        (elementwise(signature=SIGNATURE.replace("long long", "int")), "argument 3 of 3 must be a long long"),
    ):
        with pytest.raises(CompileError) as caught:
            compile_cubin(kgen.source(kernel, torch.ones(3)), H100)
        assert expected in kernel.definition.template.explain_error(str(caught.value))


def test_a_jinja_syntax_error_shows_when_the_kernel_is_made(tmp_path):
    (path := tmp_path / "my-kernel.cu").write_text('extern "C" __global__ void kernel() {\n  {% if %}\n}')
    with pytest.raises(CompileError, match=r"my-kernel\.cu, line 2: Jinja"):
        kgen.Kernel(path, reference=abs, launch=abs)


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        (SIGNATURE + ", float extra", "must take 3 arguments: a pointer to float32 for input0, a pointer"),
        (SIGNATURE.replace("long long", "int"), "argument 3 of 3 must be a long long for args[0]"),
        ("const double* x, float* y, long long n", "argument 1 of 3 must be a pointer to float32 for input0"),
    ],
)
def test_a_signature_that_does_not_match_the_call(device, signature, message):
    with pytest.raises(CompileError, match="signature does not match.*" + re.escape(message)):
        elementwise(signature=signature)(torch.ones(3, device=device))


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (kgen.Launch(1, 2048), "block must be a whole number from 1 to 1024, not 2048"),
        (kgen.Launch(1, (64, 32)), "at most 1024 threads, not 2048"),
        (kgen.Launch(0, 32), "grid must be"),
        (kgen.Launch(1.5, 32), "grid must be"),
        (kgen.Launch((1, 70000), 32), "grid.y must be"),
        (kgen.Launch(1, 32, shared_bytes=2**20), "shared_bytes must be"),
        (kgen.Launch(1, 32, ["3"]), "args holds ints and floats"),
        ((1, 32), "must return a kgen.Launch"),
    ],
)
def test_an_illegal_launch(device, launch, message):
    with pytest.raises(KernelError, match=f"threads=64: .*{message}"):
        elementwise(launch=lambda x: launch, name=f"illegal{abs(hash(repr(launch)))}")(torch.ones(3, device=device))


def test_the_emulator_names_the_line_of_a_write_out_of_bounds(monkeypatch):
    monkeypatch.setenv("KGEN_EMULATE", "1")
    with pytest.raises(LaunchError, match=r"line 7: .*out-of-bounds write .* argument 2.*\n    y\[i\] = 0;"):
        elementwise("y[i] = 0;", head=UNROLLED)(torch.ones(63))


def test_the_emulator_shows_static_shared_memory_that_another_block_wrote():
    body = "__shared__ float two; if (i == 0) two = 2; __syncthreads(); if (i < n) y[i] = x[i] * two;"
    entry = elementwise(body).entry(torch.ones(64 * 9))
    with pytest.raises(WrongResult, match="512 of 576 elements"):
        check(entry.problem, default_config(entry.problem, H100, entry.shape), entry.shape, Emulator())


def test_the_check_names_the_first_wrong_element_at_any_scale():
    for scale in (1e-12, 1.0, 1e12):
        options = {"reference": lambda x, scale: x * scale}
        checked(elementwise("if (i < n) y[i] = x[i] * {{ scale }};", **options), torch.ones(9, 9), scale=scale)
        wrong = elementwise("if (i < n) y[i] = (x[i] + (i >= 12) * 1e-3f) * {{ scale }};", **options)
        with pytest.raises(WrongResult, match=r"output0\[1, 3\] is .* 69 of 81 elements"):
            checked(wrong, torch.ones(9, 9), scale=scale)


def test_an_output_with_no_axes_and_an_integer_one():
    signature = "const float* x, float* total, long long* count, long long n"
    body = "if (i == 0) { *total = 0, *count = %s; for (int j = 0; j < n; ++j) *total += x[j], *count += x[j] > 0; }"
    options = {"signature": signature, "reference": lambda x: (x.sum(), (x > 0).sum())}
    checked(elementwise(body % 0, **options), torch.ones(5000))
    with pytest.raises(WrongResult, match=r"output1.* exactly"):
        checked(elementwise(body % 1, **options), torch.ones(5000))


def test_the_author_may_state_the_tolerance():
    rough = "if (i < n) y[i] = x[i] * 2.002f;"
    checked(elementwise(rough, rtol=2e-3), torch.ones(99))
    with pytest.raises(WrongResult):
        checked(elementwise(rough, rtol=5e-4, atol=0), torch.ones(99))


def test_the_check_takes_the_authors_inputs_and_refuses_to_pass_on_nothing():
    options = {"body": "if (i < n) y[i] = x[i] > 100 ? sqrtf(x[i] - 100) : 0;", "reference": lambda x: (x - 100).sqrt()}
    checked(elementwise(**options, inputs=lambda x: torch.rand_like(x) + 101), torch.ones(99))
    with pytest.raises(KernelError, match="never finite"):
        checked(elementwise(**options), torch.ones(99))


def test_random_integers_are_valid_indices():
    gather = elementwise(
        "if (i < n) y[i] = table[x[i]];",
        "const long long* x, const float* table, float* y, long long n",
        reference=lambda x, table: table[x],
    )
    checked(gather, (torch.zeros(99, dtype=torch.int64), torch.ones(5)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"knobs": {"threads": []}}, "needs 1 to"),
        ({"knobs": {"threads": 64}}, "needs a list"),
        ({"knobs": {"T": [1]}}, "cannot name a knob"),
        ({"name": "a*/b"}, "`name` must be"),
        ({"rtol": -1}, "`rtol` must be"),
        ({"reference": None}, "`reference` must be a function"),
        ({"reference": lambda x: 3}, "must return a tensor"),
        ({"reference": lambda x: x.nonzero()}, "failed on meta tensors"),
        ({"legal": lambda threads: False}, "accepts no combination"),
        ({"launch": lambda x, block: None}, "`launch` raised TypeError"),
    ],
)
def test_a_bad_definition(device, options, message):
    with pytest.raises(KernelError, match=message):
        elementwise(DOUBLE, **options)(torch.ones(3, device=device))


def test_a_bad_call(device):
    x = torch.ones(3, device=device)
    for inputs, keywords, message in (
        ((x, 3.0), {}, "by position"),
        ((), {}, "takes 1 to 12 tensors"),
        ((x,), {"other": x}, "pass the tensor other by position"),
        ((x,), {"threads": 32}, "set by kgen"),
        ((x,), {"mode": '"; /*'}, "mode.*plain name"),
        ((x, x.to("meta")), {}, "several devices"),
        ((x.cfloat(),), {}, "complex64"),
    ):
        with pytest.raises(KernelError, match=message):
            elementwise()(*inputs, **keywords)
