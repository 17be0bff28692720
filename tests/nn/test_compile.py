import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import kgen
from kgen.nn.custom_ops import restore_pytorch_calls
from tests.nn.layers import assert_close, assert_same_training, conv, exact, network, pair, passes
from tests.nn.test_conversion import SUBCLASSES

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager", **options})


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_training_runs_kernels(strict, x, launched, dynamic, backend):
    model = network()
    del model[1]  # with nothing left to fuse, Inductor is quick
    model, reference = pair(model, strict)
    model = compiled(model, dynamic=dynamic, backend=backend)
    assert_same_training(model, reference, x)
    assert len(launched) == 10
    if dynamic:
        with torch.compiler.set_stance("fail_on_recompile"):
            for batch, length in ((3, 40), (7, 9), (5, 3)):
                assert_same_training(model, reference, torch.randn(batch, 4, length, device=strict))


def test_compiled_inference_of_subclasses_and_norms(strict, x, launched):
    normed = nn.utils.parametrizations.weight_norm(conv())
    model, reference = pair(nn.Sequential(normed, *(make() for make in SUBCLASSES.values())), strict)
    with torch.inference_mode():
        assert_close(compiled(model)(x[0]), reference(exact(x[0])))
    assert passes(launched) == ["forward"] * 5


@pytest.mark.parametrize("inside", [False, True])
def test_compiled_functions_under_enabled(strict, x, launched, inside):
    layer = conv().to(strict)

    def run(x):
        y, indices = F.max_pool1d(layer(x), 3, 2, 1, return_indices=True)
        return F.avg_pool1d(y, x.shape[1] - 1, 2, 1), indices, F.avg_pool1d(y.double(), 2)

    def run_enabled(x):
        with kgen.enabled():
            return run(x)

    if inside:
        got = compiled(run_enabled, dynamic=True)(x)
    else:
        with kgen.enabled():
            got = compiled(run, dynamic=True)(x)
    assert len(launched) == 3
    assert_close(got, run(x))


def test_compiled_autocast_and_padding_modes(strict, x, launched):
    layer = conv(kgen.nn, device=strict)
    with torch.autocast(strict, torch.bfloat16):
        assert torch.equal(compiled(layer)(x), layer(x))
    assert [step.problem.dtype for step in launched] == ["bfloat16"] * 2
    layer, reference = pair(nn.Conv1d(4, 2, 4, padding="same", padding_mode="reflect"), strict)
    assert_same_training(compiled(layer), reference, x)


def test_compiling_without_kernels_leaves_pytorchs_ops(strict, x, launched, monkeypatch):
    model, reference = pair(network(), strict)
    assert compiled(model)(x[:0]).shape == (0, 4, 11)
    model = compiled(model)
    model(x)
    launched.clear()
    monkeypatch.setenv("KGEN_DISABLE", "1")  # the graph keeps its custom ops, and they run PyTorch's
    assert_same_training(model, reference, x)
    assert not launched


@pytest.mark.parametrize("known_to_have_rows", [False, True])
def test_a_batch_that_depends_on_data(strict, x, launched, known_to_have_rows):
    def run(x, mask):
        x = x[mask]
        if known_to_have_rows:
            torch._check(x.shape[0] > 0)
        return model(x)

    model, reference = pair(network()[:3], strict)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), torch.no_grad():
        for mask in torch.tensor([[True, True], [known_to_have_rows, False]]):
            assert_close(compiled(run)(x, mask.to(strict)), reference(exact(x)[mask]))
    assert len(launched) == 4 * known_to_have_rows


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "kgen":
            self.seen[op, args[0]] = args
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("index", [0, 2, 4])
def test_opcheck(strict, x, index):
    layer = kgen.convert(network()[index]).to(strict)
    with Calls() as calls:
        compiled(layer, backend="eager")(x.mT.contiguous().mT.requires_grad_()).sin().sum().backward()
    assert len(calls.seen) == (3 if index == 0 else 2)
    for (op, _), args in calls.seen.items():
        floats = [isinstance(arg, torch.Tensor) and arg.is_floating_point() for arg in args]
        args = [arg.detach().requires_grad_() if is_float else arg for arg, is_float in zip(args, floats, strict=True)]
        torch.library.opcheck(op, args)


