"""Loads cubins and launches them through the CUDA driver, in PyTorch's context and on its current stream."""

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from cuda.bindings import driver

from kgen.generator import Geometry, Launch
from kgen.generator.strategy import Grid
from kgen.private import current_raw_stream
from kgen.runtime.allocation import allocator
from kgen.runtime.backend import Backend, Program
from kgen.runtime.compiler import compile_cubin, nvrtc_version
from kgen.runtime.driver import checked, target_of, unsupported
from kgen.runtime.errors import LaunchError, UnsupportedGpu

_PLAIN_SHARED_BYTES = 48 * 1024  # a kernel must opt in to more

_current_context, _launch = driver.cuCtxGetCurrent, driver.cuLaunchKernelEx


class Gpu(Backend):
    def __init__(self, index: int) -> None:
        if reason := unsupported(index):
            raise UnsupportedGpu(reason)
        checked("starting CUDA", driver.cuInit(0))
        self.target = self.plan_target = target_of(index)
        self._device = torch.device("cuda", index)
        handle = checked("finding the GPU", driver.cuDeviceGet(index))
        self.context = checked("opening the GPU", driver.cuDevicePrimaryCtxRetain(handle))
        # Modules are never unloaded: a CUDA graph may still launch their kernels.
        self._modules: dict[str, Any] = {}
        self._large: set[int] = set()  # the functions that have opted in to more shared memory

    @property
    def device(self) -> torch.device:
        return self._device

    def load(self, source: str, launches: Sequence[Launch], cubin: Callable[[], bytes] | None = None) -> Program:
        if source not in self._modules:
            self._modules.setdefault(source, self._load(cubin() if cubin else compile_cubin(source, self.target).cubin))
        module = self._modules[source]
        with self.current():
            functions = [
                checked(f"finding {launch.kernel}", driver.cuModuleGetFunction(module, launch.kernel.encode()))
                for launch in launches
            ]
        return _program(self, launches, functions)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes this GPU's context the thread's, and allows the calls that graph capture would otherwise forbid."""
        checked("selecting the GPU", driver.cuCtxPushCurrent(self.context))
        _, mode = driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield
        finally:
            if mode is not None:
                driver.cuThreadExchangeStreamCaptureMode(mode)
            driver.cuCtxPopCurrent()

    def made_current(self, had_context: bool) -> AbstractContextManager[None]:
        """For a launch from a thread that has another context. A new thread keeps this one, as with CUDA's runtime."""
        if had_context or torch.cuda.current_device() != self._device.index:
            return self.current()
        checked("selecting the GPU", driver.cuCtxSetCurrent(self.context))
        return nullcontext()

    def _load(self, cubin: bytes) -> Any:
        supported = checked("reading the driver's version", driver.cuDriverGetVersion()) // 1000
        if nvrtc_version()[0] > supported:
            raise LaunchError(
                f"the driver runs CUDA {supported}, but cuda-bindings uses NVRTC {nvrtc_version()[0]}: "
                f"pip install 'cuda-bindings=={supported}.*'"
            )
        with self.current():
            return checked("loading a kernel", driver.cuModuleLoadData(cubin))

    def allow_large_shared(self, function: Any) -> None:
        if int(function) not in self._large:
            kinds = driver.CUfunction_attribute
            with self.current():
                static = driver.cuFuncGetAttribute(kinds.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
                most = self.target.shared_bytes - checked("preparing a kernel", static)
                limit = kinds.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                checked("preparing a kernel", driver.cuFuncSetAttribute(function, limit, most))
            self._large.add(int(function))


def _launch_config(launch: Launch) -> Any:
    """With all but what a call sets: the grid and the stream."""
    config = driver.CUlaunchConfig()
    (config.gridDimY, config.gridDimZ), (config.blockDimY, config.blockDimZ) = launch.blocks_yz, launch.threads_yz
    if launch.overlaps:
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [overlap], 1
    return config


class _Frame:
    """The memory that the driver reads during one call: the arguments, a table of their addresses, and the configs.

    The table lists every 8-byte word, and the driver reads as many entries as the kernel has parameters. So what
    follows the pointers may be one struct, or one scalar in each word.
    """

    def __init__(self, launches: Sequence[Launch], functions: list[Any], pointers: int, sizes_bytes: int) -> None:
        self.values = values = ctypes.create_string_buffer(8 * pointers + sizes_bytes + 8)
        self.pack = struct.Struct(f"{pointers}Q{sizes_bytes}s").pack_into
        words = range(ctypes.addressof(values), ctypes.addressof(values) + len(values), 8)
        self._table = (ctypes.c_void_p * len(words))(*words)
        self.table = ctypes.addressof(self._table)
        self.slots = [
            (_launch_config(launch), function, launch.kernel)
            for launch, function in zip(launches, functions, strict=True)
        ]
        # What the configs are set to, and the slots that then have any blocks.
        self.stream = 0
        self.grids: tuple[Grid, ...] = ()
        self.launches: list[tuple[Any, Any, str]] = []

    def set_grids(self, grids: tuple[Grid, ...], gpu: Gpu) -> None:
        self.grids, self.launches = grids, []
        for slot, grid in zip(self.slots, grids, strict=True):
            if grid[0]:
                config = slot[0]
                config.gridDimX, config.blockDimX, config.sharedMemBytes = grid
                if grid[2] > _PLAIN_SHARED_BYTES:
                    gpu.allow_large_shared(slot[1])
                self.launches.append(slot)

    def set_stream(self, stream: int) -> None:
        self.stream = stream
        for config, _, _ in self.slots:
            config.hStream = stream


def _program(gpu: Gpu, launches: Sequence[Launch], functions: list[Any]) -> Program:
    """One flat function, since small layers are bound by the host's time."""
    index, own_context, empty = gpu.device.index, int(gpu.context), allocator(gpu.device)
    idle_frames: list[_Frame] = []  # launching releases the GIL, so concurrent calls each take their own

    def launch(geometry: Geometry, /, *operands: torch.Tensor | None) -> None:
        status, context = _current_context()
        if status or int(context) != own_context:
            with gpu.made_current(had_context=bool(context and int(context))):
                return launch(geometry, *operands)
        sizes, grids, scratch_bytes = geometry
        pointers = [0 if operand is None else operand.data_ptr() for operand in operands]
        if scratch_bytes:
            # Once freed, it serves only later work on the same stream.
            scratch = empty((scratch_bytes,), (1,), torch.uint8)
            pointers.append(scratch.data_ptr())
        elif scratch_bytes is not None:
            pointers.append(0)
        try:
            frame = idle_frames.pop()
        except IndexError:
            frame = _Frame(launches, functions, len(pointers), len(sizes))
        frame.pack(frame.values, 0, *pointers, sizes)
        if grids != frame.grids:
            frame.set_grids(grids, gpu)
        if (stream := current_raw_stream(index)) != frame.stream:
            frame.set_stream(stream)
        for config, function, name in frame.launches:
            result = _launch(config, function, frame.table, 0)
            if result[0]:
                checked(f"launching {name}", result)
        idle_frames.append(frame)

    return launch
