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
    shortcut: Kernel | None = None  # a quicker way to do what PyTorch's kernel does


def pytorchs_kernel(op: str, key: str) -> Kernel:
    """What is registered now. It must be a backend's or a composite kernel, as those do not read the call's keys."""
    return partial(_registered(op, key), torch.DispatchKeySet(getattr(torch.DispatchKey, key)))


def is_intercepted(tensor: torch.Tensor) -> bool:
    """For a kernel above autograd: whether a mode, a transform or the tensor itself must see PyTorch's inner ops."""
    return bool(private.dispatch_mode_count()) or private.transforming() or not private.is_ordinary(tensor)


def register(library: torch.library.Library, entries: Iterable[Entry]) -> None:
    # All of PyTorch's kernels are fetched first, since a new backend kernel changes what its autograd key holds.
    kernels = [(entry, *_kernel_of(entry)) for entry in entries]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")  # that a kernel is overridden
        for entry, kernel, takes_keys in kernels:
            library.impl(entry.op, kernel, entry.key, with_keyset=takes_keys, allow_override=True)


def _kernel_of(entry: Entry) -> tuple[Kernel, bool]:
    """The new kernel, and whether it takes the call's keys. Those cost time, and only autograd kernels need them."""
    op, key, make, shortcut = entry
    if not key.startswith("Autograd") or private.has_kernel(f"aten::{op}", "CompositeImplicitAutograd"):
        return make(shortcut or pytorchs_kernel(op, key)), False
    original = _registered(op, key)
    return private.never_compiled(lambda keys, *args: make(partial(original, keys))(*args)), True


def _registered(op: str, key: str) -> Callable[..., Any]:
    return torch.library.get_kernel(f"aten::{op}", key).call_boxed
