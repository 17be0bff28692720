"""Finds a graph's convolutions and their gradients, and makes a site of each pass that kgen should run."""

import math
from typing import Any

import torch
from torch.fx import Node

from kgen.compile.eligibility import kgen_should_run
from kgen.compile.frames import layout_of
from kgen.compile.nodes import arguments_of, aten, constant_size, depends_on, dtype_name, emit, fake, is_ordinary
from kgen.compile.sites import Site, add_site, items, replace, result
from kgen.ops import OPS, Conv, LayerError, make_layer


def find_convolutions(graph: torch.fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        _take_forward(node)
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        _take_backward(node)


def weight_gradient_site(node: Node) -> Site | None:
    """For a `convolution_backward` node, if kgen can run that pass. The site is not added to the graph."""
    given = arguments_of(node)
    return _site(given, "grad_weight", False, [given["input"], given["weight"], given["grad_output"]], None)


def _take_forward(node: Node) -> None:
    given = arguments_of(node)
    x, w, bias = given["input"], given["weight"], given["bias"]
    site = _site(given, "forward", bias is not None, [x, w, node, *([bias] if bias else [])], node)
    if site:
        replace(node, result(add_site(node, site, (x, w, bias), [fake(node)]), 0))


def _take_backward(node: Node) -> None:
    given, results = arguments_of(node), items(node)
    dy, x, w = given["grad_output"], given["input"], given["weight"]
    if 0 in results and (site := _site(given, "grad_input", False, [x, w, dy], results[0])):
        dx = results.pop(0)
        replace(dx, result(add_site(node, site, (dy, w, None), [fake(dx)]), 0))
    dbias = results.get(2) or _bias_gradient(dy, x)
    if 1 in results and (site := _site(given, "grad_weight", dbias is not None, [x, w, dy], results[1])):
        dw, _ = results.pop(1), results.pop(2, None)
        first = dbias if dbias and dbias < node else node
        new = add_site(first, site, (x, dy), [fake(dw), fake(dbias)])
        replace(dw, result(new, 0))
        if dbias:
            replace(dbias, result(new, 1))
    if results.keys() == {2} and is_ordinary(dy):  # a frozen weight
        replace(results.pop(2), emit(node, aten.sum.dim_IntList, dy, [0, *range(2, fake(dy).ndim)]))
    if results:
        node.update_arg(len(node.args) - 1, [index in results for index in range(3)])
        node.meta["val"] = tuple(each if index in results else None for index, each in enumerate(fake(node)))


def _bias_gradient(dy: Node, x: Node) -> Node | None:
    """On a GPU, Inductor has split it off as a sum. The weight gradient's kernel gives it for free."""
    for user in dy.users:
        if user.target is aten.sum.dim_IntList and fake(user).ndim == 1 and fake(user).dtype == fake(dy).dtype:
            summed = sorted(dim % fake(dy).ndim for dim in arguments_of(user)["dim"])
            if 1 not in summed and not depends_on(x, user):
                return user
    return None


def _site(given: dict[str, Any], pass_: str, has_bias: bool, tensors: list[Node], result: Node | None) -> Site | None:
    x = given["input"]
    if not all(is_ordinary(each) and fake(each).dtype == fake(x).dtype for each in tensors):
        return None
    layer = _layer(given, has_bias)
    if layer is None:
        return None
    site = Site(layer, pass_, dtype_name(x), fake(x).shape)
    if site.is_conv2d and min(layer.weight_shape[1], math.prod(layer.weight_shape[2:])) > 1:
        site.weight_layout = layout_of(given["weight"])
    return site if kgen_should_run(site, x, result) else None


def _for_each_axis(sizes: list[Any], rank: int) -> list[int | None]:
    """ATen lets one size stand for all axes."""
    return [constant_size(size) for size in sizes] * (rank if len(sizes) == 1 else 1)


def _layer(given: dict[str, Any], has_bias: bool) -> Conv | None:
    """None if kgen has no such op, or if the layer's arguments change from call to call."""
    weight, groups = [constant_size(size) for size in fake(given["weight"]).shape], constant_size(given["groups"])
    rank = len(weight) - 2
    op = f"conv_transpose{rank}d" if given["transposed"] else f"conv{rank}d"
    names = ("stride", "padding", "dilation", *["output_padding"] * given["transposed"])
    args: dict[str, Any] = {name: _for_each_axis(given[name], rank) for name in names}
    if op not in OPS or groups is None or weight[0] is None or weight[1] is None:
        return None
    channels = (weight[0], weight[1] * groups) if given["transposed"] else (weight[1] * groups, weight[0])
    args |= {"in_channels": channels[0], "out_channels": channels[1], "kernel_size": weight[2:]}
    try:
        layer = make_layer(op, args | {"groups": groups, "bias": has_bias})
    except LayerError:
        return None
    assert isinstance(layer, Conv)
    return layer
