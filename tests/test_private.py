"""What kgen assumes of each private name of PyTorch's."""

import ast
import contextlib
import inspect
import re
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import kgen
from kgen import private
from kgen.problems.pytorch import tf32_allowed


def test_every_name_is_found():
    assert private.missing == [] and private.usable()


def names_in(path):
    """Its attributes, the parts of its imports, and its strings that could be names."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        match node:
            case ast.Attribute(attr=text) | ast.ImportFrom(module=text) | ast.alias(name=text):
                found.update(text.split("."))
            case ast.Constant(value=str(text)) if re.fullmatch(r"[\w.:]+", text):
                found.update(re.split(r"[.:]", text))
    return found


def test_no_other_file_names_a_private_part_of_pytorch():
    """That is a name with one leading underscore, which neither kgen nor Python defines."""
    files = sorted(Path(kgen.__file__).parent.rglob("*.py"))
    text = "\n".join(path.read_text("utf-8") for path in files if path.name != "private.py")
    own = set(re.findall(r"(?:def |class |self\.|cls\.|^ *)(_\w+)", text, re.MULTILINE))
    pythons = {"_at_fork_reinit", "_exit", "_getframe"}
    suffixes = {"_backward", "_with_indices", "_with_indices_backward", "_KERNEL"}  # which kgen appends to names
    known = own | pythons | suffixes
    found = {(path.name, name) for path in files for name in names_in(path) - known if re.match(r"_[a-zA-Z]", name)}
    assert {each for each in found if each[0] != "private.py"} == set()
    assert ("private.py", "_call_impl") in found


def test_eager_calls_import_no_compiler():
    program = "import sys, kgen; kgen.enable(); assert not {'torch._dynamo', 'torch._inductor'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


# The keywords that the backend passes to a name. tests/compile runs each name in a real compilation.
KEYWORDS = {
    "aoti_compile_and_package": {"package_path", "inductor_configs"},
    "aoti_load_package": {"device_index"},
    "compile_fx": {"config_patches"},
    "ExternKernelAlloc": {"python_kernel_name"},
    "fallback_handler": {"add_to_fallback_set"},
    "MultiOutput": {"skip_size_stride_alignment_checks"},
    "MultiOutputLayout": {"device"},
}


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module, names in private.COMPILER_NAMES.items() for name in names.split()]
)
def test_a_name_of_the_compiler_is_there(module, name):
    found = resolve_name(f"{module}:{name}")
    assert found == vars(private.compiler_names())[name.lstrip("_")]
    if name in KEYWORDS:
        assert KEYWORDS[name] <= inspect.signature(found).parameters.keys()


def test_private_ops_compute_what_the_backend_takes_them_for():
    x, index = torch.arange(4.0), torch.tensor([3, 0])
    assert private.unsafe_index(x, [index]).tolist() == [3, 0]
    assert private.unsafe_masked_index(x, index > 0, [index], 7).tolist() == [3, 7]
    v, g, dw = torch.randn(2, 3, requires_grad=True), torch.randn(2, 1, requires_grad=True), torch.randn(2, 3)
    norms = v.norm(dim=1, keepdim=True)
    expected = torch.autograd.grad(v * g / norms, (v, g), dw)
    torch.testing.assert_close(private.weight_norm_backward(dw, v, g, norms, 0), expected)


def test_an_op_has_a_schema():
    op = torch.ops.aten.add_.Tensor
    assert isinstance(op, private.OpOverload) and private.schema(op).is_mutable
    assert [(each.name, each.default_value) for each in private.schema(op).arguments][-1] == ("alpha", 1)


WITHOUT_NAMES = """
import operator, warnings, torch
real = operator.attrgetter
operator.attrgetter = lambda path: real("no_such_name")  # which is how kgen.private looks every name up
import kgen.private
operator.attrgetter = real
with warnings.catch_warnings(record=True) as caught, torch.profiler.profile() as profile:
    warnings.simplefilter("always")
    kgen.enable()
    model = torch.nn.Sequential(kgen.nn.Conv1d(2, 2, 3), kgen.nn.ConvTranspose1d(2, 2, 3), torch.nn.MaxPool1d(2))
    with kgen.enabled():
        kgen.convert(model)(torch.ones(1, 2, 8)).sum().backward()
    with torch.no_grad():
        assert kgen.nn.functional.avg_pool1d(torch.ones(1, 1, 4), 2).tolist() == [[[1, 1]]]
