"""Whatever works on the plain model gives the same result on kgen, with the real libraries."""

import contextlib
import copy
import functools

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import kgen
from tests.nn.layers import conv, network, passes

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")


@pytest.fixture(params=["convert", "enabled"])
def assert_same(request, strict, launched):
    """Checks `scenario(prepare)`, where `prepare(model)` puts a model on the device and, the second time, on kgen."""

    def check(scenario, on_kernels=True):
        torch.manual_seed(0)
        expected = scenario(lambda model: model.to(strict))
        assert not launched
        torch.manual_seed(0)
        with kgen.enabled() if request.param == "enabled" else contextlib.nullcontext():
            convert = kgen.convert if request.param == "convert" else lambda model: model
            got = scenario(lambda model: convert(model.to(strict)))
        assert bool(launched) or not on_kernels
        if isinstance(expected, str):
            assert got == expected
        else:
            torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)

    return check


@pytest.mark.parametrize("method", ["DeepLift", "IntegratedGradients", "LayerDeepLift"])
def test_captum(assert_same, x, method):
    attr = pytest.importorskip("captum.attr")

    def scenario(prepare):
        # The windows must not overlap. DeepLift calls max_unpool1d, whose threads race on CUDA if an index repeats.
        model = prepare(nn.Sequential(conv(), nn.MaxPool1d(2, 2, 1), nn.Flatten(), nn.Linear(40, 2)).eval())
        layers = [model[0]] * method.startswith("Layer")
        return getattr(attr, method)(model, *layers).attribute(x.clone().requires_grad_(), x.cos(), target=0)

    assert_same(scenario)


def test_per_sample_gradients(assert_same, x):
    def scenario(prepare):
        model = prepare(network())

        def loss(parameters, sample):
            return torch.func.functional_call(model, parameters, sample[None]).sin().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)

    assert_same(scenario)


def test_fusing_and_quantizing(assert_same, x):
    quantization = pytest.importorskip("torch.ao.quantization")

    def scenario(prepare):
        stubs = quantization.QuantStub(), quantization.DeQuantStub()
        model = prepare(nn.Sequential(stubs[0], conv(), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(3, 2, 1), stubs[1]))
        model = quantization.fuse_modules(model.eval(), [["1", "2", "3"]])
        model.qconfig = quantization.get_default_qconfig()
        model = quantization.prepare(model)
        return model(x), quantization.convert(model.cpu())(x.cpu())

    assert_same(scenario)


def test_fx_keeps_layers_whole_with_their_hooks(assert_same, x):
    from torch.fx.experimental.optimization import fuse

    def scenario(prepare):
        model, seen = prepare(network().insert(1, nn.BatchNorm1d(4)).eval()), []
        model[3].register_forward_hook(lambda module, args, y: seen.append(tuple(y.shape)))
        traced = torch.fx.symbolic_trace(model)
        traced(x)
        return f"{[node.op for node in traced.graph.nodes]} {seen} {fuse(model)}"

    assert_same(scenario)


def test_operation_counters(assert_same, x):
    def scenario(prepare):
        with FlopCounterMode(display=False) as counter:
            prepare(network())(x).sum().backward()
        return str(counter.get_flop_counts())

    assert_same(scenario)


def test_function_and_dispatch_modes_see_the_same_calls(assert_same, x):
    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append((func.__name__, len(args), list(kwargs or ())))
            return func(*args, **(kwargs or {}))

    class Ops(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **(kwargs or {}))

    def scenario(prepare):
        model = prepare(network())
        seen.clear()
        for mode in (Functions, Ops):
            with mode():
                model(x).sum().backward()
        return str(seen)

    seen = []
    assert_same(scenario)


def test_selective_checkpointing_saves_convolutions(assert_same, x, launched):
    def scenario(prepare):
        model = prepare(network())
        policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])
        checkpoint(model, x, use_reentrant=False, context_fn=policy).sin().sum().backward()
        return model[0].weight.grad

    assert_same(scenario)
    assert passes([call for call in launched if call.what.startswith("Conv")]).count("forward") == 2


@pytest.mark.parametrize("hook_first", [False, True])
def test_accelerates_hooks(assert_same, x, launched, hook_first):
    accelerate = pytest.importorskip("accelerate")

    def scenario(prepare):
        model = network()
        if hook_first:
            accelerate.hooks.attach_execution_device_hook(model, x.device)
        with torch.no_grad():
            return accelerate.cpu_offload(prepare(model), x.device)(x)

    assert_same(scenario)
    assert len(launched) == 4


def test_a_transformers_model_that_calls_functions(assert_same, strict, launched):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.Lfm2Config(**sizes, num_attention_heads=2, num_key_value_heads=2, layer_types=["conv"])
    ids = torch.arange(12, device=strict).view(2, 6)

    def scenario(prepare):
        model = prepare(transformers.Lfm2ForCausalLM(config).train())
        model.gradient_checkpointing_enable()
        model(ids, labels=ids, use_cache=False).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_same(scenario)
    assert passes(launched) == ["forward", "forward", "grad_input", "grad_weight"]


def test_lazy_layers_from_a_checkpoint(assert_same, x):
    def scenario(prepare):
        model = prepare(nn.LazyConv1d(4, 3, padding=1))
        model.load_state_dict(conv().state_dict())
        return model(x), float(type(model) is nn.Conv1d)

    assert_same(scenario)


def test_subclasses_that_depend_on_their_class(assert_same, x):
    registry = []

    class Registered(nn.Module):
        def __init_subclass__(cls):
            registry.append(cls)

    class Old(Registered, nn.Conv1d):
        def forward(self, x):
            return super(type(self), self).forward(x)

    assert_same(lambda prepare: prepare(Old(4, 4, 3, padding=1))(x))
    assert registry == [Old]


def test_shallow_copies_and_replicas_use_their_own_weights(assert_same, x):
    def scenario(prepare):
        layer = prepare(conv())
        twin, replica = copy.copy(layer), layer._replicate_for_data_parallel()
        twin._parameters = {"weight": 2 * layer.weight, "bias": None}
        replica.weight, replica.bias = 3 * layer.weight, None
        return twin(x), replica(x), layer(x)

    assert_same(scenario)


@pytest.mark.parametrize(
    "padding", [numpy.float64(0), numpy.int64(0), numpy.array([0]), torch.tensor(0), torch.tensor(0.0), False, 0.0]
)
def test_numpy_arguments_do_not_depend_on_earlier_calls(assert_same, x, padding):
    def outcome(layer):
        try:
            return layer(x).tolist()
        except (TypeError, RuntimeError) as error:
            return type(error)

    def scenario(prepare):
        return str([outcome(prepare(nn.MaxPool1d(2, padding=each))) for each in (numpy.float64(0), 0, padding)])

    assert_same(scenario)
