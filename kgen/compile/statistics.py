"""Takes a norm's statistics from the input of the small convolution before it, as in wav2vec 2.0's first layer.

With the bias appended to a channel's filter f, and a 1 to each window v of the input, an output is `f . v`. Let G be
the sum of `v v^T` over the positions, which all channels share. Then `f^T G f` is the sum of the channel's squares, the
last column of G gives the sum of its outputs, and the last element counts them.

The norm then no longer waits for the layer's output, so the layer's epilogue can apply it.

All of this is in float64, because the terms cancel where a filter rejects most of a signal.

The norm must then see the very sums that these statistics describe. Where the input is constant, as in silence, it
multiplies any difference by 1 / sqrt(eps), so one rounding of an operand or of the output would become a signal.
"""

import math
import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from kgen.compile import costs, sites
from kgen.compile.frames import long_dims
from kgen.compile.nodes import (
    CAST,
    arguments_of,
    aten,
    dtype_name,
    emit,
    erase_unused,
    example_shape,
    fake,
    only_user,
    same_size,
)
from kgen.compile.readers import base_of
from kgen.compile.sites import Site
from kgen.compile.sizes import size_arguments
from kgen.ops import Conv

CHUNK = 256  # positions


def take_statistics_from_input(node: Node, site: Site, barrier: Node) -> None:
    """Replaces each `var_mean` over whole channels of a plain convolution's output, if that is quicker."""
    layer = site.layer
    if not isinstance(layer, Conv) or site.pass_ != "forward":
        return
    if layer.transposed or layer.groups > 1 or layer.padding_mode != "zeros":
        return
    output = sites.items(node)[0]
    widened = only_user(output, CAST)
    if not (widened and dtype_name(widened) == "float32" and _has_exact_products(node, site)):
        return
    positions, window = costs.elements(output) // layer.out_channels, math.prod(layer.weight_shape[1:]) + 1
    # Otherwise the statistics read the output, and the norm reads it again and writes it.
    if costs.window_products_us(positions, window) > 3 * costs.traffic_us([output]):
        return
    for reduction in list(_statistics_of(widened)):
        if reduction < barrier and (width := _channels_in_a_row(reduction, output)):
            _replace(reduction, _channel_moments(reduction, node, layer), width)
            site.hides_sums = True


def _has_exact_products(node: Node, site: Site) -> bool:
    """TF32 rounds float32 operands. A computed operand is rounded for the kernel, but not in Inductor's own code."""
    return site.dtype != "float32" and all(base_of(each).op == "placeholder" for each in node.all_input_nodes)


def _statistics_of(tensor: Node) -> Iterator[Node]:
    """Also of its copies and reshapes, which keep the order of its elements."""
    for user in tensor.users:
        if user.target is aten.var_mean.correction and arguments_of(user)["correction"] == 0:
            yield user
        elif user.target in (aten.reshape.default, aten.clone.default):
            yield from _statistics_of(user)


def _channels_in_a_row(reduction: Node, output: Node) -> int | None:
    """How many channels each mean covers. None unless it covers whole channels, and is too long to be held."""
    source, given = reduction.all_input_nodes[0], arguments_of(reduction)["dim"] or ()
    dims, sizes = long_dims(source), fake(source).shape
    reduced = tuple(dim for dim in dims if dim in given or dim - len(sizes) in given)
    if not reduced or reduced != dims[-len(reduced) :] or costs.holds_its_input(reduction):
        return None
    row, positions = math.prod(sizes[reduced[0] :]), math.prod(fake(output).shape[2:])
    width = operator.floordiv(*example_shape([row, positions]))
    return width if same_size(row, width * positions) else None


def _replace(reduction: Node, by_channel: tuple[Node, Node], width: int) -> None:
    op = partial(emit, reduction)
    mean, square = (op(aten.mean.dim, op(aten.reshape.default, each, [-1, width]), [1]) for each in by_channel)
    variance = op(aten.clamp_min.default, op(aten.sub.Tensor, square, op(aten.mul.Tensor, mean, mean)), 0)
    results = [
        op(CAST, op(aten.reshape.default, each, size_arguments(reduction, old.shape)), old.dtype)
        for each, old in zip((variance, mean), fake(reduction), strict=True)
    ]
    for index, item in sites.items(reduction).items():
        sites.replace(item, results[index])
    erase_unused(*results)


def _channel_moments(before: Node, node: Node, layer: Conv) -> tuple[Node, Node]:
    """The mean and the mean square of the layer's output, for each batch item and channel."""
    op, (x, weight, bias) = partial(emit, before), node.args[:3]
    filters = op(aten.reshape.default, op(CAST, weight, torch.float64), [layer.out_channels, -1])
    if bias is None:
        filters = op(aten.constant_pad_nd.default, filters, [0, 1], 0)
    else:
        filters = op(aten.cat.default, [filters, op(aten.unsqueeze.default, op(CAST, bias, torch.float64), 1)], 1)
    products = op(aten.unsqueeze.default, _summed_products(before, _windows(before, x, layer)), 1)
    last_column = op(aten.select.int, products, 3, -1)
    count = op(aten.select.int, last_column, 2, -1)
    pairs = op(aten.mul.Tensor, *(op(aten.unsqueeze.default, filters, dim) for dim in (1, 2)))
    total = op(aten.sum.dim_IntList, op(aten.mul.Tensor, filters, last_column), [2])
    squares = op(aten.sum.dim_IntList, op(aten.mul.Tensor, pairs, products), [2, 3])
    return op(aten.div.Tensor, total, count), op(aten.div.Tensor, squares, count)


def _summed_products(before: Node, windows: Node) -> Node:
    """G for each batch item. It is one small matrix product for each chunk of positions, so that the GPU fills."""
    op, (batch, window, _) = partial(emit, before), fake(windows).shape
    # With at least two chunks at any length, their count needs no guard.
    padded = op(aten.constant_pad_nd.default, windows, [0, 2 * CHUNK - 1], 0)
    chunks = op(aten.permute.default, op(aten.unfold.default, padded, 2, CHUNK, CHUNK), [0, 2, 1, 3])
    chunks = op(aten.clone.default, chunks, memory_format=torch.contiguous_format)
    chunks = op(aten.reshape.default, chunks, [-1, window, CHUNK])
    products = op(aten.bmm.default, chunks, op(aten.permute.default, chunks, [0, 2, 1]))
    by_item = op(aten.reshape.default, products, [*size_arguments(before, [batch]), -1, window, window])
    return op(aten.sum.dim_IntList, by_item, [1])


def _windows(before: Node, x: Any, layer: Conv) -> Node:
    """Each with a 1 appended, as (batch, elements of a window, output positions)."""
    op, rank = partial(emit, before), layer.rank
    if any(padding := [side for axis in reversed(layer.axes) for side in axis.padding]):
        x = op(aten.constant_pad_nd.default, x, padding, 0)
    for dim, axis in enumerate(layer.axes, 2):
        span = (axis.kernel_size - 1) * axis.dilation + 1
        x = op(aten.slice.Tensor, op(aten.unfold.default, x, dim, span, axis.stride), -1, 0, span, axis.dilation)
    taps_first = op(aten.permute.default, x, [0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank)])
    sizes = fake(x).shape[0], math.prod(layer.weight_shape[1:]), math.prod(fake(x).shape[2 : 2 + rank])
    windows = op(aten.reshape.default, taps_first, size_arguments(before, sizes))
    return op(aten.constant_pad_nd.default, op(CAST, windows, torch.float64), [0, 0, 0, 1], 1)
