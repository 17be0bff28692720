"""Frees a graph's size computations from the tensors that they ask, which fusion may leave unwritten."""

from typing import Any

import torch

from kgen.compile import inductor
from kgen.compile.nodes import aten, fake
from kgen.compile.sites import replace


@inductor.lowering
def kgen_size() -> Any:
    """The target of a node that gives a size by its formula, in the sizes of the graph's inputs."""
    return inductor.as_expression(fake(inductor.node_being_lowered()))


def detach_sizes(graph: torch.fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if node.all_input_nodes[0].op != "placeholder" and inductor.example_size(fake(node)) is not None:
            with graph.inserting_before(node):
                size = graph.call_function(kgen_size)
            size.meta["val"] = fake(node)
            replace(node, size)
