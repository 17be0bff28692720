"""Hands jobs to the executors that can run them, and shares one budget among them."""

import math
import statistics
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from kgen.generator import Target
from kgen.problems.files import Entry
from kgen.tuner.jobs import Job, OnProgress, Outcome, Progress, Result, weights

MOST_ATTEMPTS = 3  # of a job whose executors keep getting lost
REFRESH_S = 0.1
USUAL_START_S = 4.5  # what a start-up takes beyond this comes out of the first jobs' default time, up to half


class ExecutorLost(Exception):
    """The job did not finish. With `for_good`, the executor takes no more."""

    def __init__(self, reason: str, for_good: bool) -> None:
        super().__init__(reason)
        self.for_good = for_good


class Executor(ABC):
    """Runs jobs for one model of GPU. It has one or more lanes, and each running job takes some of them."""

    target: Target
    lanes = 1  # how many small jobs it runs at once

    def width(self, job: Job) -> int:
        """How many lanes this job takes."""
        return 1

    @abstractmethod
    def run(self, job: Job, slot: "Slot") -> Result: ...


class Slot:
    """Tracks a job's remaining time, and reports its progress to the scheduler."""

    def __init__(self, scheduler: "Scheduler", job: Job, executor: Executor, seconds: float) -> None:
        self._scheduler, self.job, self.executor, self.seconds = scheduler, job, executor, seconds
        self.width = executor.width(job)
        self._handed_out = time.monotonic()
        self._start: float | None = None

    def start(self) -> None:
        """Time counts from here, so that a slow start-up takes none from a budget."""
        self._start = time.monotonic()
        if self._scheduler.budget_s is None:
            self.seconds -= min(max(self._start - self._handed_out - USUAL_START_S, 0), self.seconds / 2)
        self._scheduler.started = self._scheduler.started or self._start

    @property
    def left_s(self) -> float:
        return self.seconds - (0 if self._start is None else time.monotonic() - self._start)

    @property
    def overrun_s(self) -> float:
        """How much longer than its time the job has held its lanes."""
        since = max(self._handed_out, self._scheduler.started or math.inf)
        return max(time.monotonic() - since - self.seconds, 0)

    @property
    def running_jobs(self) -> int:
        return len(self._scheduler.running)

    @property
    def interrupted(self) -> bool:
        return self._scheduler.interrupted

    def report(self, best_us: float, trials: int = 1) -> None:
        self._scheduler.trials += trials
        self._scheduler.latest = self.job.entry, best_us if best_us < math.inf else None


class Scheduler:
    """The heaviest jobs go first, and time that a job leaves goes to those after it."""

    def __init__(self, jobs: list[Job], executors: Sequence[Executor], budget_s: float | None) -> None:
        self.interrupted, self.trials = False, 0
        self.started: float | None = None
        self.latest: tuple[Entry | None, float | None] = (None, None)
        self.budget_s, self._weights = budget_s, dict(zip(jobs, weights(jobs), strict=True))
        self._waiting = sorted(jobs, key=lambda job: -self._weights[job])
        self._lanes = [executor for executor in executors for _ in range(executor.lanes)]
        self.running: list[Slot] = []
        self._overruns_s: list[float] = []
        self._losses: dict[Job, list[str]] = {job: [] for job in jobs}
        self._results: dict[Job, Result] = {}
        self._changed = threading.Condition()

    def run(self, on_progress: OnProgress | None = None) -> dict[Job, Result]:
        """One Ctrl-C lets the running jobs store their best so far. A second one is raised."""
        threads = ThreadPoolExecutor(len(self._lanes), "kgen-tune")
        try:
            lanes = {threads.submit(self._work, executor) for executor in list(self._lanes)}
            while lanes:
                try:
                    done, lanes = wait(lanes, REFRESH_S, FIRST_EXCEPTION)
                    for lane in done:
                        lane.result()
                    if on_progress:
                        on_progress(self._progress())
                except KeyboardInterrupt:
                    if self.interrupted:
                        raise
                    self.interrupted = True
            return {job: self._results.get(job) or self._unfinished(job) for job in self._weights}
        finally:
            self.interrupted = True
            threads.shutdown(wait=False)

    def _unfinished(self, job: Job) -> Result:
        if self.interrupted:
            return Result(job, Outcome.INTERRUPTED)
        return Result(job, Outcome.FAILED, note=(self._losses[job] or ["every worker was lost"])[-1])

    def _work(self, executor: Executor) -> None:
        while slot := self._next(executor):
            job = slot.job
            try:
                self._results[job] = executor.run(job, slot)
            except ExecutorLost as lost:
                self._losses[job].append(str(lost))
                if len(self._losses[job]) < MOST_ATTEMPTS:
                    self._waiting.append(job)
                if lost.for_good:
                    self._lanes.remove(executor)
                    return
            finally:
                with self._changed:
                    self.running.remove(slot)
                    self._overruns_s.append(slot.overrun_s)
                    self._changed.notify_all()

    def _next(self, executor: Executor) -> Slot | None:
        """An idle lane waits while any job runs, since that job is handed out again if its executor is lost."""
        with self._changed:
            while not self.interrupted:
                job = next((job for job in self._waiting if job.target == executor.target), None)
                taken = sum(slot.width for slot in self.running if slot.executor is executor)
                if job and taken + executor.width(job) <= executor.lanes:
                    self.running.append(slot := Slot(self, job, executor, self._seconds(job, executor)))
                    self._waiting.remove(job)
                    return slot
                if not self.running:
                    break
                self._changed.wait(REFRESH_S)
        return None

    def _seconds(self, job: Job, executor: Executor) -> float:
        if self.budget_s is None:
            # An executor's lanes share its cores, so each job gets longer.
            return job.default_s * math.sqrt(executor.lanes / executor.width(job))
        left_s = self.budget_s - (time.monotonic() - self.started if self.started else 0)
        free_s = left_s * len(self._lanes) - sum(max(slot.left_s, 0) * slot.width for slot in self.running)
        # Jobs tend to run over. Set that time aside, or the last jobs would pay for all of it.
        free_s -= statistics.median(self._overruns_s or [0]) * (len(self._waiting) + len(self.running))
        part = self._weights[job] / sum(self._weights[waiting] for waiting in self._waiting)
        return max(min(free_s * part / executor.width(job), left_s), 0)

    def _progress(self) -> Progress:
        with self._changed:
            running = sum(min(1 - slot.left_s / slot.seconds, 1) for slot in self.running if slot.seconds)
            finished, jobs = len(self._results), len(self._weights)
        return Progress(min((finished + running) / jobs, 1), finished, jobs, self.trials, *self.latest)
