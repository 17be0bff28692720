"""One job on one GPU: search until its time is up, time the finalists again, and store the winner."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from kgen import cache
from kgen.cache import Status, Winner
from kgen.generator import PYTORCH, Config, default_config, is_legal, predicted_us, ranked_guesses, spaces
from kgen.generator.registry import ALL_STRATEGIES
from kgen.selection.choice import choose
from kgen.tuner.candidates import POLL_S, Candidates, GpuClient, failure_status
from kgen.tuner.errors import TuneError
from kgen.tuner.jobs import Job, Outcome, RaceTimes, Result, measured_winners
from kgen.tuner.scheduler import Slot

HEAD_START = 3  # candidates for each core, compiled while the worker starts
NEARBY_STARTS = 3  # how many winners of nearby sizes the search opens with, and how many outdated trials
FINALISTS, CONTENDER = 3, 1.1  # at most so many are timed again, each within this factor of the best
EXACT_TRIES, EXACT_REACH = 4, 1.25  # the same for exact variants: built-in sizes can gain this much on a small layer
TRIALS_PER_EXACT = 4  # a short search must not spend most of its compiles on exact variants
DESCENT = 0.2  # the last share of the time, which goes to single steps from the best config
MARGIN = 1.01  # a gain smaller than this is noise
FLOOR_BINDS_US = 100  # a smaller layer can stay in L2, and so beat its floor
FEW_FAILURES, MOST_FAILURES = 12, 48  # while nothing works, a job tries at least and at most so many


class TuningRun:
    def __init__(self, job: Job, gpu: GpuClient, slot: Slot) -> None:
        from kgen.tuner.search import Search  # Optuna loads while the worker starts, and not before

        self._job, self._gpu, self._slot = job, gpu, slot
        self._share = gpu.share * slot.width
        problem, shape, target = job.entry.problem, job.entry.shape, job.target
        self._default = default_config(problem, target, shape)
        nearby = _nearby_configs(job)
        in_use = replace(choose(problem, shape, target, allow_pytorch=False).config, exact=False)
        # These are timed whatever the budget, since the new winner takes their place.
        incumbents = [config for config in (self._default, in_use, *nearby[:1]) if is_legal(problem, config, target)]
        self._incumbents = set(incumbents)
        unfused = _nearby_configs(replace(job, entry=replace(job.entry, problem=problem.plain)))
        self._search = Search(
            spaces(problem, target),
            partial(predicted_us, problem, target=target, shape=shape),
            [*incumbents, *_best_of_other_revisions(job), *nearby, *unfused],
            ranked_guesses(problem, target, shape),
        )
        self._candidates = Candidates(job, gpu, slot, self._search)
        self._floor_us = 0.0  # known once the GPU has the job's data
        self._pytorch_failure: Exception | None = None

    def run(self) -> Result:
        candidates = self._candidates
        candidates.resume()
        try:
            self._explore()
            self._try_exact_variants()
            winner = self._pick_winner()
        except TuneError as error:
            return self._result(Outcome.FAILED, note=str(error))
        finally:
            candidates.cancel_waiting()
            candidates.save_trials()
        if self._slot.interrupted:
            return self._result(Outcome.INTERRUPTED, winner)
        if winner is None:
            reason = candidates.trials[0].detail if candidates.trials else "all failed in an earlier run"
            return self._result(Outcome.FAILED, note=f"no candidate worked: {reason}")
        # PyTorch's trial comes last, and marks the search as complete.
        note = ""
        if error_ := self._pytorch_failure:
            note = f"PyTorch's op was faster, but failed the check: {error_}"
            candidates.record(PYTORCH, failure_status(error_), detail=str(error_))
        else:
            candidates.record(PYTORCH, Status.OK if winner.torch_us else Status.CRASHED, winner.torch_us)
        candidates.save_trials()
        return self._result(Outcome.TUNED, winner, note)

    def _explore(self) -> None:
        compilers, pending = self._gpu.compilers, self._candidates.pending
        if not self._gpu.ready:
            cache.save_trials()  # the first write imports a library and may create the file, so it is done in this wait
        while not self._gpu.ready and not self._slot.interrupted:
            self._ask_while(lambda: compilers.wants_work and len(pending) < HEAD_START * self._share)
            time.sleep(POLL_S)
        if self._slot.interrupted:
            return
        self._ask_while(self._has_room)
        self._floor_us = self._gpu.call(self._job, "prepare")
        self._slot.start()
        while not self._slot.interrupted and not self._done():
            self._ask_while(self._has_room)
            if not pending:
                return
            self._candidates.measure_next()

    def _has_room(self) -> bool:
        """Whether to start another compile. With too many in flight, the search chooses without seeing results."""
        compilers, pending = self._gpu.compilers, len(self._candidates.pending)
        most = min(compilers.cores + 2, 2 * compilers.cores / self._slot.running_jobs)
        return pending < self._share or (compilers.wants_work and pending < most)

    def _ask_while(self, condition: Callable[[], bool]) -> None:
        finishing = self._gpu.ready and self._search_left_s() < DESCENT * self._slot.seconds
        while condition() and (config := self._search.ask(finishing)):
            self._candidates.submit(config)

    def _search_left_s(self) -> float:
        """The time left, less what the finalists will take: one more compile with its wait, and about 100 calls."""
        best_us = self._candidates.best_us
        calls_s = 100e-6 * (best_us if best_us < math.inf else self._floor_us)
        return self._slot.left_s - 1.5 * self._candidates.typical_compile_s - 0.1 - calls_s

    def _done(self) -> bool:
        candidates = self._candidates
        out_of_time = self._search_left_s() <= 0
        if candidates.best_us == math.inf:
            return len(candidates.trials) >= (FEW_FAILURES if out_of_time else MOST_FAILURES)
        at_floor = _floor_binds(self._job) and self._floor_us >= FLOOR_BINDS_US and candidates.best_us <= self._floor_us
        return self._incumbents <= candidates.times.keys() and (at_floor or out_of_time)

    def _try_exact_variants(self) -> None:
        """Compiles the best configs again with the sizes built in, and meanwhile measures what was still compiling."""
        candidates = self._candidates
        candidates.cancel_waiting()
        if self._slot.interrupted or not self._floor_us:
            return
        general = [
            config
            for config in candidates.ranking()
            if not config.exact and ALL_STRATEGIES[config.strategy].has_exact_variant
        ]
        tries = min(len(general) // TRIALS_PER_EXACT, EXACT_TRIES) if self._slot.left_s > 0 else 1
        for config in general[: max(tries, 1)] if self._job.sizes == 1 else ():
            exact = replace(config, exact=True)
            if candidates.times[config] <= EXACT_REACH * candidates.best_us and exact not in candidates.times:
                candidates.submit(exact)
        while not self._slot.interrupted and any(
            config.exact or future.done() for future, config in candidates.pending.items()
        ):
            candidates.measure_next()

    def _pick_winner(self) -> Winner | None:
        """Times the finalists in turns, and stores the fastest that is also right at the full size."""
        candidates = self._candidates
        while self._floor_us and (ranking := candidates.ranking()):
            close = [config for config in ranking if candidates.times[config] <= CONTENDER * candidates.best_us]
            finalists = list(dict.fromkeys([*close[:FINALISTS], *[self._default] * (self._default in close)]))
            if not all(map(candidates.compiles, finalists)):
                continue
            entrants = [(config, candidates.cubin(config)) for config in finalists]
            try:
                race: RaceTimes = self._gpu.call(self._job, "race", entrants)
            except TuneError:
                raise
            except RuntimeError as error:
                if all([candidates.is_right(config) for config in finalists]):
                    raise TuneError(f"timing the finalists beside PyTorch failed: {error}") from None
                continue
            times = dict(zip(finalists, race.kernels_us, strict=True))
            # A tie goes to the kernel that more calls can share: the default, and then a general one.
            best = min(times, key=lambda config: times[config] * MARGIN ** (config.exact - (config == self._default)))
            if candidates.is_right(best):
                return self._store(best, times[best], race)
        return None

    def _pytorch_is_right(self) -> bool:
        try:
            self._gpu.call(self._job, "verify_pytorch")
        except (AssertionError, RuntimeError) as error:
            self._pytorch_failure = error
        return self._pytorch_failure is None

    def _store(self, config: Config, time_us: float, race: RaceTimes) -> Winner:
        key, compiled = self._job.key, self._candidates.compiled
        peer_us = race.best_peer_us if race.best_peer_us < math.inf else None
        if race.pytorch_us * MARGIN < time_us and self._pytorch_is_right():
            winner = Winner(*key, PYTORCH, race.pytorch_us, peer_us, self._floor_us, runner_up=config)
        else:
            winner = Winner(*key, config, time_us, peer_us, self._floor_us)
        if better := self._untried_better_winner(winner):
            return better
        for variant in {config, replace(config, exact=False)} & compiled.keys():
            cache.save_binary(compiled[variant].key, compiled[variant].binary)
        cache.save_winner(winner)
        return winner

    def _untried_better_winner(self, new: Winner) -> Winner | None:
        """A search that was cut short must not replace a faster winner whose kernel it never timed."""
        for old in measured_winners(self._job):
            kernel = old.runner_up or old.config
            untried = (replace(kernel, exact=False) if old.shipped else kernel) not in self._candidates.times
            refuted = old.config == PYTORCH and self._pytorch_failure
            if old.key == new.key and untried and not refuted and (old.time_us or 0) < (new.time_us or 0):
                return old
        return None

    def _result(self, outcome: Outcome, winner: Winner | None = None, note: str = "") -> Result:
        statuses = {trial.config: trial.status for trial in self._candidates.trials if trial.config != PYTORCH}
        rejected = sum(status != Status.OK for status in statuses.values())
        return Result(self._job, outcome, winner, len(statuses), rejected, note)


def _floor_binds(job: Job) -> bool:
    """Tensor cores can beat the floor of full float32, and a user's template need not read all of its inputs."""
    problem = job.entry.problem
    is_full_float32 = problem.flops(job.entry.shape) and problem.dtype == "float32" and not problem.tf32
    return not is_full_float32 and problem.layer.has_known_arithmetic


def _nearby_configs(job: Job) -> list[Config]:
    """The general kernels of the winners at the nearest sizes."""
    nearest = measured_winners(job)[:NEARBY_STARTS]
    return [replace(winner.runner_up or winner.config, exact=False) for winner in nearest]


def _best_of_other_revisions(job: Job) -> list[Config]:
    """Their times no longer hold, since the templates have changed, but they are likely to be good still."""
    times = {
        replace(trial.config, exact=False): trial.time_us
        for trial in cache.trials(*job.key)
        if trial.revision != cache.revision() and trial.time_us
    }
    legal = [config for config in times if is_legal(job.entry.problem, config, job.target)]
    return sorted(legal, key=times.__getitem__)[:NEARBY_STARTS]
