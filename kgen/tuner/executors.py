"""Runs jobs on this machine: on its GPUs, or as estimates for a GPU that it lacks."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from typing import Any

from kgen import cache
from kgen.cache import Winner
from kgen.check.errors import WrongResult
from kgen.generator import Config, Target, default_config, ranked_guesses
from kgen.generator.sizes import ceil_div
from kgen.ops.template import KernelError, pack_definition
from kgen.problems import Shape
from kgen.problems.files import input_text
from kgen.runtime import CompileError, LaunchError, visible_targets
from kgen.runtime.driver import checked
from kgen.selection.choice import Choice, choose
from kgen.tuner.compilers import Compiled, Compilers
from kgen.tuner.errors import TuneError, WorkerLost
from kgen.tuner.jobs import Job, Outcome, Result
from kgen.tuner.process import START_S, Launcher, Worker
from kgen.tuner.run import TuningRun
from kgen.tuner.scheduler import REFRESH_S, Executor, Slot

WORKER_MODULE = "kgen.tuner.worker.gpu"
HANG_S, HANG_FLOORS = 5.0, 500  # a candidate has this long, plus so many times the layer's floor
MOST_FALLBACKS = 11  # configs that an estimate tries after its first choice has failed
SLOW_S = 120.0  # for what loads libraries or computes in float64
CORES_PER_LANE, JOBS_PER_LANE, MOST_LANES = 2, 2, 8


def memory_bytes(index: int) -> int:
    from cuda.bindings import driver

    return checked(
        "reading the GPU's memory", driver.cuDeviceTotalMem(checked("finding it", driver.cuDeviceGet(index)))
    )


def _in_background(function: Callable[..., Any], *args: Any) -> Future[Any]:
    thread = ThreadPoolExecutor(1)
    future = thread.submit(function, *args)
    thread.shutdown(wait=False)
    return future


class GpuExecutor(Executor):
    """One worker process, shared by the jobs that run at once: while one is timed, the others compile."""

    def __init__(
        self, index: int, target: Target, launcher: Launcher, compilers: Compilers, lanes: int, cores: int
    ) -> None:
        self.target, self.lanes, self.compilers, self.share = target, lanes, compilers, ceil_div(cores, lanes)
        self._index, self._worker, self._turn = index, Worker(launcher), threading.Lock()
        self._memory_bytes = memory_bytes(index)
        self._started = _in_background(self._call, START_S, "warm_up")

    @property
    def ready(self) -> bool:
        """Raises TuneError if the worker cannot start."""
        if self._started.done() and (error := self._started.exception()):
            raise TuneError(str(error))
        return self._started.done()

    def width(self, job: Job) -> int:
        """The running jobs' operands take half of the memory at most, which leaves room for PyTorch's op."""
        return min(
            math.ceil(self.lanes * 2 * job.entry.problem.nbytes(job.entry.shape) / self._memory_bytes), self.lanes
        )

    def run(self, job: Job, slot: Slot) -> Result:
        result = TuningRun(job, self, slot).run()
        if self._started.done() and not slot.interrupted:
            with suppress(RuntimeError), self._turn:
                self._call(SLOW_S, "release", (job.entry.problem, job.entry.shape))
        return result

    def call(self, job: Job, method: str, *args: Any) -> Any:
        """A method of `GpuWorker`. The job's data may have gone with a lost worker, or made room for another job's."""
        key = job.entry.problem, job.entry.shape
        with self._turn:
            try:
                floor_us = self._prepare(key, pack_definition(key[0].layer))
            except (RuntimeError, KernelError) as error:
                raise TuneError(str(error)) from None
            if method == "prepare":
                return floor_us
            limit_s = HANG_S + HANG_FLOORS * floor_us / 1e6 if method == "measure" else SLOW_S
            return self._call(limit_s, method, key, *args)

    def _prepare(self, key: object, definition: bytes | None) -> float:
        try:
            return self._call(SLOW_S, "prepare", key, definition)
        except WorkerLost:  # no candidate has run yet, so the cause may lie with an earlier job
            return self._call(SLOW_S, "prepare", key, definition)

    def _call(self, timeout_s: float, method: str, *args: Any) -> Any:
        return self._worker.call(timeout_s, "on_gpu", self._index, method, *args)


def _then_others(first: Config, job: Job) -> Iterator[Config]:
    yield first
    guesses = ranked_guesses(job.entry.problem, job.target, job.entry.shape)
    yield from [config for config in dict.fromkeys(guesses) if config != first][:MOST_FALLBACKS]


class EstimateExecutor(Executor):
    """Picks the config that would run on `target`, compiles its real cubin, and checks it on the emulator."""

    def __init__(self, target: Target, launcher: Launcher, compilers: Compilers) -> None:
        self.target, self._worker, self._compilers = target, Worker(launcher), compilers

    def run(self, job: Job, slot: Slot) -> Result:
        problem, shape = job.entry.problem, job.entry.shape
        slot.start()
        if (needed := problem.nbytes(shape) / 2**30) > self.target.memory_gib:
            note = (
                f"too large for {self.target.name}: its tensors take {needed:,.1f} GiB of {self.target.memory_gib} GiB"
            )
            return Result(job, Outcome.FAILED, note=note)
        choice = choose(problem, shape, self.target, allow_pytorch=False)
        if choice.origin == "estimate":
            choice = Choice(default_config(problem, self.target, shape), "default")
        failures: list[str] = []
        for config in _then_others(choice.config, job):
            try:
                found = self._compile_and_check(job, config, slot)
            except TuneError as error:
                return Result(job, Outcome.FAILED, note=str(error))
            except (WrongResult, KernelError, CompileError, LaunchError, WorkerLost) as error:
                failures.append(problem.layer.explain_error(str(error)))
                continue
            if found is None:  # there is no best so far to wait for
                return Result(job, Outcome.INTERRUPTED)
            compiled, checked_at = found
            winner = Winner(*job.key, config)
            cache.save_binary(compiled.key, compiled.binary)
            cache.save_winner(winner)
            measured_at = choice.winner and input_text(problem.layer, choice.winner.shape)
            source = f"measurements at {measured_at}" if measured_at else "the default heuristic"
            picked = f"the first choice failed: {failures[0]}" if failures else f"picked from {source}"
            note = f"{picked}; checked on the emulator at {input_text(problem.layer, checked_at)}"
            return Result(job, Outcome.ESTIMATED, winner, rejected=len(failures), note=note)
        return Result(job, Outcome.FAILED, rejected=len(failures), note=f"no candidate worked: {failures[0]}")

    def _compile_and_check(self, job: Job, config: Config, slot: Slot) -> tuple[Compiled, Shape] | None:
        """The cubin, and the size that the config was checked at. None after Ctrl-C."""
        args = (job.entry.problem, config, self.target, job.entry.shape)
        definition = pack_definition(job.entry.problem.layer)
        compiling = self._compilers.submit(*args)
        checking = _in_background(self._worker.call, 10 * SLOW_S, "on_emulator", *args, definition)
        while wait([compiling, checking], REFRESH_S).not_done:
            if slot.interrupted:
                return None
        return compiling.result(), checking.result()


def local_gpus(target: Target | None, devices: Sequence[int] | None = None) -> dict[int, Target]:
    """The supported GPUs among `devices` that are of the target's model, by their index."""
    present = {index: gpu for index, gpu in enumerate(visible_targets()) if devices is None or index in devices}
    if target is None and present and all(gpu.unsupported for gpu in present.values()):
        raise TuneError(next(iter(present.values())).unsupported)
    return {
        index: gpu
        for index, gpu in present.items()
        if (target is None or target.name == gpu.name) and not gpu.unsupported
    }


@contextmanager
def local_executors(
    launcher: Launcher, gpus: dict[int, Target], absent: Target, jobs: int
) -> Iterator[Sequence[Executor]]:
    """An executor for each of `gpus` or, if there are none, executors that estimate for `absent`."""
    with closing(Compilers()) as compilers:
        if not gpus:
            yield [EstimateExecutor(absent, launcher, compilers) for _ in range(min(compilers.cores, jobs))]
            return
        cores = max(compilers.cores // min(len(gpus), jobs), 1)
        lanes = max(min(cores // CORES_PER_LANE, jobs // len(gpus) // JOBS_PER_LANE, MOST_LANES), 1)
        alike = defaultdict(list)
        for index, gpu in gpus.items():
            alike[gpu].append(index)
        needed = [index for indices in alike.values() for index in indices[:jobs]]
        yield [GpuExecutor(index, gpus[index], launcher, compilers, lanes, cores) for index in needed]
