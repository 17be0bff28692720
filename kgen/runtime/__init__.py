"""Compiles, loads and launches kernels: on CUDA, or on the host emulator. Importing this does not import torch."""

from kgen.runtime.backend import Backend, Kernel
from kgen.runtime.compiler import Binary, binary_key, compile_cubin, compile_ptx, disassemble, usable_cores
from kgen.runtime.devices import backend_for
from kgen.runtime.driver import supported_targets, unsupported, visible_targets
from kgen.runtime.emulator import Emulator
from kgen.runtime.errors import CompileError, LaunchError, UnsupportedGpu

__all__ = [
    "Backend",
    "Binary",
    "CompileError",
    "Emulator",
    "Kernel",
    "LaunchError",
    "UnsupportedGpu",
    "backend_for",
    "binary_key",
    "compile_cubin",
    "compile_ptx",
    "disassemble",
    "supported_targets",
    "unsupported",
    "usable_cores",
    "visible_targets",
]
