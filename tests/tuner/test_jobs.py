import threading
import time

import pytest

from kgen import cache
from kgen.cache import Winner
from kgen.generator import H100, TARGETS, Config, default_config
from kgen.problems import Problem, make_layer
from kgen.problems.files import Entry
from kgen.tuner.jobs import Job, Outcome, Result, make_jobs, skipped
from kgen.tuner.scheduler import MOST_ATTEMPTS, Executor, ExecutorLost, Scheduler
from tests.support import EDGE_CASES, WORKLOADS, passes_of

PROBLEM = Problem(make_layer("max_pool1d", {"kernel_size": 2}))


def entry(length, count=1):
    return Entry(PROBLEM, (8, 64, length), count=count)


class FakeExecutor(Executor):
    def __init__(self, target=H100, loss=None):
        self.target, self.loss, self.slots = target, loss, []

    def run(self, job, slot):
        self.slots.append(slot)
        if self.loss:
            raise self.loss
        return Result(job, Outcome.TUNED)


def test_similar_sizes_merge_into_the_one_that_takes_the_most_time():
    jobs = make_jobs([entry(100), entry(1000), entry(900, count=5), entry(1200), entry(100), entry(2000)], H100)
    assert [(job.entry.shape[2], job.entry.count, job.sizes) for job in jobs] == [
        (100, 2, 1),
        (900, 7, 3),
        (2000, 1, 1),
    ]


def test_only_a_measured_legal_winner_of_this_gpu_skips_a_job():
    job = Job(entry(1000), H100)
    shape, config = job.entry.shape, default_config(PROBLEM, H100, job.entry.shape)
    for winner in (
        Winner(PROBLEM, H100.name, shape, config),
        Winner(PROBLEM, TARGETS["A100"].name, shape, config, 5.0),
        Winner(PROBLEM, H100.name, shape, Config("retired"), 5.0),
        Winner(PROBLEM, H100.name, (8, 64, 990), config, 5.0),
    ):
        cache.save_winner(winner)
        assert skipped(job, force=False) is None
    assert skipped(Job(job.entry, H100, sizes=2), force=False).winner == winner
    cache.save_winner(winner := Winner(PROBLEM, H100.name, shape, config, 5.0))
    assert skipped(job, force=False).winner == winner
    assert skipped(job, force=True) is None


def test_the_budget_goes_where_the_time_is_and_unused_time_is_passed_on():
    light, often, large = jobs = [Job(each, H100) for each in (entry(1000), entry(2000, count=50), entry(10**6))]
    executor = FakeExecutor()
    Scheduler(jobs, [executor], budget_s=60).run()
    assert [slot.job for slot in executor.slots] == [large, often, light]
    assert 25 < executor.slots[0].seconds < 35
    assert executor.slots[2].seconds == pytest.approx(60)  # the others ended at once


def test_each_job_runs_on_its_own_model_of_gpu_and_outlives_a_lost_executor():
    jobs = [Job(entry(length), target) for length in (10, 100) for target in (H100, TARGETS["A100"])]
    executors = [FakeExecutor(loss=ExecutorLost("gone", for_good=True)), FakeExecutor(), FakeExecutor(TARGETS["A100"])]
    results = Scheduler(jobs, executors, None).run()
    assert [results[job].outcome for job in jobs] == [Outcome.TUNED] * 4
    assert all(slot.job.target == executor.target for executor in executors for slot in executor.slots)


def test_narrow_jobs_run_together_and_a_wide_one_runs_alone():
    class TwoLanes(FakeExecutor):
        lanes, both_narrow, running, seen = 2, threading.Barrier(2, timeout=30), set(), {}

        def width(self, job):
            return 2 if job is wide else 1

        def run(self, job, slot):
            self.running.add(job)
            time.sleep(0.05) if job is wide else self.both_narrow.wait()
            self.seen[job] = set(self.running)
            self.running.remove(job)
            return super().run(job, slot)

    wide, *_ = jobs = [Job(entry(length), H100) for length in (10**6, 10, 100)]
    Scheduler(jobs, [TwoLanes()], None).run()
    assert TwoLanes.seen.keys() == set(jobs) and TwoLanes.seen[wide] == {wide}


def test_a_job_that_keeps_losing_its_executor_fails():
    job, executor = Job(entry(10), H100), FakeExecutor(loss=ExecutorLost("gone", for_good=False))
    assert Scheduler([job], [executor], None).run()[job] == Result(job, Outcome.FAILED, note="gone")
    assert len(executor.slots) == MOST_ATTEMPTS


@pytest.mark.parametrize("work", [2e10, 2e7, 1])
def test_the_reduced_size_is_valid_odd_and_small(work):
    for listed in WORKLOADS + EDGE_CASES:
        for problem, shape in passes_of(listed):
            reduced = problem.layer.reduced_shape(shape, problem.channels_last, work)
            assert all(size % 2 for size in reduced[2:]) and problem.nbytes(reduced) < 2**29, listed["name"]
