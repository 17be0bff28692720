"""What the backend's tests share."""

import contextlib
import copy
from dataclasses import dataclass, field

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.utils import detect_fake_mode
from torch._inductor.compile_fx import compile_fx, fake_tensor_prop
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

from kgen.compile.hyperparameters import float_attributes_fixed
from kgen.compile.launch_weights import DerivedWeights, WeightNormBackward
from kgen.compile.layout_plan import kgen_laid_out
from kgen.compile.nodes import dtype_name, example_shape, fake
from kgen.compile.readers import is_view
from kgen.compile.rewrite import with_passes
from kgen.compile.sites import site_of, sites_in
from kgen.compile.sizes import kgen_size
from kgen.compile.weight_gradients import kgen_norm_gradients
from kgen.compile.weights import described_weights, kgen_weights
from kgen.nn.layouts import with_strides
from kgen.nn.observers import observed_by
from kgen.problems import Problem
from kgen.problems.pytorch import offsets_from_indices, pytorch_call


class _Interpreter(torch.fx.Interpreter):
    """Runs a rewritten graph at the sizes that it was compiled for, with PyTorch's ops for each site."""

    def run_node(self, node):
        inputs, site = self.map_nodes_to_values(node.args, node), site_of(node)
        if node.target is kgen_size:
            return example_shape([fake(node)])[0]
        if node.target is kgen_weights:
            dtypes = dtype_name(node.args[0]), str(fake(node)[0].dtype).removeprefix("torch.")
            return DerivedWeights(described_weights(node), *dtypes, str(inputs[0].device)).run(*inputs)
        if node.target is kgen_norm_gradients:
            shapes = [example_shape(each.shape) for each in fake(node)]
            backward = WeightNormBackward(shapes, dtype_name(node.args[0]), str(inputs[0].device))
            return backward.run(*(each.contiguous() for each in inputs))
        if node.target is kgen_laid_out:
            return with_strides(inputs[0], example_shape(fake(node).stride()))
        if site is None:
            return super().run_node(node)
        problem = Problem(site.layer, site.dtype, pass_=site.pass_, fusion=site.fusion)
        operands = problem.operands(site.example_shape)
        read = [(each, tensor) for each, tensor in zip(operands, inputs, strict=False) if each]
        read = [(each, x[..., None, None] if x.ndim == 2 else x) for each, x in read]  # a linear layer's weight
        assert [(each.shape, getattr(torch, each.dtype)) for each, _ in read] == [(x.shape, x.dtype) for _, x in read]
        found = pytorch_call(
            problem, site.example_shape, {each.name: tensor for each, tensor in read}, as_kernel=True
        )()
        if site.pass_ == "forward_train":
            found["offsets"] = offsets_from_indices(site.layer, site.example_shape, found["indices"]).char()
        written = zip(operands[len(inputs) :], fake(node), strict=True)
        return [each and _laid_out_as(found[each.name], example) for each, example in written]


def _laid_out_as(tensor, example):
    assert (tensor.shape, tensor.dtype) == (example_shape(example.shape), example.dtype)
    return tensor.new_empty_strided(tensor.shape, example_shape(example.stride())).copy_(tensor)


@dataclass
class Rewriting:
    """A backend that rewrites graphs as kgen's does, and interprets them. It builds no kernel, so it is quick."""

    options: dict = field(default_factory=dict)
    graphs: list = field(default_factory=list)

    def __call__(self, module, inputs):
        patches = with_passes(self.options)
        with float_attributes_fixed(module.graph):
            return compile_fx(module, inputs, inner_compile=self._rewrite, config_patches=patches)

    def _rewrite(self, module, inputs, is_inference=False, **_):
        view_to_reshape(module)
        with torch.no_grad(), V.set_fake_mode(fake_tensor_prop(module, inputs) or detect_fake_mode(inputs)):
            post_grad_passes(module, is_inference)
        self.graphs.append(module.graph)
        return make_boxed_func(_Interpreter(module).run)

    @property
    def sites(self):
        return [site for graph in self.graphs for _, site in sites_in(graph)]

    @property
    def left(self):
        """The names of the ops that Inductor would still have to compute."""
        nodes = (node for graph in self.graphs for node in graph.nodes)
        ops = (node for node in nodes if isinstance(node.target, torch._ops.OpOverload) and not is_view(node))
        return [node.target.overloadpacket.__name__ for node in ops]


def rewritten(function, *inputs, dynamic=False, backward=False, **options):
    """Checks the rewritten graphs against float64, and returns their `Rewriting`."""
    backend = Rewriting(options)
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    assert_as_accurate_as_eager(compiled, function, *inputs, backward=backward)
    return backend


def results_of(function, model, inputs, backward):
    """Its outputs, and then the gradients of the inputs and parameters that require one."""
    with torch.set_grad_enabled(backward):
        outputs = tree_leaves(function(*inputs))
    if not backward:
        return outputs
    random = torch.Generator().manual_seed(0)
    ends = [each for each in outputs if each.requires_grad]
    tangents = [torch.randn(each.shape, generator=random).bfloat16().to(each) for each in ends]
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    starts = [each for each in (*inputs, *parameters) if each.requires_grad]
    return [*outputs, *torch.autograd.grad(ends, starts, tangents, materialize_grads=True)]


def assert_as_accurate_as_eager(compiled, model, *inputs, backward=False):
    """Each result has eager mode's shape and type, and about its distance from float64, or less."""
    exact_model = copy.deepcopy(model).double() if isinstance(model, torch.nn.Module) else model
    exact_inputs = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    with torch.autocast(inputs[0].device.type, enabled=False):
        exact = results_of(exact_model, exact_model, exact_inputs, backward)
    got, eager = (results_of(function, model, inputs, backward) for function in (compiled, model))
    autocast = [torch.get_autocast_dtype(inputs[0].device.type)] * torch.is_autocast_enabled(inputs[0].device.type)
    rounding = max(torch.finfo(dtype).eps for dtype in (inputs[0].dtype, *autocast))
    for index, (ours, theirs, right) in enumerate(zip(got, eager, exact, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), index
        error, eager_error = ((each.double() - right.double()).norm() for each in (ours, theirs))
        # Both errors are random. Sums in another order move them by a few roundings, which float32 shows most.
        slack = (32 if rounding < 1e-6 else 1) * rounding * right.double().norm()
        assert error <= 2 * eager_error + slack, f"result {index}: {error:.3g}, and eager mode's {eager_error:.3g}"
    return got


class _Watcher:
    dry_run = False

    def __init__(self):
        self.calls = []

    def sees_this_thread(self):
        return True

    def watch(self, call):
        if call.problem is not None:
            self.calls.append(call)
        return contextlib.nullcontext()


@contextlib.contextmanager
def observed_calls():
    """Collects an `ObservedCall` for each pass that comes to kgen. Weights are then not packed together."""
    with observed_by(watcher := _Watcher()):
        yield watcher.calls


class Model(torch.nn.Module):
    """Calls `function` with its inputs, and then its layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def steps(expression):
    return [step[0] for step in expression.steps]
