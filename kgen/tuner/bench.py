"""Times kgen's modules beside PyTorch's and the floor. Everything that a call does is included."""

import gc
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

import kgen.nn
from kgen.generator import PYTORCH, Ceilings
from kgen.nn.inspection import explain
from kgen.ops.pytorch import tf32_allowed
from kgen.problems import Conv, Operand, dense_strides
from kgen.problems.files import Entry
from kgen.runtime import backend_for
from kgen.tuner.ceilings import ceilings
from kgen.tuner.errors import TuneError
from kgen.tuner.jobs import OnProgress, Progress
from kgen.tuner.memory import needed_bytes, require_memory
from kgen.tuner.session import precompile
from kgen.tuner.timing import Stopwatch, input_copies, median_us
from kgen.tuner.workbench import peer_may_use_tf32

BUDGET_US = 15_000  # for one median


@dataclass(frozen=True)
class Kernel:
    pass_: str
    config: str  # "pytorch" where its op ran
    origin: str


@dataclass(frozen=True)
class Row:
    """One layer's times. Peak bytes are what one call allocates, its results included."""

    entry: Entry
    pass_: str  # "forward" or "forward+backward"
    gpu: str
    kernels: tuple[Kernel, ...] = ()
    floor_us: float | None = None
    kgen_us: float | None = None
    eager_us: float | None = None
    cudnn_benchmark_us: float | None = None  # None for pools, which do not use cuDNN
    compile_us: float | None = None
    kgen_peak_bytes: int | None = None
    eager_peak_bytes: int | None = None
    error: str | None = None

    @property
    def name(self) -> str:
        return str(self.entry)

    @property
    def family(self) -> str:
        return self.entry.problem.layer.family

    @property
    def ran_pytorch(self) -> bool:
        """Whether any pass of `kgen_us` was PyTorch's op."""
        return any(kernel.config == str(PYTORCH) for kernel in self.kernels)

    @property
    def best_peer_us(self) -> float | None:
        return min(filter(None, (self.eager_us, self.cudnn_benchmark_us, self.compile_us)), default=None)


def bench(
    entries: Iterable[Entry], backward: bool = False, compile: bool = False, on_progress: OnProgress | None = None
) -> list[Row]:
    """A row for each layer, timed on the current GPU. Entries for gradients are left to `backward`."""
    if not torch.cuda.is_available():
        raise TuneError("timing needs a CUDA GPU, and PyTorch sees none")
    forwards = [
        replace(entry, problem=replace(entry.problem, pass_="forward"), count=1)
        for entry in entries
        if entry.problem.pass_.startswith("forward")
    ]
    layers = list(dict.fromkeys(forwards))
    target = backend_for(torch.device("cuda")).target
    precompile([each for entry in layers for each in _passes(entry, backward)], target)
    rows = []
    # cuDNN's plans are cached for each thread, and whatever `cudnn.benchmark` was when they were chosen.
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(torch.cuda.current_device(),)) as other:
        for done, entry in enumerate(layers):
            if on_progress:
                on_progress(Progress(done / len(layers), done, len(layers), 0, entry))
            row = Row(entry, "forward+backward" if backward else "forward", target.name)
            try:
                with tf32_allowed(peer_may_use_tf32(entry.problem)):
                    rows.append(_measure(row, backward, compile, other))
            except RuntimeError as error:
                rows.append(replace(row, error=_first_line(error)))
            gc.collect(1)
            torch.cuda.empty_cache()
    return rows


def _passes(entry: Entry, backward: bool) -> list[Entry]:
    return entry.training_passes() if backward else [entry]


def step_floor_us(rates: Ceilings, passes: list[Entry]) -> float:
    """The floor of all the passes together. A convolution could read its weights and `dy` only once."""
    problem, shape = passes[0].problem, passes[0].shape
    nbytes = sum(each.problem.nbytes(each.shape) for each in passes)
    if passes[-1].problem.pass_ == "grad_weight":
        nbytes -= sum(operand.nbytes for operand in problem.operands(shape) if operand and operand.name in ("w", "y"))
    seconds = max(nbytes / rates.bytes_per_s, len(passes) * problem.flops(shape) / rates.flops_per_s(problem))
    return max(seconds * 1e6, rates.launch_us)


