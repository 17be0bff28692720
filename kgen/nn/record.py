"""KGEN_RECORD: counts the passes that this process runs.

A call only adds to a counter. Once a second, a thread sends the counts to a process that keeps the layer file up to
date (`kgen.problems.recording`).
"""

import atexit
import os
import pickle
import subprocess
import sys
import threading
import time
import warnings
from contextlib import suppress
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from kgen.problems import Problem, Shape
from kgen.problems.files import one_line

SEND_EVERY_S = 1.0


class _Recorder:
    """The counts for one file that are not sent yet, and the process that writes them."""

    def __init__(self, file: str) -> None:
        self.path = _absolute(file)
        # Lists of problem, shape, name and count. The key has the problem's id, because its hash takes microseconds.
        self.counts: dict[tuple[int, Shape, str], list[Any]] = {}
        self.writer: subprocess.Popen[bytes] | None = None
        self.failed = False

    def send(self, wait: bool) -> None:
        """Hands the counts to the writer. With `wait`, returns once they are in the file and the writer has ended."""
        with _counting:
            batch, self.counts = list(self.counts.values()), {}
        if self.failed or not (batch or self.writer):
            return
        try:
            self.writer = writer = self.writer or _start_writer(self.path)
        except OSError as error:
            self._fail(f"its writer could not start: {error}")
            return
        assert writer.stdin and writer.stderr
        # An empty batch goes too: it wakes the writer, which may have counts that are due.
        unsent = memoryview(pickle.dumps(batch) + (pickle.dumps(None) if wait else b""))
        with suppress(BrokenPipeError):
            while unsent:
                unsent = unsent[writer.stdin.write(unsent) :]
        if wait or writer.poll() is not None:
            with writer:
                complaint = writer.stderr.read().decode(errors="replace").strip()
            self.writer = None
            if writer.returncode:
                self._fail(complaint.rpartition("\n")[2] or f"its writer ended with status {writer.returncode}")

    def _fail(self, reason: str) -> None:
        self.failed = True
        warnings.warn(one_line(f"kgen: KGEN_RECORD records nothing: {reason}"), RuntimeWarning, stacklevel=2)


_recorders: dict[str, _Recorder] = {}
_counting, _sending = threading.Lock(), threading.Lock()


def note(file: str, problem: Problem, shape: Shape, name: str = "") -> None:
    """Counts one pass. `name` is the module's, where that is known."""
    key = (id(problem), shape, name)
    with _counting:
        counts = (_recorders.get(file) or _new_recorder(file)).counts
        if key in counts:
            counts[key][3] += 1
        else:
            counts[key] = [problem, shape, name, 1]


def flush() -> None:
    """Returns once everything counted so far is written. A file that cannot take it costs one warning."""
    _send(wait=True)


def _send(wait: bool) -> None:
    with _sending:
        for recorder in list(_recorders.values()):
            recorder.send(wait)


def _new_recorder(file: str) -> _Recorder:
    if not _recorders:
        threading.Thread(target=_keep_sending, name="kgen-record", daemon=True).start()
        atexit.register(flush)
        Finalize(None, flush, exitpriority=0)  # multiprocessing's children skip atexit
    return _recorders.setdefault(file, _Recorder(file))


@cache
def _absolute(file: str) -> str:
    """Fixed at the first call, in case the program changes its folder."""
    return os.path.abspath(os.path.expanduser(file))


def _keep_sending() -> None:
    while True:
        time.sleep(SEND_EVERY_S)
        _send(wait=False)


def _start_writer(path: str) -> subprocess.Popen[bytes]:
    """In a session of its own, so that Ctrl-C or a signal to the program's group leaves it to finish."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "kgen.problems.recording", path],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )


def _forget_parent() -> None:
    """A forked child starts afresh. It lets go of the parent's pipes, whose closing tells a writer to finish."""
    global _counting, _sending
    _counting, _sending = threading.Lock(), threading.Lock()
    for recorder in _recorders.values():
        if writer := recorder.writer:
            assert writer.stdin and writer.stderr
            writer.stdin.close()
            writer.stderr.close()
            writer.returncode = 0  # not this process's child, so there is nothing to wait for
    _recorders.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
