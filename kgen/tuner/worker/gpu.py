"""What the GPU's worker process does for the tuner: checks and times the candidates that it is sent."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from kgen.check.checker import USUAL_FILLS, Checker, check
from kgen.check.errors import WrongResult
from kgen.check.operands import Operands
from kgen.generator import Config, Target, plan
from kgen.ops.template import unpack_definition
from kgen.problems import Problem, Shape
from kgen.runtime import Backend, Emulator, backend_for
from kgen.tuner.errors import TuneError, WorkerLost
from kgen.tuner.jobs import RaceTimes
from kgen.tuner.worker.ceilings import ceilings
from kgen.tuner.worker.harness import KernelHarness, usual_fills
from kgen.tuner.worker.memory import free_bytes, needed_bytes, require_memory
from kgen.tuner.worker.peers import has_matmul_peer
from kgen.tuner.worker.timing import interleaved_us

Key = tuple[Problem, Shape]

FILLS = (*USUAL_FILLS, "special")
EMULATED_BYTES = 2**25  # of a call that has no reduced size
REDUCED_WORK, EMULATED_WORK = 2e10, 1e8  # operations in one check at the reduced size


@dataclass
class _Prepared:
    full: KernelHarness
    reduced: Checker | None  # None: every candidate is checked at the full size


class GpuWorker:
    """Holds the data of the jobs that are running, as far as they fit."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._prepared: dict[Key, _Prepared] = {}  # the least recently used first

    def warm_up(self) -> None:
        ceilings(self.backend)
        torch.zeros(1, device=self.backend.device)

    def prepare(self, key: Key, definition: bytes | None) -> float:
        """Allocates the job's data unless it is there, and returns the floor. Raises TuneError if it cannot fit."""
        unpack_definition(key[0].layer, definition)
        floor_us = ceilings(self.backend).floor_us(*key)
        with self._translating_errors():
            self._prepared[key] = self._prepared.pop(key) if key in self._prepared else self._allocate(*key)
        return floor_us

    def _allocate(self, problem: Problem, shape: Shape) -> _Prepared:
        device, nbytes = self.backend.device, needed_bytes(problem, shape)
        while self._prepared and nbytes + problem.nbytes(shape) > free_bytes(device):
            self.release(next(iter(self._prepared)))
        require_memory(nbytes, device)
        if not problem.layer.has_reduced_shape:
            full = KernelHarness(problem, shape, self.backend, keep=True)
            full.prepare_checks()
            return _Prepared(full, None)
        small = problem.layer.reduced_shape(shape, problem.channels_last, REDUCED_WORK)
        # Only the input is misaligned, so that the other operands take their fast paths. The full size is aligned.
        misalign = [int(index == 0) for index in range(len(problem.operands(small)))]
        reduced = Checker(Operands(problem, small, device, misalign=misalign))
        reduced.prepare(FILLS)
        return _Prepared(KernelHarness(problem, shape, self.backend, keep=False), reduced)

    def release(self, key: Key) -> None:
        if self._prepared.pop(key, None):
            gc.collect(1)
            torch.cuda.empty_cache()

    def measure(self, key: Key, config: Config, cubin: bytes, best_us: float) -> float:
        """Checks a candidate at the reduced size and times it at the full one. An exact one runs only at the latter."""
        prepared = self._prepared[key]
        with self._translating_errors():
            kernel = prepared.full.bind(config, cubin)
            if prepared.reduced is None:
                prepared.full.check(kernel)
            elif not config.exact:
                planned = plan(key[0], config, self.backend.plan_target, prepared.reduced.operands.call)
                prepared.reduced.check(self.backend.bind(planned, lambda: cubin), FILLS)
            return prepared.full.time(kernel, best_us)

    def race(self, key: Key, finalists: Sequence[tuple[Config, bytes]]) -> RaceTimes:
        """Times the finalists and their peers in turns."""
        full = self._prepared[key].full
        with self._translating_errors():
            replays = [full.record(full.bind(config, cubin)) for config, cubin in finalists]
            try:
                peers = [full.record_pytorch(), *([full.record_matmul()] if has_matmul_peer(key[0]) else [])]
                times = interleaved_us([*replays, *peers])
            except RuntimeError:  # PyTorch ran out of memory, or past its limits on size
                times = interleaved_us(replays)
            return RaceTimes(times[: len(replays)], *times[len(replays) :])

    def verify(self, key: Key, config: Config, cubin: bytes) -> None:
        full = self._prepared[key].full
        with self._translating_errors():
            full.check(full.bind(config, cubin))

    def verify_pytorch(self, key: Key) -> None:
        with self._translating_errors():
            self._prepared[key].full.check_pytorch()

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Raises WorkerLost after a kernel faults, since every later CUDA call of this process would fail."""
        try:
            yield
        except (WrongResult, TuneError):
            raise
        except Exception as error:
            try:
                if self.backend.device.type == "cuda":
                    torch.cuda.synchronize()
            except RuntimeError:
                raise WorkerLost(str(error)) from None
            if isinstance(error, torch.OutOfMemoryError):
                raise TuneError(f"the GPU ran out of memory: {str(error).partition('. GPU')[0]}") from None
            raise


_workers: dict[int, GpuWorker] = {}


def on_gpu(index: int, method: str, *args: object) -> object:
    """Calls a method of this GPU's `GpuWorker`."""
    if index not in _workers:
        if not torch.cuda.is_available():
            raise TuneError("this PyTorch cannot use the GPU: install a CUDA build, or name a GPU to estimate for")
        torch.cuda.set_device(index)
        _workers[index] = GpuWorker(backend_for(torch.device("cuda", index)))
    return getattr(_workers[index], method)(*args)


def on_emulator(problem: Problem, config: Config, target: Target, shape: Shape, definition: bytes | None) -> Shape:
    """Checks a config with no GPU, and returns the size that it was checked at."""
    torch.set_num_threads(1)
    unpack_definition(problem.layer, definition)
    reduced = problem.layer.reduced_shape(shape, problem.channels_last, EMULATED_WORK)
    if not problem.layer.has_reduced_shape and (nbytes := problem.nbytes(shape)) > EMULATED_BYTES:
        limit = f"the limit is {EMULATED_BYTES >> 20} MiB"
        raise TuneError(f"its tensors take {nbytes >> 20} MiB, too much to check with no GPU: {limit}")
    check(problem, replace(config, exact=False), reduced, Emulator(target), fills=usual_fills(problem))
    return reduced
