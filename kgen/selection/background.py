"""The threads that compile kernels before a call needs them. They end with their work, or with the program.

Tasks are needed `soon`, by the step that is running, or else perhaps never. The second kind start only after a pause
in which there was no other work, since they would take the GIL and the cores from it.
"""

import contextlib
import math
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kgen.runtime import usable_cores

MAX_THREADS = 16  # for each kind of task
QUIET_S = 0.3  # a model's first step waits for one kernel after another, with shorter gaps than this
POLL_S = 0.05
NICENESS = 19

Task = Callable[[], object]
Result = TypeVar("Result")

_lock = threading.Lock()
_queues: dict[bool, deque[Task]] = {True: deque(), False: deque()}  # by whether they are needed soon
_threads: dict[threading.Thread, bool] = {}
_blocks: Counter[str] = Counter()  # how many threads are inside `urgent()` and `finish()`
_last_urgent = -math.inf


def submit(tasks: Iterable[Task], soon: bool, first: bool = False) -> None:
    """Tasks start in order, after the others of their kind unless they go `first`. Their errors are dropped."""
    if not threading.main_thread().is_alive():  # Python may refuse new threads by then
        return
    listed = list(tasks)
    with _lock:
        if first:
            _queues[soon].extendleft(reversed(listed))
        else:
            _queues[soon].extend(listed)
        room = min(max(usable_cores() - 1, 1), MAX_THREADS) - list(_threads.values()).count(soon)
        for _ in range(min(len(listed), room)):
            thread = threading.Thread(target=_work, args=(soon,), name="kgen-compile")
            thread.start()
            _threads[thread] = soon


@contextlib.contextmanager
def urgent() -> Iterator[None]:
    """For work that a call needs. It holds back the tasks that are not needed soon."""
    global _last_urgent
    with _counted("urgent"):
        try:
            yield
        finally:
            _last_urgent = time.monotonic()


def at_low_priority(function: Callable[[], Result]) -> Result:
    """Calls it in a thread that gets only spare CPU time. It must hold no lock for long, and that includes the GIL."""
    if _blocks["finish"]:  # someone waits for it, and a busy machine may have no time to spare
        return function()

    def lowered() -> Result:
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), NICENESS)  # on Linux, of this thread alone
        return function()

    with ThreadPoolExecutor(1, "kgen-spare") as pool:
        return pool.submit(lowered).result()


def finish(spare: bool = True) -> None:
    """Waits until no task is left. Without `spare`, it drops those that are not needed soon."""
    with _counted("finish" if spare else "drop"):
        while threads := list(_threads):
            for thread in threads:
                thread.join()


@contextlib.contextmanager
def _counted(block: str) -> Iterator[None]:
    with _lock:
        _blocks[block] += 1
    try:
        yield
    finally:
        with _lock:
            _blocks[block] -= 1


def _work(soon: bool) -> None:
    while task := _next_task(soon):
        # A call that needs the result does the work again, and reports the error.
        with contextlib.suppress(Exception), urgent() if soon else contextlib.nullcontext():
            task()


def _next_task(soon: bool) -> Task | None:
    while True:
        with _lock:
            if _blocks["drop"]:
                _queues[False].clear()
            if not (_queues[soon] and threading.main_thread().is_alive()):
                del _threads[threading.current_thread()]
                return None
            if soon or _is_quiet():
                return _queues[soon].popleft()
        time.sleep(POLL_S)


def _is_quiet() -> bool:
    if _blocks["urgent"] or True in _threads.values():
        return False
    return _blocks["finish"] > 0 or time.monotonic() - _last_urgent > QUIET_S


def _forget() -> None:
    """A forked child has none of the threads."""
    global _lock
    _lock = threading.Lock()
    for collection in (_queues[True], _queues[False], _threads, _blocks):
        collection.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
