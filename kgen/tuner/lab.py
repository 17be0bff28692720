"""What the GPU's worker process does for the tuner: checks and times the candidates that it is sent."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from kgen.check.checker import USUAL_FILLS, Checker, check
from kgen.check.errors import WrongResult
from kgen.check.operands import Operands
from kgen.generator import Config, Target, plan
from kgen.problems import Problem, Shape
from kgen.runtime import Backend, Emulator, backend_for
from kgen.tuner.ceilings import ceilings
from kgen.tuner.errors import TuneError
from kgen.tuner.memory import free_bytes, needed_bytes, reduced_shape, require_memory
from kgen.tuner.process import WorkerLost
from kgen.tuner.timing import interleaved_us
from kgen.tuner.workbench import Workbench

Key = tuple[Problem, Shape]

FILLS = (*USUAL_FILLS, "special")
MISALIGN = (1, 0, 0, 0)  # the full size is checked aligned
EMULATED_WORK = 1e8


@dataclass
class _Prepared:
    full: Workbench
    reduced: Checker


class Lab:
    """Holds the data of the jobs that are running, as far as they fit."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._prepared: dict[Key, _Prepared] = {}  # the least recently used first

    def warm_up(self) -> None:
        ceilings(self.backend)
        torch.zeros(1, device=self.backend.device)

    def prepare(self, key: Key) -> float:
        """Precedes every other call, and returns the floor. Raises TuneError before allocating what cannot fit."""
        floor_us = ceilings(self.backend).floor_us(*key)
        with self._surviving():
            self._prepared[key] = self._prepared.pop(key) if key in self._prepared else self._allocate(*key)
        return floor_us

    def _allocate(self, problem: Problem, shape: Shape) -> _Prepared:
        device, nbytes = self.backend.device, needed_bytes(problem, shape)
        while self._prepared and nbytes + problem.nbytes(shape) > free_bytes(device):
            self.release(next(iter(self._prepared)))
        require_memory(nbytes, device)
        reduced = Checker(Operands(problem, reduced_shape(problem, shape), device, misalign=MISALIGN))
        reduced.prepare(FILLS)
        return _Prepared(Workbench(problem, shape, self.backend, keep=False), reduced)

    def release(self, key: Key) -> None:
        if self._prepared.pop(key, None):
            gc.collect(1)
            torch.cuda.empty_cache()

    def measure(self, key: Key, config: Config, cubin: bytes, hopeless_us: float) -> float:
        """Checks a candidate at the reduced size and times it at the full one. An exact one runs only at the latter."""
        prepared = self._prepared[key]
        with self._surviving():
            if not config.exact:
                planned = plan(key[0], config, self.backend.plan_target, prepared.reduced.operands.call)
                prepared.reduced.check(self.backend.bind(planned, lambda: cubin), FILLS)
            return prepared.full.time(prepared.full.bind(config, cubin), hopeless_us)

    def race(self, key: Key, finalists: Sequence[tuple[Config, bytes]]) -> list[float]:
        """The finalists' times and then PyTorch's, taken in turns. PyTorch's is infinite where its op cannot run."""
        full = self._prepared[key].full
        with self._surviving():
            replays = [full.record(full.bind(config, cubin)) for config, cubin in finalists]
            try:
                return interleaved_us([*replays, full.record_pytorch()])
            except RuntimeError:  # out of memory, or past its limits on size
                return [*interleaved_us(replays), math.inf]

    def verify(self, key: Key, config: Config, cubin: bytes) -> None:
        full = self._prepared[key].full
        with self._surviving():
            full.check(full.bind(config, cubin))

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """After a kernel faults, every CUDA call of this process fails."""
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


_labs: dict[int, Lab] = {}


def on_gpu(index: int, method: str, *args: object) -> object:
    if index not in _labs:
        if not torch.cuda.is_available():
            raise TuneError("this PyTorch cannot use the GPU: install a CUDA build, or name a GPU to estimate for")
        torch.cuda.set_device(index)
        _labs[index] = Lab(backend_for(torch.device("cuda", index)))
    return getattr(_labs[index], method)(*args)


def on_emulator(problem: Problem, config: Config, target: Target, shape: Shape) -> Shape:
    """Checks a config with no GPU, and returns the size that it was checked at."""
    torch.set_num_threads(1)
    reduced = reduced_shape(problem, shape, EMULATED_WORK)
    check(problem, replace(config, exact=False), reduced, Emulator(target))
    return reduced
