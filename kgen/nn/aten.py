"""kgen's kernels in PyTorch's dispatcher, in the place of the backend's own for convolutions and pools.

Everything above them is PyTorch's: autograd, autocast, modes, transforms and tracers. They stay registered for the
life of the process, because removing a kernel is not safe while another thread may be calling it.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from kgen import private
from kgen.nn import adaptive_pool, max_pool, scope, torchscript
from kgen.nn.conv_plan import conv_plan
from kgen.nn.observers import current_observer, observers
from kgen.nn.pool_plan import pool_plan
from kgen.nn.registration import Entry, Kernel, register
from kgen.nn.scope import FALLING_BACK, NOT_ENABLED, forward_reason, gradient_reason, left_to_pytorch, this_thread
from kgen.nn.settings import DTYPE_NAMES, wants_cpu_calls
from kgen.ops import OPS, Op

# Takes why the call is not kgen's (or ""), PyTorch's kernel, and the op's arguments.
Handler = Callable[..., Any]

_CONVOLUTIONS = {
    (op.rank, op.kind == "conv_transpose"): op.name for op in OPS.values() if op.kind in ("conv", "conv_transpose")
}
_CONV_RANKS = {rank for rank, _ in _CONVOLUTIONS}

_libraries: dict[str, torch.library.Library] = {}
_installing = threading.Lock()


def install(cpu: bool = False) -> None:
    """Registers the kernels for CUDA, and for the CPU if its calls are emulated, recorded or asked for."""
    if "CUDA" not in _libraries:
        _install("CUDA")
    if "CPU" not in _libraries and (cpu or wants_cpu_calls()):
        _install("CPU")


def _install(backend: str) -> None:
    with _installing:
        if backend not in _libraries:
            library = torch.library.Library("aten", "IMPL")
            may_run = backend != "CUDA" or (torch.version.cuda is not None and sys.platform == "linux")  # not ROCm
            if private.usable() and may_run:
                register(library, _kernels(backend))
                torchscript.when_used(library, backend, partial(_kernel, _convolution, stride_at=3))
            _libraries[backend] = library


@contextlib.contextmanager
def installed_for_meta() -> Iterator[None]:
    """For a dry run on meta tensors. The Meta key itself has PyTorch's own Python kernels, which cannot be put back."""
    library = torch.library.Library("aten", "IMPL")
    try:
        register(library, _kernels("AutogradMeta"))
        yield
    finally:
        private.unregister(library)


def _kernels(backend: str) -> list[Entry]:
    on_meta, autograd = backend == "AutogradMeta", f"Autograd{backend.removeprefix('Autograd')}"
    table = [
        Entry("convolution", backend, partial(_kernel, _convolution, stride_at=3), None if on_meta else _next_op),
        Entry("convolution_backward", backend, partial(_kernel, _convolution_backward, is_gradient=True, stride_at=4)),
    ]
    for op in OPS.values():
        handlers: dict[str, Handler] = {}
        name = op.name
        if op.kind == "max_pool":
            outer = partial(_kernel, partial(max_pool.without_indices, op))
            below, above = (None, None) if on_meta or op.rank == 1 else max_pool.shortcuts(op, backend)
            by_key = {backend: below, autograd: above}  # inference mode skips one
            table += [Entry(op.name, key, outer, shortcut) for key, shortcut in by_key.items()]
            handlers = {"_with_indices": max_pool.with_indices, "_with_indices_backward": max_pool.gradient}
        elif op.kind == "avg_pool":
            handlers = {"": _avg_pool, "_backward": _avg_pool_backward}
        elif op.kind == "adaptive_max_pool":
            handlers = {"": adaptive_pool.maxima, "_backward": adaptive_pool.gradient}
        elif op.kind == "adaptive_avg_pool" and op.rank > 1:
            table += [Entry(op.name, key, partial(_mean_kernel, op)) for key in dict.fromkeys((backend, autograd))]
            name, handlers = private.ADAPTIVE_AVERAGE_OPS[op.rank], {"": _avg_pool, "_backward": adaptive_pool.gradient}
        for suffix, handler in handlers.items() if op.rank > 1 else ():  # PyTorch pools a row as a plane
            inner = partial(_kernel, partial(handler, op), is_gradient=suffix.endswith("backward"))
            table.append(Entry(name + suffix, backend, inner))
    return table


