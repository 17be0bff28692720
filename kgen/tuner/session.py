"""Tunes a list of layers, or compiles it."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing

from kgen import cache
from kgen.generator import H100, Target
from kgen.problems.files import Entry
from kgen.runtime import CompileError
from kgen.selection.binaries import Variant, fixed_size_variants, variants
from kgen.tuner.compilers import Compilers
from kgen.tuner.executors import WORKER_MODULE, local_executors, local_gpus
from kgen.tuner.jobs import OnProgress, Progress, Result, make_jobs, skipped
from kgen.tuner.process import Launcher
from kgen.tuner.scheduler import Executor, Scheduler


def start_launcher() -> closing[Launcher]:
    """Starts the process that workers are forked from. It takes seconds to import torch, so the sooner the better."""
    return closing(Launcher(WORKER_MODULE))


def tune(
    entries: Iterable[Entry],
    budget: float | None = None,
    target: Target | None = None,
    *,
    force: bool = False,
    devices: Sequence[int] | None = None,
    ray: str | None = None,
    on_progress: OnProgress | None = None,
    launcher: Launcher | None = None,
) -> list[Result]:
    """Finds and stores a winner for each entry on each model of GPU, and returns a result for each job, in order.

    `budget` is the total of seconds, counted once the workers have started. `target` limits the work to that model of
    GPU, and gives estimates if there is none; with no GPU at all it is an H100. `force` searches on where a winner is
    stored. `devices` limits the work to those GPUs, and `ray` moves it to the cluster at that address.
    `launcher` is one that the caller has started ahead. After one Ctrl-C, the results are the best so far.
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
            launcher = launcher or stack.enter_context(start_launcher())
            gpus = local_gpus(target, devices)
            targets = list(gpus.values()) or [target or H100]
        jobs = [job for each in dict.fromkeys(targets) for job in make_jobs(entries, each)]
        results = {job: result for job in jobs if (result := skipped(job, force))}
        if left := [job for job in jobs if job not in results]:
            if launcher and not executors:
                executors = stack.enter_context(local_executors(launcher, gpus, targets[0], len(left)))
            results |= Scheduler(left, executors, budget).run(on_progress)
    return [results[job] for job in jobs]


def precompile(entries: Iterable[Entry], target: Target, on_progress: OnProgress | None = None) -> int:
    """Puts in the cache every kernel that these layers can run on `target`, at any size, and returns how many."""
    wanted: dict[Variant, Entry] = {}
    for entry in entries:
        for variant in variants(entry.problem, target):
            wanted.setdefault(variant, entry)
        if entry.shape[0] and entry.problem.layer.has_formulas:
            for variant in fixed_size_variants(entry.problem, entry.shape, target):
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
