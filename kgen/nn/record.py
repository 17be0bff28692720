"""KGEN_RECORD: counts the passes that this process runs.

A call only appends to a list. Once a second, a thread counts what is in it, and sends the counts to a process that
keeps the layer file up to date (`kgen.problems.recording`).
"""

import atexit
import os
import pickle
import subprocess
import sys
import threading
import time
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path

from kgen.problems import Problem, Shape
from kgen.problems.files import one_line

SEND_EVERY_S = 1.0


@dataclass(frozen=True, eq=False)
class RecordedPass:
    """Its caller keeps it for every run. It is hashed by identity, because a problem's hash takes much longer."""

    file: str
    problem: Problem
    shape: Shape
    name: str = ""  # the module's, where that is known

    def __post_init__(self) -> None:
        _absolute(self.file)  # now, before the program can change its folder


class _Recorder:
    """The process that writes one file."""

    def __init__(self, file: str) -> None:
        self.path = _absolute(file)
        self.writer: subprocess.Popen[bytes] | None = None
        self.failed = False

    def send(self, batch: list[tuple[Problem, Shape, str, int]], wait: bool) -> None:
        """Hands the counts to the writer. With `wait`, returns once they are in the file and the writer has ended."""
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
_runs: list[RecordedPass] = []  # not counted yet. Appending to a list needs no lock.
_started = False
_starting, _sending = threading.Lock(), threading.Lock()


def note(recorded: RecordedPass) -> None:
    """Counts one run of it."""
    _runs.append(recorded)
    if not _started:
        _start()


def flush() -> None:
    """Returns once everything counted so far is written. A file that cannot take it costs one warning."""
    _send(wait=True)


def _send(wait: bool) -> None:
    with _sending:
        counts = Counter(_runs[:])
        del _runs[: counts.total()]
        for file in {each.file for each in counts} - _recorders.keys():
            _recorders[file] = _Recorder(file)
        for file, recorder in _recorders.items():
            batch = [
                (each.problem, each.shape, each.name, count) for each, count in counts.items() if each.file == file
            ]
            recorder.send(batch, wait)


def _start() -> None:
    global _started
    with _starting:
        if not _started:
            threading.Thread(target=_keep_sending, name="kgen-record", daemon=True).start()
            atexit.register(flush)
            Finalize(None, flush, exitpriority=0)  # multiprocessing's children skip atexit
            _started = True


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
    global _started, _starting, _sending
    _started, _starting, _sending = False, threading.Lock(), threading.Lock()
    _runs.clear()
    for recorder in _recorders.values():
        if writer := recorder.writer:
            assert writer.stdin and writer.stderr
            writer.stdin.close()
            writer.stderr.close()
            writer.returncode = 0  # not this process's child, so there is nothing to wait for
    _recorders.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
