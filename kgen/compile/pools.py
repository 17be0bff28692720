"""Finds a graph's pools and their gradients, where the windows are fixed.

Inductor's int8 offsets number a window's taps as kgen's do, so either side can read what the other saved.
"""

import math
from typing import Any

import torch
from torch.fx import Node

from kgen.compile import inductor
from kgen.compile.elementwise import filled_with
from kgen.compile.nodes import (
    CAST,
    arguments_of,
    aten,
    fake,
    has_shape,
    only_user,
    same_size,
)
from kgen.compile.pool_sites import pool_layer, take_forward, take_gradient

_COPIES = (aten.reshape.default, aten.unsqueeze.default, aten.clone.default)  # these keep the row-major order


def find_pools(graph: torch.fx.Graph) -> None:
    def nodes(target: Any) -> list[tuple[Node, dict[str, Any]]]:
        return [(node, arguments_of(node)) for node in graph.find_nodes(op="call_function", target=target)]

    for node, given in nodes(inductor.MAX_POOL_WITH_OFFSETS):
        take_forward(node, f"max_pool{len(given['kernel_size'])}d", given, saves_offsets=True)
    for rank in (2, 3):
        average, maximum = f"avg_pool{rank}d", f"max_pool{rank}d"
        for node, given in nodes(getattr(aten, average).default):
            take_forward(node, average, given)
        for node, given in nodes(getattr(aten, f"{maximum}_with_indices").default):  # for large windows
            take_forward(node, maximum, given)
        for node, given in nodes(getattr(aten, f"{average}_backward").default):
            take_gradient(node, pool_layer(average, given), given["grad_output"], None)
        for node, given in nodes(getattr(aten, f"{maximum}_with_indices_backward").default):
            indices, layer = given["indices"], pool_layer(maximum, given)
            if indices.target is inductor.OFFSETS_TO_INDICES:
                saved = arguments_of(indices)
                if layer == pool_layer(maximum, saved | {"ceil_mode": given["ceil_mode"]}):
                    take_gradient(node, layer, given["grad_output"], saved["self"])
    for node, given in nodes(aten.scatter_add.default):
        _take_scattered_gradient(node, given)
    for node, given in nodes(aten.where.self):
        _take_gathered_gradient(node, given)


def _take_scattered_gradient(scatter: Node, given: dict[str, Any]) -> None:
    """Newer PyTorch adds a 2D max pool's dy into zeros, in float32 and with each plane as one row."""
    indices, dy = given["index"], given["src"]
    while indices.target in _COPIES:
        indices = indices.args[0]
    if indices.target is not inductor.OFFSETS_TO_INDICES or given["dim"] != 1 or filled_with(given["self"]) != "0.0":
        return
    saved, outputs = arguments_of(indices), fake(indices).shape
    dy = dy.args[0] if dy.target is CAST else dy
    while not has_shape(dy, outputs) and dy.target in _COPIES:
        dy = dy.args[0]
    dx = only_user(scatter, aten.reshape.default)
    if dx and fake(dx).dtype != fake(dy).dtype:
        dx = only_user(dx, CAST)
    if dx and len(outputs) == 3:  # it gave unbatched input a batch axis
        dx = only_user(dx, aten.squeeze.dim)
    if not dx or not has_shape(dy, outputs):
        return
    planes = math.prod(outputs[:-2])
    if not all(fake(each).ndim == 2 and same_size(fake(each).shape[0], planes) for each in (scatter, given["index"])):
        return
    _take_decomposed_gradient(dx, dy, saved)


def _take_gathered_gradient(dx: Node, given: dict[str, Any]) -> None:
    """If no windows overlap, PyTorch 2.16 writes where(inside & (indices[window] == position), dy[window], 0)."""
    if dx.meta.get("original_aten") is not aten.max_pool2d_with_indices_backward.default:
        return
    index, both = aten.index.Tensor, aten.bitwise_and.Tensor
    dy = _source(given["self"], (index, 0), (index, 0))
    indices = _source(given["condition"], (both, 1), (aten.eq.Tensor, 0), (index, 0), (index, 0))
    if dy and indices and indices.target is inductor.OFFSETS_TO_INDICES and has_shape(dy, fake(indices).shape):
        _take_decomposed_gradient(dx, dy, arguments_of(indices))


def _take_decomposed_gradient(dx: Node, dy: Node, saved: dict[str, Any]) -> None:
    """`saved` are the arguments of the step from a 2D max pool's offsets to its indices."""
    sizes, outputs = [fake(size) for size in saved["input_size"]], fake(dy).shape
    if not has_shape(dx, [*outputs[:-2], *sizes]):
        return
    # Only the output's size tells ceil_mode. With symbolic sizes, only its absence can be proved.
    for ceil_mode in (False, True) if all(isinstance(size, int) for size in sizes) else (False,):
        layer = pool_layer("max_pool2d", saved | {"ceil_mode": ceil_mode})
        if layer and all(map(same_size, layer.output_sizes(tuple(sizes)), outputs[-2:])):
            return take_gradient(dx, layer, dy, saved["self"])


def _source(node: Any, *path: tuple[Any, int]) -> Node | None:
    """Walks back through these ops, each by the argument at that position. None if the graph has other ops there."""
    for target, position in path:
        if getattr(node, "target", None) is not target:
            return None
        node = node.args[position]
    return node
