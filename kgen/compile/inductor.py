"""Every private name of Dynamo and Inductor that the backend uses."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import EntryPoint
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends import registry
from torch._inductor import config, ir
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._inductor.virtualized import V
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import unset_fake_temporarily as real_tensors

__all__ = ["CustomGraphPass", "OpOverload", "compile_fx", "config", "real_tensors", "stable_topological_sort"]

Buffer = Any  # a tensor in Inductor's IR. Its sizes and strides are SymPy expressions.


def announce_backend(name: str, location: str) -> None:
    """Does what the entry point does, for a checkout that is not installed.

    `register_backend` would fail here, since Dynamo itself calls it after it has imported an entry point.
    """
    registry._BACKENDS.setdefault(name, EntryPoint(name, location, "torch_dynamo_backends"))


def config_patches(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """Inductor's settings for torch.compile's `mode` and `options`, checked as its own backend checks them."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def float_attributes(graph: torch.fx.Graph) -> Iterator[tuple[Hashable, torch.SymFloat, float]]:
    """Each float that Dynamo has read from an attribute and left variable: where it is, its symbol, and its value."""
    compile_id = torch._guards.CompileContext.current_compile_id()
    for node in graph.find_nodes(op="call_method", target="item"):
        number, argument = node.meta.get("example_value"), node.all_input_nodes[0].meta.get("grapharg")
        is_float = isinstance(number, torch.SymFloat) and number.node.hint is not None
        if is_float and compile_id and argument and "." in argument.source.name:
            yield (compile_id.frame_id, argument.source.name), number, number.node.hint


@contextmanager
def fake_tensors() -> Iterator[None]:
    """Ops run on the fake tensors of the graph that is being compiled."""
    with V.fake_mode, enable_python_dispatcher():
        yield


def example_size(size: int | torch.SymInt) -> int | None:
    """The size in the call that is being compiled, or None if it depends on data. It adds no guard."""
    return size if isinstance(size, int) else size.node.hint


def as_expression(size: int | torch.SymInt) -> sympy.Expr:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def always_equal(a: sympy.Expr | int, b: sympy.Expr | int) -> bool:
    return V.graph.sizevars.statically_known_equals(a, b)


def is_mutation(node: torch.fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def declared_arguments(op: Any) -> dict[str, Any]:
    """The names of an op's arguments, in order, with their defaults."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def lowering(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function as a node's target that Inductor calls with IR tensors, and never with fake ones."""
    function._inductor_lowering_function = True  # type: ignore[attr-defined]
    return function


def node_being_lowered() -> torch.fx.Node:
    return V.graph.current_node


def realize(tensor: Buffer) -> tuple[Buffer, Sequence[sympy.Expr] | None]:
    """The tensor in memory, and its strides, or None if they can still be chosen."""
    tensor = ir.ExternKernel.realize_input(tensor)
    return tensor, None if isinstance(tensor.get_layout(), ir.FlexibleLayout) else tensor.get_stride()


def with_strides(tensor: Buffer, strides: Sequence[sympy.Expr]) -> Buffer:
    """The tensor in memory, copied if it lies otherwise already."""
    return ir.ExternKernel.require_exact_strides(ir.ExternKernel.realize_input(tensor), strides)


def dense_strides(sizes: Sequence[sympy.Expr], channels_last: bool) -> Sequence[sympy.Expr]:
    inner_first = [1, *range(len(sizes) - 1, 1, -1), 0] if channels_last else range(len(sizes) - 1, -1, -1)
    return ir.FlexibleLayout.fill_ordered(sizes, list(inner_first))


class PythonCall(ir.ExternKernelAlloc):
    """A line of the generated program: `results = name(sizes, *tensors)`. `definition` goes at its module's top.

    `sizes` is a tuple whose items are tuples of sizes, or None. The callee allocates a tuple of results.
    """

    def __init__(self, name: str, definition: str, sizes: Sequence[Any], tensors: Sequence[Buffer | None]) -> None:
        present = [tensor for tensor in tensors if tensor is not None]
        used_sizes = [sympy.sympify(size) for group in sizes for size in group or ()]
        layout = ir.MultiOutputLayout(device=present[0].get_device())
        super().__init__(layout, present, used_sizes, python_kernel_name=name)
        self.definition, self.sizes, self.given = definition, sizes, [tensor is not None for tensor in tensors]
        self.outputs = []

    def result(self, index: int, dtype: torch.dtype, shape: Sequence[Any], strides: Sequence[Any]) -> Buffer:
        layout = ir.FixedLayout(self.layout.device, dtype, list(shape), list(strides))
        output = ir.MultiOutput(layout, self, [(list, index)], skip_size_stride_alignment_checks=True)
        self.outputs = [*self.outputs, output]
        return ir.TensorBox.create(output)

    def codegen(self, wrapper: Any) -> None:
        module = wrapper
        while hasattr(module, "parent_wrapper"):  # a subgraph, or a part that a CUDA graph captures
            module = module.parent_wrapper
        defined = vars(module).setdefault("kgen_definitions", set())
        if self.definition not in defined:
            defined.add(self.definition)
            module.header.writelines(self.definition.splitlines())
        sizes = ", ".join("None" if group is None else wrapper.codegen_shape_tuple(group) for group in self.sizes)
        inputs: Iterator[Any] = iter(self.inputs)
        tensors = ", ".join(next(inputs).codegen_reference() if given else "None" for given in self.given)
        wrapper.writeline(f"{self.get_name()} = {self.python_kernel_name}(({sizes},), {tensors})")