TRACERS = {
    "trace": lambda model, x: torch.jit.trace(model, x),
    "script": lambda model, x: torch.jit.script(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "pre-dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
}


@pytest.mark.parametrize("name", TRACERS)
def test_traced_programs_do_not_need_kgen(strict, x, launched, name):
    if name in ("trace", "script") and not hasattr(torch.jit, name):
        pytest.skip("this PyTorch has no TorchScript")
    model, reference = pair(network().append(SUBCLASSES["functional"]()), strict)
    traced = TRACERS[name](model, x)
    launched.clear()
    x = torch.randn_like(x)
    assert_close(traced(x), reference(exact(x)))
    assert not launched


def test_onnx_export(strict, x):
    onnx = pytest.importorskip("onnx")
    file = io.BytesIO()
    torch.onnx.export(kgen.convert(network().to(strict)), (x,), file, dynamo=False)
    kinds = [node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node]
    assert kinds == ["Conv", "Tanh", "MaxPool", "ConvTranspose", "AveragePool"]


def test_function_transforms(strict, x):
    model, reference = pair(network(), strict)
    per_sample = [torch.func.vmap(torch.func.grad(lambda x, m=m: m(x).sin().sum())) for m in (model, reference)]
    assert_close(per_sample[0](x), per_sample[1](exact(x)))
    assert_close(compiled(per_sample[0])(x), per_sample[1](exact(x)))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent
    assert_close(tangent, torch.func.jvp(reference, (exact(x),), (exact(x).cos(),))[1])


def test_tensor_subclasses_and_fake_tensors(strict, x):
    class Tagged(torch.Tensor):
        pass

    model, reference = pair(network(), strict)
    y = model(x.as_subclass(Tagged))
    assert type(y) is Tagged
    assert_close(y.as_subclass(torch.Tensor), reference(exact(x)))
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert model(x).shape == model(mode.from_tensor(x)).shape == y.shape


def test_flops_are_still_counted(strict, x):
    with FlopCounterMode(display=False) as counter:
        conv(kgen.nn, device=strict)(x)
    assert counter.get_total_flops() == 2 * x.numel() * 4 * 3


def test_a_training_step_with_graph_breaks(strict, x, launched):
    def step(model, x):
        for layer in model:
            x = layer(x)
            torch._dynamo.graph_break()
        return torch.autograd.grad(x.sin().sum(), list(model.parameters()))

    model, reference = pair(network(), strict)
    assert_close(torch.compile(step, backend="eager")(model, x), step(reference, exact(x)))
    assert len(launched) == 9


class Breaking(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.conv, self.inner = conv(), inner

    def forward(self, x):
        x = self.conv(x)
        torch._dynamo.graph_break()
        return self.inner(x)


def test_graph_breaks_in_a_converted_model_cause_no_recompilation(strict, x, launched):
    class Other(nn.Module):
        def forward(self, x):
            return x.sin()

    model, reference = pair(Breaking(Breaking(Other())), strict)
    targets = []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    assert_same_training(torch.compile(model, backend=backend), reference, x)
    assert (set(targets), len(launched)) == ({"kgen.conv", "sin"}, 6)


def test_a_converted_model_compiles_in_place_and_with_hooks(strict, x, launched):
    model, reference = pair(network(), strict)
    for each in (model, reference):
        each[0].register_forward_hook(lambda module, args, y: 2 * y)
    model.compile(backend="aot_eager", fullgraph=True)
    assert_same_training(model, reference, x)
    assert len(launched) == 10


def test_a_backend_can_have_pytorchs_calls_back(strict, x, launched):
    def backend(graph, inputs):
        restore_pytorch_calls(graph)
        return graph

    def run(x):
        with torch.no_grad():
            padded = layer(x)
        return model(x), padded, *kgen.nn.functional.max_pool1d(x, 2, return_indices=True)

    model, layer = kgen.convert(network().to(strict)), conv(kgen.nn, device=strict, padding_mode="circular")
    got = compiled(run, backend=backend)(x.requires_grad_())
    assert not launched
    assert_close(got, run(x))
