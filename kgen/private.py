"""Every private name of PyTorch's that kgen uses. tests/test_private.py checks what kgen assumes of each.

A name that this PyTorch lacks is listed in `missing`. kgen then warns once, and leaves every call to PyTorch.
"""

import operator
import os
import warnings
from functools import cache
from typing import Any

import torch

missing: list[str] = []


def _find(path: str, *, cuda: bool = False) -> Any:
    """torch.<path>, or None. A `cuda` name exists only in builds of PyTorch for CUDA."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        if torch.version.cuda is not None or not cuda:
            missing.append(f"torch.{path}")
        return None


@cache
def usable() -> bool:
    """Whether every name was found. If not, the first call warns."""
    if missing:
        message = f"kgen: PyTorch runs every layer, because torch {torch.__version__} has no {', '.join(missing)}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return not missing


# Flags. The public functions cost up to a microsecond, and the older TF32 flag raises if the newer ones disagree.
cudnn_enabled = _find("_C._get_cudnn_enabled")
deterministic = _find("_C._get_deterministic_algorithms")
fp32_precision = _find("_C._get_fp32_precision_getter")
set_fp32_precision = _find("_C._set_fp32_precision_setter")
set_cudnn_allow_tf32 = _find("_C._set_cudnn_allow_tf32")

# What Inductor's programs allocate and launch with. The allocators skip the dispatcher, and use the current GPU.
empty_strided_cpu = _find("_C._dynamo.guards._empty_strided_cpu")
empty_strided_cuda = _find("_C._dynamo.guards._empty_strided_cuda")
current_gpu = _find("_C._cuda_getDevice", cuda=True)
current_raw_stream = _find("_C._cuda_getCurrentRawStream", cuda=True)

# The profiler. The public `record_function` is a custom op, which dispatch modes would see.
profiler_enabled = _find("_C._autograd._profiler_enabled")
profiler_range = _find("_C._profiler._RecordFunctionFast")

# The node that autograd is running in this thread, or None outside a backward pass.
current_autograd_node = _find("_C._current_autograd_node")

# Python's, not PyTorch's: os.environ.get takes a microsecond for a missing name, and the dict behind it takes 30 ns.
encoded_environment = os.environ._data  # type: ignore[attr-defined]
