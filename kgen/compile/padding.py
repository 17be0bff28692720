"""Folds the padding before a convolution, and the cropping after it, into the layer's own arguments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node, map_arg

from kgen.compile import inductor, sites
from kgen.compile.elementwise import is_elementwise
from kgen.compile.margins import Margins, cropping_of, padding_of
from kgen.compile.nodes import CAST, emit, example_shape, fake, is_ordinary
from kgen.compile.readers import is_exposed
from kgen.compile.sites import Site
from kgen.ops import Conv, LayerError, make_layer


def fold_margins(node: Node, site: Site) -> None:
    if not isinstance(site.layer, Conv):
        return
    roles = {"forward": ["x"], "grad_input": ["dy"], "grad_weight": ["x", "dy"]}[site.pass_]
    for index, role in enumerate(roles):
        while _fold_padding(node, site, index, role):
            pass
    while site.pass_ != "grad_weight" and _fold_cropping(node, site):
        pass


def _fold_padding(node: Node, site: Site, index: int, role: str) -> bool:
    """Of x, or of dy, which is padded with zeros where the forward pass cropped."""
    casts, padded = [], node.args[index]
    assert isinstance(padded, Node)
    while padded.target is CAST:
        casts.append(padded)
        padded = padded.all_input_nodes[0]
    found = padding_of(padded)
    if found is None or not is_ordinary(found.source) or any(map(is_exposed, (padded, *casts))):
        return False
    if not (shrink_input(site, found, fake(found.source).shape) if role == "x" else _shrink_output(site, found)):
        return False
    source = found.source
    for cast in reversed(casts):
        source = emit(node, CAST, source, fake(cast).dtype)
    sites.set_input(node, index, source)
    return True


def _fold_cropping(node: Node, site: Site) -> bool:
    """Also through elementwise ops that are the same at every position, which then run on the cropped tensor."""
    path = [sites.items(node)[0]]
    while len(path[-1].users) == 1 and _is_same_everywhere(
        user := next(iter(path[-1].users)), path[-1], site.layer.rank
    ):
        path.append(user)
    cropped = next(iter(path[-1].users), None) if len(path[-1].users) == 1 else None
    found = cropped and cropping_of(cropped)
    if not cropped or not found or not is_ordinary(cropped) or is_exposed(cropped):
        return False
    shape = fake(cropped).shape
    if not (_shrink_output(site, found) if site.pass_ == "forward" else shrink_input(site, found, shape)):
        return False
    with inductor.fake_tensors():
        node.meta["val"] = [fake(path[0]).new_empty(shape)]
    moved = {path[0]: sites.result(node, 0)}
    for old in path[1:]:
        target: Any = old.target
        moved[old] = emit(old, target, *map_arg(old.args, lambda each: moved.get(each, each)), **old.kwargs)
    sites.replace(cropped, moved[path[-1]])
    return True


def _is_same_everywhere(node: Node, source: Node, rank: int) -> bool:
    """Whether it is elementwise, and its other arguments vary along none of the last `rank` dimensions."""
    if not is_elementwise(node) or example_shape(fake(node).shape) != example_shape(fake(source).shape):
        return False
    others = (fake(each).shape[-rank:] for each in node.all_input_nodes if each is not source)
    return all(size == 1 for sizes in others for size in example_shape(sizes))


def shrink_input(site: Site, margins: Margins, shape: Any) -> bool:
    """The layer takes the margins of its input as its own padding. Only zeros can be padded twice along one axis."""
    layer, sides = site.layer, margins.for_axes(site.layer.rank)
    assert isinstance(layer, Conv)
    if layer.transposed or sides is None:
        return False
    is_padded = [any(axis.padding) for axis in layer.axes]
    is_padded_twice = any(padded and any(added) for padded, added in zip(is_padded, sides, strict=True))
    if (any(is_padded) and layer.padding_mode != margins.mode) or (is_padded_twice and margins.mode != "zeros"):
        return False
    return _add_padding(site, sides, [1] * layer.rank, margins.mode, shape)


def _shrink_output(site: Site, margins: Margins) -> bool:
    """The layer leaves out the margins of its output. Fails where a convolution would have to skip inputs."""
    layer, sides = site.layer, margins.for_axes(site.layer.rank)
    assert isinstance(layer, Conv)
    if margins.mode != "zeros" or sides is None:
        return False
    steps = [1 if layer.transposed else -axis.stride for axis in layer.axes]
    return _add_padding(site, sides, steps, layer.padding_mode, site.shape)


def _add_padding(site: Site, sides: Sequence[tuple[int, int]], steps: Sequence[int], mode: str, shape: Any) -> bool:
    """Along each axis, it adds `steps` for each position of `sides`."""
    assert isinstance(site.layer, Conv)
    padding = [
        [axis.padding[0] + step * before, axis.padding[1] + step * after]
        for axis, (before, after), step in zip(site.layer.axes, sides, steps, strict=True)
    ]
    try:
        layer = make_layer(site.layer.op, site.layer.args() | {"padding": padding, "padding_mode": mode})
        layer.output_shape(replace(site, shape=shape).example_shape)
    except LayerError:
        return False
    site.layer, site.shape = layer, shape
    return True
