"""Times kgen's modules beside PyTorch's and the floor. Everything that a call does is included."""

import gc
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

import kgen.nn
from kgen.generator import PYTORCH, Ceilings, Target
from kgen.nn.observers import ObservedCall
from kgen.nn.probe import Probe
from kgen.ops import OPS, op_of
from kgen.problems import Operand, Problem
from kgen.problems.files import Entry
from kgen.runtime import CompileError, backend_for
from kgen.selection.binaries import Variant, compile_all
from kgen.selection.choice import choose
from kgen.tuner.errors import TuneError
from kgen.tuner.jobs import OnProgress, Progress
from kgen.tuner.worker.ceilings import ceilings
from kgen.tuner.worker.harness import KernelHarness
from kgen.tuner.worker.memory import needed_bytes, require_memory
from kgen.tuner.worker.peers import as_matrix_product, has_matmul_peer, matmul_precision, peer_precision
from kgen.tuner.worker.timing import Stopwatch, copies_to_rotate, median_us

BUDGET_US = 15_000  # for one median
COMPILE_MODE = "max-autotune-no-cudagraphs"


@dataclass(frozen=True)
class Kernel:
    pass_: str
    config: str  # "pytorch" where its op ran
    origin: str


@dataclass(frozen=True)
class Row:
    """One layer's times. Peak bytes are what one call allocates, its results included."""

    entry: Entry
    pass_: str  # "forward", "forward+backward", or the one pass of a fused entry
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
    matmul_us: float | None = None  # only for pointwise and patch layers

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
        return min(
            filter(None, (self.eager_us, self.cudnn_benchmark_us, self.compile_us, self.matmul_us)), default=None
        )


def bench(
    entries: Iterable[Entry], backward: bool = False, compile: bool = False, on_progress: OnProgress | None = None
) -> list[Row]:
    """A row for each layer, timed on the current GPU.

    Entries for gradients are left to `backward`. A fused entry has no module, so its one pass is timed as it is.
    """
    if not torch.cuda.is_available():
        raise TuneError("timing needs a CUDA GPU, and PyTorch sees none")
    layers = list(dict.fromkeys(_layers(entries)))
    target = backend_for(torch.device("cuda")).target
    _compile_chosen([each for entry in layers for each in _passes(entry, backward)], target)
    rows = []
    # cuDNN's plans are cached for each thread, and whatever `cudnn.benchmark` was when they were chosen.
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(torch.cuda.current_device(),)) as other:
        for done, entry in enumerate(layers):
            if on_progress:
                on_progress(Progress(done / len(layers), done, len(layers), 0, entry))
            row = Row(
                entry, "forward+backward" if len(_passes(entry, backward)) > 1 else entry.problem.pass_, target.name
            )
            try:
                with peer_precision(entry.problem):
                    rows.append(_measure(row, backward, compile, other))
            except RuntimeError as error:
                rows.append(replace(row, error=_first_line(entry.problem.layer.explain_error(str(error)))))
            gc.collect(1)
            torch.cuda.empty_cache()
    return rows


def _compile_chosen(passes: Iterable[Entry], target: Target) -> None:
    """Compiles the kernels that will run side by side, and not one by one as each is first called."""
    chosen = {each: choose(each.problem, each.shape, target).config for each in passes if each.shape[0]}
    wanted = [Variant(each.problem, config, each.shape) for each, config in chosen.items() if config != PYTORCH]
    with suppress(CompileError):  # the layer's own call fails too, and reports it in its row
        compile_all(wanted, target)


def _has_module(problem: Problem) -> bool:
    """A channels-last input gives a channels-last output with either layout of the weights."""
    usual = replace(problem, weight_layout="") if problem.channels_last else problem
    return usual == problem.plain and problem.layer.op in OPS


def _layers(entries: Iterable[Entry]) -> Iterator[Entry]:
    for entry in entries:
        if not _has_module(entry.problem):
            yield replace(entry, count=1)
        elif entry.problem.pass_.startswith("forward"):
            yield replace(entry, problem=replace(entry.problem, pass_="forward"), count=1)


def _passes(entry: Entry, backward: bool) -> list[Entry]:
    return entry.training_passes() if backward and _has_module(entry.problem) else [entry]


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
    if not _has_module(entry.problem):
        return _measure_pass(replace(row, floor_us=floor_us), compile, other_thread)
    ours, theirs = (make_module(package, entry, device) for package in (kgen.nn, nn))
    calls = _Calls(entry, backward, device, floor_us)
    row = replace(row, floor_us=floor_us, kgen_us=calls.time(ours), kgen_peak_bytes=calls.peak_bytes(ours))
    ran = Probe(ours, calls.inputs[:1], {}, backward).run(dry_run=False)
    row = replace(row, kernels=tuple(dict.fromkeys(map(_kernel_of, ran))))
    try:
        return _with_peers(row, calls, theirs, compile, other_thread)
    except RuntimeError as error:
        return replace(row, error=f"PyTorch's own op failed: {_first_line(error)}")


def _kernel_of(call: ObservedCall) -> Kernel:
    pass_ = call.problem.pass_ if call.problem else "forward"
    if call.fallback_reason or call.choice is None:
        return Kernel(pass_, str(PYTORCH), str(call.fallback_reason))
    return Kernel(pass_, str(call.choice.config), call.choice.provenance)


