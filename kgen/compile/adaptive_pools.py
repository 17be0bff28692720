"""Finds a graph's adaptive pools and their gradients. One that pools whole planes arrives as a reduction."""

from typing import Any

import torch
from torch.fx import Node

from kgen.compile import costs
from kgen.compile.elementwise import is_elementwise
from kgen.compile.nodes import arguments_of, aten, constant_size, emit, fake, is_ordinary, same_size
from kgen.compile.pool_sites import pool_layer, pool_site, take_forward, take_gradient
from kgen.compile.readers import base_of, is_inlined, is_reduction, is_view, readers
from kgen.compile.sites import add_site, replace, result
from kgen.ops import PoolLayer
from kgen.private import adaptive_avg_pools

_REDUCTIONS = {aten.mean.dim: "adaptive_avg_pool2d", aten.amax.default: "adaptive_max_pool2d"}


def find_adaptive_pools(graph: torch.fx.Graph) -> None:
    def nodes(op: Any) -> list[Node]:
        return graph.find_nodes(op="call_function", target=op)

    for rank, (average, average_backward) in adaptive_avg_pools.items():
        op = f"adaptive_max_pool{rank}d"
        for name, target in ((f"adaptive_avg_pool{rank}d", average), (op, getattr(aten, op))):
            for node in nodes(target.default):
                y = fake(node)[0] if name == op else fake(node)
                take_forward(node, name, _arguments(fake(node.args[0]), y, rank))
        for name, target in ((f"adaptive_avg_pool{rank}d", average_backward), (op, getattr(aten, f"{op}_backward"))):
            for dx in nodes(target.default):
                given = arguments_of(dx)
                dy = given["grad_output"]
                take_gradient(dx, pool_layer(name, _arguments(fake(dx), fake(dy), rank)), dy, given.get("indices"))
    for target, name in _REDUCTIONS.items():
        for node in nodes(target):
            _take_reduction(node, pool_layer(name, {"output_size": 1}))


def _arguments(x: torch.Tensor, y: torch.Tensor, rank: int) -> dict[str, Any]:
    """An output size that changes from call to call must be the input's. Any other becomes 0, which no layer takes."""
    sizes = zip(x.shape[-rank:], y.shape[-rank:], strict=True)
    return {"output_size": [constant_size(new) or (None if same_size(old, new) else 0) for old, new in sizes]}


def _take_reduction(node: Node, layer: PoolLayer | None) -> None:
    x, given = node.all_input_nodes[0], arguments_of(node)
    if not is_ordinary(x) or fake(x).ndim != 4 or sorted(dim % 4 for dim in given["dim"] or ()) != [2, 3]:
        return
    if _is_part_of_a_norm(node) or not _is_read_alone(x, node) or not (found := pool_site(layer, "forward", x, node)):
        return
    site, views = found
    pooled = emit(node, node.target, x, [2, 3], True)  # type: ignore[arg-type]
    new = add_site(node, site, [views.to_site(node, x)], [views.of_fake(pooled), None, None])
    y = views.to_graph(node, result(new, 0))
    replace(pooled, y)
    replace(node, y if given["keepdim"] else emit(node, aten.squeeze.dims, y, [2, 3]))


def _is_part_of_a_norm(reduction: Node) -> bool:
    """Whether Inductor spreads the result over the planes again, which it can do in the reduction's own kernel."""
    reached = [reduction]
    for node in reached:
        if is_ordinary(node) and costs.elements(node) > costs.elements(reduction):
            return True
        reached += [user for user in node.users if (is_view(user) or is_inlined(user)) and user not in reached]
    return False


def _is_read_alone(x: Node, reduction: Node) -> bool:
    """Whether no other reduction reads it or what it is computed from. Inductor would share a kernel with that one."""
    reached = [base_of(x)]
    for node in reached:
        if any(is_reduction(reader) and reader is not reduction for reader, _ in readers(node)):
            return False
        if is_inlined(node) and not is_elementwise(node):
            return False
        if is_inlined(node):
            full = (each for each in node.all_input_nodes if costs.elements(each) == costs.elements(node))
            reached += [each for each in map(base_of, full) if each not in reached]
    return True
