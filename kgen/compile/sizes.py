"""Frees a graph's size computations from the tensors that they ask, which fusion may leave unwritten."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from kgen.compile import inductor
from kgen.compile.nodes import aten, constant_size, fake
from kgen.compile.sites import replace


@inductor.lowering
def kgen_size() -> Any:
    """The target of a node that gives a size by its formula, in the sizes of the graph's inputs."""
    return inductor.as_expression(fake(inductor.node_being_lowered()))


def detach_sizes(graph: torch.fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if node.all_input_nodes[0].op != "placeholder" and inductor.example_size(fake(node)) is not None:
            replace(node, _size_node(node, fake(node)))


def size_arguments(before: Node, sizes: Sequence[Any]) -> list[int | Node]:
    """These sizes, as an op takes them."""
    return [constant_size(size) or _size_node(before, size) for size in sizes]


def _size_node(before: Node, size: torch.SymInt) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(kgen_size)
    node.meta["val"] = size
    return node
