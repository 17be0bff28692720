"""What the backend asks of Inductor, and the calls that it adds to Inductor's IR."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import sympy
import torch

from kgen import private

# A PyTorch that lacks one of the names fails this import, and `kgen.compile.backend` then leaves the graph to Inductor.
_names = private.compiler_names()

aoti_load, aoti_package = _names.aoti_load_package, _names.aoti_compile_and_package
compile_fx, config = _names.compile_fx, _names.config
real_tensors = _names.unset_fake_temporarily
stable_topological_sort = _names.stable_topological_sort
CustomGraphPass: Any = _names.CustomGraphPass
_ExternCall: Any = _names.ExternKernelAlloc
V = _names.V  # the graph that is being compiled, and its fake mode

Buffer = Any  # a tensor in Inductor's IR. Its sizes and strides are SymPy expressions.

# A max pool of up to 25 taps, which gives each window's winning tap as an int8, and the step from those to indices.
MAX_POOL_WITH_OFFSETS = _names.low_memory_max_pool_with_offsets
OFFSETS_TO_INDICES = _names.low_memory_max_pool_offsets_to_indices

_targets: set[Callable[..., Any]] = set()
_linked_nodes: WeakValueDictionary[int, torch.fx.Node] = WeakValueDictionary()


@contextmanager
def fake_tensors() -> Iterator[None]:
    """Ops run on the fake tensors of the graph that is being compiled."""
    with V.fake_mode, _names.enable_python_dispatcher():
        yield


def example_size(size: int | torch.SymInt) -> int | None:
    """The size in the call that is being compiled, or None if it depends on data. It adds no guard."""
    return size if isinstance(size, int) else size.node.hint


def as_expression(size: int | torch.SymInt) -> sympy.Expr:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def always_equal(a: sympy.Expr | int, b: sympy.Expr | int) -> bool:
    return V.graph.sizevars.statically_known_equals(a, b)


def is_mutation(node: torch.fx.Node) -> bool:
    return isinstance(node.target, private.OpOverload) and private.schema(node.target).is_mutable


def outputs_of(output: torch.fx.Node) -> Sequence[Any]:
    """The graph's results, given its output node."""
    return output.args[0] if isinstance(output.args[0], list | tuple) else output.args


def is_seen_by_caller(output: torch.fx.Node, node: torch.fx.Node) -> bool:
    """For one of the graph's results. The others are saved for the backward pass."""
    seen = output.meta.get("user_visible_output_idxs")
    return not seen or any(each is node and index in seen for index, each in enumerate(outputs_of(output)))


def set_output(output: torch.fx.Node, index: int, node: torch.fx.Node) -> None:
    """Replaces one of the graph's results, which then has the strides of the new node's fake value."""
    results = list(outputs_of(output))
    results[index] = node
    output.args = (tuple(results),) if isinstance(output.args[0], list | tuple) else tuple(results)
    if strides := output.meta.get("original_output_strides"):
        strides[index] = node.meta["val"].stride()


def declared_arguments(op: Any) -> dict[str, Any]:
    """The names of an op's arguments, in order, with their defaults."""
    return {argument.name: argument.default_value for argument in private.schema(op).arguments}


