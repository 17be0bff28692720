"""Compiled kernels: from the cache, or compiled now. No torch here.

A model would wait for its kernels one by one. So when a convolution has to compile, threads compile what the other
live convolutions will probably need, at sizes guessed from this one's.
"""

import contextlib
import math
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any
from weakref import WeakValueDictionary

from kgen import cache
from kgen.generator import PYTORCH, Target, plan
from kgen.problems import Call, Conv, Layer, Problem, Shape
from kgen.runtime import binary_key, compile_cubin, usable_cores
from kgen.selection.choice import choose

MAX_THREADS = 16
MAX_AHEAD = 256  # kernels compiled on a guess, for each kernel that a call waits for

_modules: WeakValueDictionary[tuple[int, Conv], Any] = WeakValueDictionary()
_last_shapes: dict[Problem, Shape] = {}
_futures: dict[str, Future[bytes]] = {}  # being compiled, or compiled ahead and not yet asked for
_guesses: deque[tuple[Problem, Shape, Target]] = deque(maxlen=MAX_AHEAD)
_threads: list[threading.Thread] = []
_choosing = threading.Lock()  # it holds the GIL anyway, and by turns the first kernels start compiling sooner


def cubin(source: str, target: Target, before_compiling: Callable[[], None] | None = None) -> bytes:
    """From the cache, from a thread that is compiling it already, or compiled here and saved."""
    key = binary_key(source, target)
    try:
        return _future(key, source, target, before_compiling).result()
    finally:
        _futures.pop(key, None)


def expect(module: Any, layer: Layer) -> None:
    """Notes a live layer, which may be called soon."""
    if isinstance(layer, Conv):
        _modules[id(module), layer] = module


def supplier(
    source: str, problem: Problem, shape: Shape, target: Target, device: object, tf32: bool
) -> Callable[[], bytes]:
    """`cubin` for one call's kernel, which also starts on the other layers of the device if it must compile."""
    before, _last_shapes[problem] = _last_shapes.get(problem), shape

    def compile_others() -> None:
        if isinstance(problem.layer, Conv):
            _start([(*guess, target) for guess in _likely_calls(problem, shape, before, device, tf32)])

    return lambda: cubin(source, target, compile_others)


def _future(key: str, source: str, target: Target, before_compiling: Callable[[], None] | None) -> Future[bytes]:
    mine: Future[bytes] = Future()
    if (future := _futures.setdefault(key, mine)) is not mine:
        return future
    try:
        if (stored := cache.binary(key)) is None:
            if before_compiling:
                before_compiling()
            compiled = compile_cubin(source, target)
            stored = cache.Binary(compiled.cubin, compiled.registers, compiled.spill_bytes)
            cache.save_binary(key, stored)
        mine.set_result(stored.data)
    except BaseException as error:  # Ctrl-C too, or another thread would wait for ever
        mine.set_exception(error)
    return mine


def _likely_calls(
    problem: Problem, shape: Shape, before: Shape | None, device: object, tf32: bool
) -> list[tuple[Problem, Shape]]:
    """On a layer's first call, the layers that have had none. On a later one, all, grown as this one has."""
    calls = []
    live = [(layer, _modules.get((number, layer))) for number, layer in list(_modules.keys())]
    for layer in dict.fromkeys(layer for layer, module in live if _device(module) == device):
        # Models tend to trade length for channels.
        guess: Shape = (shape[0], layer.in_channels, max(shape[1] * shape[2] // layer.in_channels, layer.row.window))
        other, guess = Problem(layer, problem.dtype, "contiguous", tf32).for_pass(problem.pass_, guess)
        last = _last_shapes.get(other)
        if last is None:
            calls.append((other, guess))
        elif before is not None and other != problem:
            sizes = zip(last, shape, before, strict=True)
            calls.append((other, tuple(math.ceil(size * new / old) for size, new, old in sizes)))
    return calls[:MAX_AHEAD]


def _device(module: Any) -> object:
    return None if module is None else next((parameter.device for parameter in module.parameters()), None)


def _start(guesses: list[tuple[Problem, Shape, Target]]) -> None:
    _guesses.clear()  # the newer guesses are better
    _guesses.extend(guesses)
    _threads[:] = [thread for thread in _threads if thread.is_alive()]
    for _ in range(min(len(guesses), min(usable_cores() - 1, MAX_THREADS) - len(_threads))):
        _threads.append(thread := threading.Thread(target=_work, name="kgen-compile"))
        thread.start()


def _work() -> None:
    """Ends with the guesses or with the program. A call that needs a kernel that fails here reports it."""
    while _guesses and threading.main_thread().is_alive():
        with contextlib.suppress(Exception):
            with _choosing:
                problem, shape, target = _guesses.popleft()
                config = choose(problem, shape, target).config
            if config != PYTORCH:
                source = plan(problem, config, target, Call(shape)).source
                _future(binary_key(source, target), source, target, None)


def _forget() -> None:
    """A forked child has none of the threads."""
    global _choosing
    _choosing = threading.Lock()
    _futures.clear()
    _guesses.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
