"""Finds a graph's pools and their gradients, and makes a site of each that kgen should run.

PyTorch pools a row as a plane of height 1, and takes unbatched input. A site has the layer that the user wrote, and a
batch axis. Inductor's int8 offsets number a window's taps as kgen's do, so either side can read what the other saved.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from kgen.compile import inductor
from kgen.compile.elementwise import filled_with, is_elementwise
from kgen.compile.eligibility import kgen_should_run
from kgen.compile.nodes import CAST, arguments_of, aten, constant_size, dtype_name, emit, fake, is_ordinary, same_size
from kgen.compile.readers import is_inlined, is_view
from kgen.compile.sites import Site, add_site, items, replace, result
from kgen.ops import OPS, LayerError, Pool, as_row, make_layer

_COPIES = (aten.reshape.default, aten.unsqueeze.default, aten.clone.default)  # these keep the row-major order


@dataclass(frozen=True)
class _Views:
    """Between the graph's tensors and a site's."""

    adds_batch: bool
    drops_height: bool

    def of_fake(self, node: Node) -> torch.Tensor:
        with inductor.fake_tensors():
            tensor = fake(node).unsqueeze(0) if self.adds_batch else fake(node)
            return tensor.squeeze(2) if self.drops_height else tensor

    def to_site(self, before: Node, node: Node) -> Node:
        node = emit(before, aten.unsqueeze.default, node, 0) if self.adds_batch else node
        return emit(before, aten.squeeze.dim, node, 2) if self.drops_height else node

    def to_graph(self, before: Node, node: Node) -> Node:
        node = emit(before, aten.unsqueeze.default, node, 2) if self.drops_height else node
        return emit(before, aten.squeeze.dim, node, 0) if self.adds_batch else node


def find_pools(graph: torch.fx.Graph) -> None:
    def nodes(target: Any) -> list[tuple[Node, dict[str, Any]]]:
        return [(node, arguments_of(node)) for node in graph.find_nodes(op="call_function", target=target)]

    for node, given in nodes(inductor.MAX_POOL_WITH_OFFSETS):
        _take_forward(node, f"max_pool{len(given['kernel_size'])}d", given, saves_offsets=True)
    for rank in (2, 3):
        average, maximum = f"avg_pool{rank}d", f"max_pool{rank}d"
        for node, given in nodes(getattr(aten, average).default):
            _take_forward(node, average, given)
        for node, given in nodes(getattr(aten, f"{maximum}_with_indices").default):  # for large windows
            _take_forward(node, maximum, given)
        for node, given in nodes(getattr(aten, f"{average}_backward").default):
            _take_gradient(node, _layer(average, given), given["grad_output"], None)
        for node, given in nodes(getattr(aten, f"{maximum}_with_indices_backward").default):
            indices, layer = given["indices"], _layer(maximum, given)
            if indices.target is inductor.OFFSETS_TO_INDICES:
                saved = arguments_of(indices)
                if layer == _layer(maximum, saved | {"ceil_mode": given["ceil_mode"]}):
                    _take_gradient(node, layer, given["grad_output"], saved["self"])
    for node, given in nodes(aten.scatter_add.default):
        _take_scattered_gradient(node, given)
    for node, given in nodes(aten.where.self):
        _take_gathered_gradient(node, given)


def _take_forward(node: Node, op: str, given: dict[str, Any], saves_offsets: bool = False) -> None:
    x = node.all_input_nodes[0]
    gives_pair = OPS[op].kind == "max_pool"
    results = {index: item for index, item in items(node).items() if item.users} if gives_pair else {0: node}
    second = {} if 1 not in results or saves_offsets else {"return_indices": True}
    pass_ = "forward_train" if saves_offsets and 1 in results else "forward"
    if 0 not in results or _is_gathered(x) or not (found := _site(_layer(op, given | second), pass_, x, results[0])):
        return
    site, views = found
    places = {0: 0, 1: 2 if saves_offsets else 1}  # among y, indices and offsets
    values = {places[index]: views.of_fake(old) for index, old in results.items()}
    new = add_site(node, site, [views.to_site(node, x)], [values.get(place) for place in range(3)])
    for index, old in results.items():
        replace(old, views.to_graph(node, result(new, places[index])))


def _take_gradient(dx: Node, layer: Pool | None, dy: Node, offsets: Node | None) -> None:
    if not (found := _site(layer, "grad_input", dx, dy)):
        return
    site, views = found
    new = add_site(dx, site, [views.to_site(dx, dy), offsets and views.to_site(dx, offsets)], [views.of_fake(dx)])
    replace(dx, views.to_graph(dx, result(new, 0)))


def _take_scattered_gradient(scatter: Node, given: dict[str, Any]) -> None:
    """Newer PyTorch adds a 2D max pool's dy into zeros, in float32 and with each plane as one row."""
    indices, dy = given["index"], given["src"]
    while indices.target in _COPIES:
        indices = indices.args[0]
    if indices.target is not inductor.OFFSETS_TO_INDICES or given["dim"] != 1 or filled_with(given["self"]) != "0.0":
        return
    saved, outputs = arguments_of(indices), fake(indices).shape
    dy = dy.args[0] if dy.target is CAST else dy
    while not _has_shape(dy, outputs) and dy.target in _COPIES:
        dy = dy.args[0]
    dx = _only_user(scatter, aten.reshape.default)
    if dx and fake(dx).dtype != fake(dy).dtype:
        dx = _only_user(dx, CAST)
    if dx and len(outputs) == 3:  # it gave unbatched input a batch axis
        dx = _only_user(dx, aten.squeeze.dim)
    if not dx or not _has_shape(dy, outputs):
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
    if dy and indices and indices.target is inductor.OFFSETS_TO_INDICES and _has_shape(dy, fake(indices).shape):
        _take_decomposed_gradient(dx, dy, arguments_of(indices))


