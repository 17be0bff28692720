"""Puts Python functions in the place of PyTorch's kernels, and hands each the kernel that it replaces."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch

from kgen import private

Kernel = Callable[..., Any]  # takes an op's arguments


class Entry(NamedTuple):
    op: str  # in the aten namespace
    key: str  # the dispatch key
    make: Callable[[Kernel], Kernel]  # given PyTorch's kernel, it returns the new one
    original: Kernel | None = None  # a quicker way to do what PyTorch's kernel does


def pytorchs_kernel(op: str, key: str) -> Kernel:
    """What is registered now. It must be a backend's or a composite kernel, as those do not read the call's keys."""
    return partial(_registered(op, key), torch.DispatchKeySet(getattr(torch.DispatchKey, key)))


def register(library: torch.library.Library, entries: Iterable[Entry]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")  # that a kernel is overridden
        for op, key, make, original in entries:
            if _reads_keys(op, key):
                library.impl(op, _with_keys(make, _registered(op, key)), key, with_keyset=True, allow_override=True)
            else:  # which is quicker
                library.impl(op, make(original or pytorchs_kernel(op, key)), key, allow_override=True)


def _registered(op: str, key: str) -> Callable[..., Any]:
    return torch.library.get_kernel(f"aten::{op}", key).call_boxed


def _reads_keys(op: str, key: str) -> bool:
    """An autograd kernel does, to find the kernel below it."""
    return key.startswith("Autograd") and not private.has_kernel(f"aten::{op}", "CompositeImplicitAutograd")


def _with_keys(make: Callable[[Kernel], Kernel], original: Callable[..., Any]) -> Callable[..., Any]:
    return private.never_compiled(lambda keys, *args: make(partial(original, keys))(*args))
