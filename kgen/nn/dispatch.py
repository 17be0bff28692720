"""Where a call of a `kgen.nn` layer or function, or of a converted layer, goes.

It is PyTorch's own call, made inside a scope so that kgen's dispatcher kernels take it. Two cases differ. Under
torch.compile it becomes a custom op. And where nothing stands between the call and its kernel, as in plain inference,
the plan runs at once: that saves a few microseconds, and lets the kernel do the padding that PyTorch does by a copy.
"""

from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from kgen import private
from kgen.nn.aten import in_scope
from kgen.nn.calls import Args, pytorch_function
from kgen.nn.conv_plan import conv_plan
from kgen.nn.plans import arguments_key
from kgen.nn.pool_plan import pool_plan
from kgen.nn.repeats import NO_SHORTCUT, Shortcut, with_shortcuts
from kgen.nn.scope import left_to_pytorch
from kgen.nn.tracing import traced_call
from kgen.ops import OPS

_HAS_WEIGHTS = {name: op.has_weights for name, op in OPS.items()}


def dispatch(op: str, args: Args, x: Tensor, w: Tensor | None = None, b: Tensor | None = None) -> Any:
    if is_dynamo_compiling():
        return traced_call(op, args, x, w, b)
    return _eager_call(op, args, x, w, b)


@private.never_compiled
def _eager_call(op: str, args: Args, x: Tensor, w: Any, b: Tensor | None) -> Any:
    if has_torch_function((x, w, b)):
        return in_scope(pytorch_function, op, args, x, w, b)
    others = op, arguments_key(args), b is None
    if _HAS_WEIGHTS[op]:
        return _quick_conv((x, w) if b is None else (x, w, b), others, (x, w, b, op, args))
    return _quick_pool((x,), others, (x, op, args))


def _conv(x: Tensor, w: Tensor, b: Tensor | None, op: str, args: Args) -> Tensor:
    if _nothing_intercepts((x, w) if b is None else (x, w, b)):
        plan = conv_plan(op, args, x, w, b is not None)
        if plan.has_passes and (b is None or plan.takes_bias(b)):
            return plan.forward(x, w, b, partial(_conv_by_pytorch, x, w, b, op, args))
    return _conv_in_scope(x, w, b, op, args)


def _conv_shortcut(x: Tensor, w: Tensor, b: Tensor | None, op: str, args: Args) -> Shortcut:
    if not _nothing_intercepts((x, w) if b is None else (x, w, b)):
        return Shortcut(_conv_in_scope)
    return conv_plan(op, args, x, w, b is not None).forward_shortcut(b, _conv_by_pytorch)


def _conv_in_scope(x: Tensor, w: Tensor, b: Tensor | None, op: str, args: Args) -> Tensor:
    return in_scope(pytorch_function, op, args, x, w, b)


def _conv_by_pytorch(x: Tensor, w: Tensor, b: Tensor | None, op: str, args: Args) -> Tensor:
    return left_to_pytorch(pytorch_function, op, args, x, w, b)


def _pool(x: Tensor, op: str, args: Args) -> Any:
    if _nothing_intercepts((x,)):
        plan = pool_plan(op, args, x.shape, x.stride(), x.dtype, x.device)
        if plan.has_passes:
            y, indices, _ = plan.forward(x, "forward", partial(_pool_by_pytorch, op, args, x))
            return y if indices is None else (y, indices)
    return in_scope(pytorch_function, op, args, x)


def _pool_shortcut(x: Tensor, op: str, args: Args) -> Shortcut:
    if not _nothing_intercepts((x,)):
        return Shortcut(lambda x, op, args: in_scope(pytorch_function, op, args, x))
    plan = pool_plan(op, args, x.shape, x.stride(), x.dtype, x.device)
    if not plan.has_passes or plan.layer.return_indices:
        return NO_SHORTCUT
    return plan.forward_shortcut(lambda x, op, args: _pool_by_pytorch(op, args, x)[0])


_quick_conv = with_shortcuts(_conv, _conv_shortcut, weight_at=1, above_autograd=True)
_quick_pool = with_shortcuts(_pool, _pool_shortcut, above_autograd=True)


def _nothing_intercepts(tensors: tuple[Any, ...]) -> bool:
    """Whether PyTorch's call would go straight to its backend kernel."""
    if private.missing:
        return False
    recording = is_grad_enabled()
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or (recording and tensor.requires_grad) or not private.is_ordinary(tensor):
            return False
    return not (private.autocast_enabled() or private.dispatch_mode_count() or private.transforming())


def _pool_by_pytorch(op: str, args: Args, x: Tensor) -> tuple[Any, ...]:
    result = left_to_pytorch(pytorch_function, op, args, x)
    return (*result, None) if isinstance(result, tuple) else (result, None, None)
