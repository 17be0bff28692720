"""Runs generated CUDA on CPU tensors, checking every access. The machine itself is in host/."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING

from kgen.generator import H100, Geometry, Launch, Target
from kgen.runtime.backend import Backend, Program
from kgen.runtime.errors import LaunchError
from kgen.runtime.host_compiler import core_library, kernel_library, source_lines

if TYPE_CHECKING:
    import torch

_SMS = 3  # so few that persistent loops wrap
_BLOCKS_PER_CALL = 32  # Python sees Ctrl-C only between calls
_POISON = 0xFF  # NaN in every floating-point type

_random = Random(0)  # each launch runs its blocks and warps in another order, the same in every process


class _Region(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("bytes", ctypes.c_int64), ("written", ctypes.c_int64))


class _Request(ctypes.Structure):
    """`Request` of host/machine.h."""

    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("regions", ctypes.POINTER(_Region)),
        ("sizes", ctypes.c_char_p),
        ("order", ctypes.POINTER(ctypes.c_uint32)),
        *((name, ctypes.c_int64) for name in ("order_length", "region_count", "sizes_bytes")),
        *((name, ctypes.c_int64 * 3) for name in ("grid", "block")),
        *((name, ctypes.c_int64) for name in ("shared_bytes", "overlaps", "seed", "trace_length")),
        ("trace", ctypes.c_int64 * 16),
    )


class Emulator(Backend):
    def __init__(self, target: Target = H100) -> None:
        self.target, self.plan_target = target, replace(target, sms=_SMS)
        self._libraries: dict[tuple[str, tuple[str, ...]], tuple[Path, ctypes.CDLL]] = {}

    @property
    def device(self) -> torch.device:
        import torch

        return torch.device("cpu")

    def load(self, source: str, launches: Sequence[Launch], cubin: Callable[[], bytes] | None = None) -> Program:
        """It runs the source itself, so `cubin` is never called."""
        key = source, tuple(sorted({launch.kernel for launch in launches}))
        if key not in self._libraries:
            path = kernel_library(*key, self.target)
            self._libraries[key] = path, _load(path)
        return _EmulatedProgram(*self._libraries[key], launches, self.target)


class _EmulatedProgram:
    def __init__(self, path: Path, library: ctypes.CDLL, launches: Sequence[Launch], target: Target) -> None:
        self._path, self._library, self._launches, self._target = path, library, launches, target

    def _check_limits(self, launch: Launch) -> None:
        if not (
            0 < launch.blocks < 2**31
            and 0 < launch.threads * math.prod(launch.threads_yz) <= 1024
            and 0 <= launch.shared_bytes <= self._target.shared_bytes
            and not (launch.overlaps and self._target.capability < 90)
        ):
            raise LaunchError(f"{self._target.name} cannot run {launch}")

    def __call__(self, geometry: Geometry, /, *operands: torch.Tensor | None) -> None:
        import torch

        (sizes, grids, scratch_bytes), tensors = geometry, list(operands)
        launches = [
            replace(launch, blocks=blocks, threads=threads, shared_bytes=shared_bytes)
            for launch, (blocks, threads, shared_bytes) in zip(self._launches, grids, strict=True)
            if blocks or len(grids) == 1  # only one of several launches is optional
        ]
        for launch in launches:
            self._check_limits(launch)
        if scratch_bytes is not None:
            tensors.append(torch.full((scratch_bytes,), _POISON, dtype=torch.uint8, device="cpu"))
        regions = (_Region * len(tensors))(*map(_region, tensors))
        for launch in launches:
            self._launch(launch, sizes, regions)
            for region in regions:
                region.written = region.written << 1 & 2

    def _launch(self, launch: Launch, sizes: bytes, regions: ctypes.Array[_Region]) -> None:
        entry = ctypes.addressof(ctypes.c_char.in_dll(self._library, f"entry_{launch.kernel}"))
        sizes_3d = (launch.blocks, *launch.blocks_yz), (launch.threads, *launch.threads_yz)
        grid, count = (*sizes_3d, launch.shared_bytes, launch.overlaps), math.prod(sizes_3d[0])
        blocks = _random.sample(range(count), count)
        for start in range(0, count, _BLOCKS_PER_CALL):
            part = blocks[start : start + _BLOCKS_PER_CALL]
            order, seed = (ctypes.c_uint32 * len(part))(*part), _random.getrandbits(63)
            request = _Request(entry, regions, sizes, order, len(order), len(regions), len(sizes), *grid, seed)
            if fault := _run()(ctypes.byref(request)):
                lines = source_lines(self._path, request.trace[: request.trace_length])
                raise LaunchError("\n  in: ".join([f"{launch.kernel}: {fault.decode()}", *lines]))


def _region(tensor: torch.Tensor | None) -> _Region:
    """From the tensor's first element to its last."""
    if tensor is None or tensor.numel() == 0:
        return _Region()
    if not tensor.is_cpu:
        raise LaunchError(f"the emulator takes CPU tensors, not {tensor.device.type} ones")
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return _Region(tensor.data_ptr(), (last + 1) * tensor.element_size())


def _load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.PyDLL(str(path))  # holds the GIL during calls: there is one machine in a process
    except OSError as error:
        raise LaunchError(f"the emulator could not load its library: {error}") from error


@cache
def _run() -> Callable[[object], bytes | None]:
    run = _load(core_library()).emulator_run
    run.restype = ctypes.c_char_p
    return run
