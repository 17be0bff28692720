"""One job's candidates: compiles them, sends them to the GPU, and records what became of each."""

import math
import statistics
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from kgen import cache
from kgen.cache import Status, Trial
from kgen.check.errors import WrongResult
from kgen.generator import PYTORCH, Config, is_legal
from kgen.ops.template import KernelError
from kgen.runtime import CompileError
from kgen.tuner.compilers import Compiled, Compilers
from kgen.tuner.errors import TuneError, WorkerHung, WorkerLost
from kgen.tuner.jobs import Job
from kgen.tuner.scheduler import Slot

if TYPE_CHECKING:
    from kgen.tuner.search import Search

POLL_S = 0.02
MOST_UNSAVED = 8  # trials

_STATUSES = {
    KernelError: Status.ILLEGAL,
    WrongResult: Status.WRONG,
    WorkerHung: Status.TIMEOUT,
    CompileError: Status.COMPILE_ERROR,
}


class GpuClient(Protocol):
    """What a job needs of its GPU."""

    compilers: Compilers
    share: int  # how many candidates a job may always have compiling, for each lane that it takes

    @property
    def ready(self) -> bool:
        """Whether the worker has started."""

    def call(self, job: Job, method: str, *args: Any) -> Any:
        """Calls a method of `GpuWorker` on the job's data."""


class Candidates:
    def __init__(self, job: Job, gpu: GpuClient, slot: Slot, search: "Search") -> None:
        self._job, self._gpu, self._slot, self._search = job, gpu, slot, search
        self.times: dict[Config, float] = {}  # exact variants too; infinite for those that failed
        self.pending: dict[Future[Compiled], Config] = {}  # compiling, or waiting for the GPU
        self.compiled: dict[Config, Compiled] = {}
        self.trials: list[Trial] = []  # of this run
        self._saved = 0

    @property
    def best_us(self) -> float:
        return min(self.times.values(), default=math.inf)

    @property
    def typical_compile_s(self) -> float:
        return statistics.median([each.seconds for each in self.compiled.values()] or [0.5])

    def ranking(self) -> list[Config]:
        """Those that worked, the fastest first."""
        return sorted((config for config, time in self.times.items() if time < math.inf), key=self.times.__getitem__)

    def resume(self) -> None:
        """Takes over the stored trials. If none of them worked, the fault may have been the machine's: start afresh."""
        problem, target = self._job.entry.problem, self._job.target
        earlier = [
            trial
            for trial in cache.trials(*self._job.key)
            if trial.revision == cache.revision() and is_legal(problem, trial.config, target)
        ]
        if any(trial.status == Status.OK for trial in earlier):
            for trial in earlier:
                if trial.status != Status.COMPILE_ERROR:
                    self._tell(trial.config, trial.time_us or math.inf)

    def submit(self, config: Config) -> None:
        self.pending[self._compile(config)] = config

    def cancel_waiting(self) -> None:
        """Drops the candidates that no compiler has started on."""
        for future in [future for future in self.pending if future.cancel()]:
            del self.pending[future]

    def measure_next(self) -> None:
        """Checks and times one compiled candidate, if there soon is one: an exact variant, or else the oldest."""
        done = wait(self.pending, POLL_S, FIRST_COMPLETED).done
        ready = [future for future in self.pending if future in done]
        if ready:
            future = min(ready, key=lambda future: not self.pending[future].exact)
            config = self.pending.pop(future)
            self._attempt(
                config, lambda: self._gpu.call(self._job, "measure", config, self.cubin(config, future), self.best_us)
            )
        if len(ready) <= 1 or len(self.trials) >= self._saved + MOST_UNSAVED:
            self.save_trials()

    def compiles(self, config: Config) -> bool:
        """Whether its binary is at hand, or can be made now. A resumed trial has none yet."""

        def load() -> None:
            self.cubin(config)

        return self._attempt(config, load)

    def is_right(self, config: Config) -> bool:
        """Whether it passes the check at the full size."""
        return self._attempt(config, lambda: self._gpu.call(self._job, "verify", config, self.cubin(config)))

    def cubin(self, config: Config, future: Future[Compiled] | None = None) -> bytes:
        if config not in self.compiled:
            try:
                self.compiled[config] = (future or self._compile(config)).result()
            except WorkerLost as error:
                raise CompileError(f"the compiler was lost: {error}") from None
        return self.compiled[config].binary.data

    def record(self, config: Config, status: Status, time_us: float | None = None, detail: str = "") -> None:
        trial = Trial(*self._job.key, config, status, time_us, detail=detail)
        if compiled := self.compiled.get(config):
            trial = replace(trial, registers=compiled.binary.registers, spill_bytes=compiled.binary.spill_bytes)
        self.trials.append(trial)
        if config != PYTORCH:
            self._slot.report(min(self.best_us, time_us or math.inf))

    def save_trials(self) -> None:
        if unsaved := self.trials[self._saved :]:
            cache.save_trials(*unsaved)
            self._saved += len(unsaved)

    def _compile(self, config: Config) -> Future[Compiled]:
        return self._gpu.compilers.submit(self._job.entry.problem, config, self._job.target, self._job.entry.shape)

    def _attempt(self, config: Config, action: Callable[[], float | None]) -> bool:
        """Records the time that `action` returns, if any, or how it fails. Returns whether it worked."""
        try:
            time_us = action()
        except TuneError:
            raise
        except Exception as error:
            if not self._slot.interrupted:  # a second Ctrl-C ends the worker, and that is no fault of the kernel
                self.record(
                    config, failure_status(error), detail=self._job.entry.problem.layer.explain_error(str(error))
                )
            self._tell(config, math.inf)
            return False
        if time_us is not None:
            self.record(config, Status.OK, time_us)
            self._tell(config, time_us)
        return True

    def _tell(self, config: Config, time_us: float) -> None:
        self.times[config] = time_us
        if not config.exact:
            self._search.tell(config, time_us)
        if time_us == math.inf:  # other sizes would run an exact winner's general variant, so both must be right
            self.times[replace(config, exact=True)] = math.inf


def failure_status(error: Exception) -> Status:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), Status.CRASHED)