def _take_decomposed_gradient(dx: Node, dy: Node, saved: dict[str, Any]) -> None:
    """`saved` are the arguments of the step from a 2D max pool's offsets to its indices."""
    sizes, outputs = [fake(size) for size in saved["input_size"]], fake(dy).shape
    if not _has_shape(dx, [*outputs[:-2], *sizes]):
        return
    # Only the output's size tells ceil_mode. With symbolic sizes, only its absence can be proved.
    for ceil_mode in (False, True) if all(isinstance(size, int) for size in sizes) else (False,):
        layer = _layer("max_pool2d", saved | {"ceil_mode": ceil_mode})
        if layer and all(map(same_size, layer.output_sizes(tuple(sizes)), outputs[-2:])):
            return _take_gradient(dx, layer, dy, saved["self"])


def _layer(op: str, given: dict[str, Any]) -> Pool | None:
    """None if kgen has no such layer, or if its arguments change from call to call."""

    def fixed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [constant_size(each) for each in value]
        return value

    try:
        layer = make_layer(op, {name: fixed(given[name]) for name in OPS[op].arguments if name in given})
    except LayerError:
        return None
    assert isinstance(layer, Pool)
    return layer


def _site(layer: Pool | None, pass_: str, x: Node, y: Node) -> tuple[Site, _Views] | None:
    """`x` is like the layer's input, and `y` like its output."""
    if layer is None or not (is_ordinary(x) and is_ordinary(y)) or fake(x).dtype != fake(y).dtype:
        return None
    row = as_row(layer) if same_size(fake(x).shape[-2], 1) else None
    views = _Views(fake(x).ndim == layer.rank + 1, drops_height=row is not None)
    layer = row or layer
    if not inductor.can_order_strides(fake(x if pass_ == "grad_input" else y).shape[-layer.rank :]):
        return None
    site = Site(layer, pass_, dtype_name(x), views.of_fake(x).shape)
    return (site, views) if kgen_should_run(site, x) else None


def _is_gathered(x: Node) -> bool:
    """Whether Inductor's own pool would read through it, as through padding, where kgen's needs it in memory first."""
    while is_view(x):
        x = x.all_input_nodes[0]
    return is_inlined(x) and not is_elementwise(x) and x.target is not aten.cat.default and len(x.users) == 1


def _source(node: Any, *path: tuple[Any, int]) -> Node | None:
    """Walks back through these ops, each by the argument at that position. None if the graph has other ops there."""
    for target, position in path:
        if getattr(node, "target", None) is not target:
            return None
        node = node.args[position]
    return node


def _only_user(node: Node, target: Any) -> Node | None:
    return next((user for user in node.users if user.target is target and len(node.users) == 1), None)


def _has_shape(node: Node, shape: Sequence[Any]) -> bool:
    return fake(node).ndim == len(shape) and all(map(same_size, fake(node).shape, shape))
