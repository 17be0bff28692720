"""Max pools in the dispatcher.

PyTorch computes `max_pool2d` as `max_pool2d_with_indices`, whose 64-bit indices can outweigh the input and the output
together. So kgen takes the outer op over too, and where nothing else can see what it saves, saves one-byte offsets.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, is_grad_enabled

from kgen import private
from kgen.nn.calls import Args
from kgen.nn.observers import Reason, is_dry_run
from kgen.nn.pool_plan import PoolPlan, pool_plan
from kgen.nn.registration import Kernel, is_intercepted, pytorchs_kernel
from kgen.nn.repeats import NO_SHORTCUT, Shortcut
from kgen.nn.scope import left_to_pytorch
from kgen.ops import Op, Pool
from kgen.problems.pytorch import indices_from_offsets, offsets_from_indices

_DEFAULTS = (None, (), 0, 1, False)  # the dispatcher leaves out trailing arguments that have their default
_NO_OFFSETS = Reason("only PyTorch's 64-bit indices were saved for it, as when they are offloaded")

# For the storage of indices that kgen wrote: the pool and their geometry, and the offsets that say the same.
_offsets: WeakKeyDictionary[torch.UntypedStorage, tuple[object, Tensor]] = WeakKeyDictionary()


def plan_of(op: Op, x: Tensor, window: Args, return_indices: bool) -> PoolPlan:
    args = (*window, *_DEFAULTS[len(window) :], return_indices)
    return pool_plan(op.name, args, x.shape, x.stride(), x.dtype, x.device)


def pytorchs_kernels(op: Op, backend: str) -> tuple[Kernel, Kernel]:
    """PyTorch's `max_pool2d` for the backend's key and for its autograd key.

    Where nothing would notice, they save time by going round kgen's `with_indices` kernel.
    """
    whole, with_indices = pytorchs_kernel(op.name, backend), pytorchs_kernel(f"{op.name}_with_indices", backend)

    def below_autograd(*args: Any) -> Tensor:
        return with_indices(*args)[0]

    def above_autograd(x: Tensor, *window: Any) -> Tensor:
        needs_dispatch = (x.requires_grad and is_grad_enabled()) or is_intercepted(x)
        return whole(x, *window) if needs_dispatch else with_indices(x, *window)[0]

    return below_autograd, above_autograd


def without_indices(op: Op, reason: str, original: Callable[..., Tensor], x: Tensor, *window: Any) -> Tensor:
    """`aten::max_pool2d` and its kin. This runs above autograd, and `original` goes on to `with_indices`."""
    if is_intercepted(x):
        return original(x, *window)
    training = x.requires_grad and is_grad_enabled()
    if training and _hooks_see_saved_tensors():
        return original(x, *window)
    plan, pass_ = plan_of(op, x, window, False), op.training_passes[0] if training else "forward"
    if training and not reason and plan.trains_on_kernels() and not is_dry_run():
        return _with_offsets(plan, x)(x)
    if reason or not plan.has_passes:
        return plan.leave(reason, (pass_,), lambda: left_to_pytorch(original, x, *window))
    return plan.forward(x, pass_, lambda: (left_to_pytorch(original, x, *window),))[0]


def shortcut(op: Op, original: Callable[..., Tensor], x: Tensor, *window: Any) -> Shortcut:
    """What `without_indices` has come to."""
    plan, pytorch = plan_of(op, x, window, False), partial(left_to_pytorch, original)
    if not (x.requires_grad and is_grad_enabled()):
        return plan.forward_shortcut(pytorch)
    on_kernels, pass_ = plan.trains_on_kernels(), op.training_passes[0]
    train = _with_offsets(plan, x) if on_kernels else plan.forward_shortcut(pytorch, pass_).run
    if train is None:
        return NO_SHORTCUT
    return Shortcut(lambda *args: original(*args) if _hooks_see_saved_tensors() else train(*args))


def _hooks_see_saved_tensors() -> bool:
    """A checkpoint's hooks must see the tensors that PyTorch saves, as either side may recompute the other's pass."""
    return private.saved_tensor_hooks(True) is not None


def _with_offsets(plan: PoolPlan, like: Tensor) -> Callable[..., Tensor]:
    """The training pass of such inputs. A row is pooled as a plane, so that hooks see the same nodes as PyTorch's."""
    if plan.layer_plan.rank > 1:
        return lambda x, *_: _apply(x, plan)
    layer, planes = plan.layer, like.detach().unsqueeze(-2)
    assert isinstance(layer, Pool)
    window = ((1, *layer.kernel_size), (1, *layer.stride), (0, *layer.padding), (1, *layer.dilation), layer.ceil_mode)
    planar = pool_plan("max_pool2d", (*window, False), planes.shape, planes.stride(), like.dtype, like.device)
    return lambda x, *_: _apply(x.unsqueeze(-2), planar).squeeze(-2)


