"""One job on one GPU: search until its time is up, time the finalists again, and store the winner."""

import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from kgen import cache
from kgen.cache import Status, Trial, Winner
from kgen.check.errors import WrongResult
from kgen.generator import PYTORCH, Config, default_config, is_legal, predicted_us, ranked_guesses, spaces
from kgen.runtime import CompileError
from kgen.tuner.compilers import Compiled, Compilers
from kgen.tuner.errors import TuneError
from kgen.tuner.jobs import Job, Outcome, Result, measured_winners
from kgen.tuner.process import WorkerHung, WorkerLost
from kgen.tuner.schedule import Slot

HEAD_START = 3  # candidates for each core, compiled while the worker starts
NEARBY_STARTS = 3
FINALISTS, CONTENDER = 3, 1.1  # at most so many, within this of the best
EXACT_TRIES, EXACT_REACH = 4, 1.25  # built-in sizes can gain this much on a small layer, and reorder the best
DESCENT = 0.2  # the last part of the search's time
HOPELESS = 2.0  # times the best
MARGIN = 1.01  # a gain smaller than this is noise
FLOOR_BINDS_US = 100  # a smaller layer can stay in L2, and so beat its floor
MOST_FAILURES = 12  # before any success
POLL_S = 0.05


class Bench(Protocol):
    """What a job needs of its GPU."""

    compilers: Compilers
    share: int  # how many candidates a job may always have in flight, for each of its lanes

    @property
    def ready(self) -> bool: ...

    def call(self, job: Job, method: str, *args: Any) -> Any: ...