def _measure(row: Row, backward: bool, compile: bool, other_thread: ThreadPoolExecutor) -> Row:
    entry, device = row.entry, torch.device("cuda", torch.cuda.current_device())
    if not entry.shape[0]:
        raise TuneError("the input is empty")
    passes = _passes(entry, backward)
    require_memory(max(needed_bytes(each.problem, each.shape) for each in passes), device)
    floor_us = step_floor_us(ceilings(backend_for(device)), passes)
    ours, theirs = (make_module(package, entry, device) for package in (kgen.nn, nn))
    calls = _Calls(entry, backward, device, floor_us)
    row = replace(row, floor_us=floor_us, kgen_us=calls.time(ours), kgen_peak_bytes=calls.peak_bytes(ours))
    wanted = {str(each.problem): each.problem.pass_ for each in passes}
    ran = [
        step for step in explain(ours, calls.inputs[0], backward=backward).rows if step.what in wanted or not backward
    ]
    row = replace(
        row, kernels=tuple(Kernel(wanted.get(step.what, "forward"), str(step.config), step.why) for step in ran)
    )
    try:
        return _with_peers(row, calls, theirs, compile, other_thread)
    except RuntimeError as error:
        return replace(row, error=f"PyTorch's own op failed: {_first_line(error)}")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _with_peers(row: Row, calls: "_Calls", theirs: nn.Module, compile: bool, other_thread: ThreadPoolExecutor) -> Row:
    row = replace(row, eager_us=calls.time(theirs), eager_peak_bytes=calls.peak_bytes(theirs))
    if isinstance(row.entry.problem.layer, Conv):
        before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            row = replace(row, cudnn_benchmark_us=other_thread.submit(calls.time, theirs).result())
        finally:
            torch.backends.cudnn.benchmark = before
    if compile:
        torch.compiler.reset()
        row = replace(
            row, compile_us=calls.time(torch.compile(theirs, mode="max-autotune-no-cudagraphs", dynamic=False))
        )
    return row


def make_module(package: object, entry: Entry, device: torch.device) -> nn.Module:
    """The entry's layer from `torch.nn` or `kgen.nn`."""
    layer = entry.problem.layer
    kind = getattr(package, "".join(word.capitalize() for word in layer.op.split("_")))
    placement = {"device": device, "dtype": getattr(torch, entry.problem.dtype)} if isinstance(layer, Conv) else {}
    return kind(**layer.args(), **placement)


class _Calls:
    """The inputs that each implementation of one layer is timed on."""

    def __init__(self, entry: Entry, backward: bool, device: torch.device, floor_us: float) -> None:
        problem, self._backward, self._floor_us = entry.problem, backward, floor_us
        x = Operand("x", entry.shape, problem.dtype, problem.layout)
        copies = input_copies(x.nbytes, problem.nbytes(entry.shape), device)
        empty = partial(torch.empty_strided, dtype=getattr(torch, x.dtype), device=device)
        self.inputs = [empty(x.shape, x.strides).normal_().requires_grad_(backward) for _ in range(copies)]
        out = problem.layer.output_shape(entry.shape)
        strides = dense_strides(out, problem.output_layout)
        self._gradient = empty(out, strides).normal_() if backward else None

    def time(self, module: Callable[..., Tensor]) -> float:
        runs = [partial(self._call, module, x) for x in self.inputs]
        runs[0]()
        return median_us(Stopwatch().record(runs, self._floor_us), BUDGET_US)

    def peak_bytes(self, module: nn.Module) -> int:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        self._call(module, self.inputs[0])
        return torch.cuda.max_memory_allocated() - before

    def _call(self, module: Callable[..., Tensor], x: Tensor) -> None:
        with torch.set_grad_enabled(self._backward), torch.autograd.set_multithreading_enabled(False):
            y = module(x)
            if self._backward:
                parameters = module.parameters() if isinstance(module, nn.Module) else ()
                torch.autograd.grad(y[0] if isinstance(y, tuple) else y, [x, *parameters], self._gradient)