assert [str(each.message)[:30] for each in caught if "kgen" in str(each.message)] == ["kgen: PyTorch runs every layer"]
assert model[1].bias.grad.tolist() == [4, 4] and not any("kgen" in event.name for event in profile.events())
"""


def test_missing_names_cost_one_warning(monkeypatch):
    monkeypatch.setenv("KGEN_EMULATE", "1")
    subprocess.run([sys.executable, "-c", WITHOUT_NAMES], check=True)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def without_cudnn():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "enabled", False)
        yield


STATES = {
    "cudnn_enabled": (without_cudnn, lambda: not private.cudnn_enabled()),
    "deterministic": (deterministic, private.deterministic),
    "fp32_precision": (lambda: tf32_allowed(False), lambda: private.fp32_precision("cuda", "conv") != "tf32"),
    "profiler_enabled": (torch.profiler.profile, private.profiler_enabled),
    "dispatch_mode_count": (lambda: FlopCounterMode(display=False), private.dispatch_mode_count),
    "autocast_enabled": (lambda: torch.autocast("cpu"), private.autocast_enabled),
    "transforming": (forward_ad.dual_level, private.transforming),
    "saved_tensor_hooks": (torch.autograd.graph.save_on_cpu, lambda: private.saved_tensor_hooks(True)),
    "has_hooks": (lambda: nn.modules.module.register_module_forward_hook(print), lambda: private.has_hooks(nn.ReLU())),
}


@pytest.mark.parametrize("name", STATES)
def test_a_query_follows_the_public_switch(name):
    switch, query = STATES[name]
    with switch():
        assert query()
    assert not query()


@pytest.mark.parametrize("flags", [{}, {"benchmark": True}, {"deterministic": True}, {"enabled": False}, None])
@pytest.mark.parametrize("tf32", [False, True])
def test_a_convolution_is_passed_on_with_pytorchs_own_flags(device, monkeypatch, flags, tf32):
    def arguments():
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            torch.conv3d(torch.ones(1, 1, 4, 4, 4, device=device), torch.ones(1, 1, 2, 2, 2, device=device))
        return [event.concrete_inputs for event in profile.function_events if event.name == "aten::_convolution"]

    for name, value in (flags or {}).items():
        monkeypatch.setattr(torch.backends.cudnn, name, value)
    with kgen.enabled(), tf32_allowed(tf32), deterministic() if flags is None else contextlib.nullcontext():
        ((*_, benchmark, is_deterministic, enabled, allows_tf32),) = arguments()
    expected = {"benchmark": False, "deterministic": flags is None, "enabled": True} | (flags or {})
    assert ([benchmark, is_deterministic, enabled], allows_tf32) == (list(expected.values()), tf32)


def test_which_ops_are_composite():
    assert private.has_kernel("aten::max_pool2d", "CompositeImplicitAutograd")
    assert private.has_kernel("aten::adaptive_avg_pool2d", "CompositeImplicitAutograd")
    assert not private.has_kernel("aten::convolution", "CompositeImplicitAutograd")


def test_the_precision_setters_keep_the_older_flag_readable():
    with tf32_allowed(False):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee" and not torch.backends.cudnn.allow_tf32


@pytest.mark.filterwarnings("ignore")
def test_transforms_and_tracing_are_seen():
    seen = []

    def look(x):
        seen.append((private.functorch_active(), private.jit_tracing(), private.transforming()))
        return x + 1

    torch.vmap(look)(torch.ones(1))
    assert seen == [(True, False, True)]
    if hasattr(torch.jit, "trace"):
        torch.jit.trace(look, torch.ones(1), check_trace=False)
        assert seen[1] == (False, True, True)
        assert private.script_attributes(torch.jit.script(nn.BatchNorm1d(1))).keys() >= {"training", "running_mean"}


def test_the_allocators_give_what_is_asked(device):
    tensor = getattr(private, f"empty_strided_{device}")((2, 3), (1, 2), torch.half)
    assert (tensor.shape, tensor.stride(), tensor.dtype, tensor.device.type) == ((2, 3), (1, 2), torch.half, device)


@pytest.mark.gpu
def test_the_current_gpu_and_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.current_raw_stream(private.current_gpu()) == stream.cuda_stream


def test_a_profiler_range_is_one_event():
    with torch.profiler.profile() as profile, private.profiler_range("a range"):
        pass
    assert [event.name for event in profile.events()].count("a range") == 1


def test_autograds_nodes():
    number, seen = private.next_sequence_number(), []
    y = torch.ones((), requires_grad=True).sin()
    y.grad_fn.register_prehook(lambda _: seen.append(private.sequence_number(private.current_autograd_node())))
    y.backward()
    assert seen == [number] and private.current_autograd_node() is None


def test_a_version_can_be_put_back():
    x = torch.ones((), requires_grad=True) * 1
    y, before = x.sin(), private.version(x)
    x.detach().mul_(1)
    assert private.version(x) > before
    private.set_versions((x,), (before,))
    y.backward()


@pytest.mark.filterwarnings("ignore")
def test_which_tensors_are_ordinary(device):
    x = torch.ones(2, 2, device=device)
    with torch.inference_mode():
        assert all(map(private.is_ordinary, (x, x + 1, nn.Parameter(x), x.mT)))
    others = (torch._neg_view(x), x.to_sparse(), torch._subclasses.FakeTensorMode().from_tensor(x))
    assert not any(map(private.is_ordinary, (*others, torch.nested.nested_tensor([x]))))


def test_a_tensor_guard_sees_all_but_values_and_addresses(device):
    x = torch.ones(2, 3, device=device)
    matches = private.tensor_guard(x)
    assert matches(torch.zeros(3, 3, device=device)[1:])
    others = (x[:1], x.mT.contiguous().mT, x.half(), x.to("meta"), x.clone().requires_grad_(), torch._neg_view(x))
    assert not any(map(matches, (*others, x.to_sparse(), nn.Parameter(x, requires_grad=False), x[None], None)))
    with torch.autocast(device):
        assert not matches(x)
    if hasattr(torch.jit, "trace"):
        assert torch.jit.trace(lambda y: y + int(matches(x)), 0 * x, check_trace=False)(x).equal(x)
    assert private.tensor_guard(x, x)(x, x) and not private.tensor_guard(x, x)(x, x[:1])


def test_a_resized_guard_frees_only_the_first_tensors_sizes():
    w = torch.ones(3, 2)
    matches = private.resized_tensor_guard((None, 3), torch.ones(2, 3), w)
    assert matches(torch.ones(3, 5).mT, w)
    assert not any(matches(x, w) for x in (torch.ones(2, 4), torch.ones(2, 3, 1), torch.ones(2, 3).half()))
    assert not any(matches(torch.ones(2, 3), other) for other in (w[:2], w.mT.contiguous().mT))


def test_torch_functions_can_be_switched_off():
    with torch.device("meta"), private.no_torch_function():
        assert torch.empty(1).is_cpu


def test_a_module_is_called_through_its_instances_method():
    module = nn.ReLU()
    setattr(module, private.CALL_METHOD, lambda x: "mine")
    assert module(None) == "mine"


def test_a_convolution_computes_through_its_method():
    conv = nn.Conv1d(1, 1, 1)
    assert private.has_conv_method_of(conv, nn.Conv1d)
    setattr(conv, private.CONV_METHOD, lambda x, weight, bias: "mine")
    assert conv(None) == "mine" and not private.has_conv_method_of(conv, nn.Conv1d)


def test_what_modules_hold():
    conv = nn.Conv1d(1, 1, 4, padding="same", padding_mode="reflect", bias=False)
    assert (list(private.pad_argument(conv)), private.has_bias(conv), private.single(3)) == ([1, 2], False, (3,))
    assert list(private.output_padding(nn.ConvTranspose1d(1, 1, 3, 2), torch.ones(1, 1, 4), [10])) == [1]
    assert private.is_compiled(torch.compile(conv)) and private.dynamo_imported() and not private.is_compiled(conv)
    assert dict(torch.compile(conv).named_children()) == {private.COMPILED_CHILD: conv}
    conv.compile()
    assert private.is_compiled(conv)


def test_a_library_can_be_unregistered():
    library = torch.library.Library("kgen_test", "FRAGMENT")
    library.define("nothing() -> ()")
    private.unregister(library)
    assert not hasattr(torch.ops.kgen_test, "nothing")


def test_dynamo_obeys_the_marks():
    @private.constant_when_compiled
    def constant():
        return len(Path.cwd().parts) * 0  # which Dynamo cannot trace

    @private.never_compiled
    def skipped(x):
        return x.sin(), torch.compiler.is_dynamo_compiling()

    assert torch.compile(lambda x: x + constant(), backend="eager", fullgraph=True)(torch.ones(())) == 1
    assert not torch.compile(skipped, backend="eager")(torch.ones(()))[1]
