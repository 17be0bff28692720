"""Drop-in torch.nn modules and functions, one for each op. They are imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kgen.ops import OPS

if TYPE_CHECKING:  # their interface is PyTorch's
    from torch.nn import (  # noqa: F401
        AdaptiveAvgPool1d,
        AdaptiveAvgPool2d,
        AdaptiveAvgPool3d,
        AdaptiveMaxPool1d,
        AdaptiveMaxPool2d,
        AdaptiveMaxPool3d,
        AvgPool1d,
        AvgPool2d,
        AvgPool3d,
        Conv1d,
        Conv2d,
        ConvTranspose1d,
        ConvTranspose2d,
        MaxPool1d,
        MaxPool2d,
        MaxPool3d,
    )

    from kgen.nn import functional

__all__ = [*sorted(op.module for op in OPS.values()), "functional"]


def __getattr__(name: str) -> Any:
    if name in ("functional", "choice"):
        return import_module(f"kgen.nn.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'kgen.nn' has no attribute {name!r}")
    globals()[name] = getattr(import_module("kgen.nn.modules"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
