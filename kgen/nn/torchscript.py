"""Reaches the convolutions of programs from torch.jit.trace, which call `_convolution` in the place of `convolution`.

Every convolution that kgen passes on goes through `_convolution` too, and a Python kernel there would triple its cost.
So that kernel is registered only once such a program runs. Only a direct call reaches the op's autograd key, which
shows that one does. Inference mode skips that key, so there the sign is the call of any TorchScript module.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kgen import private
from kgen.nn.registration import Entry, Kernel, register

_pending: list[Callable[[], None]] = []
_registering = threading.Lock()


def when_used(library: torch.library.Library, backend: str, make: Callable[[Kernel], Kernel]) -> None:
    """Arranges for `make`'s kernel to replace the backend's `_convolution` before a traced program calls it."""
    _pending.append(partial(register, library, [Entry(private.CONVOLUTION_OP, backend, make)]))
    register(library, [Entry(private.CONVOLUTION_OP, f"Autograd{backend}", _registering_first)])
    if hasattr(torch.jit, "ScriptModule"):  # later versions of PyTorch have no TorchScript
        setattr(torch.jit.ScriptModule, private.CALL_METHOD, _call_script_module)


def cancel() -> None:
    """Drops what `when_used` has arranged and not yet done."""
    _pending.clear()


def _register_pending() -> None:
    with _registering:
        while _pending:
            _pending.pop()()


def _registering_first(original: Kernel) -> Kernel:
    def kernel(*args: Any) -> Any:
        _register_pending()
        return original(*args)

    return kernel


def _call_script_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if _pending and torch.is_inference_mode_enabled():
        _register_pending()
    return getattr(torch.nn.Module, private.CALL_METHOD)(module, *args, **kwargs)


private.never_compiled(_call_script_module, nor_its_calls=False)
