"""Runs jobs on a Ray cluster's GPUs. Each worker has a temporary cache, and the results go into the caller's."""

import logging
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from kgen import cache
from kgen.cache import Trial, Winner
from kgen.generator import H100, TARGETS, Target
from kgen.generator.targets import model_of
from kgen.ops.template import pack_definition, unpack_definition
from kgen.tuner.errors import TuneError
from kgen.tuner.executors import WORKER_MODULE, local_executors, local_gpus
from kgen.tuner.jobs import Job, Outcome, Result, measured_winners
from kgen.tuner.process import Launcher
from kgen.tuner.scheduler import REFRESH_S, Executor, ExecutorLost, Scheduler, Slot

PLACE_S = 60  # to wait for the cluster to find room for a worker


def _gpus_of_model(wanted: Target | None) -> dict[int, Target]:
    """The caller cannot see the node's GPU, so its H100 must match any card of that model, such as the PCIe one."""
    if wanted is None or wanted not in TARGETS.values():
        return local_gpus(wanted)
    return {index: gpu for index, gpu in local_gpus(None).items() if model_of(gpu.name) == model_of(wanted.name)}


class RemoteTuner:
    """The Ray actor. Ray shows it one GPU or none."""

    def __init__(self, wanted: Target | None) -> None:
        self._stack = ExitStack()
        os.environ["KGEN_CACHE_DIR"] = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="kgen-"))
        launcher = self._stack.enter_context(closing(Launcher(WORKER_MODULE)))
        executors = local_executors(launcher, _gpus_of_model(wanted), wanted or H100, jobs=1)
        (self._executor,) = self._stack.enter_context(executors)
        self._scheduler: Scheduler | None = None

    def target(self) -> Target:
        return self._executor.target

    def run(
        self, job: Job, seconds: float, winners: list[Winner], trials: list[Trial], definition: bytes | None
    ) -> tuple[Result, list[Trial]]:
        """Starts from what the caller knows, and returns the new trials with the result."""
        unpack_definition(job.entry.problem.layer, definition)
        cache.merge(winners)
        cache.save_trials(*trials)
        self._scheduler = Scheduler([job], [self._executor], seconds)
        result = self._scheduler.run()[job]
        return result, cache.trials(*job.key)[len(trials) :]

    def interrupt(self) -> None:
        if self._scheduler:
            self._scheduler.interrupted = True

    def close(self) -> None:
        self._stack.close()


class RayExecutor(Executor):
    def __init__(self, ray: Any, wanted: Target | None, resources: dict[str, int]) -> None:
        self._ray, self._wanted = ray, wanted
        self._kind = ray.remote(RemoteTuner).options(max_concurrency=2, **resources)
        self.actor = self._kind.remote(wanted)

    def place(self) -> bool:
        """Waits for the actor to start, and learns its GPU."""
        try:
            self.target = self._ray.get(self.actor.target.remote(), timeout=PLACE_S)
        except self._ray.exceptions.RayError as error:
            self.error = error
            self._ray.kill(self.actor)
            return False
        return True

    def run(self, job: Job, slot: Slot) -> Result:
        slot.start()
        own = [winner for winner in measured_winners(job) if not winner.shipped]
        known = cache.trials(*job.key)
        running = self.actor.run.remote(job, slot.seconds, own, known, pack_definition(job.entry.problem.layer))
        try:
            while not self._ray.wait([running], timeout=REFRESH_S)[0]:
                if slot.interrupted:
                    self.actor.interrupt.remote()
            result, trials = self._ray.get(running)
        except self._ray.exceptions.RayTaskError as error:
            return Result(job, Outcome.FAILED, note=str(error.cause))
        except self._ray.exceptions.RayError as error:
            self._ray.kill(self.actor)
            self.actor = self._kind.remote(self._wanted)
            raise ExecutorLost(f"its Ray worker was lost: {error}", for_good=not self.place()) from None
        if result.winner:  # before the trials, whose last one says that the search has ended
            cache.save_winner(result.winner)
        cache.save_trials(*trials)
        slot.report((result.winner and result.winner.time_us) or math.inf, result.trials)
        return result


@contextmanager
def cluster_executors(address: str, wanted: Target | None) -> Iterator[Sequence[RayExecutor]]:
    """An executor for each free GPU of the cluster or, if it has no GPU, executors that estimate for `wanted`."""
    try:
        import ray
    except ImportError:
        raise TuneError("tuning on a cluster needs Ray, from the extra [ray]: pip install ray") from None
    with ExitStack() as stack:
        if not ray.is_initialized():
            try:
                ray.init(address, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise TuneError(f"cannot reach a Ray cluster at {address}: {error}") from None
            stack.callback(ray.shutdown)
        free = ray.available_resources()
        if ray.cluster_resources().get("GPU"):
            count, resources = int(free.get("GPU", 0)), {"num_gpus": 1, "num_cpus": 0}
        else:
            count, resources = int(free.get("CPU", 0)), {"num_cpus": 1}
        started = [RayExecutor(ray, wanted, resources) for _ in range(count)]
        executors = [executor for executor in started if executor.place()]
        if not executors:
            reason = started[0].error if started else "all its workers are in use"
            raise TuneError(f"the Ray cluster at {address} cannot run the tuner: {reason}")
        try:
            yield executors
        finally:
            ray.wait([executor.actor.close.remote() for executor in executors], num_returns=len(executors), timeout=10)
            for executor in executors:
                ray.kill(executor.actor)