class MaxPoolWithOffsets(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: PoolPlan) -> Tensor:
        y, _, offsets = plan.forward(x, "forward_train")
        ctx.plan = plan
        ctx.save_for_backward(x, offsets)  # x as PyTorch does: for its in-place error, and for a double backward
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, None]:
        x, offsets = ctx.saved_tensors
        if dy is None:
            return None, None
        plan: PoolPlan = ctx.plan
        if not (torch.compiler.is_dynamo_compiling() or is_grad_enabled() or is_intercepted(dy)):
            return plan.grad_input(dy, offsets), None
        return _gradient_through_pytorch(plan, dy, x, offsets), None


_apply = private.plain_apply(MaxPoolWithOffsets)


def _gradient_through_pytorch(plan: PoolPlan, dy: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    """PyTorch's own gradient op, which can be differentiated, batched and traced."""
    layer = plan.layer
    assert isinstance(layer, Pool)
    indices = indices_from_offsets(layer, plan.shape, offsets.reshape(layer.output_shape(plan.shape))).view(dy.shape)
    height = plan.layer_plan.rank - layer.rank
    sizes = zip((1, 1, 0, 1), (layer.kernel_size, layer.stride, layer.padding, layer.dilation), strict=True)
    window = [(*[first] * height, *rest) for first, rest in sizes]
    backward = getattr(torch.ops.aten, f"{plan.layer_plan.op}_with_indices_backward")
    # A window that holds only padding has no index, and passes no gradient on.
    return backward(dy.masked_fill(indices < 0, 0), x, *window, layer.ceil_mode, indices.clamp(min=0))


def with_indices(op: Op, reason: str, original: Callable[..., Any], x: Tensor, *window: Any) -> Any:
    """`aten::max_pool2d_with_indices`. In training it also writes offsets, which its gradient reads instead."""
    plan = plan_of(op, x, window, True)
    pass_ = op.training_passes[0] if x.requires_grad and is_grad_enabled() else "forward"
    if reason or not plan.has_passes:
        return plan.leave(reason, (pass_,), lambda: original(x, *window))
    y, indices, offsets = plan.forward(x, pass_, lambda: (*original(x, *window), None))
    if offsets is not None:
        _offsets[indices.untyped_storage()] = (
            (plan.layer.for_pass("grad_input", plan.shape), _identity(indices)),
            offsets,
        )
    return y, indices


def gradient(op: Op, reason: str, original: Callable[..., Tensor], dy: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """`aten::max_pool2d_with_indices_backward`."""
    *window, indices = rest
    plan = plan_of(op, x, tuple(window), False)

    def pytorch() -> Tensor:
        return original(dy, x, *rest)

    if reason or not plan.has_passes:
        return plan.leave(reason, ("grad_input",), pytorch)
    indices_fit = (indices.shape, indices.dtype, indices.device) == (dy.shape, torch.int64, dy.device)
    if not (plan.takes_gradient(dy) and indices_fit):
        return pytorch()  # which raises
    identity, offsets = _offsets.get(indices.untyped_storage(), (None, None))
    prepared = plan.prepared("grad_input")
    if prepared.fallback_reason or is_dry_run() or identity == ((plan.layer, plan.shape), _identity(indices)):
        return plan.grad_input(dy, offsets, pytorch)
    if prepared.layer_pass.allows_pytorch:  # converting the indices would take longer than PyTorch's gradient
        return plan.leave(_NO_OFFSETS, ("grad_input",), pytorch)
    offsets = offsets_from_indices(plan.layer, plan.shape, indices.reshape(plan.layer.output_shape(plan.shape)))
    return plan.grad_input(dy, offsets.to(plan.offset_dtype).view(dy.shape), pytorch)


def _identity(indices: Tensor) -> object:
    """What changes if they are sliced or edited."""
    version = None if indices.is_inference() else private.version(indices)
    return indices.shape, indices.stride(), indices.storage_offset(), version
