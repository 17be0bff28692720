"""CUDA source to cubins, PTX and SASS. Needs no driver, and threads compile in parallel."""

import ctypes
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from kgen.generator import Target, headers, standalone
from kgen.runtime.errors import CompileError

_TOOLKIT_INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]cuda_\w+\.h', re.MULTILINE)  # only users' templates have any
_EMBEDDED = (87, 88, 101, 110)  # the capabilities of Tegra GPUs, whose machine code runs on no others


@dataclass(frozen=True)
class Binary:
    cubin: bytes  # or PTX for the driver to finish, where NVRTC knows no architecture of the GPU's generation
    registers: int  # the most of any of its kernels
    spill_bytes: int  # likewise
    log: str


def compile_cubin(source: str, target: Target) -> Binary:
    with _compiled(source, target) as program:
        cubin = _fetch(program, "PTX" if architecture(target).startswith("compute") else "CUBIN")
        log = _text(program, "ProgramLog")
    return Binary(cubin, _most(r"Used (\d+) registers", log), _most(r"(\d+) bytes spill stores", log), log)


def compile_ptx(source: str, target: Target) -> str:
    with _compiled(source, target) as program:
        return _text(program, "PTX")


def architecture(target: Target) -> str:
    """The best architecture that both the GPU and NVRTC know.

    Machine code runs on later GPUs of the same major version, such as sm_100 on sm_103. Beyond that only PTX does.
    """
    known = _known_capabilities()
    older = [each for each in known if each < target.capability and each not in _EMBEDDED]
    if target.capability in known or not older:
        return target.arch
    return f"{'sm' if max(older) // 10 == target.capability // 10 else 'compute'}_{max(older)}"


def usable_cores() -> int:
    """How many compilers can run at once."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def binary_key(source: str, target: Target) -> str:
    """A digest of everything that the cubin depends on."""
    return hashlib.sha256(
        json.dumps([standalone(source), _flags(source, target), nvrtc_version()]).encode()
    ).hexdigest()


def disassemble(cubin: bytes, *options: str) -> str:
    """`options` are further ones for nvdisasm."""
    if not cubin.startswith(b"\x7fELF"):
        raise CompileError("this NVRTC is too old to make machine code for that GPU: the driver makes it from the PTX")
    from cuda.pathfinder import find_nvidia_binary_utility

    nvdisasm = _from_wheel("bin/nvdisasm") or find_nvidia_binary_utility("nvdisasm")
    if nvdisasm is None:
        raise CompileError("SASS needs nvdisasm, from the extra [sass]: pip install nvidia-cuda-nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        result = subprocess.run([nvdisasm, "--print-code", *options, path], capture_output=True, text=True)
    if result.returncode:
        raise CompileError(f"nvdisasm failed: {result.stderr.strip()}")
    return result.stdout


@cache
def nvrtc_version() -> tuple[int, int]:
    try:
        _, major, minor = _nvrtc().nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        if sys.platform != "linux":
            raise CompileError("kgen compiles kernels only on Linux") from error
        raise CompileError(
            "NVRTC was not found. It comes with PyTorch's CUDA builds, where cuda-bindings must have the same major "
            "version as torch.version.cuda. With CPU-only PyTorch it is the extra [nvrtc]: "
            "pip install 'nvidia-cuda-nvrtc==13.*'"
        ) from error
    return major, minor


@cache
def _known_capabilities() -> list[int]:
    nvrtc_version()  # gives the clear error if there is no NVRTC
    return list(_checked(_nvrtc().nvrtcGetSupportedArchs())[0])


@cache
def _nvrtc() -> Any:
    """The one that PyTorch would load, also in a process that never imports it."""
    from cuda.bindings import __version__, nvrtc

    major = __version__.partition(".")[0]
    if library := _from_wheel(f"lib/libnvrtc.so.{major}"):
        # cuda-bindings takes an NVRTC that is already loaded, and NVRTC its builtins.
        for path in (*library.parent.glob(f"libnvrtc-builtins.so.{major}.*"), library):
            ctypes.CDLL(str(path))
    return nvrtc


def _from_wheel(file: str) -> Path | None:
    """NVIDIA's own search covers site-packages, but not the folders that PYTHONPATH or a .pth file adds."""
    return next((path for folder in sys.path for path in Path(folder, "nvidia").glob(f"*/{file}")), None)


def _flags(source: str, target: Target) -> list[str]:
    flags = [f"--gpu-architecture={architecture(target)}", "--std=c++17", "--ptxas-options=--verbose"]
    flags.append("--device-as-default-execution-space")  # older NVRTCs take a generic lambda for a host function
    if nvrtc_version() >= (12, 4):
        flags.append("--minimal")  # leaves out textures and the device runtime, and so starts sooner
    if nvrtc_version() >= (12, 9):
        flags.append("--no-cache")  # NVRTC's own cache would start CUDA in this process
    if _TOOLKIT_INCLUDE.search(source):
        flags.append(f"--include-path={_toolkit_headers()}")
    return flags


@cache
def _toolkit_headers() -> Path:
    from cuda.pathfinder import find_nvidia_header_directory

    header = _from_wheel("include/cuda_fp16.h")
    folder = header.parent if header else find_nvidia_header_directory("cudart")
    if folder is None:
        raise CompileError(
            "the toolkit's headers were not found. They come with PyTorch's CUDA builds, or with the extra [nvrtc]: "
            "pip install 'nvidia-cuda-runtime==13.*'"
        )
    return Path(folder)


@contextmanager
def _compiled(source: str, target: Target) -> Iterator[Any]:
    flags = [flag.encode() for flag in _flags(source, target)]
    names, texts = [name.encode() for name in headers()], [text.encode() for text in headers().values()]
    nvrtc = _nvrtc()
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status:
            raise CompileError(f"NVRTC failed for {target.arch}: {_text(program, 'ProgramLog').strip() or status.name}")
        yield program
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise CompileError(f"NVRTC failed: {result[0].name}")
    return result[1:]


def _fetch(program: Any, part: str) -> bytes:
    (size,) = _checked(getattr(_nvrtc(), f"nvrtcGet{part}Size")(program))
    buffer = bytearray(size)
    _checked(getattr(_nvrtc(), f"nvrtcGet{part}")(program, buffer))
    return bytes(buffer)


def _text(program: Any, part: str) -> str:
    return _fetch(program, part).rstrip(b"\0").decode()


def _most(pattern: str, log: str) -> int:
    return max(map(int, re.findall(pattern, log)), default=0)
