"""Small helpers for FX graphs whose nodes carry fake tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from kgen.compile import inductor
from kgen.ops import Shape

aten, prims = torch.ops.aten, torch.ops.prims
CAST = prims.convert_element_type.default


def fake(node: Any) -> Any:
    """A node's fake value. Any other argument is its own value."""
    return node.meta.get("val") if isinstance(node, Node) else node


def dtype_name(node: Node) -> str:
    return str(fake(node).dtype).removeprefix("torch.")


def same_size(a: Any, b: Any) -> bool:
    """Whether two sizes are equal in every call. It adds no guard."""
    return statically_known_true(a == b)


def example_shape(sizes: Sequence[Any]) -> Shape:
    """The sizes in the call that is being compiled."""
    return tuple(inductor.example_size(size) or 0 for size in sizes)


def constant_size(size: Any) -> int | None:
    """An integer argument's value, if it is the same in every call."""
    size = fake(size)
    example = inductor.example_size(size) if isinstance(size, int | torch.SymInt) else None
    return example if example is not None and same_size(size, example) else None


def is_ordinary(node: Any) -> bool:
    """Whether it is a dense tensor of known sizes, none of them 0, and none of them 1 only in some calls."""
    tensor = fake(node)
    if not isinstance(node, Node) or not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return False
    sizes = zip(tensor.shape, example_shape(tensor.shape), strict=True)
    return not tensor.is_neg() and all(example > 1 or same_size(size, 1) for size, example in sizes)


def has_shape(node: Node, shape: Sequence[Any]) -> bool:
    return fake(node).ndim == len(shape) and all(map(same_size, fake(node).shape, shape))


def only_user(node: Node, target: Any) -> Node | None:
    """If it has only one, and that is a call of `target`."""
    return next((user for user in node.users if user.target is target and len(node.users) == 1), None)


def arguments_of(node: Node) -> dict[str, Any]:
    """An ATen op's arguments by name, with their defaults."""
    declared = inductor.declared_arguments(node.target)
    return declared | dict(zip(declared, node.args, strict=False)) | node.kwargs


def emit(before: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Adds a node, with its fake value."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    with inductor.fake_tensors():
        node.meta["val"] = target(*map_arg(args, fake), **kwargs)
    return node


def erase_unused(*nodes: Node) -> None:
    """Erases those that have no users, and then whatever only they used."""
    pending, erased = list(nodes), set()
    while pending:
        node = pending.pop()
        if node not in erased and not node.users and node.op == "call_function" and not node.is_impure():
            pending += node.all_input_nodes
            node.graph.erase_node(node)
            erased.add(node)


def depends_on(node: Node, ancestor: Node) -> bool:
    """The graph must be in topological order."""
    pending, seen = [node], set()
    while pending:
        each = pending.pop()
        if each is ancestor:
            return True
        if each not in seen and each > ancestor:
            seen.add(each)
            pending += each.all_input_nodes
    return False
