"""Where every module and function call goes: to a kernel, to a custom op, or to PyTorch."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled, _is_torch_function_mode_enabled, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from kgen.nn.autograd import Convolution, Pooling
from kgen.nn.calls import PLAIN_TYPES, Args, fall_back, is_plain_tensor, layer_of, original, plain
from kgen.nn.layouts import batched_pool_input, channels_last, conv_gives_channels_last
from kgen.nn.ops import call_text, kernels, transforming
from kgen.nn.routes import Route, conv_route, pool_route
from kgen.nn.settings import Settings
from kgen.nn.steps import StrictError
from kgen.ops import MAX_EXTENT
from kgen.problems import LayerError, Shape

# Each sees every eager call: its op, its input, and its route or why it has none. If one returns true, PyTorch runs it.
watchers: list[Callable[[str, Tensor, Route | str], bool]] = []

_NOT_PLAIN = "a tensor subclass, tracing, torch.func or forward-mode AD needs PyTorch's op"


def conv(op: str, args: Args, x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
    if is_dynamo_compiling():
        return _compiled(op, args, x, w, b)
    if _is_torch_function_mode_enabled():
        return _under_mode(conv, op, args, x, w, b)
    if not (is_plain_tensor(x) and is_plain_tensor(w) and (b is None or is_plain_tensor(b))) or transforming():
        return _unrouted(op, args, x, w, b)
    if _is_any_autocast_enabled():
        x, w, b = _autocast(x), _autocast(w), None if b is None else _autocast(b)
    route = conv_route(op, args, x, w, b is not None)
    if route.unbatched and not route.reason:
        return conv(op, args, x.unsqueeze(0), w, b).squeeze(0)
    if (watchers and _watched(op, x, route)) or route.reason or (b is not None and not route.takes_bias(b)):
        return _pytorch(route, args, x, w, b)
    if _len_torch_dispatch_stack():
        if _counting_flops():
            return fall_back(op, args, x, w, b)
        y = kernels.conv(call_text(op, route.args), x, w, b)
    elif is_grad_enabled() and (x.requires_grad or w.requires_grad or (b is not None and b.requires_grad)):
        y = Convolution.apply(x, w, b, route)
    elif route.step("forward").reason:
        return _pytorch(route, args, x, w, b)
    else:
        y = route.forward(x, w, b)
    return channels_last(y) if route.gives_channels_last else y


def pool(op: str, args: Args, x: Tensor) -> Any:
    if is_dynamo_compiling():
        return _compiled(op, args, x, None, None)
    if _is_torch_function_mode_enabled():
        return _under_mode(pool, op, args, x)
    if not is_plain_tensor(x) or transforming():
        return _unrouted(op, args, x)
    route = pool_route(op, args, x.shape, x.stride(), x.dtype, x.device)
    if route.unbatched and not route.reason:
        return _without_batch(pool(op, args, batched_pool_input(op, x)))
    if (watchers and _watched(op, x, route)) or route.reason:
        return _pytorch(route, args, x, None, None)
    training = x.requires_grad and is_grad_enabled()
    if _len_torch_dispatch_stack():
        return _pool_op(op, route.args, x)
    if training:
        if route.step(route.training_pass).reason and route.step("grad_input").reason:
            return _pytorch(route, args, x, None, None)
        return Pooling.apply(x, route)
    step = route.step("forward")
    if step.reason:
        return _pytorch(route, args, x, None, None)
    y, indices, _ = route.forward(x, "forward") if route.copy_strides else step.run(x)
    return y if indices is None else (y, indices)


def _under_mode(run: Callable[..., Any], op: str, args: Args, *tensors: Any) -> Any:
    """A torch function mode, as a default device is, would be called for every size and stride that is read here."""
    exporting = torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    if exporting or any(tensor is not None and type(tensor) not in PLAIN_TYPES for tensor in tensors):
        return _unrouted(op, args, *tensors)
    with torch._C.DisableTorchFunction():
        return run(op, args, *tensors)


def _counting_flops() -> bool:
    """FlopCounterMode would count a custom op as free."""
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in _get_current_dispatch_mode_stack())


def _watched(op: str, x: Tensor, route: Route | str) -> bool:
    return any([watcher(op, x, route) for watcher in watchers])


def _unrouted(op: str, args: Args, x: Tensor, w: Tensor | None = None, b: Tensor | None = None) -> Any:
    _watched(op, x, _NOT_PLAIN)
    return fall_back(op, args, x, w, b)


def _pytorch(route: Route, args: Args, x: Tensor, w: Tensor | None, b: Tensor | None) -> Any:
    """PyTorch's op with its own backward. It raises first, so that an invalid call fails as it does without kgen."""
    with torch._C._EnableTorchFunction() if torch._C._len_torch_function_stack() else nullcontext():
        result = fall_back(route.op, args, x, w, b)  # which modes should see
    y = result[0] if isinstance(result, tuple) else result
    if route.forbidden and y.numel():
        raise StrictError(route.op, route.reason)
    if route.settings.record and route.problem is not None and not watchers:
        route.step(route.training_pass if y.requires_grad else "forward").note()
        for pass_, tensor in (("grad_input", x), ("grad_weight", w)):
            if y.requires_grad and tensor is not None and tensor.requires_grad:
                y.grad_fn.register_prehook(route.step(pass_).note)
    return result


