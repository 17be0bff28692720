"""Turns kgen on for the whole process: until further notice, or for a block."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from kgen.nn.aten import install
from kgen.nn.mode import CustomOpsMode
from kgen.nn.scope import Scope, everywhere

Function = TypeVar("Function", bound=Callable[..., Any])


def enable() -> None:
    """Runs every thread's 1D and 2D convolutions and pools on kgen, however they are called, until `disable()`."""
    install()
    everywhere.add(enable)


def disable() -> None:
    """Undoes `enable()`. Converted models, kgen's own layers and open `enabled()` blocks still run on kgen."""
    everywhere.discard(enable)


class Enabled:
    """`enable()` for the length of a block, or of each call of a function. Blocks may nest, and overlap in threads."""

    def __init__(self) -> None:
        self._open: list[Scope] = []

    def __enter__(self) -> "Enabled":
        install()
        self._open.append(scope := Scope())
        everywhere.add(scope)
        scope.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        everywhere.discard(scope := self._open.pop())
        scope.__exit__()

    def __call__(self, function: Function) -> Function:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with enabled():
                return function(*args, **kwargs)

        return cast(Function, wrapper)


def enabled() -> Enabled:
    """A context manager and decorator. What this thread runs inside it also gets its gradients from kgen later."""
    return cast(Enabled, CustomOpsMode()) if is_dynamo_compiling() else Enabled()
