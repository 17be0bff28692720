"""Turns a list of layers into tuning jobs, and describes their results."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum

from kgen import cache
from kgen.cache import Winner
from kgen.generator import PYTORCH, Ceilings, Target, is_legal, spaces
from kgen.problems import Problem, Shape
from kgen.problems.files import Entry
from kgen.selection.buckets import size_distance

SIMILAR = math.log2(1.5)  # sizes this close share one job
TYPICAL_S, LARGE_S = 3.5, 11.0  # a job's default time
LARGE_US = 400  # the floor from which a job is large: its trials take longer, and each percent is worth more


class Outcome(StrEnum):
    TUNED = "tuned"
    ESTIMATED = "estimated"  # with no GPU
    SKIPPED = "skipped"  # already tuned, or empty
    INTERRUPTED = "interrupted"  # the winner, if any, is the best so far, and the next run resumes
    FAILED = "failed"


@dataclass(frozen=True)
class Job:
    entry: Entry  # the size that stands for its group, with the group's count
    target: Target
    sizes: int = 1  # how many distinct sizes it stands for

    @property
    def key(self) -> tuple[Problem, str, Shape]:
        """Under which its winner and its trials are stored."""
        return self.entry.problem, self.target.name, self.entry.shape

    @property
    def floor_us(self) -> float:
        """The floor on an H100, which is close enough to weigh jobs on any GPU."""
        return Ceilings().floor_us(self.entry.problem, self.entry.shape)

    @property
    def default_s(self) -> float:
        return LARGE_S if self.floor_us >= LARGE_US else TYPICAL_S


@dataclass(frozen=True)
class RaceTimes:
    """The finalists and their peers, timed in turns. A peer that cannot run has an infinite time."""

    kernels_us: list[float]
    pytorch_us: float = math.inf
    matmul_us: float = math.inf  # only pointwise and patch layers have this peer

    @property
    def best_peer_us(self) -> float:
        return min(self.pytorch_us, self.matmul_us)


@dataclass(frozen=True)
class Result:
    job: Job
    outcome: Outcome
    winner: Winner | None = None
    trials: int = 0  # in this run
    rejected: int = 0  # of those: wrong, crashed, hung or not compiled
    note: str = ""  # why it was skipped, or failed

    @property
    def entry(self) -> Entry:
        return self.job.entry


@dataclass(frozen=True)
class Progress:
    fraction: float  # of the whole run
    finished: int
    jobs: int
    trials: int
    entry: Entry | None = None  # the job that last measured something
    best_us: float | None = None  # of that job


OnProgress = Callable[[Progress], None]


def make_jobs(entries: Iterable[Entry], target: Target) -> list[Job]:
    """One job for each group of similar sizes of a problem, at the size that takes the most time, in order."""
    by_problem: dict[Problem, dict[Shape, Entry]] = defaultdict(dict)
    order: dict[tuple[Problem, Shape], int] = {}
    for entry in entries:
        same = by_problem[entry.problem].get(entry.shape)
        by_problem[entry.problem][entry.shape] = replace(same, count=same.count + entry.count) if same else entry
        order.setdefault((entry.problem, entry.shape), len(order))
    jobs: list[Job] = []
    for sizes in by_problem.values():
        groups: list[list[Entry]] = []
        for entry in sorted(sizes.values(), key=lambda entry: -entry.count * entry.problem.nbytes(entry.shape)):
            group = next((group for group in groups if _similar(group[0].shape, entry.shape)), None)
            if group is None:
                groups.append(group := [])
            group.append(entry)
        jobs += [Job(replace(group[0], count=sum(e.count for e in group)), target, len(group)) for group in groups]
    return sorted(jobs, key=lambda job: order[job.entry.problem, job.entry.shape])


def _similar(a: Shape, b: Shape) -> bool:
    return bool(a[0]) == bool(b[0]) and size_distance(a, b) <= SIMILAR


def measured_winners(job: Job) -> list[Winner]:
    """This problem's measured winners on this GPU that are still legal, the nearest size first."""
    problem, shape = job.entry.problem, job.entry.shape
    winners = [
        winner
        for winner in cache.winners(problem.layer)
        if (winner.problem, winner.gpu) == (problem, job.target.name)
        and winner.measured
        and (winner.config == PYTORCH or is_legal(problem, winner.config, job.target))
    ]
    return sorted(winners, key=lambda winner: size_distance(winner.shape, shape))


def skipped(job: Job, force: bool) -> Result | None:
    """The result of a job that needs no run. A complete search has PyTorch's trial as its last."""
    shape = job.entry.shape
    if not shape[0]:
        return Result(job, Outcome.SKIPPED, note="the input is empty")
    if not job.entry.problem.layer.is_defined:
        return Result(job, Outcome.FAILED, note="its kgen.Kernel is not loaded: name it with --kernel FILE.py:NAME")
    if not spaces(job.entry.problem, job.target):
        return Result(job, Outcome.FAILED, note=f"kgen has no kernel for it on {job.target.name}")
    for winner in () if force else measured_winners(job):
        if not winner.shipped and (winner.shape == shape or (job.sizes > 1 and _similar(winner.shape, shape))):
            trials = cache.trials(*winner.key)
            if not trials or trials[-1].config == PYTORCH:
                return Result(job, Outcome.SKIPPED, winner, note="already tuned")
    return None


def weights(jobs: list[Job]) -> list[float]:
    """Each job's part of a budget: two thirds are shared equally, and the rest by the square root of a job's time."""
    roots = [math.sqrt(job.entry.count * job.floor_us) for job in jobs]
    total = sum(roots)
    return [(2 / len(jobs) + root / total) / 3 for root in roots]
