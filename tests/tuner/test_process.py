import subprocess
import sys
from contextlib import closing

import pytest

from kgen.tuner.errors import WorkerHung, WorkerLost
from kgen.tuner.process import Launcher, Worker


def test_a_worker_outlives_an_error_and_is_replaced_after_a_crash_or_a_hang():
    with closing(Launcher("os")) as launcher:
        worker = Worker(launcher)
        first = worker.call(30, "getpid")
        with pytest.raises(FileNotFoundError):
            worker.call(30, "stat", "")
        assert worker.call(30, "getpid") == first
        with pytest.raises(WorkerLost, match="died"):
            worker.call(30, "_exit", 1)
        second = worker.call(30, "getpid")
        with pytest.raises(WorkerHung):
            worker.call(0.1, "read", worker.call(30, "pipe")[0], 1)
        assert len({first, second, worker.call(30, "getpid")}) == 3


def test_a_module_that_cannot_be_imported_is_an_error_and_not_a_hang():
    with closing(Launcher("kgen.no_such_module")) as launcher, pytest.raises(WorkerLost, match="did not start"):
        Worker(launcher).call(30, "anything")


def test_killing_the_caller_ends_a_busy_worker():
    code = (
        "from kgen.tuner.process import *\n"
        "Worker(Launcher('builtins')).call(1000, 'exec', 'import time; print(1, flush=True); time.sleep(1000)')"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as caller:
        assert caller.stdout.readline() == b"1\n"
        caller.kill()
        assert caller.communicate(timeout=30)[0] == b""  # the pipe ends only when the worker has
