"""The threads that compile kernels before a call needs them. They end with their work, or with the program."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable

from kgen.runtime import usable_cores

MAX_THREADS = 16

Task = Callable[[], object]

_lock = threading.Lock()
_soon: deque[Task] = deque()
_later: deque[Task] = deque()
_threads: set[threading.Thread] = set()


def submit(tasks: Iterable[Task], soon: bool) -> None:
    """Tasks start in order, but those that are needed `soon` go before all others. Their errors are dropped."""
    if not threading.main_thread().is_alive():  # Python may refuse new threads by then
        return
    listed = list(tasks)
    with _lock:
        (_soon if soon else _later).extend(listed)
        room = min(max(usable_cores() - 1, 1), MAX_THREADS) - len(_threads)
        for _ in range(min(len(listed), room)):
            thread = threading.Thread(target=_work, name="kgen-compile")
            thread.start()
            _threads.add(thread)


def finish() -> None:
    """Waits until no task is left."""
    while threads := list(_threads):
        for thread in threads:
            thread.join()


def _work() -> None:
    while task := _next_task():
        with contextlib.suppress(Exception):  # a call that needs the result does the work again, and reports the error
            task()


def _next_task() -> Task | None:
    with _lock:
        if (queue := _soon or _later) and threading.main_thread().is_alive():
            return queue.popleft()
        _threads.remove(threading.current_thread())
        return None


def _forget() -> None:
    """A forked child has none of the threads."""
    global _lock
    _lock = threading.Lock()
    for collection in (_soon, _later, _threads):
        collection.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
