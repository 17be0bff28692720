"""Sends torch.nn.functional's calls to kgen's while torch.compile traces, since a trace reaches no backend kernel."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from kgen.nn import functional
from kgen.nn.calls import FUNCTIONS
from kgen.ops import OPS


def _with_indices(max_pool: Callable[..., Any], flag_at: int) -> Callable[..., Any]:
    def with_indices(*args: Any, **kwargs: Any) -> Any:
        return max_pool(*args[:flag_at], **{**kwargs, "return_indices": True})

    return with_indices


def _replacements() -> dict[Any, Callable[..., Any]]:
    table = {}
    for op, pytorchs in FUNCTIONS.items():
        table[pytorchs] = ours = getattr(functional, op)
        if OPS[op].kind == "max_pool":
            table[getattr(torch, op)] = ours
        if "return_indices" in (names := OPS[op].call_arguments):
            table[getattr(F, f"{op}_with_indices")] = _with_indices(ours, 1 + names.index("return_indices"))
    return table


_REPLACEMENTS = _replacements()


class CustomOpsMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _REPLACEMENTS and "out" not in kwargs:
            return _REPLACEMENTS[func](*args, **kwargs)
        return func(*args, **kwargs)
