"""A process for each core, compiling candidates. Processes, so that a compiler that hangs or crashes can be ended."""

import os
import threading
import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache as once

from kgen import cache
from kgen.generator import Config, Target
from kgen.problems import Problem, Shape
from kgen.runtime import binary_key, compile_cubin, usable_cores
from kgen.selection.binaries import Variant
from kgen.tuner.process import Launcher, Worker

COMPILE_S = 60
MOST_PROCESSES = 64
QUEUE = 1.5  # candidates for each core, compiling or waiting


@dataclass(frozen=True)
class Compiled:
    key: str
    binary: cache.Binary
    seconds: float


class Compilers:
    def __init__(self) -> None:
        self.cores = min(usable_cores(), MOST_PROCESSES)
        self._launcher, self._local = Launcher(__name__), threading.local()
        self._threads = ThreadPoolExecutor(self.cores, "kgen-compile")
        self._unfinished: set[Future[Compiled]] = set()

    @property
    def wants_work(self) -> bool:
        """A short queue keeps the cores busy while the jobs wait for the GPU."""
        return len(self._unfinished) < QUEUE * self.cores

    def submit(self, problem: Problem, config: Config, target: Target, shape: Shape) -> Future[Compiled]:
        """The future raises CompileError or WorkerLost."""
        future = self._threads.submit(self._compile, problem, config, target, shape)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def _compile(self, problem: Problem, config: Config, target: Target, shape: Shape) -> Compiled:
        if not hasattr(self._local, "worker"):
            self._local.worker = Worker(self._launcher)
        # Rendered here: a user's template comes with Python functions, for which the compiler would have to load torch.
        source = Variant(problem, config, shape).source(target)
        return self._local.worker.call(COMPILE_S, "build", source, target)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._launcher.close()


def build(source: str, target: Target) -> Compiled:
    _prepare_process()
    start = time.monotonic()
    key = binary_key(source, target)
    if not (binary := cache.binary(key)):
        built = compile_cubin(source, target)
        binary = cache.Binary(built.cubin, built.registers, built.spill_bytes)
    return Compiled(key, binary, time.monotonic() - start)


@once
def _prepare_process() -> None:
    """Leaves the CPU to the worker that feeds the GPU, and leaves warnings about the cache to the caller."""
    os.nice(10)
    warnings.simplefilter("ignore", cache.CacheWarning)
