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
from kgen.nn import adaptive_pool, convolution, max_pool, scope, torchscript
from kgen.nn.observers import current_observer, observers
from kgen.nn.pool_plan import PoolPlan, pool_plan
from kgen.nn.registration import Entry, Kernel, register
from kgen.nn.repeats import with_shortcuts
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
# Takes PyTorch's kernel and the arguments of a call that has run, and gives a shortcut for its repeats, if any.
Finder = Callable[..., Kernel | None]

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
        handlers: dict[str, Handler] = {}
        name = op.name
        if op.kind == "max_pool":
            outer = partial(_kernel, partial(max_pool.without_indices, op), shortcut=partial(_max_pool_shortcut, op))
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
            shortcut = partial(_avg_pool_shortcut, op) if handler is _avg_pool else None
            inner = partial(_kernel, partial(handler, op), is_gradient=suffix.endswith("backward"), shortcut=shortcut)
            table.append(Entry(name + suffix, backend, inner))
    return table


def _convolution_kernel(original: Kernel) -> Kernel:
    return _kernel(convolution.forward, original, stride_at=3, shortcut=convolution.forward_shortcut)


def _convolution_backward_kernel(original: Kernel) -> Kernel:
    return _kernel(convolution.backward, original, True, stride_at=4, shortcut=convolution.backward_shortcut)


def _mean_kernel(op: Op, original: Kernel) -> Kernel:
    kernel = _kernel(partial(adaptive_pool.mean, op), original, shortcut=partial(_mean_shortcut, op))
    return adaptive_pool.only_means(kernel, original)


def _kernel(
    handler: Handler, original: Kernel, is_gradient: bool = False, stride_at: int = 0, shortcut: Finder | None = None
) -> Kernel:
    """What the dispatcher calls. A call that is not kgen's leaves in as few steps as possible.

    Only a convolution has a `stride_at`, which is the place of that argument.
    """
    find_reason = gradient_reason if is_gradient else forward_reason
    run: Kernel = partial(handler, "", original)
    if shortcut:
        run = with_shortcuts(run, partial(shortcut, original), 3 if stride_at else 1)

    def kernel(*args: Any) -> Any:
        if has_torch_function(args[:3]):  # a subclass or a mode would be asked for every size that kgen reads
            with private.no_torch_function():
                return kernel(*args)
        if stride_at and len(args[stride_at]) not in convolution.RANKS:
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
        result = run(*args)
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


def pool_shortcut(plan: PoolPlan) -> Kernel | None:
    """What a forward pass has come to, if that is one launch. It takes x first, and gives y alone."""
    prepared = plan.passes.get("forward")
    return prepared.shortcut(1) if prepared and not plan.copy_strides else None


def _avg_pool_shortcut(op: Op, _: Kernel, x: Tensor, *args: Any) -> Kernel | None:
    return pool_shortcut(pool_plan(op.name, args, x.shape, x.stride(), x.dtype, x.device))


# These two ops are taken over above autograd, so in training they must also make its node.
def _mean_shortcut(op: Op, original: Kernel, x: Tensor, *args: Any) -> Kernel | None:
    return None if x.requires_grad and torch.is_grad_enabled() else _avg_pool_shortcut(op, original, x, *args)


def _max_pool_shortcut(op: Op, _: Kernel, x: Tensor, *window: Any) -> Kernel | None:
    return (
        None if x.requires_grad and torch.is_grad_enabled() else pool_shortcut(max_pool.plan_of(op, x, window, False))
    )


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
