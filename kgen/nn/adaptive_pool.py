"""Adaptive pools in the dispatcher.

PyTorch computes an average to size 1 as `mean`, above autograd. Taking over `mean` would slow every other call of it,
so kgen takes over the outer op, `adaptive_avg_pool2d`, and stands in for the autograd node too. Every other adaptive
pool reaches a backend kernel of its own, and keeps PyTorch's node.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from kgen import private
from kgen.nn.observers import is_dry_run
from kgen.nn.pool_plan import PoolPlan, pool_plan
from kgen.nn.registration import is_intercepted
from kgen.nn.repeats import Shortcut
from kgen.ops import Op
from kgen.problems.pytorch_adaptive_pool import mean_gradient


def _plan(op: Op, x: Tensor, *args: Any) -> PoolPlan:
    return pool_plan(op.name, args, x.shape, x.stride(), x.dtype, x.device)


def only_means(kernel: Callable[..., Tensor], original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A kernel for the outer op that passes every other output size on at once. A size may be symbolic."""

    def outer(x: Tensor, output_size: list[int]) -> Tensor:
        for size in output_size:
            if type(size) is not int or size != 1:
                return original(x, output_size)
        return kernel(x, output_size)

    return private.never_compiled(outer)


def mean(op: Op, reason: str, original: Callable[..., Tensor], x: Tensor, output_size: list[int]) -> Tensor:
    """`aten::adaptive_avg_pool2d` and its kin, to size 1. This runs above autograd, and `original` calls `mean`."""
    if is_intercepted(x):
        return original(x, output_size)
    plan, pytorch = _plan(op, x, output_size), partial(original, x, output_size)
    if reason or not plan.has_passes:
        return plan.leave(reason, ("forward",), pytorch)
    if x.requires_grad and is_grad_enabled() and (is_dry_run() or _has_any_kernel(plan)):
        return _apply(x, plan, pytorch)
    return plan.forward(x, "forward", lambda: (pytorch(),))[0]


def mean_shortcut(op: Op, original: Callable[..., Tensor], x: Tensor, output_size: list[int]) -> Shortcut:
    """What `mean` has come to."""
    plan = _plan(op, x, output_size)
    if not (x.requires_grad and is_grad_enabled() and plan.has_passes and _has_any_kernel(plan)):
        return plan.forward_shortcut(original)
    return Shortcut(lambda x, size: _apply(x, plan, partial(original, x, size)))


def _has_any_kernel(plan: PoolPlan) -> bool:
    return plan.trains_on_kernels() or not plan.prepared("grad_input").fallback_reason


class AdaptivePoolMean(torch.autograd.Function):
    """Like `mean`, it saves no tensor. So the input may be freed or modified, and a checkpoint sees no difference."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: PoolPlan, pytorch: Callable[[], Tensor]) -> Tensor:
        ctx.plan, ctx.shape = plan, x.shape
        ctx.set_materialize_grads(False)
        return plan.forward(x, "forward", lambda: (pytorch(),))[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, None, None]:
        if dy is None:
            return None, None, None
        plan: PoolPlan = ctx.plan
        pytorch = partial(mean_gradient, dy, ctx.shape, plan.layer_plan.rank)
        if torch.compiler.is_dynamo_compiling() or is_grad_enabled() or is_intercepted(dy):
            return pytorch(), None, None
        return plan.grad_input(dy, None, pytorch) if plan.takes_gradient(dy) else pytorch(), None, None


_apply = private.plain_apply(AdaptivePoolMean)


def maxima(op: Op, reason: str, original: Callable[..., Any], x: Tensor, output_size: list[int]) -> Any:
    """`aten::adaptive_max_pool2d` and its kin, which always return indices. Those that nobody reads stay unwritten."""
    training = x.requires_grad and is_grad_enabled()
    plan = _plan(op, x, output_size, not (training or private.caller_drops_indices()))
    pass_ = "forward_train" if training else "forward"
    if reason or not plan.has_passes:
        return plan.leave(reason, (pass_,), partial(original, x, output_size))
    y, indices, offsets = plan.forward(x, pass_, lambda: (*original(x, output_size), None))
    if indices is None:
        indices = torch.empty_like(y, dtype=torch.int64) if offsets is None else offsets
    return y, indices


def gradient(op: Op, reason: str, original: Callable[..., Tensor], dy: Tensor, x: Tensor, *saved: Tensor) -> Tensor:
    """The gradient op of either kind. The output size is that of `dy`, and a max pool has `saved` its indices."""
    plan, pytorch = _plan(op, x, tuple(dy.shape[-op.rank :])), partial(original, dy, x, *saved)
    if reason or not plan.has_passes:
        return plan.leave(reason, ("grad_input",), pytorch)
    indices = saved[0] if saved else None
    if not (plan.takes_gradient(dy) and plan.takes_offsets(indices)):
        return pytorch()  # which raises
    return plan.grad_input(dy, indices, pytorch)
