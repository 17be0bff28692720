"""One line on a terminal, while calls wait long for kernels."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

DELAY_S = 2.0
GAP_S = 1.0  # a model waits once for each layer, so waits that follow each other this closely count as one
REFRESH_S = 0.25

_started = _ended = -math.inf


@contextmanager
def waiting(status: Callable[[], str]) -> Iterator[None]:
    """Shows `status()` once the wait has lasted DELAY_S, and erases it afterwards."""
    global _started, _ended
    stream = sys.stderr
    if stream is None or not stream.isatty():
        yield
        return
    if time.monotonic() - _ended > GAP_S:
        _started = time.monotonic()
    done, started = threading.Event(), _started

    def show() -> None:
        width, pause = 0, started + DELAY_S - time.monotonic()
        while not done.wait(max(pause, 0)):
            line = f"kgen: {status()}, {time.monotonic() - started:.0f} s"
            width, pause = max(width, len(line)), REFRESH_S
            print(f"\r{line:{width}}", end="", file=stream, flush=True)
        if width:
            print(f"\r{'':{width}}\r", end="", file=stream, flush=True)

    thread = threading.Thread(target=show, name="kgen-progress")
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        _ended = time.monotonic()
