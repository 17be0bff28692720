"""Convolutions in the dispatcher: `aten::convolution` and `aten::convolution_backward`."""

from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from kgen import private
from kgen.nn.conv_plan import GRADIENT_PASSES, conv_plan
from kgen.nn.registration import Kernel
from kgen.nn.repeats import NO_SHORTCUT, Shortcut
from kgen.nn.scope import left_to_pytorch
from kgen.ops import OPS

_CONVOLUTIONS = {(op.rank, op.kind == "conv_transpose"): op.name for op in OPS.values() if op.has_weights}
RANKS = {rank for rank, _ in _CONVOLUTIONS}


def next_op(*args: Any) -> Tensor:
    """All that PyTorch's `convolution` kernel does. This binding takes half the time of a call of that kernel."""
    return private.convolution(*args, *_cudnn_flags())


def _cudnn_flags() -> tuple[bool, bool, bool, bool]:
    return (
        private.cudnn_benchmark(),
        private.cudnn_deterministic() or private.deterministic(),
        private.cudnn_enabled(),
        private.fp32_precision("cuda", "conv") == "tf32",
    )


def _repeated_next_op(x: Tensor, w: Tensor, b: Tensor | None, *rest: Any) -> Kernel:
    """`next_op` for the repeats of a call. Where that comes to one call of cuDNN, it skips the checks before it."""
    stride, padding, dilation, _, _, groups = rest
    flags = benchmark, deterministic, _, tf32 = _cudnn_flags()
    if b is None and len(stride) == len(padding) == len(dilation) == x.dim() - 2 == 2:
        backend = private.conv_backend(x, w, b, *rest)
        is_in_place = x.is_contiguous(memory_format=private.conv_memory_format(x, w, backend))
        if backend == private.CUDNN_BACKEND and is_in_place:
            others = padding, stride, dilation, groups, benchmark, deterministic, tf32
            return lambda x, w, *_: torch.cudnn_convolution(x, w, *others)
    # Once a traced program has run, that op has a kernel of kgen's too.
    return lambda *args: left_to_pytorch(private.convolution, *args, *flags)


def _conv_arguments(w: Tensor, rest: tuple[Any, ...]) -> tuple[str | None, tuple[Any, ...]]:
    """The op and its arguments, from those that follow the bias in `aten::convolution`."""
    stride, padding, dilation, transposed, output_padding, groups = rest[:6]
    op = _CONVOLUTIONS.get((w.dim() - 2, transposed))
    if transposed:
        return op, (stride, padding, output_padding, groups, dilation, "zeros")
    return op, (stride, padding, dilation, groups, "zeros")


def forward(reason: str, original: Kernel, x: Tensor, w: Tensor, b: Tensor | None, *rest: Any) -> Tensor:
    if private.jit_tracing():  # torch.jit.trace records no `convolution`, but the op that PyTorch's kernel calls next
        return original(x, w, b, *rest)
    op, args = _conv_arguments(w, rest)
    pytorch = partial(left_to_pytorch, original, x, w, b, *rest)
    if op is None:
        return pytorch()
    plan = conv_plan(op, args, x, w, b is not None)
    if reason or not plan.has_passes:
        return plan.leave(reason, ("forward",), pytorch)
    return plan.forward(x, w, b, pytorch) if b is None or plan.takes_bias(b) else pytorch()


def forward_shortcut(original: Kernel, x: Tensor, w: Tensor, b: Tensor | None, *rest: Any) -> Shortcut:
    op, args = _conv_arguments(w, rest)
    plan = conv_plan(op, args, x, w, b is not None) if op else None
    if plan is None:
        return NO_SHORTCUT
    if original is next_op and plan.has_passes and plan.prepared("forward").fallback_reason:
        original = _repeated_next_op(x, w, b, *rest)
    return plan.forward_shortcut(b, original)


def _has_bias(bias_sizes: list[int] | None, wanted: list[bool]) -> bool:
    return wanted[2] or bool(bias_sizes and bias_sizes[0])


def backward(
    reason: str, original: Kernel, dy: Tensor, x: Tensor, w: Tensor, bias_sizes: list[int] | None, *rest: Any
) -> Any:
    wanted, (op, args) = rest[-1], _conv_arguments(w, rest)
    pytorch = partial(original, dy, x, w, bias_sizes, *rest[:-1])
    if op is None:
        return pytorch(wanted)
    plan = conv_plan(op, args, x, w, _has_bias(bias_sizes, wanted))
    if reason or not plan.has_passes:
        return plan.leave(reason, tuple(compress(GRADIENT_PASSES, wanted)), partial(pytorch, wanted))
    return plan.gradients(dy, x, w, wanted, pytorch) if plan.takes_gradient(dy) else pytorch(wanted)


def backward_shortcut(
    original: Kernel, dy: Tensor, x: Tensor, w: Tensor, bias_sizes: list[int] | None, *rest: Any
) -> Shortcut:
    wanted, (op, args) = rest[-1], _conv_arguments(w, rest)
    plan = conv_plan(op, args, x, w, _has_bias(bias_sizes, wanted)) if op else None
    if plan is None or not (plan.has_passes and plan.takes_gradient(dy)):
        return NO_SHORTCUT

    def by_plan(*given: Any) -> Any:
        return plan.gradients(given[0], given[1], given[2], wanted, partial(original, *given[:-1]))

    return Shortcut(plan.gradients_shortcut(dy, wanted, original) or by_plan)
