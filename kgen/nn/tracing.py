"""A layer's call in the form that torch.compile traces. What needs the sizes waits for the custom op."""

import math
from typing import Any

import torch
from torch import Tensor

from kgen import private
from kgen.nn.calls import Args, is_plain, layer_of, pad_first, plain, pytorch_function
from kgen.nn.custom_ops import call_text, kernels
from kgen.nn.layouts import batched_pool_input
from kgen.nn.settings import Settings
from kgen.ops import MAX_EXTENT, OPS, Conv, LayerError, Shape


def traced_call(op: str, args: Args, x: Tensor, w: Tensor | None, b: Tensor | None) -> Any:
    from torch.fx.experimental.symbolic_shapes import guard_or_false, has_static_value, statically_known_true

    rank, tensors = _rank(op), [tensor for tensor in (x, w, b) if tensor is not None]
    if not is_plain(args) or not all([type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors]):
        return pytorch_function(op, args, x, w, b)
    # A size that depends on data, as after a mask, may turn out to be zero.
    if not guard_or_false(x.numel() > 0) or statically_known_true(math.prod(x.shape[-rank:]) > MAX_EXTENT):
        return pytorch_function(op, args, x, w, b)
    args = plain(args)
    dtype = x.dtype if w is None else _autocast_dtype(x)
    if not _may_use_kernels(x.device, dtype) or x.dim() not in (rank + 1, rank + 2):
        return pytorch_function(op, args, x, w, b)
    plane = plain(x.shape[-rank:]) if all([has_static_value(size) for size in x.shape[-rank:]]) else None
    if not _is_layer(op, args, None if w is None else plain(w.shape), plane):
        return pytorch_function(op, args, x, w, b)
    unbatched, training = x.dim() == rank + 1, torch.is_grad_enabled() and any([t.requires_grad for t in tensors])
    if w is None:
        results = kernels.pool(_call_text(op, args), batched_pool_input(op, x) if unbatched else x, training)
        results = [_without_batch(result) for result in results] if unbatched else results
        return (results[0], results[1]) if _returns_indices(op, args) else results[0]
    if training:  # as in eager mode, so that both run the same passes
        args, x = pad_first(args, x)
    x, w, b = _autocast(x), _autocast(w), None if b is None else _autocast(b)
    y = kernels.conv(_call_text(op, args), x.unsqueeze(0) if unbatched else x, w, b)
    return _without_batch(y) if unbatched else y


def _autocast(tensor: Tensor) -> Tensor:
    dtype = _autocast_dtype(tensor)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)


def _autocast_dtype(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    casts = kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind)
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if casts and eligible else tensor.dtype


def _without_batch(result: Tensor) -> Tensor:
    """A view that was made under no_grad could not be modified in place outside it."""
    return result.squeeze(0) if result.requires_grad else result.squeeze(0).detach()


@private.constant_when_compiled
def _rank(op: str) -> int:
    return OPS[op].rank


@private.constant_when_compiled
def _returns_indices(op: str, args: Args) -> bool:
    return bool(dict(zip(OPS[op].call_arguments, args, strict=True)).get("return_indices"))


@private.constant_when_compiled
def _may_use_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    if Settings.current().fallback_reason(device, dtype):
        return False
    return not (torch.compiler.is_exporting() or private.transforming())


@private.constant_when_compiled
def _is_layer(op: str, args: Args, weight_shape: Shape | None, plane: Shape | None) -> bool:
    """Whether kgen can describe the layer and, if that size is fixed, take a convolution's input `plane`."""
    try:
        layer = layer_of(op, args, weight_shape)
        if plane and isinstance(layer, Conv):
            layer.output_shape((1, layer.in_channels, *plane))
    except (LayerError, TypeError):
        return False
    return True


@private.constant_when_compiled
def _call_text(op: str, args: Args) -> str:
    return call_text(op, args)
