"""kgen's kernels in PyTorch's dispatcher, in the place of the backend's own for convolutions and pools.

Everything above them is PyTorch's: autograd, autocast, modes, transforms and tracers. They stay registered for the
life of the process, because removing a kernel is not safe while another thread may be calling it.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from kgen import private
from kgen.nn import adaptive_pool, convolution, max_pool, scope, torchscript
from kgen.nn.observers import current_observer, observers
from kgen.nn.pool_plan import pool_plan
from kgen.nn.registration import Entry, Kernel, register
from kgen.nn.repeats import Shortcut, with_shortcuts
from kgen.nn.scope import (
    FALLING_BACK,
    NOT_ENABLED,
    everywhere,
    forward_reason,
    gradient_reason,
    this_thread,
)
from kgen.nn.settings import DTYPE_NAMES, wants_cpu_calls
from kgen.ops import OPS, Op

# Takes why the call is not kgen's (or ""), PyTorch's kernel, and the op's arguments.
Handler = Callable[..., Any]
# Takes PyTorch's kernel and the arguments of a call that has run, and gives a shortcut for its repeats.
Finder = Callable[..., Shortcut]


class _Signature(NamedTuple):
    """Of an ATen op."""

    tensors: int  # how many of its first arguments are tensors. The last of them may be None.
    is_gradient: bool = False
    weight_at: int = 0  # the places of a convolution's weight and stride
    stride_at: int = 0
    above_autograd: bool = False


_CONVOLUTION = _Signature(3, weight_at=1, stride_at=3)
_CONVOLUTION_GRADIENT = _Signature(3, is_gradient=True, weight_at=2, stride_at=4)
_POOL, _POOL_GRADIENT, _OUTER_POOL = _Signature(1), _Signature(2, is_gradient=True), _Signature(1, above_autograd=True)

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
                torchscript.when_used(library, backend, _convolution_kernel)
            _libraries[backend] = library


def uninstall() -> None:
    """Gives PyTorch its own kernels back, so that a benchmark can time both. No other thread may be calling them."""
    torchscript.cancel()
    while _libraries:
        private.unregister(_libraries.popitem()[1])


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
        Entry("convolution", backend, _convolution_kernel, None if on_meta else convolution.next_op),
        Entry("convolution_backward", backend, _convolution_backward_kernel),
    ]
    for op in OPS.values():
        if op.kind == "max_pool":
            outer = _pool_kernel(op, max_pool.without_indices, max_pool.shortcut, _OUTER_POOL)
            below, above = (None, None) if on_meta or op.rank == 1 else max_pool.pytorchs_kernels(op, backend)
            by_key = {backend: below, autograd: above}  # inference mode skips one
            table += [Entry(op.name, key, outer, shortcut) for key, shortcut in by_key.items()]
        elif op.kind == "adaptive_avg_pool" and op.rank > 1:
            table += [Entry(op.name, key, partial(_mean_kernel, op)) for key in dict.fromkeys((backend, autograd))]
        if not op.has_weights and op.rank > 1:  # PyTorch pools a row as a plane
            name, forward, backward = _backend_pool_kernels(op)
            table += [Entry(name, backend, forward), Entry(f"{name}_backward", backend, backward)]
    return table


def _backend_pool_kernels(op: Op) -> tuple[str, Callable[[Kernel], Kernel], Callable[[Kernel], Kernel]]:
    """The ATen op that reaches the backend, and what makes the kernels for it and for its gradient."""
    of = partial(_pool_kernel, op)
    if op.kind == "max_pool":
        forward = of(max_pool.with_indices, None, _POOL)
        return f"{op.name}_with_indices", forward, of(max_pool.gradient, None, _POOL_GRADIENT)
    average = of(_avg_pool, _avg_pool_shortcut, _POOL)
    if op.kind == "avg_pool":
        return op.name, average, of(_avg_pool_backward, _avg_pool_backward_shortcut, _POOL_GRADIENT)
    adaptive_gradient = of(adaptive_pool.gradient, None, _POOL_GRADIENT)
    if op.kind == "adaptive_max_pool":
        return op.name, of(adaptive_pool.maxima, None, _POOL), adaptive_gradient
    return private.ADAPTIVE_AVERAGE_OPS[op.rank], average, adaptive_gradient


def _convolution_kernel(original: Kernel) -> Kernel:
    return _kernel(convolution.forward, convolution.forward_shortcut, _CONVOLUTION, original)


def _convolution_backward_kernel(original: Kernel) -> Kernel:
    return _kernel(convolution.backward, convolution.backward_shortcut, _CONVOLUTION_GRADIENT, original)


def _mean_kernel(op: Op, original: Kernel) -> Kernel:
    kernel = _pool_kernel(op, adaptive_pool.mean, adaptive_pool.mean_shortcut, _OUTER_POOL)(original)
    return adaptive_pool.only_means(kernel, original)


def _pool_kernel(op: Op, handler: Handler, finder: Finder | None, signature: _Signature) -> Callable[[Kernel], Kernel]:
    return partial(_kernel, partial(handler, op), finder and partial(finder, op), signature)


def _kernel(handler: Handler, finder: Finder | None, signature: _Signature, original: Kernel) -> Kernel:
    """What the dispatcher calls. A call that is not kgen's leaves in as few steps as possible."""
    tensors, is_gradient, weight_at, stride_at, above_autograd = signature
    find_reason = gradient_reason if is_gradient else forward_reason
    run: Kernel = partial(handler, "", original)
    quickly = finder and with_shortcuts(run, partial(finder, original), weight_at, above_autograd)
    ranks = convolution.RANKS

    def kernel(*args: Any) -> Any:
        end = tensors - (args[tensors - 1] is None)
        given = args[:end]
        if has_torch_function(given):  # a subclass or a mode would be asked for every size that kgen reads
            with private.no_torch_function():
                return kernel(*args)
        if stride_at and len(args[stride_at]) not in ranks:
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
            if not (observer.dry_run and reason is NOT_ENABLED):
                return handler(reason, original, *args)
        result = quickly(given, args[end:], args) if quickly else run(*args)
        if not is_gradient and (state.depth or not everywhere) and state.unmarked is None:
            scope.mark_later(state, result[0] if isinstance(result, tuple) else result)
        return result

    return private.never_compiled(kernel)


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


def _avg_pool_shortcut(op: Op, original: Kernel, x: Tensor, *args: Any) -> Shortcut:
    return pool_plan(op.name, args, x.shape, x.stride(), x.dtype, x.device).forward_shortcut(original)


def _avg_pool_backward_shortcut(op: Op, original: Kernel, dy: Tensor, x: Tensor, *args: Any) -> Shortcut:
    return pool_plan(op.name, args, x.shape, x.stride(), x.dtype, x.device).grad_input_shortcut(dy, original)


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
