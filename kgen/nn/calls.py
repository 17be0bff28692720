"""A call as kgen passes it around: an op's name, its tensors, and a tuple of its other arguments.

The arguments are the op table's `call_arguments`. A convolution's are followed by its padding mode, and if that is not
"zeros", its `padding` is what `F.pad` takes.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.ops import OPS, Layer, LayerError, Shape, make_layer

Args = tuple[Any, ...]

FUNCTIONS = {name: getattr(F, name) for name in OPS if hasattr(F, name)}


def pytorch_function(op: str, args: Args, x: Tensor, w: Tensor | None = None, b: Tensor | None = None) -> Any:
    """Makes the call as torch.nn's module does."""
    if not OPS[op].has_weights:
        return FUNCTIONS[op](x, *args)
    args, x = pad_first(args, x)
    return FUNCTIONS[op](x, w, b, *args[:-1])


def pad_first(args: Args, x: Tensor) -> tuple[Args, Tensor]:
    """The same convolution with no padding mode, and its padded input."""
    stride, padding, *rest, mode = args
    if mode == "zeros":
        return args, x
    if mode == "reflect" and _reflects_by_slices(x, padding):
        left, right = x[..., 1 : padding[0] + 1], x[..., x.shape[-1] - 1 - padding[1] : -1]
        x = torch.cat([left.flip(-1), x, right.flip(-1)], -1)
    else:
        x = F.pad(x, padding, mode=mode)
    return (stride, (0,) * (len(padding) // 2), *rest, "zeros"), x


def _reflects_by_slices(x: Tensor, padding: Shape) -> bool:
    """The gradient of PyTorch's reflection adds with atomics, so it raises where determinism is asked for."""
    if not torch.are_deterministic_algorithms_enabled() or not isinstance(x, Tensor) or not x.requires_grad:
        return False
    return len(padding) == 2 and min(padding) >= 0 and max(padding) < x.shape[-1]


def layer_of(op: str, args: Args, weight_shape: Shape | None = None, has_bias: bool = False) -> Layer:
    """Raises LayerError for whatever PyTorch rejects, and for the little that only kgen does."""
    row = OPS[op]
    named = dict(zip(row.call_arguments, plain(args), strict=False))
    for flag in ("ceil_mode", "count_include_pad"):
        if not isinstance(named.get(flag, False), bool):
            raise LayerError(flag, "must be True or False")
    if weight_shape is None:
        return make_layer(op, named)
    if len(weight_shape) != row.rank + 2 or not isinstance(named["groups"], int):
        raise LayerError("weight", f"must have {row.rank + 2} axes, and a whole number of groups")
    channels = (weight_shape[1] * named["groups"], weight_shape[0])
    named["in_channels"], named["out_channels"] = channels[::-1] if row.kind == "conv_transpose" else channels
    named |= {"kernel_size": weight_shape[2:], "bias": has_bias, "padding_mode": args[-1]}
    padding = named["padding"]
    if args[-1] != "zeros":  # F.pad lists the last axis first
        named["padding"] = tuple(zip(padding[::2], padding[1::2], strict=False))[::-1]
    elif isinstance(padding, tuple) and not all(isinstance(size, int) for size in padding):
        raise LayerError("padding", "must be whole numbers")
    return make_layer(op, named)


def is_plain(value: Any) -> bool:
    """PyTorch takes NumPy's values and tensors in some places and not in others, so only PyTorch can judge them."""
    if isinstance(value, (list, tuple)):
        return all([is_plain(item) for item in value])
    return value is None or type(value) in (bool, str, float) or isinstance(value, (int, torch.SymInt))


def plain(value: Any) -> Any:
    """Tuples for lists and torch.Size, and ints for NumPy's and for symbolic sizes."""
    if isinstance(value, (list, tuple)):
        return tuple([plain(item) for item in value])
    if value is None or isinstance(value, (bool, str, float)):
        return value
    return operator.index(value)
