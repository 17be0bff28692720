"""The torch.compile backend. It wraps Inductor, and gives each layer and its elementwise neighbours to one kernel."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from kgen import private

__all__ = ["backend"]


def backend(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    """Compiles with Inductor, which takes `mode` and `options`, and gives convolutions and pools to kgen."""
    inductor = private.inductor_backend(mode, options)
    entry = _entry()
    return entry.compile_graph(graph, inputs, inductor.config) if entry else inductor(graph, inputs)


def _around_call() -> AbstractContextManager[None]:
    entry = _entry()
    return entry.compiled_call_scope() if entry else nullcontext()


@cache
def _entry() -> ModuleType | None:
    """None, after one warning, if this PyTorch lacks a private name that the backend needs."""
    try:
        entry = import_module("kgen.compile.entry") if private.usable() else None
    except (ImportError, AttributeError) as error:
        message = f"kgen: Inductor compiles every layer, because torch {torch.__version__} has changed: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return None
    if entry:
        entry.dynamo.trace_known_items(_around_call)
    return entry


def _reset() -> None:
    if entry := _entry():
        entry.reset()


backend.reset = _reset  # type: ignore[attr-defined]  # torch.compiler.reset() calls it
private.surround_compiled_calls(backend, _around_call)
private.announce_backend("kgen", f"{__name__}:backend")