def _first_line(error: object) -> str:
    return str(error).partition("\n")[0]


def _measure_pass(row: Row, compile: bool, other_thread: ThreadPoolExecutor) -> Row:
    """Times one kernel, and PyTorch's ops for the same pass, on operands that are already allocated."""
    problem, shape = row.entry.problem, row.entry.shape
    harness = KernelHarness(problem, shape)
    choice = choose(problem, shape, harness.backend.target)

    def pytorch_us(wrapper: Callable[..., object] | None = None) -> float:
        return median_us(harness.record_pytorch(wrapper), BUDGET_US)

    row = replace(row, kernels=(Kernel(problem.pass_, str(choice.config), choice.provenance),), eager_us=pytorch_us())
    ours = harness.record_pytorch() if choice.config == PYTORCH else harness.record(harness.bind(choice.config))
    row = replace(row, kgen_us=median_us(ours, BUDGET_US))
    if has_matmul_peer(problem):
        row = replace(row, matmul_us=median_us(harness.record_matmul(), BUDGET_US))
    if _uses_cudnn(problem):
        with _cudnn_benchmark():
            row = replace(row, cudnn_benchmark_us=other_thread.submit(pytorch_us).result())
    return replace(row, compile_us=pytorch_us(_compiled(lambda call: call()))) if compile else row


def _with_peers(row: Row, calls: "_Calls", theirs: nn.Module, compile: bool, other_thread: ThreadPoolExecutor) -> Row:
    problem = row.entry.problem
    row = replace(row, eager_us=calls.time(theirs), eager_peak_bytes=calls.peak_bytes(theirs))
    if has_matmul_peer(problem):
        with matmul_precision(problem.tf32):
            row = replace(row, matmul_us=calls.time(_MatrixProduct(problem, theirs)))
    if _uses_cudnn(problem):
        with _cudnn_benchmark():
            row = replace(row, cudnn_benchmark_us=other_thread.submit(calls.time, theirs).result())
    return replace(row, compile_us=calls.time(_compiled(theirs))) if compile else row


def _uses_cudnn(problem: Problem) -> bool:
    return op_of(problem.layer).has_weights


@contextmanager
def _cudnn_benchmark() -> Iterator[None]:
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    torch.compiler.reset()
    return torch.compile(function, mode=COMPILE_MODE, dynamic=False)


def make_module(package: object, entry: Entry, device: torch.device) -> nn.Module:
    """The entry's layer from `torch.nn` or `kgen.nn`."""
    layer, op = entry.problem.layer, op_of(entry.problem.layer)
    placement = {"device": device, "dtype": getattr(torch, entry.problem.dtype)} if op.has_weights else {}
    module = getattr(package, op.module)(**layer.args(), **placement)
    return module.to(memory_format=torch.channels_last) if entry.problem.weight_layout == "channels_last" else module


class _MatrixProduct(nn.Module):
    """A convolution's parameters, applied as a matrix product."""

    def __init__(self, problem: Problem, conv: nn.Module) -> None:
        super().__init__()
        self.problem, self.conv = problem, conv

    def forward(self, x: Tensor) -> Tensor:
        parameters = dict(self.conv.named_parameters())
        return as_matrix_product(self.problem, x, parameters["weight"], parameters.get("bias"))


class _Calls:
    """The inputs that each implementation of one layer is timed on."""

    def __init__(self, entry: Entry, backward: bool, device: torch.device, floor_us: float) -> None:
        problem, self._backward, self._floor_us = entry.problem, backward, floor_us
        x = Operand("x", entry.shape, problem.dtype, problem.layout)
        y = Operand("y", problem.layer.output_shape(entry.shape), problem.dtype, problem.output_layout)
        copies = copies_to_rotate(x.nbytes + y.nbytes, problem.nbytes(entry.shape), device)
        empty = partial(torch.empty_strided, dtype=getattr(torch, x.dtype), device=device)
        self.inputs = [empty(x.shape, x.strides).normal_().requires_grad_(backward) for _ in range(copies)]
        self._gradients = [empty(y.shape, y.strides).normal_() if backward else None for _ in range(copies)]

    def time(self, module: Callable[..., Tensor]) -> float:
        runs = [partial(self._call, module, x, dy) for x, dy in zip(self.inputs, self._gradients, strict=True)]
        runs[0]()
        return median_us(Stopwatch().record(runs, self._floor_us), BUDGET_US)

    def peak_bytes(self, module: nn.Module) -> int:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        self._call(module, self.inputs[0], self._gradients[0])
        return torch.cuda.max_memory_allocated() - before

    def _call(self, module: Callable[..., Tensor], x: Tensor, dy: Tensor | None) -> object:
        """Returns everything that the call wrote."""
        with torch.set_grad_enabled(self._backward), torch.autograd.set_multithreading_enabled(False):
            y = module(x)
            if not self._backward:
                return y
            first = y[0] if isinstance(y, tuple) else y
            wanted = [x, *(module.parameters() if isinstance(module, nn.Module) else ())]
            return first.detach(), torch.autograd.grad(first, wanted, dy)
