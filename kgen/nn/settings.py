"""The environment variables and PyTorch flags that decide what a call runs. They are read in every call."""

import os
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from kgen.cache import generation
from kgen.nn.observers import Reason
from kgen.private import cudnn_enabled, deterministic, encoded_environment, fp32_precision, usable
from kgen.runtime import LaunchError, unsupported

DTYPE_NAMES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}

_environ: Any = os.environ
_variable = encoded_environment.get
_DISABLE, _EMULATE, _STRICT, _RECORD, _CACHE_DIR, _SHIPPED = (
    _environ.encodekey(f"KGEN_{name}") for name in ("DISABLE", "EMULATE", "STRICT", "RECORD", "CACHE_DIR", "SHIPPED")
)
_TF32_OVERRIDE, _ZERO = _environ.encodekey("NVIDIA_TF32_OVERRIDE"), _environ.encodevalue("0")


def settings_key() -> Hashable:
    """A value that changes whenever `Settings.current()` or a stored winner does, and is quick to get."""
    return (
        _variable(_DISABLE),
        _variable(_EMULATE),
        _variable(_STRICT),
        _variable(_RECORD),
        _variable(_CACHE_DIR),
        _variable(_SHIPPED),
        deterministic(),
        generation(),
    )


def wants_cpu_calls() -> bool:
    """Whether calls on CPU tensors may be emulated or recorded."""
    return bool(_variable(_EMULATE) or _variable(_RECORD))


def allows_tf32() -> bool:
    """The older allow_tf32 flags set these too. Without cuDNN, PyTorch convolves by matrix products."""
    _, precision, override = precision_key()
    return precision == "tf32" and override != _ZERO  # cuDNN and cuBLAS obey that, whatever PyTorch asks of them


def precision_key() -> tuple[bool, str, object]:
    """Changes with the flags that only convolutions read. Without cuDNN, PyTorch also gives other layouts."""
    enabled = cudnn_enabled()
    return enabled, fp32_precision("cuda", "conv" if enabled else "matmul"), _variable(_TF32_OVERRIDE)


@dataclass(frozen=True)
class Settings:
    disabled: bool
    emulate: bool
    strict: bool
    deterministic: bool
    record: str  # the layer file, or ""

    @classmethod
    def current(cls) -> "Settings":
        disabled, emulate, strict = (
            os.environ.get(name, "").lower() not in ("", "0", "false")
            for name in ("KGEN_DISABLE", "KGEN_EMULATE", "KGEN_STRICT")
        )
        return cls(disabled, emulate, strict, deterministic(), os.environ.get("KGEN_RECORD", ""))

    def fallback_reason(self, device: torch.device, dtype: torch.dtype) -> str:
        """Why PyTorch runs every call on such tensors, or "" if kernels may."""
        if self.disabled:
            return Reason("KGEN_DISABLE is set", "unset it")
        if not usable():
            return Reason("this version of PyTorch lacks a function that kgen needs", "upgrade kgen")
        if dtype not in DTYPE_NAMES:
            return Reason(
                f"kgen has no {str(dtype).removeprefix('torch.')} kernels", "use float32, float16 or bfloat16"
            )
        if device.type == "cuda":
            return _unsupported(torch.cuda.current_device() if device.index is None else device.index)
        if device.type != "cpu" or not self.emulate:
            return Reason(f"the input is a {device.type.upper()} tensor", "move the model and its input to a CUDA GPU")
        return ""


@cache
def _unsupported(gpu: int) -> str:
    try:
        reason = unsupported(gpu)
    except (ImportError, LaunchError):  # the first kernel will fail for the same cause, and report it
        return ""
    return reason and Reason(reason, "use an NVIDIA GPU from Ampere on, under Linux")
