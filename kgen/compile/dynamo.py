"""What the backend asks of Dynamo."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

import torch

from kgen import private

_names = private.compiler_names()


def float_attributes(graph: torch.fx.Graph) -> Iterator[tuple[Hashable, torch.SymFloat, float]]:
    """Each float that Dynamo has read from an attribute and left variable: where it is, its symbol, and its value."""
    compile_id = _names.CompileContext.current_compile_id()
    for node in graph.find_nodes(op="call_method", target="item"):
        number, argument = node.meta.get("example_value"), node.all_input_nodes[0].meta.get("grapharg")
        is_float = isinstance(number, torch.SymFloat) and number.node.hint is not None
        if is_float and compile_id and argument and "." in argument.source.name:
            yield (compile_id.frame_id, argument.source.name), number, number.node.hint


def release_float_symbols(names: set[str]) -> None:
    _names.TensorifyState.force_specializations -= names


def has_left_code_to_eager_mode() -> bool:
    """Whether Dynamo has met a graph break in this process, or has given up on a function."""
    return any(_names.counters.get(kind) for kind in ("graph_break", "unimplemented"))


def trace_known_items(context: Callable[[], Any]) -> None:
    """For the backend that has this context, `item()` is no graph break where Dynamo knows the tensor's value.

    That is so for a size which the code has just put into a tensor. `capture_scalar_outputs` would also trace the
    values that depend on data, and fails on models that pad by such a value.
    """
    breaking = _names.TensorVariable.method_item

    def method_item(tensor: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
        is_known = getattr(tensor.as_proxy().node.meta.get("example_value"), "constant", None) is not None
        if is_known and getattr(tracer.output.compiler_fn, "backend_ctx_ctor", None) is context:
            return None  # Dynamo then traces it like any other method
        return breaking(tensor, tracer, *args, **kwargs)

    _names.TensorVariable.method_item = method_item
    if "item" in (table := getattr(_names.TensorVariable, "tp_methods", {})):  # where newer PyTorch looks it up
        table["item"] = replace(table["item"], handler=method_item)
