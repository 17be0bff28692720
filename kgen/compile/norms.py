"""Rearranges the norms that follow convolutions.

Decomposed, a norm is (x - mean) * inverse_deviation * weight + bias. PyTorch's own kernels make that one multiplication
and one addition, with a scale and a shift for each channel, and so do these passes.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from kgen.compile import costs, sites
from kgen.compile.elementwise import is_elementwise
from kgen.compile.frames import is_rearrangement, long_dims
from kgen.compile.layout_plan import pinned
from kgen.compile.nodes import (
    CAST,
    arguments_of,
    aten,
    dtype_name,
    emit,
    erase_unused,
    example_shape,
    fake,
    has_shape,
    only_user,
)


def fold_batch_norm(node: Node, barrier: Node) -> None:
    """The one in eval mode that follows a convolution's site, if any."""
    x = sites.items(node).get(0)
    while x and (cast := only_user(x, CAST)):
        x = cast
    centred = x and _step_by_channel(x, aten.sub.Tensor)
    normalised = centred and _step_by_channel(centred, aten.mul.Tensor)
    if x and centred and normalised and _is_inverse_deviation(normalised.args[1]):
        last, scale, shift = _scale_and_shift(normalised, centred.args[1], normalised.args[1])
        _replace_by_multiply_add(last, x, scale, shift, barrier)


def split_group_norms(graph: torch.fx.Graph, channels_last: Collection[Node], barrier: Node) -> None:
    """Inductor reads a channels-last tensor a group at a time, which wastes most of each load.

    This takes the mean and variance of each channel first, and then combines those of a group.
    """
    for node in graph.find_nodes(op="call_function", target=aten.var_mean.correction):
        grouped, given = node.all_input_nodes[0], arguments_of(node)
        x = grouped.all_input_nodes[0] if grouped.target is aten.reshape.default else None
        if x is None or x not in channels_last or (fake(x).ndim, fake(grouped).ndim) != (4, 4):
            continue
        if costs.holds_its_input(node) or not node < barrier:
            continue
        batch, channels, height, width = fake(x).shape
        groups = fake(grouped).shape[1]
        is_by_group = has_shape(grouped, (batch, groups, channels // groups, height * width))
        is_static = isinstance(channels, int) and isinstance(groups, int)
        if is_static and is_by_group and (given["dim"], given["correction"], given["keepdim"]) == ([2, 3], 0, True):
            mean = _combine_channels(node, x, groups)
            _normalise_by_channel(grouped, x, mean, barrier)


def _combine_channels(node: Node, x: Any, groups: int) -> Node:
    """Replaces the groups' `var_mean`, and gives the new mean."""
    op, width = partial(emit, node), fake(x).shape[1] // groups
    moments = op(aten.var_mean.correction, x, [2, 3], correction=0, keepdim=True)
    variances, means = (op(aten.reshape.default, sites.result(moments, i), [-1, groups, width, 1]) for i in range(2))
    mean = op(aten.mean.dim, means, [2], True)
    offsets = op(aten.sub.Tensor, means, mean)
    variance = op(aten.mean.dim, op(aten.add.Tensor, variances, op(aten.mul.Tensor, offsets, offsets)), [2], True)
    for index, item in sites.items(node).items():
        sites.replace(item, (variance, mean)[index])
    return mean


def _normalise_by_channel(grouped: Node, x: Any, mean: Node, barrier: Node) -> None:
    """On a GPU the decomposed norm works on the reshaped tensor, which no prologue can follow."""
    centred = only_user(grouped, aten.sub.Tensor)
    normalised = centred and only_user(centred, aten.mul.Tensor)
    restored = normalised and only_user(normalised, aten.reshape.default)
    if not (centred and normalised and restored) or centred.args != (grouped, mean) or centred.kwargs:
        return
    inverse: Any = normalised.args[1]
    if not isinstance(inverse, Node) or not has_shape(inverse, fake(mean).shape) or dtype_name(restored) != "float32":
        return
    if not has_shape(restored, fake(x).shape):
        return
    channels, op = fake(x).shape[1], partial(emit, restored)
    sizes = [-1, -1, channels // fake(mean).shape[1], -1]
    by_channel = [
        op(aten.reshape.default, op(aten.expand.default, each, sizes), [-1, channels, 1, 1]) for each in (mean, inverse)
    ]
    last, scale, shift = _scale_and_shift(restored, *by_channel)
    # In memory, or Inductor would compute them again for each element.
    scale, shift = (pinned(each, "contiguous", fake(each)) for each in (scale, shift))
    _replace_by_multiply_add(last, x, scale, shift, barrier)


def _scale_and_shift(normalised: Node, mean: Any, inverse_deviation: Any) -> tuple[Node, Node, Node]:
    """With the weight and the bias that follow, if any. The last of those steps comes first."""
    weighted = _step_by_channel(normalised, aten.mul.Tensor)
    biased = _step_by_channel(weighted or normalised, aten.add.Tensor)
    op = partial(emit, last := biased or weighted or normalised)
    scale = op(aten.mul.Tensor, inverse_deviation, weighted.args[1]) if weighted else inverse_deviation
    offset = op(aten.mul.Tensor, scale, mean)
    return last, scale, op(aten.sub.Tensor, biased.args[1], offset) if biased else op(aten.neg.default, offset)


def _replace_by_multiply_add(last: Node, x: Node, scale: Node, shift: Node, barrier: Node) -> None:
    if last < barrier:  # else it would read its operands after a write to them
        sites.replace(last, emit(last, aten.add.Tensor, emit(last, aten.mul.Tensor, x, scale), shift))
    else:
        erase_unused(shift, scale)


def _step_by_channel(node: Node, target: Any) -> Node | None:
    """Its only user, if that applies this op in float32, with a value for each channel."""
    user = only_user(node, target)
    if user is None or user.kwargs or user.args[0] is not node:
        return None
    operand, shape = user.args[1], example_shape(fake(node).shape)
    if not isinstance(operand, Node) or not is_elementwise(user) or dtype_name(user) != "float32":
        return None
    dims = {dim + len(shape) - fake(operand).ndim for dim in long_dims(operand)}
    return user if dims <= {1} and example_shape(fake(user).shape) == shape else None


def _is_inverse_deviation(node: Any) -> bool:
    """Whether it is 1 / sqrt(variance + eps) in float32, with a positive eps. Then it is finite."""
    while is_rearrangement(node) or (node.target is aten.mul.Tensor and node.args[1] == 1):
        node = node.args[0]
    if dtype_name(node) != "float32" or not fake(node).ndim:  # a scalar would take the weight's dtype
        return False
    if node.target is aten.reciprocal.default and node.args[0].target is aten.sqrt.default:
        node = node.args[0]
    elif node.target is not aten.rsqrt.default:
        return False
    node = node.args[0]
    return node.target is aten.add.Tensor and isinstance(node.args[1], float) and node.args[1] > 0
