"""Makes a site of a pool's pass.

PyTorch pools a row as a plane of height 1, and takes unbatched input. A site has the layer that the user wrote, and a
batch axis.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from kgen.compile import inductor
from kgen.compile.elementwise import is_elementwise
from kgen.compile.eligibility import kgen_should_run
from kgen.compile.nodes import aten, constant_size, dtype_name, emit, fake, is_ordinary, same_size
from kgen.compile.readers import base_of, is_inlined
from kgen.compile.sites import Site, add_site, items, replace, result
from kgen.ops import OPS, LayerError, PoolLayer, as_row, make_layer


@dataclass(frozen=True)
class Views:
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


def take_forward(node: Node, op: str, given: dict[str, Any], saves_offsets: bool = False) -> None:
    x = node.all_input_nodes[0]
    gives_pair = OPS[op].kind.endswith("max_pool")
    results = {index: item for index, item in items(node).items() if item.users} if gives_pair else {0: node}
    second = {} if 1 not in results or saves_offsets else {"return_indices": True}
    pass_ = "forward_train" if saves_offsets and 1 in results else "forward"
    if (
        0 not in results
        or _is_gathered(x)
        or not (found := pool_site(pool_layer(op, given | second), pass_, x, results[0]))
    ):
        return
    site, views = found
    places = {0: 0, 1: 2 if saves_offsets else 1}  # among y, indices and offsets
    values = {places[index]: views.of_fake(old) for index, old in results.items()}
    new = add_site(node, site, [views.to_site(node, x)], [values.get(place) for place in range(3)])
    for index, old in results.items():
        replace(old, views.to_graph(node, result(new, places[index])))


def take_gradient(dx: Node, layer: PoolLayer | None, dy: Node, offsets: Node | None) -> None:
    if not (found := pool_site(layer, "grad_input", dx, dy)):
        return
    site, views = found
    new = add_site(dx, site, [views.to_site(dx, dy), offsets and views.to_site(dx, offsets)], [views.of_fake(dx)])
    replace(dx, views.to_graph(dx, result(new, 0)))


def pool_layer(op: str, given: dict[str, Any]) -> PoolLayer | None:
    """None if kgen has no such layer, or if its arguments change from call to call."""

    def fixed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [constant_size(each) for each in value]
        return value

    try:
        layer = make_layer(op, {name: fixed(given[name]) for name in OPS[op].arguments if name in given})
    except LayerError:
        return None
    assert isinstance(layer, PoolLayer)
    return layer


def pool_site(layer: PoolLayer | None, pass_: str, x: Node, y: Node) -> tuple[Site, Views] | None:
    """`x` is like the layer's input, and `y` like its output."""
    if layer is None or not (is_ordinary(x) and is_ordinary(y)) or fake(x).dtype != fake(y).dtype:
        return None
    row = as_row(layer) if same_size(fake(x).shape[-2], 1) else None
    views = Views(fake(x).ndim == layer.rank + 1, drops_height=row is not None)
    layer = row or layer
    site = Site(layer, pass_, dtype_name(x), views.of_fake(x).shape)
    return (site, views) if kgen_should_run(site, x) else None


def _is_gathered(x: Node) -> bool:
    """Whether Inductor's own pool would read through it, as through padding, where kgen's needs it in memory first."""
    x = base_of(x)
    return is_inlined(x) and not is_elementwise(x) and x.target is not aten.cat.default and len(x.users) == 1
