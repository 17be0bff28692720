"""The processes that models.py runs its jobs in, and the order in which they compile and are timed."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from multiprocessing.connection import wait

import torch
from model_job import Job

ROUNDS = 5  # in each of which every way is timed once
TURN_SECONDS = 60  # that one request may take while the other processes are stopped
SETTLE_SECONDS = 0.2  # for the GPU to finish what the stopped processes had queued


def serve(connection, name, environment, tiny):
    """A worker's process. It gets the name of one of a job's methods, a way and arguments, and answers with facts."""
    os.setpgid(0, 0)  # so that signals reach the compilers that it starts
    os.environ.update(environment)
    faulthandler.enable()
    torch.set_num_threads(1)
    job = None
    while True:
        method, way, *arguments = connection.recv()
        try:
            job = job or Job(name, "cuda" if torch.cuda.is_available() else "cpu", tiny)
            connection.send(getattr(job, method)(way, *arguments))
        except Exception:
            connection.send({"failed": traceback.format_exc()[-2500:]})


class Worker:
    """One model in one process, for some of its ways. `report` gets the model, the way and new facts."""

    def __init__(self, name, ways, environment, report):
        self.name, self.ways, self._report = name, list(ways), report  # a way that fails is removed
        self.unprepared, self._environment, self.process = deque(ways), environment, None

    def start(self, tiny):
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, self.name, self._environment, tiny))
        self.process.start()
        os.setpgid(self.process.pid, self.process.pid)  # it may not have done so yet
        theirs.close()
        self._send("prepare", self.unprepared[0])

    def prepare_next(self):
        """When it has answered."""
        self._receive(self.unprepared.popleft())
        if self.unprepared:
            self._send("prepare", self.unprepared[0])

    def ask(self, method, way, *arguments, seconds=TURN_SECONDS):
        self._send(method, way, *arguments)
        if self.connection.poll(seconds):
            self._receive(way)
        else:
            self.give_up(f"it was in {method} after {seconds} s")

    def give_up(self, reason):
        self.end()
        for way in self.ways:
            self._report(self.name, way, {"failed": reason})
        self.ways.clear()
        self.unprepared.clear()

    def end(self):
        """It waits, since freeing the GPU's memory would disturb the next times."""
        self.signal(signal.SIGKILL)
        if self.process:
            self.process.join()

    def signal(self, number):
        if self.process and self.process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def _send(self, *request):
        with contextlib.suppress(OSError):  # `_receive` reports that it has ended
            self.connection.send(request)

    def _receive(self, way):
        try:
            facts = self.connection.recv()
        except (EOFError, OSError):
            return self.give_up("its process ended")
        if "failed" in facts:
            self.ways.remove(way)
        self._report(self.name, way, facts)


def measure(models, options):
    """`models` lists each model's workers. They compile in that order, and a model is timed as soon as it is ready."""
    workers = [worker for model in models for worker in model]
    waiting, unmeasured, deadline = deque(workers), list(models), time.monotonic() + options.timeout
    try:
        while unmeasured:
            busy = [worker for worker in workers if worker.process and worker.unprepared]
            if time.monotonic() > deadline:
                for worker in (worker for worker in workers if worker.unprepared):
                    worker.give_up(f"it was not ready after {options.timeout} s")
            elif waiting and len(busy) < options.jobs:
                waiting.popleft().start(options.tiny)
            else:
                answered = wait([worker.connection for worker in busy], deadline - time.monotonic())
                for worker in (worker for worker in busy if worker.connection in answered):
                    worker.prepare_next()
            for model in [model for model in unmeasured if not any(worker.unprepared for worker in model)]:
                unmeasured.remove(model)
                with _stopped([worker for other in unmeasured for worker in other]):
                    _time(model, options)
                for worker in model:
                    worker.end()
    finally:
        for worker in workers:
            worker.signal(signal.SIGKILL)


@contextlib.contextmanager
def _stopped(workers):
    for worker in workers:
        worker.signal(signal.SIGSTOP)
    time.sleep(SETTLE_SECONDS)
    yield
    for worker in workers:
        worker.signal(signal.SIGCONT)


def _time(model, options):
    def each_way(method, *arguments, seconds=TURN_SECONDS):
        for worker in model:
            for way in list(worker.ways):
                if way in worker.ways:
                    worker.ask(method, way, *arguments, seconds=seconds)

    def time_all(prefix):
        for _ in range(ROUNDS):
            each_way("time_a_round")
        each_way("times", prefix)

    time_all("")
    if options.tune:
        each_way("tune", options.tune, seconds=options.tune + TURN_SECONDS)
        time_all("tuned_")
    if options.profile:  # last, since the profiler slows every later launch
        each_way("profile", options.profile)