def _autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind):  # noqa: SIM102
        if tensor.is_floating_point() and tensor.dtype != torch.float64:
            return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def _without_batch(result: Any) -> Any:
    if isinstance(result, tuple):
        return _without_batch(result[0]), _without_batch(result[1])
    # A view that was made under no_grad could not be modified in place outside it.
    return result.squeeze(0) if result.requires_grad else result.squeeze(0).detach()


def _pool_op(op: str, args: Args, x: Tensor) -> Any:
    results = kernels.pool(_constant_call_text(op, args), x, x.requires_grad and is_grad_enabled())
    return (results[0], results[1]) if op.startswith("max") and args[-1] else results[0]


def _compiled(op: str, args: Args, x: Tensor, w: Tensor | None, b: Tensor | None) -> Any:
    """The same decisions in a form that torch.compile traces. Those that need sizes wait for the custom op."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

    if not all([type(tensor) in PLAIN_TYPES for tensor in (x, w, b) if tensor is not None]):
        return original(op, args, x, w, b)
    rank = int(op[-2])
    # A size that depends on data, as after a mask, may turn out to be zero.
    if not guard_or_false(x.numel() > 0) or statically_known_true(math.prod(x.shape[-rank:]) > MAX_EXTENT):
        return original(op, args, x, w, b)
    if w is not None:
        x, w, b = _autocast(x), _autocast(w), None if b is None else _autocast(b)
    if not _may_use_kernels(x.device, x.dtype):
        return original(op, args, x, w, b)
    args = plain(args)
    if x.dim() not in (rank + 1, rank + 2) or not _is_layer(op, args, None if w is None else plain(w.shape)):
        return original(op, args, x, w, b)
    unbatched = x.dim() == rank + 1
    if w is None:
        result = _pool_op(op, args, batched_pool_input(op, x) if unbatched else x)
    else:
        result = kernels.conv(_constant_call_text(op, args), x.unsqueeze(0) if unbatched else x, w, b)
        result = channels_last(result) if conv_gives_channels_last(args, x, w) else result
    return _without_batch(result) if unbatched else result


def _constant(function: Any) -> Any:
    """torch.compiler.assume_constant_result, without the second that it takes to import Dynamo."""
    function._dynamo_marked_constant = True
    return function


@_constant
def _may_use_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return not (Settings.current().fallback_reason(device, dtype) or torch.compiler.is_exporting() or transforming())


@_constant
def _is_layer(op: str, args: Args, weight_shape: Shape | None) -> bool:
    try:
        layer_of(op, args, weight_shape)
    except LayerError:
        return False
    return True


@_constant
def _constant_call_text(op: str, args: Args) -> str:
    return call_text(op, args)
