"""Turns a batch norm in eval mode into one multiplication and one addition, as PyTorch's own CPU kernel does.

Decomposed, it is (x - mean) * inverse_deviation * weight + bias. An epilogue would keep those four values for each of
its channels, and spend four instructions on each element.
"""

from functools import partial
from typing import Any

from torch.fx import Node

from kgen.compile import sites
from kgen.compile.elementwise import is_elementwise
from kgen.compile.frames import is_rearrangement, long_dims
from kgen.compile.nodes import CAST, aten, dtype_name, emit, example_shape, fake, only_user


def fold_batch_norm(node: Node) -> None:
    """The one that follows a convolution's site, if any."""
    x = sites.items(node).get(0)
    while x and (cast := only_user(x, CAST)):
        x = cast
    centred = x and _next_step(x, aten.sub.Tensor)
    normalised = centred and _next_step(centred, aten.mul.Tensor)
    if not centred or not normalised or not _is_inverse_deviation(normalised.args[1]):
        return
    weighted = _next_step(normalised, aten.mul.Tensor)
    biased = _next_step(weighted or normalised, aten.add.Tensor)
    op = partial(emit, last := biased or weighted or normalised)
    scale: Any = op(aten.mul.Tensor, normalised.args[1], weighted.args[1]) if weighted else normalised.args[1]
    offset = op(aten.mul.Tensor, scale, centred.args[1])
    shift = op(aten.sub.Tensor, biased.args[1], offset) if biased else op(aten.neg.default, offset)
    sites.replace(last, op(aten.add.Tensor, op(aten.mul.Tensor, x, scale), shift))


def _next_step(node: Node, target: Any) -> Node | None:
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
    if dtype_name(node) != "float32":
        return False
    for target in (aten.reciprocal.default, aten.sqrt.default):
        if node.target is not target:
            return False
        node = node.args[0]
    return node.target is aten.add.Tensor and isinstance(node.args[1], float) and node.args[1] > 0
