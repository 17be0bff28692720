"""Folds the padding before a convolution, and the cropping after it, into the layer's own arguments."""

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
    if not isinstance(site.layer, Conv) or site.layer.rank != 1:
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
    """Also through elementwise ops that are the same along a row, which then run on the cropped tensor."""
    path = [sites.items(node)[0]]
    while len(path[-1].users) == 1 and _is_same_along_row(user := next(iter(path[-1].users)), path[-1]):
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


def _is_same_along_row(node: Node, source: Node) -> bool:
    if not is_elementwise(node) or example_shape(fake(node).shape) != example_shape(fake(source).shape):
        return False
    others = (fake(each).shape[-1:] for each in node.all_input_nodes if each is not source)
    return all(example_shape(length) in ((), (1,)) for length in others)


def shrink_input(site: Site, margins: Margins, shape: Any) -> bool:
    """The layer takes the margins of its input as its own padding."""
    layer = site.layer
    assert isinstance(layer, Conv)
    before, after = layer.row.padding
    if layer.transposed or ((before or after) and (layer.padding_mode, margins.mode) != ("zeros", "zeros")):
        return False
    return _change(site, before + margins.before, after + margins.after, margins.mode, shape)


def _shrink_output(site: Site, margins: Margins) -> bool:
    """The layer leaves out the margins of its output. Fails where a convolution would have to skip inputs."""
    layer = site.layer
    assert isinstance(layer, Conv)
    step = 1 if layer.transposed else -layer.row.stride
    before, after = layer.row.padding
    padding = before + step * margins.before, after + step * margins.after
    return margins.mode == "zeros" and _change(site, *padding, layer.padding_mode, site.shape)


def _change(site: Site, before: int, after: int, mode: str, shape: Any) -> bool:
    try:
        layer = make_layer(site.layer.op, site.layer.args() | {"padding": [[before, after]], "padding_mode": mode})
        layer.output_shape(replace(site, shape=shape).example_shape)
    except LayerError:
        return False
    site.layer, site.shape = layer, shape
    return True