def _mean_kernel(op: Op, original: Kernel) -> Kernel:
    return adaptive_pool.only_means(_kernel(partial(adaptive_pool.mean, op), original), original)


def _next_op(*args: Any) -> Tensor:
    """All that PyTorch's `convolution` kernel does. This binding takes half the time of a call of that kernel."""
    return private.convolution(
        *args,
        private.cudnn_benchmark(),
        private.cudnn_deterministic() or private.deterministic(),
        private.cudnn_enabled(),
        private.fp32_precision("cuda", "conv") == "tf32",
    )


def _kernel(handler: Handler, original: Kernel, is_gradient: bool = False, stride_at: int = 0) -> Kernel:
    """What the dispatcher calls. A call that is not kgen's leaves in as few steps as possible."""
    find_reason = gradient_reason if is_gradient else forward_reason

    def kernel(*args: Any) -> Any:
        if has_torch_function(args[:3]):  # a subclass or a mode would be asked for every size that kgen reads
            with private.no_torch_function():
                return kernel(*args)
        if stride_at and len(args[stride_at]) not in _CONV_RANKS:
            return original(*args)
        if args[0].dtype not in DTYPE_NAMES and not observers:
            return original(*args)
        state = this_thread.state
        if state.unmarked is not None:
            scope.mark(state)
        reason = find_reason(state)
        if reason:
            observer = current_observer() if observers and reason is not FALLING_BACK else None
            if observer is None:
                return original(*args)
            if observer.dry_run and reason is NOT_ENABLED:
                reason = ""
        result = handler(reason, original, *args)
        if not (reason or is_gradient) and state.unmarked is None:
            scope.mark_later(state, result[0] if isinstance(result, tuple) else result)
        return result

    return private.never_compiled(kernel)


def _conv_arguments(w: Tensor, rest: tuple[Any, ...]) -> tuple[str | None, tuple[Any, ...]]:
    """The op and its arguments, from those that follow the bias in `aten::convolution`."""
    stride, padding, dilation, transposed, output_padding, groups = rest[:6]
    op = _CONVOLUTIONS.get((w.dim() - 2, transposed))
    if transposed:
        return op, (stride, padding, output_padding, groups, dilation, "zeros")
    return op, (stride, padding, dilation, groups, "zeros")


def _convolution(reason: str, original: Handler, x: Tensor, w: Tensor, b: Tensor | None, *rest: Any) -> Tensor:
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


def _convolution_backward(
    reason: str, original: Handler, dy: Tensor, x: Tensor, w: Tensor, bias_sizes: list[int] | None, *rest: Any
) -> Any:
    wanted, (op, args) = rest[-1], _conv_arguments(w, rest)
    pytorch = partial(original, dy, x, w, bias_sizes, *rest[:-1])
    if op is None:
        return pytorch(wanted)
    plan = conv_plan(op, args, x, w, wanted[2] or bool(bias_sizes and bias_sizes[0]))
    if reason or not plan.has_passes:
        passes = ("grad_input",) * wanted[0] + ("grad_weight",) * wanted[1]
        return plan.leave(reason, passes, partial(pytorch, wanted))
    return plan.gradients(dy, x, w, wanted, pytorch) if plan.takes_gradient(dy) else pytorch(wanted)


def _avg_pool(op: Op, reason: str, original: Handler, x: Tensor, *args: Any) -> Tensor:
    plan = pool_plan(op.name, args, x.shape, x.stride(), x.dtype, x.device)
    if reason or not plan.has_passes:
        return plan.leave(reason, ("forward",), partial(original, x, *args))
    return plan.forward(x, "forward", lambda: (original(x, *args),))[0]


def _avg_pool_backward(op: Op, reason: str, original: Handler, dy: Tensor, x: Tensor, *args: Any) -> Tensor:
    plan = pool_plan(op.name, args, x.shape, x.stride(), x.dtype, x.device)
    pytorch = partial(original, dy, x, *args)
    if reason or not plan.has_passes:
        return plan.leave(reason, ("grad_input",), pytorch)
    return plan.grad_input(dy, None, pytorch) if plan.takes_gradient(dy) else pytorch()


def in_scope(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls it with this thread's convolutions and pools taken over, and their gradients later."""
    state = this_thread.state
    if not state.depth:
        install()
    state.depth += 1
    try:
        return function(*args, **kwargs)
    finally:
        state.depth -= 1
        if state.unmarked is not None:
            scope.mark(state)


private.never_compiled(in_scope, nor_its_calls=False)
