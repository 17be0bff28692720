"""Which calls kgen takes over: all of them after `kgen.enable()`, and otherwise those made inside a scope.

A scope is the call of a converted module, of a `kgen.nn` layer or function, or a `kgen.enabled()` block. It belongs to
one thread and has ended by the time that autograd runs, so the nodes made inside it are marked for their backward pass.
"""

import re
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, is_grad_enabled

from kgen.nn.names import running_modules
from kgen.nn.observers import Reason
from kgen.private import CALL_METHOD, current_autograd_node, no_torch_function

Result = TypeVar("Result")

NOT_ENABLED = Reason("kgen is not enabled for it", "call kgen.enable()")
FALLING_BACK = Reason("kgen has already left it to PyTorch")
# PyTorch's formula convolves with an activation as the weight, which would compile a kernel for each length.
DOUBLE_BACKWARD = Reason("it is part of a double backward pass")

_MARK = "kgen"
_LAYER_NODE = re.compile("Convolution|Pool|Mean")  # the last is PyTorch's adaptive average to size 1

everywhere: set[object] = set()  # a token for `enable()`, and one for each open `enabled()` block


class ThreadState:
    __slots__ = ("depth", "falling_back", "unmarked")

    def __init__(self) -> None:
        self.depth = 0  # of nested scopes
        self.falling_back = False
        self.unmarked: Tensor | None = None


class _Local(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


this_thread = _Local()


class ScopedCall:
    """The base class of what `kgen.convert` leaves in a module."""

    __slots__ = ()
    in_use = False  # in this process


class Scope:
    """A scope as a block. It has an effect only once the dispatcher's kernels are installed."""

    def __enter__(self) -> None:
        self._state = this_thread.state  # a generator's block may end in another thread
        self._state.depth += 1

    def __exit__(self, *_: object) -> None:
        self._state.depth -= 1
        if self._state.unmarked is not None:
            mark(self._state)


def forward_reason(state: ThreadState) -> str:
    """Why a forward call that has reached the dispatcher is not kgen's, or "" if it is."""
    if state.falling_back:
        return FALLING_BACK
    node = current_autograd_node()
    if node is None:
        return "" if state.depth or everywhere else NOT_ENABLED
    if node.name() == "ConvolutionBackwardBackward0":
        return DOUBLE_BACKWARD
    return "" if state.depth or everywhere or _recomputing_converted_module() else NOT_ENABLED


def gradient_reason(state: ThreadState) -> str:
    """The same for a gradient."""
    if state.falling_back:
        return FALLING_BACK
    if everywhere or state.depth:
        return ""
    node = current_autograd_node()
    return "" if node is not None and _MARK in node.metadata else NOT_ENABLED


def _recomputing_converted_module() -> bool:
    """A checkpoint may call one of a module's methods again, and so bypass the call that opened the scope."""
    return ScopedCall.in_use and any(isinstance(vars(each).get(CALL_METHOD), ScopedCall) for each in running_modules())


def mark_later(state: ThreadState, y: Tensor) -> None:
    """Autograd gives `y` its node only after the kernel returns, so the next kernel or the scope's end marks it."""
    if is_grad_enabled() and (state.depth or not everywhere):
        state.unmarked = y


def mark(state: ThreadState) -> None:
    # The tensor must outlive the walk: in PyTorch 2.11, an autograd.Function's Python object does not own its node.
    y, state.unmarked = state.unmarked, None
    assert y is not None
    with no_torch_function():
        node: Any = y.grad_fn
    while node is not None and not _LAYER_NODE.search(node.name()):
        edges = node.next_functions  # an in-place op has put its own node in front
        node = edges[0][0] if edges else None
    if node is not None:
        node.metadata[_MARK] = True


def left_to_pytorch(function: Callable[..., Result], *args: Any) -> Result:
    """Calls it with kgen's dispatcher kernels standing aside."""
    state = this_thread.state
    before, state.falling_back = state.falling_back, True
    try:
        return function(*args)
    finally:
        state.falling_back = before