class Measuring:
    def __init__(self, job: Job, bench: Bench, slot: Slot) -> None:
        from kgen.tuner.search import Search  # Optuna loads while the worker starts, and not before

        self._job, self._bench, self._slot = job, bench, slot
        self._share = bench.share * slot.width
        self._problem, self._shape, self._target = job.entry.problem, job.entry.shape, job.target
        self._default = default_config(self._problem, self._target, self._shape)
        nearby = [winner.runner_up or winner.config for winner in measured_winners(job)[:NEARBY_STARTS]]
        starts = [self._default, *(replace(config, exact=False) for config in nearby)]
        # Timed whatever the budget, since the new winner takes the place of these two.
        self._incumbents = {config for config in starts[:2] if is_legal(self._problem, config, self._target)}
        self._search = Search(
            spaces(self._problem, self._target),
            partial(predicted_us, self._problem, target=self._target, shape=self._shape),
            starts,
            ranked_guesses(self._problem, self._target, self._shape),
        )
        self._times: dict[Config, float] = {}  # exact variants too; infinite for failures
        self._pending: dict[Future[Compiled], Config] = {}
        self._compiled: dict[Config, Compiled] = {}
        self._compile_s: list[float] = []
        self._trials: list[Trial] = []
        self._saved = 0
        self._floor_us = 0.0

    def run(self) -> Result:
        self._resume()
        try:
            self._explore()
            self._finish_finalists()
            winner = self._crown()
        except TuneError as error:
            return self._result(Outcome.FAILED, note=str(error))
        finally:
            for future in self._pending:
                future.cancel()
            self._save_trials()
        if self._slot.interrupted:
            return self._result(Outcome.INTERRUPTED, winner)
        if winner is None:
            reason = self._trials[0].detail.partition("\n")[0] if self._trials else "all failed in an earlier run"
            return self._result(Outcome.FAILED, note=f"no candidate worked: {reason}")
        self._note(PYTORCH, Status.OK if winner.torch_us else Status.CRASHED, winner.torch_us)
        self._save_trials()
        return self._result(Outcome.TUNED, winner)

    def _resume(self) -> None:
        """Earlier failures stand only beside a success: without one, the fault may have been the machine's."""
        earlier = [
            trial
            for trial in cache.trials(self._problem, self._target.name, self._shape)
            if trial.revision == cache.revision() and is_legal(self._problem, trial.config, self._target)
        ]
        if any(trial.status == Status.OK for trial in earlier):
            for trial in earlier:
                if trial.status != Status.COMPILE_ERROR:
                    self._tell(trial.config, trial.time_us or math.inf)

    def _explore(self) -> None:
        compilers = self._bench.compilers
        while not self._bench.ready and not self._slot.interrupted:
            self._ask_while(lambda: compilers.wants_work and len(self._pending) < HEAD_START * self._share)
            time.sleep(POLL_S)
        if self._slot.interrupted:
            return
        self._ask_while(self._has_room)
        self._floor_us = self._bench.call(self._job, "prepare")
        self._slot.start()
        while not self._slot.interrupted and not self._done():
            self._ask_while(self._has_room)
            if not self._pending:
                return
            self._measure_next()

    def _has_room(self) -> bool:
        compilers, pending = self._bench.compilers, len(self._pending)
        most = min(compilers.cores + 2, 2 * compilers.cores / self._slot.running_jobs)  # more would be chosen blind
        return pending < self._share or (compilers.wants_work and pending < most)

    def _ask_while(self, condition: Callable[[], bool]) -> None:
        finishing = self._bench.ready and self._search_left_s() < DESCENT * self._slot.seconds
        while condition() and (config := self._search.ask(finishing)):
            self._submit(config)

    def _search_left_s(self) -> float:
        """Less what the finalists will take: one more compile with its wait, and some tens of calls."""
        best_us = self._best_us() if self._ranking() else self._floor_us
        return self._slot.left_s - 1.5 * statistics.median(self._compile_s or [0.5]) - 0.1 - 100e-6 * best_us

    def _done(self) -> bool:
        if not self._ranking():
            return len(self._trials) >= MOST_FAILURES
        # Tensor cores can beat the plain cores' rate, which is what the floor of full float32 assumes.
        loose = self._problem.flops(self._shape) and self._problem.dtype == "float32" and not self._problem.tf32
        at_floor = not loose and self._floor_us >= FLOOR_BINDS_US and self._best_us() <= self._floor_us
        return self._incumbents <= self._times.keys() and (at_floor or self._search_left_s() <= 0)

    def _finish_finalists(self) -> None:
        """Compiles their exact variants, and meanwhile measures whatever else was already compiling."""
        for future in [future for future in self._pending if future.cancel()]:
            del self._pending[future]
        if self._slot.interrupted or not self._floor_us:
            return
        general = [config for config in self._ranking() if not config.exact]
        close = [config for config in general[:EXACT_TRIES] if self._times[config] <= EXACT_REACH * self._best_us()]
        if self._job.sizes == 1:
            for exact in (replace(config, exact=True) for config in close[: None if self._slot.left_s > 0 else 1]):
                if exact not in self._times:
                    self._submit(exact)
        while not self._slot.interrupted and any(
            config.exact or future.done() for future, config in self._pending.items()
        ):
            self._measure_next()

    def _submit(self, config: Config) -> None:
        self._pending[self._compile(config)] = config

    def _compile(self, config: Config) -> Future[Compiled]:
        return self._bench.compilers.submit(self._problem, config, self._target, self._shape)

    def _measure_next(self) -> None:
        """Takes one compiled candidate through the GPU: an exact variant, or else the oldest."""
        done = wait(self._pending, POLL_S, FIRST_COMPLETED).done
        ready = [future for future in self._pending if future in done]
        if not ready:
            self._save_trials()
            return
        future = min(ready, key=lambda future: not self._pending[future].exact)
        config = self._pending.pop(future)
        hopeless_us = HOPELESS * self._best_us()
        self._attempt(
            config, lambda: self._bench.call(self._job, "measure", config, self._cubin(config, future), hopeless_us)
        )
        if len(ready) == 1 or len(self._trials) >= self._saved + 8:
            self._save_trials()

    def _cubin(self, config: Config, future: Future[Compiled] | None = None) -> bytes:
        if config not in self._compiled:
            try:
                self._compiled[config] = (future or self._compile(config)).result()
            except WorkerLost as error:
                raise CompileError(f"the compiler was lost: {error}") from None
            self._compile_s.append(self._compiled[config].seconds)
        return self._compiled[config].binary.data

    def _attempt(self, config: Config, action: Callable[[], float | None]) -> bool:
        """Records the time that `action` gives, if any, or how it fails."""
        try:
            time_us = action()
        except TuneError:
            raise
        except Exception as error:
            statuses = {WrongResult: Status.WRONG, WorkerHung: Status.TIMEOUT, CompileError: Status.COMPILE_ERROR}
            if not self._slot.interrupted:  # a second Ctrl-C ends the worker, and that is no fault of the kernel
                self._note(config, statuses.get(type(error), Status.CRASHED), detail=str(error))
            self._tell(config, math.inf)
            return False
        if time_us is not None:
            self._note(config, Status.OK, time_us)
            self._tell(config, time_us)
        return True

    def _tell(self, config: Config, time_us: float) -> None:
        self._times[config] = time_us
        if not config.exact:
            self._search.tell(config, time_us)
        if time_us == math.inf:  # an exact winner brings its general variant to other sizes, so it falls with it
            self._times[replace(config, exact=True)] = math.inf

    def _note(self, config: Config, status: Status, time_us: float | None = None, detail: str = "") -> None:
        compiled = self._compiled.get(config)
        trial = Trial(self._problem, self._target.name, self._shape, config, status, time_us, detail=detail)
        if compiled:
            trial = replace(trial, registers=compiled.binary.registers, spill_bytes=compiled.binary.spill_bytes)
        self._trials.append(trial)
        if config != PYTORCH:
            self._slot.report(min(self._best_us(), time_us or math.inf))

    def _save_trials(self) -> None:
        if unsaved := self._trials[self._saved :]:
            cache.save_trials(*unsaved)
            self._saved += len(unsaved)

    def _ranking(self) -> list[Config]:
        return sorted((config for config, time in self._times.items() if time < math.inf), key=self._times.__getitem__)

    def _best_us(self) -> float:
        return min(self._times.values(), default=math.inf)

    def _crown(self) -> Winner | None:
        """The fastest in a fair race that is also right at the full size."""
        while self._floor_us and (ranking := self._ranking()):
            close = [config for config in ranking if self._times[config] <= CONTENDER * self._best_us()]
            finalists = list(dict.fromkeys([*close[:FINALISTS], *[self._default] * (self._default in close)]))
            if not all(self._attempt(config, partial(self._load, config)) for config in finalists):
                continue
            entrants = [(config, self._cubin(config)) for config in finalists]
            try:
                *times, torch_us = self._bench.call(self._job, "race", entrants)
            except TuneError:
                raise
            except RuntimeError as error:
                if all([self._verified(config) for config in finalists]):
                    raise TuneError(f"timing the finalists beside PyTorch failed: {error}") from None
                continue
            raced = dict(zip(finalists, times, strict=True))
            # On a tie, the kernel that more calls share.
            best = min(raced, key=lambda config: raced[config] * MARGIN ** (config.exact - (config == self._default)))
            if self._verified(best):
                return self._store(best, raced[best], torch_us)
        return None

    def _load(self, config: Config) -> None:
        self._cubin(config)

    def _verified(self, config: Config) -> bool:
        return self._attempt(config, lambda: self._bench.call(self._job, "verify", config, self._cubin(config)))

    def _store(self, config: Config, time_us: float, torch_us: float) -> Winner:
        key = (self._problem, self._target.name, self._shape)
        if torch_us * MARGIN < time_us:
            winner = Winner(*key, PYTORCH, torch_us, torch_us, self._floor_us, runner_up=config)
        else:
            winner = Winner(*key, config, time_us, torch_us if torch_us < math.inf else None, self._floor_us)
        for old in measured_winners(self._job):
            kernel = old.runner_up or old.config
            untried = (replace(kernel, exact=False) if old.shipped else kernel) not in self._times
            if old.key == key and untried and (old.time_us or 0) < min(time_us, torch_us):
                return old  # a search that was cut short replaces no better winner
        for variant in {config, replace(config, exact=False)} & self._compiled.keys():
            cache.save_binary(self._compiled[variant].key, self._compiled[variant].binary)
        cache.save_winner(winner)
        return winner

    def _result(self, outcome: Outcome, winner: Winner | None = None, note: str = "") -> Result:
        candidates = {trial.config: trial.status for trial in self._trials if trial.config != PYTORCH}
        rejected = sum(status != Status.OK for status in candidates.values())
        return Result(self._job, outcome, winner, len(candidates), rejected, note)