def lowering(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a node's target of a function that takes and gives tensors of Inductor's IR. Call `link_lowerings` last.

    Inductor also runs the body of `torch.cond` or of a loop on fake tensors. The target then gives the node's own.
    """

    @functools.wraps(function)
    def target(*tensors: Any, node_id: int) -> Any:
        node = _linked_nodes[node_id]
        if getattr(V.graph, "current_node", None) is node:
            return function(*tensors)
        return _names.tree_map_only(torch.Tensor, torch.empty_like, node.meta["val"])

    def fake_results(*_: Any, node_id: int) -> Any:
        """Newer versions ask for them again when a fake input's strides or storage change."""
        return _linked_nodes[node_id].meta["val"]

    private.mark_as_lowering(target, fake_results)
    _targets.add(target)
    return target


def link_lowerings(graph: torch.fx.Graph) -> None:
    """Tells each such target which node it is."""
    for node in graph.nodes:
        if node.target in _targets:
            _linked_nodes[id(node)] = node
            node.kwargs = {"node_id": id(node)}


def node_being_lowered() -> torch.fx.Node:
    return V.graph.current_node


def realize(tensor: Buffer) -> tuple[Buffer, Sequence[sympy.Expr] | None]:
    """The tensor in memory, and its strides, or None if they can still be chosen."""
    tensor = _names.ExternKernel.realize_input(tensor)
    return tensor, None if isinstance(tensor.get_layout(), _names.FlexibleLayout) else tensor.get_stride()


def with_strides(tensor: Buffer, strides: Sequence[sympy.Expr]) -> Buffer:
    """The tensor in memory, copied if it lies otherwise already."""
    return _names.ExternKernel.require_exact_strides(_names.ExternKernel.realize_input(tensor), strides)


def dense_strides(sizes: Sequence[sympy.Expr], layout: str) -> Sequence[sympy.Expr]:
    """Inductor 2.13 fails to compare strides that multiply a sum, such as (h - 1) // 2 + 1, by another symbol.

    Such a sum is therefore written as max(1, sum), which SymPy does not multiply out.
    """
    rank = len(sizes)
    inner_first = [1, *range(rank - 1, 1, -1), 0] if layout == "channels_last" else range(rank - 1, -1, -1)
    factors = [sympy.sympify(size) for size in sizes]
    if sum(bool(size.free_symbols) for size in factors[1:]) > 1:
        factors = [_names.Max(1, size, evaluate=False) if size.is_Add else size for size in factors]
    return _names.FlexibleLayout.fill_ordered(factors, list(inner_first))


def in_layout(tensor: Buffer, layout: str = "contiguous") -> Buffer:
    return with_strides(tensor, dense_strides(tensor.get_size(), layout))


def boxed(tensor: Buffer) -> Buffer:
    """As a lowering must give it."""
    if isinstance(tensor, _names.TensorBox):
        return tensor
    return _names.TensorBox(
        tensor if isinstance(tensor, _names.StorageBox | _names.BaseView) else _names.StorageBox(tensor)
    )


def as_vector(tensor: Buffer) -> Buffer:
    """The 1D input of the graph that a dense tensor is a whole view of, or else itself. Each view costs host time."""
    view = _storage(tensor)
    if not isinstance(view, _names.ReinterpretView) or view.get_layout().offset != 0:
        return tensor
    base = _storage(view.data)
    is_vector = isinstance(base, _names.InputBuffer) and list(base.get_stride()) == [1]
    is_whole = is_vector and base.get_dtype() == view.get_dtype() and always_equal(base.get_numel(), view.get_numel())
    return base if is_whole else tensor


def is_computed(tensor: Buffer) -> bool:
    """Whether it is more than a whole input of the graph or result of a call: a copy, for example."""
    return not isinstance(_storage(tensor), _names.InputBuffer | _names.MultiOutput)


def is_constant(tensor: Buffer | None) -> bool:
    """Whether it is a whole tensor that the compiled program itself holds, as an exported model's weights are."""
    return tensor is not None and isinstance(_storage(tensor), _names.ConstantBuffer)


def _storage(tensor: Buffer) -> Buffer:
    return _names.ExternKernel.unwrap_storage_for_input(tensor)


def writes_python() -> bool:
    return not (config.cpp_wrapper or config.fx_wrapper)


def call_op(op: Any, *arguments: Any) -> Any:
    """Adds a call through the dispatcher to the program. Its tensors must be in memory already."""
    return _names.fallback_handler(op, add_to_fallback_set=False)(*arguments)


def graph_state() -> dict[str, Any]:
    """For kgen's own use while one graph is lowered."""
    return vars(V.graph).setdefault("kgen_state", {})


@dataclass
class Definition:
    """An object that the generated module makes when it is imported: `maker(*arguments)`.

    The arguments are literals or other definitions. They must say everything, since Inductor caches the module's text.
    """

    maker: type
    arguments: Sequence[Any]

    def write(self, wrapper: Any) -> str:
        """Adds it to the module, once, and gives its name."""
        while hasattr(wrapper, "parent_wrapper"):  # a subgraph, or a part that a CUDA graph captures
            wrapper = wrapper.parent_wrapper
        names = vars(wrapper).setdefault("kgen_names", {})
        arguments = (each.write(wrapper) if isinstance(each, Definition) else repr(each) for each in self.arguments)
        text = f"{self.maker.__name__}({', '.join(arguments)})"
        if text not in names:
            names[text] = f"kgen{len(names)}"
            wrapper.add_import_once(f"from {self.maker.__module__} import {self.maker.__name__}")
            wrapper.header.writeline(f"{names[text]} = {text}")
        return names[text]


@dataclass
class Item:
    """`results[part][index]` of an earlier call."""

    call: "PythonCall"
    part: int
    index: int

    def codegen_reference(self) -> str:
        return f"{self.call.get_name()}[{self.part}][{self.index}]"


class PythonCall(_ExternCall):
    """A line of the generated program: `results = callee.run(sizes, *tensors)`, where the callee allocates the results.

    With the dtype, sizes and strides of an `only_result`, Inductor provides that tensor, and passes it last. `sizes`
    are nested tuples of sizes and None, and are left out if None. A callee that is an `Item` is called itself.
    """

    inputs: list[Any]
    outputs: list[Any]
    constant_args: list[Any]

    def __init__(
        self,
        callee: Definition | Item,
        sizes: Any,
        tensors: Sequence[Buffer | Item | None],
        only_result: Any = None,
        also_reads: Sequence[Buffer] = (),
    ) -> None:
        device = next(tensor for tensor in tensors if tensor is not None).get_device()  # type: ignore[union-attr]
        layout = _fixed_layout(device, *only_result) if only_result else _names.MultiOutputLayout(device=device)
        super().__init__(layout, also_reads, python_kernel_name="kgen")
        self.callee, self.sizes, self.tensors, self.outputs = callee, sizes, list[Any](), []
        self.inputs = [*self.inputs, callee.call] if isinstance(callee, Item) else self.inputs
        self.add_arguments(sizes, tensors)

    def add_arguments(self, sizes: Any, tensors: Sequence[Buffer | Item | None]) -> None:
        """Appends the tensors, and notes that the call reads these sizes."""
        for tensor in tensors:
            if tensor is not None and not isinstance(tensor, Item):
                self.inputs = [*self.inputs, tensor := self.unwrap_storage_for_input(tensor)]
            self.tensors.append(tensor)
        self.constant_args = [*self.constant_args, *(size for size in _names.tree_leaves(sizes) if size is not None)]

    def should_allocate(self) -> bool:
        return isinstance(self.layout, _names.FixedLayout)

    def own_result(self) -> Buffer:
        return _names.TensorBox.create(self)

    def result(self, index: int, dtype: torch.dtype, shape: Sequence[Any], strides: Sequence[Any]) -> Buffer:
        layout = _fixed_layout(self.get_device_or_error(), dtype, shape, strides)
        output = _names.MultiOutput(layout, self, [(list, index)], skip_size_stride_alignment_checks=True)
        self.outputs = [*self.outputs, output]
        return _names.TensorBox.create(output)

    def codegen(self, wrapper: Any) -> None:
        def written(sizes: Any) -> str:
            if isinstance(sizes, list | tuple):
                return f"({', '.join(map(written, sizes))}{',' * (len(sizes) == 1)})"
            return "None" if sizes is None else wrapper.codegen_sizevar(sizes)

        callee = self.callee
        function = callee.codegen_reference() if isinstance(callee, Item) else f"{callee.write(wrapper)}.run"
        arguments = [] if self.sizes is None else [written(self.sizes)]
        arguments += ["None" if each is None else each.codegen_reference() for each in self.tensors]
        if self.should_allocate():
            wrapper.writeline(f"{function}({', '.join([*arguments, self.get_name()])})")
        else:
            wrapper.writeline(f"{self.get_name()} = {function}({', '.join(arguments)})")


def _fixed_layout(device: torch.device, dtype: torch.dtype, shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    sizes, steps = ([sympy.sympify(each) for each in values] for values in (shape, strides))
    return _names.FixedLayout(device, dtype, sizes, steps)
