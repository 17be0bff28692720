"""Generated, tuned CUDA kernels for PyTorch's convolutions and pooling layers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kgen import nn
    from kgen.compile.package import aoti_compile_and_package, aoti_load_package
    from kgen.kernel.kernel import Kernel
    from kgen.kernel.launch import Launch
    from kgen.nn.conversion import convert
    from kgen.nn.inspection import explain, source
    from kgen.nn.switches import disable, enable, enabled
    from kgen.tuner.model import tune_model as tune

__all__ = [
    "Kernel",
    "Launch",
    "aoti_compile_and_package",
    "aoti_load_package",
    "convert",
    "disable",
    "enable",
    "enabled",
    "explain",
    "nn",
    "source",
    "tune",
]

# Each is imported on first use, so that `import kgen` loads neither torch nor Optuna.
_HOMES = {
    "Kernel": ("kgen.kernel.kernel", "Kernel"),
    "Launch": ("kgen.kernel.launch", "Launch"),
    "aoti_compile_and_package": ("kgen.compile.package", "aoti_compile_and_package"),
    "aoti_load_package": ("kgen.compile.package", "aoti_load_package"),
    "convert": ("kgen.nn.conversion", "convert"),
    "disable": ("kgen.nn.switches", "disable"),
    "enable": ("kgen.nn.switches", "enable"),
    "enabled": ("kgen.nn.switches", "enabled"),
    "explain": ("kgen.nn.inspection", "explain"),
    "source": ("kgen.nn.inspection", "source"),
    "tune": ("kgen.tuner.model", "tune_model"),
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("kgen.nn")
    if name == "__version__":
        return import_module("importlib.metadata").version("torch-kgen")
    if name not in _HOMES:
        raise AttributeError(f"module 'kgen' has no attribute {name!r}")
    module, attribute = _HOMES[name]
    globals()[name] = getattr(import_module(module), attribute)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
