"""Tunes a list of layers, or compiles it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from kgen import cache
from kgen.generator import H100, Target
from kgen.problems.files import Entry
from kgen.runtime import CompileError, visible_targets
from kgen.selection.binaries import Variant, variants
from kgen.tuner.compilers import Compilers
from kgen.tuner.errors import TuneError
from kgen.tuner.executors import WORKER_MODULE, EstimateExecutor, GpuExecutor
from kgen.tuner.jobs import OnProgress, Progress, Result, make_jobs, skipped
from kgen.tuner.process import Launcher
from kgen.tuner.scheduler import Executor, Scheduler

CORES_PER_LANE, JOBS_PER_LANE, MOST_LANES = 2, 2, 8


def tune(
    entries: Iterable[Entry],
    budget: float | None = None,
    target: Target | None = None,
    *,
    force: bool = False,
    devices: Sequence[int] | None = None,
    ray: str | None = None,
    on_progress: OnProgress | None = None,
) -> list[Result]:
    """Finds and stores a winner for each entry on each model of GPU, and returns a result for each job, in order.

    `budget` is the total of seconds, counted once the workers have started. `target` limits the work to that model of
    GPU, and gives estimates if there is none; with no GPU at all it is an H100. `force` searches on where a winner is
    stored. `devices` limits the work to those GPUs, and `ray` moves it to the cluster at that address.
    After one Ctrl-C, the results are the best so far.
    """
    if budget is not None and not 0 < budget < math.inf:
        raise ValueError(f"budget must be a positive number of seconds, not {budget}")
    entries = list(entries)
    with ExitStack() as stack:
        executors: Sequence[Executor] = ()
        if ray is not None:
            from kgen.tuner.cluster import cluster_executors

            executors = stack.enter_context(cluster_executors(ray, target))
            targets = [executor.target for executor in executors]
        else:
            launcher = stack.enter_context(
                closing(Launcher(WORKER_MODULE))
            )  # first, since importing torch takes seconds
            gpus = local_gpus(target, devices)
            targets = list(gpus.values()) or [target or H100]
        jobs = [job for each in dict.fromkeys(targets) for job in make_jobs(entries, each)]
        results = {job: result for job in jobs if (result := skipped(job, force))}
        if left := [job for job in jobs if job not in results]:
            executors = executors or stack.enter_context(local_executors(launcher, gpus, targets[0], len(left)))
            results |= Scheduler(left, executors, budget).run(on_progress)
    return [results[job] for job in jobs]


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


def precompile(entries: Iterable[Entry], target: Target, on_progress: OnProgress | None = None) -> int:
    """Puts in the cache every kernel that these layers can run on `target`, at any size, and returns how many."""
    wanted: dict[Variant, Entry] = {}
    for entry in entries:
        for variant in variants(entry.problem, target):
            wanted.setdefault(variant, entry)
    with closing(Compilers()) as compilers:
        futures = [
            compilers.submit(each.problem, each.config, target, each.shape or entry.shape)
            for each, entry in wanted.items()
        ]
        for done, (future, entry) in enumerate(zip(futures, wanted.values(), strict=True), 1):
            try:
                compiled = future.result()
            except CompileError as error:
                raise CompileError(entry.problem.layer.explain_error(str(error))) from None
            cache.save_binary(compiled.key, compiled.binary)
            if on_progress:
                on_progress(Progress(done / len(futures), done, len(futures), 0, entry))
    return len(futures)
