"""Compiled kernels: from the cache, compiled now, or compiled ahead. No torch here.

A model would wait for its kernels one by one, and again whenever a new size picks another config. So threads compile
what the other live convolutions will probably need. Later, with spare CPU time, they compile every other config of the
problems that ran. Which kernel runs never depends on how far they have got.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakSet

from kgen import cache
from kgen.generator import PYTORCH, Config, Target
from kgen.generator.geometry import compiled_schedule
from kgen.generator.plans import legal_strategy
from kgen.problems import Call, LayerError, Problem, Shape
from kgen.runtime import Binary, binary_key, compile_cubin, usable_cores
from kgen.selection import background
from kgen.selection.buckets import neighbours
from kgen.selection.choice import Selector, selector
from kgen.selection.likely import likely_calls
from kgen.selection.progress import waiting

NEARBY_DOUBLINGS = 2  # of a call's length, within which configs are chosen ahead
NEARBY_SAMPLE = 11  # every so many of those lengths tell which configs to compile first, before the rest are chosen for

_guessed: set[tuple[Problem, Shape, Target]] = set()
_fixed_calls: set[tuple[Problem, Shape, Target]] = set()  # announced with no other sizes to come
_completed: WeakSet[Selector] = WeakSet()  # whose other configs are compiled or queued
_futures: dict[str, Future[bytes]] = {}  # being compiled, or compiled ahead and not yet asked for
_choosing = threading.Lock()  # choosing holds the GIL anyway, and by turns the first kernels start compiling sooner


@dataclass(frozen=True)
class Variant:
    """One binary of a problem. Only an exact config has a shape."""

    problem: Problem
    config: Config
    shape: Shape = ()

    def source(self, target: Target) -> str:
        return legal_strategy(self.problem, self.config, target).source(Call(self.shape), self.config.exact)


def variants(problem: Problem, target: Target) -> list[Variant]:
    """Every kernel that the problem can run, at any batch and size: its winners and its defaults."""
    configs = selector(problem, target).configs()
    return [Variant(problem, config, shape) for config, shapes in configs.items() for shape in shapes or [()]]


def fixed_size_variants(problem: Problem, shape: Shape, target: Target) -> list[Variant]:
    """Every kernel that a compiled graph of this one size can run."""
    config = selector(problem, target).choose_for_fixed_size(shape, allow_pytorch=False).config
    if config == PYTORCH:
        return []
    general = Variant(problem, replace(config, exact=False))
    return [general, Variant(problem, config, shape)] if config.exact else [general]


def cubin(source: str, target: Target, before_compiling: Callable[[], None] | None = None) -> bytes:
    """From the cache, from a thread that is compiling it already, or compiled here and saved."""
    key = binary_key(source, target)
    try:
        return _future(key, source, target, before_compiling).result()
    finally:
        _futures.pop(key, None)


def compile_all(wanted: Iterable[Variant], target: Target) -> dict[str, bytes]:
    """Their cubins by `binary_key`, compiled on all cores and saved in the cache."""
    sources = list(dict.fromkeys(variant.source(target) for variant in wanted))
    found: dict[str, bytes] = {}
    pool = ThreadPoolExecutor(usable_cores(), "kgen-compile")
    try:
        with waiting(lambda: f"compiled {len(found)} of {len(sources)} kernels"):
            for source, data in zip(sources, pool.map(partial(cubin, target=target), sources), strict=True):
                found[binary_key(source, target)] = data
    finally:
        pool.shutdown(cancel_futures=True)
    return found


def compile_ahead(calls: Iterable[tuple[Problem, Shape | Call]], target: Target, other_sizes: bool = True) -> None:
    """Returns at once. Threads compile what these calls need, in order, and then what `other_sizes` would need."""
    distinct = dict.fromkeys((problem, call if isinstance(call, Call) else Call(call)) for problem, call in calls)
    background.submit([partial(_compile_chosen, *each, target, not other_sizes) for each in distinct], soon=True)
    for problem, call in distinct:
        if other_sizes:
            _complete(problem, call.shape, target)
        else:
            _fixed_calls.add((problem, call.shape, target))


def cubin_for_call(source: str, problem: Problem, shape: Shape, target: Target, device: object) -> bytes:
    """`cubin`, for a call that waits. It also starts on what later calls may need."""
    with background.urgent(), waiting(_status):
        if (problem, shape, target) in _fixed_calls:
            return cubin(source, target)
        data = cubin(source, target, partial(_compile_likely, problem, shape, target, device))
    _complete(problem, shape, target)
    return data


def _status() -> str:
    return f"compiling {sum(not future.done() for future in list(_futures.values()))} kernels"


def _future(key: str, source: str, target: Target, before_compiling: Callable[[], None] | None) -> Future[bytes]:
    mine: Future[bytes] = Future()
    if (future := _futures.setdefault(key, mine)) is not mine:
        return future
    try:
        if (stored := cache.binary(key)) is None:
            if before_compiling:
                before_compiling()
            stored = _save(key, compile_cubin(source, target))
        mine.set_result(stored.data)
    except BaseException as error:  # Ctrl-C too, or another thread would wait for ever
        mine.set_exception(error)
    return mine


def _save(key: str, compiled: Binary) -> cache.Binary:
    stored = cache.Binary(compiled.cubin, compiled.registers, compiled.spill_bytes)
    cache.save_binary(key, stored)
    return stored


def _compile_likely(problem: Problem, shape: Shape, target: Target, device: object) -> None:
    """Starts on the calls that may follow this one. Guesses from a nearer layer are better, so they go first."""
    calls = [call for call in likely_calls(problem, shape, device) if (*call, target) not in _guessed]
    background.submit([partial(_compile_guess, *call, target) for call in calls], soon=True, first=True)


def _compile_guess(problem: Problem, shape: Shape, target: Target) -> None:
    if (problem, shape, target) not in _guessed:  # by now
        _guessed.add((problem, shape, target))
        _compile_chosen(problem, Call(shape), target)


def _compile_chosen(problem: Problem, call: Call, target: Target, fixed_size: bool = False) -> None:
    chooser = selector(problem, target)
    with _choosing:  # once for both steps, or the second would queue behind every other thread's first
        config = (chooser.choose_for_fixed_size if fixed_size else chooser.choose)(call.shape).for_call(call).config
        if config == PYTORCH:
            return
        key, source = _prepare(Variant(problem, config, call.shape), target)
    _future(key, source, target, None)


def _compile_spare(variant: Variant, target: Target) -> None:
    """A call never waits for this, as a busy machine may not finish it for long. It compiles the kernel itself."""
    with _choosing:
        key, source = _prepare(variant, target)
    if key not in _futures and cache.binary(key) is None:
        done: Future[bytes] = Future()
        done.set_result(_save(key, background.at_low_priority(partial(compile_cubin, source, target))).data)
        _futures.setdefault(key, done)


def _complete(problem: Problem, shape: Shape, target: Target) -> None:
    """Queues all of a problem's configs. Those for lengths near this one go before all that are further off."""
    chooser = selector(problem, target)
    if chooser in _completed or not problem.layer.has_formulas:
        return
    _completed.add(chooser)

    def queue_variants() -> None:
        nearby = [] if problem.is_conv2d else list(neighbours(shape, NEARBY_DOUBLINGS))
        with _choosing:
            wanted, near = variants(problem, target), _chosen_configs(chooser, nearby[::NEARBY_SAMPLE])
        for is_near in (True, False):
            tasks = [partial(_compile_spare, each, target) for each in wanted if (each.config in near) == is_near]
            background.submit(tasks, soon=False, first=is_near)
        background.submit([partial(_chosen_configs, chooser, nearby)], soon=False)

    background.submit([queue_variants], soon=False)


def _chosen_configs(chooser: Selector, shapes: Iterable[Shape]) -> set[Config]:
    """Those that the valid shapes run. The choices are remembered, so no call has to make them."""
    found = set()
    for other in shapes:
        with contextlib.suppress(LayerError):
            chooser.problem.layer.output_shape(other)
            found.add(chooser.choose(other).config)
    return found


def _prepare(variant: Variant, target: Target) -> tuple[str, str]:
    """Its key and source. This does all that a kernel's first use takes, but for compiling and loading it."""
    source = variant.source(target)
    if not variant.config.exact:
        compiled_schedule(legal_strategy(variant.problem, variant.config, target), Call(()))
    return binary_key(source, target), source


def _forget() -> None:
    """A forked child has none of the threads."""
    global _choosing
    _choosing = threading.Lock()
    for collection in (_futures, _guessed, _fixed_calls, _completed):
        collection.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
