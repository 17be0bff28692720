"""Drop-in torch.nn modules and functions. They are imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kgen.nn import functional
    from kgen.nn.modules import (
        AvgPool1d,
        AvgPool2d,
        AvgPool3d,
        Conv1d,
        ConvTranspose1d,
        MaxPool1d,
        MaxPool2d,
        MaxPool3d,
    )

__all__ = [
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "Conv1d",
    "ConvTranspose1d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "functional",
]


def __getattr__(name: str) -> Any:
    if name == "functional":
        return import_module("kgen.nn.functional")
    if name not in __all__:
        raise AttributeError(f"module 'kgen.nn' has no attribute {name!r}")
    globals()[name] = getattr(import_module("kgen.nn.modules"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
