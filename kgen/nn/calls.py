"""A call as kgen passes it around: an op's name, its tensors, and a tuple of its other arguments."""

import operator
import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.problems import OPS, Layer, LayerError, Shape, make_layer

Args = tuple[Any, ...]

_AVERAGE = ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad")
_MAX = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
# In torch.nn.functional's order. With a padding mode other than "zeros", `padding` is F.pad's pair.
ARGUMENTS = {
    "conv1d": ("stride", "padding", "dilation", "groups", "padding_mode"),
    "conv_transpose1d": ("stride", "padding", "output_padding", "groups", "dilation"),
    "avg_pool1d": _AVERAGE,
    "avg_pool2d": (*_AVERAGE, "divisor_override"),
    "avg_pool3d": (*_AVERAGE, "divisor_override"),
    "max_pool1d": _MAX,
    "max_pool2d": _MAX,
    "max_pool3d": _MAX,
}

_FUNCTIONS = {op: getattr(F, op) for op in OPS}


class _Thread(threading.local):
    falling_back = False  # tells `kgen.enabled` to let the call through


this_thread = _Thread()


def original(op: str, args: Args, x: Tensor, w: Tensor | None = None, b: Tensor | None = None) -> Any:
    """What the call gives without kgen."""
    if op == "conv1d":
        stride, padding, dilation, groups, mode = args
        if mode != "zeros":
            x, padding = F.pad(x, padding, mode=mode), (0,)
        return _FUNCTIONS[op](x, w, b, stride, padding, dilation, groups)
    if op == "conv_transpose1d":
        return _FUNCTIONS[op](x, w, b, *args)
    return _FUNCTIONS[op](x, *args)


def fall_back(op: str, args: Args, x: Tensor, w: Tensor | None = None, b: Tensor | None = None) -> Any:
    """`original`, which `kgen.enabled` does not take over again."""
    before, this_thread.falling_back = this_thread.falling_back, True
    try:
        return original(op, args, x, w, b)
    finally:
        this_thread.falling_back = before


def layer_of(op: str, args: Args, weight_shape: Shape | None = None, has_bias: bool = False) -> Layer:
    """Raises LayerError for whatever PyTorch rejects, and for the little that only kgen does."""
    named = dict(zip(ARGUMENTS[op], plain(args), strict=True))
    for flag in ("ceil_mode", "count_include_pad"):
        if not isinstance(named.get(flag, False), bool):
            raise LayerError(flag, "must be True or False")
    if weight_shape is None:
        return make_layer(op, named)
    if len(weight_shape) != 3 or not isinstance(named["groups"], int):
        raise LayerError("weight", "must have three axes, and a whole number of groups")
    channels = (weight_shape[1] * named["groups"], weight_shape[0])
    named["in_channels"], named["out_channels"] = channels if op == "conv1d" else channels[::-1]
    named |= {"kernel_size": weight_shape[2], "bias": has_bias}
    if named.get("padding_mode", "zeros") == "zeros":
        return make_layer(op, named)
    left, right = named["padding"]
    layer = make_layer(op, named | {"padding": left if left == right else "same"})
    if layer.row.padding != (left, right):
        raise LayerError("padding", "is uneven, and not that of 'same'")
    return layer


def plain(value: Any) -> Any:
    """Tuples for lists and torch.Size, and ints for NumPy's, for tensors and for symbolic sizes."""
    if isinstance(value, (list, tuple)):
        return tuple([plain(item) for item in value])
    if value is None or isinstance(value, (bool, str, float)):
        return value
    return operator.index(value)


def is_plain_tensor(tensor: Any) -> bool:
    """Whether its memory holds its values: not so for subclasses, fake tensors, proxies and lazily negated views."""
    return type(tensor) in PLAIN_TYPES and not tensor.is_neg()


PLAIN_TYPES = (Tensor, torch.nn.Parameter)
