"""Worker processes that can be killed and replaced.

A launcher imports one module, once, and forks a worker on each request. Unlike multiprocessing's, it never imports
the caller's `__main__`, so scripts need no guard and notebooks work. When the caller dies, it kills its workers.
"""

import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, NoReturn

from kgen.tuner.errors import WorkerHung, WorkerLost

START_S = 300  # importing torch from a cold network disk takes minutes


class Launcher:
    def __init__(self, module: str) -> None:
        self._control, theirs = socket.socketpair()
        self._workers: set[int] = set()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as m; m.launch()", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is for the caller alone
            )

    def fork(self) -> tuple[Connection, int]:
        """A new worker's connection and process id."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
            connection = Connection(ours.detach())
        pid = _receive(connection, START_S)
        self._workers.add(pid)
        return connection, pid

    def kill(self, pid: int) -> None:
        if pid in self._workers:  # the launcher reaps only as it ends, so no other process can have this id
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def close(self) -> None:
        """Ends every worker, in mid-call too."""
        patience_s = 10 if self._workers else 0  # with no worker, it may still be importing
        self._workers.clear()
        self._control.close()
        try:
            self._process.wait(patience_s)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


class Worker:
    """Runs functions in one process, one call at a time."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._lock = launcher, threading.Lock()
        self._connection: Connection | None = None
        self._pid = 0

    def call(self, timeout_s: float, function: str, *args: Any) -> Any:
        """Calls a function of the launcher's module, by name. Raises what it raises, or WorkerLost."""
        with self._lock:
            try:
                error, value = self._exchange(timeout_s, (function, args))
            except WorkerHung as hung:
                error = hung
            except (EOFError, OSError):
                error = WorkerLost("the worker process died" if self._pid else "the worker process did not start")
            if isinstance(error, WorkerLost):
                self._discard()
        if error:
            raise error
        return value

    def _exchange(self, timeout_s: float, request: object) -> Any:
        if self._connection is None:
            self._connection, self._pid = self._launcher.fork()
        self._connection.send(request)
        return _receive(self._connection, timeout_s)

    def _discard(self) -> None:
        if self._connection:
            self._launcher.kill(self._pid)
            self._connection.poll(30)  # wait for it to end, which frees its GPU memory
            self._connection.close()
        self._connection, self._pid = None, 0


def _receive(connection: Connection, timeout_s: float) -> Any:
    if not connection.poll(timeout_s):
        raise WorkerHung(f"no answer in {timeout_s:.3g} s")
    return connection.recv()


def launch() -> None:
    gc.disable()  # importing torch makes millions of objects, and next to no garbage
    module, control = importlib.import_module(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))
    gc.freeze()
    gc.enable()
    workers = []
    with suppress(ConnectionError):
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            if not (pid := os.fork()):
                control.close()
                _serve(module, Connection(descriptors[0]))
            os.close(descriptors[0])
            workers.append(pid)
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    for pid in workers:
        os.waitpid(pid, 0)
    os._exit(0)


def _serve(module: ModuleType, connection: Connection) -> NoReturn:
    try:
        connection.send(os.getpid())
        while True:
            function, args = connection.recv()
            try:
                connection.send((None, getattr(module, function)(*args)))
            except Exception as error:
                connection.send((_portable(error), None))
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _portable(error: Exception) -> Exception:
    """An error that the caller can unpickle without importing torch."""
    if type(error).__module__.partition(".")[0] not in ("builtins", "kgen"):
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note("In the worker:\n" + traceback.format_exc())
    return error
