"""Takes a norm's statistics from the input of the small convolution before it, as in wav2vec 2.0's first layer.

An output channel is `w . window + bias`. So its mean is `w . mean(window) + bias`, and its mean square follows from the
mean products of the window's elements, which all channels share. The norm then no longer waits for the layer's output,
and the layer's epilogue can apply it.

All of this is in float64, because the terms cancel where a filter rejects most of a signal.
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
    constant_size,
    dtype_name,
    emit,
    erase_unused,
    example_shape,
    fake,
    same_size,
)
from kgen.compile.sites import Site
from kgen.ops import DTYPES, Conv


def take_statistics_from_input(node: Node, site: Site, barrier: Node) -> None:
    """Replaces each `var_mean` over whole channels of a plain convolution's output, if that is quicker."""
    layer = site.layer
    if not isinstance(layer, Conv) or site.pass_ != "forward":
        return
    if layer.transposed or layer.groups > 1 or layer.padding_mode != "zeros":
        return
    output = sites.items(node)[0]
    products = costs.elements(output) // layer.out_channels * math.prod(layer.weight_shape[1:]) ** 2
    # Otherwise the statistics read the output, and the norm reads it again and writes it.
    if costs.window_products_us(products) > 3 * costs.traffic_us([output]):
        return
    for reduction in list(_statistics_of(output)):
        if reduction < barrier and (width := _channels_in_a_row(reduction, output)):
            _replace(reduction, _channel_moments(reduction, node, layer), width)


def _statistics_of(tensor: Node) -> Iterator[Node]:
    """Also of its casts and reshapes, which keep the order of its elements."""
    for user in tensor.users:
        if user.target is aten.var_mean.correction and arguments_of(user)["correction"] == 0:
            yield user
        elif user.target in (CAST, aten.reshape.default, aten.clone.default) and dtype_name(user) in DTYPES:
            yield from _statistics_of(user)


def _channels_in_a_row(reduction: Node, output: Node) -> int | None:
    """How many channels each mean covers. None unless it covers whole channels, and is too long to be held."""
    source, given = reduction.all_input_nodes[0], arguments_of(reduction)["dim"] or ()
    dims, sizes = long_dims(source), fake(source).shape
    reduced = tuple(dim for dim in dims if dim in given or dim - len(sizes) in given)
    if not reduced or reduced != dims[-len(reduced) :] or costs.holds_its_input(reduction):
        return None
    if _size_arguments(fake(reduction)[0]).count(-1) > 1:
        return None
    row, positions = math.prod(sizes[reduced[0] :]), math.prod(fake(output).shape[2:])
    width = operator.floordiv(*example_shape([row, positions]))
    return width if same_size(row, width * positions) else None


def _replace(reduction: Node, by_channel: tuple[Node, Node], width: int) -> None:
    op = partial(emit, reduction)
    mean, square = (op(aten.mean.dim, op(aten.reshape.default, each, [-1, width]), [1]) for each in by_channel)
    variance = op(aten.clamp_min.default, op(aten.sub.Tensor, square, op(aten.mul.Tensor, mean, mean)), 0)
    results = [
        op(CAST, op(aten.reshape.default, each, _size_arguments(old)), old.dtype)
        for each, old in zip((variance, mean), fake(reduction), strict=True)
    ]
    for index, item in sites.items(reduction).items():
        sites.replace(item, results[index])
    erase_unused(*results)


def _size_arguments(tensor: torch.Tensor) -> list[int]:
    """Its sizes for `reshape`, with -1 for any that is dynamic."""
    return [constant_size(size) or -1 for size in tensor.shape]


def _channel_moments(before: Node, node: Node, layer: Conv) -> tuple[Node, Node]:
    """The mean and the mean square of the layer's output, for each batch item and channel."""
    op, (x, weight, bias) = partial(emit, before), node.args[:3]
    window_dims, positions = range(1, layer.rank + 2), list(range(-layer.rank, 0))

    def outer_product(tensor: Node) -> Node:
        """Of each window, or each filter, with itself."""
        left = right = tensor
        for dim in window_dims:
            left, right = op(aten.unsqueeze.default, left, dim + len(window_dims)), op(aten.unsqueeze.default, right, 1)
        return op(aten.mul.Tensor, left, right)

    def weighted_mean(filters: Node, windows: Node) -> Node:
        means = op(aten.unsqueeze.default, op(aten.mean.dim, windows, positions), 1)
        return op(aten.sum.dim_IntList, op(aten.mul.Tensor, filters, means), list(range(2, fake(means).ndim)))

    filters, windows = (op(CAST, each, torch.float64) for each in (weight, _windows(before, x, layer)))
    mean, square = weighted_mean(filters, windows), weighted_mean(outer_product(filters), outer_product(windows))
    if bias is None:
        return mean, square
    shift = op(CAST, bias, torch.float64)
    shifted = op(aten.add.Tensor, mean, shift)
    return shifted, op(aten.add.Tensor, square, op(aten.mul.Tensor, shift, op(aten.add.Tensor, shifted, mean)))


def _windows(before: Node, x: Any, layer: Conv) -> Node:
    """A view of the padded input, as (batch, channels, *taps, *output positions)."""
    op, rank = partial(emit, before), layer.rank
    if any(padding := [side for axis in reversed(layer.axes) for side in axis.padding]):
        x = op(aten.constant_pad_nd.default, x, padding, 0)
    for dim, axis in enumerate(layer.axes, 2):
        span = (axis.kernel_size - 1) * axis.dilation + 1
        x = op(aten.slice.Tensor, op(aten.unfold.default, x, dim, span, axis.stride), -1, 0, span, axis.dilation)
    return op(aten.permute.default, x, [0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank)])
