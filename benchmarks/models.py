"""Times whole models in PyTorch and with each way to use kgen.

    python benchmarks/models.py audio train --ways eager compile kgen --json results.json
    python benchmarks/models.py specialists --ways kgen --tune 10 --profile 3
    python benchmarks/models.py audio train --dump layers.json     # their layers, for `kgen tune --file`; needs no GPU

A model is named by its group in whole_models.py, by its name, or by the first word of that. The ways are eager,
compile (torch.compile), enable (kgen.enable), convert (kgen.convert), kgen (torch.compile with kgen's backend),
both (that and enable) and package (kgen.aoti_compile_and_package, for inference).

Each model and way has its own process, with empty caches and no shipped winners. All compile at once, and are then
timed one at a time. So `first_call_s`, which includes compiling, is fair only with more cores than processes.
Each figure is printed and saved as soon as it is known. `error` and `eager_error` are relative to the same weights in
float32.
"""

import argparse
import contextlib
import faulthandler
import json
import math
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

from whole_models import CASES, GROUPS, KGEN_WAYS, PYTORCH_WAYS

TURN_SECONDS = 60  # that timing or profiling one job may take
EXIT_SECONDS = 3


def serve(connection, name, way, options, folder, compile_threads):
    """A job's process: it calls the methods that it is sent."""
    faulthandler.enable()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder, "inductor")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(compile_threads)
    if not options.keep_cache:
        os.environ.update(KGEN_CACHE_DIR=os.path.join(folder, "kgen"), KGEN_SHIPPED="0")
        if options.binaries:
            shutil.copytree(options.binaries, os.environ["KGEN_CACHE_DIR"])
    job = None
    while request := connection.recv():
        try:
            import torch
            from model_job import Job

            torch.set_num_threads(1)
            job = job or Job(name, way, "cuda" if torch.cuda.is_available() else "cpu", options.tiny)
            connection.send(getattr(job, request[0])(*request[1:]))
        except Exception:
            connection.send({"failed": traceback.format_exc()[-2500:]})


class Worker:
    def __init__(self, name, way, *settings):
        context = multiprocessing.get_context("spawn")
        self.row = {"model": name, "way": way}
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, name, way, *settings))
        self.process.start()
        theirs.close()

    def send(self, requests):
        with contextlib.suppress(OSError):  # `receive` reports that it has ended
            for request in requests:
                self.connection.send(request)

    def receive(self, method):
        """The new facts."""
        try:
            facts = self.connection.recv()
        except (EOFError, OSError):
            return self.fail(f"its process ended during {method}")
        self.row |= facts
        return self.fail(facts["failed"]) if "failed" in facts else facts

    def fail(self, reason):
        self.row["failed"] = reason
        self.process.kill()
        return {"failed": reason}


def ask(workers, seconds, *requests):
    """Each of these jobs calls these methods in turn, and none waits for another. Yields each worker as it answers.

    One that fails or runs out of time is dropped, and the others go on.
    """
    pending = {worker: list(requests) for worker in workers if "failed" not in worker.row}
    for worker in pending:
        worker.send(requests)
    deadline = time.monotonic() + seconds
    while waiting := {each.connection: each for each in pending if pending[each] and "failed" not in each.row}:
        ready = wait(list(waiting), max(deadline - time.monotonic(), 0))
        for worker in map(waiting.get, ready or waiting):
            method = pending[worker].pop(0)[0]
            yield worker, worker.receive(method) if ready else worker.fail(f"it was in {method} after {seconds} s")


def stop(workers):
    for worker in workers:
        with contextlib.suppress(OSError):
            worker.connection.send(None)
    deadline = time.monotonic() + EXIT_SECONDS
    for worker in workers:
        worker.process.join(max(deadline - time.monotonic(), 0))
        worker.process.kill()


def measure(workers, options):
    start = time.monotonic()

    def together(chosen, seconds, *requests):
        for worker, facts in ask(chosen, seconds, *requests):
            show(worker.row, facts, time.monotonic() - start)
            if options.json:
                options.json.write_text("[\n" + ",\n".join(json.dumps(each.row) for each in workers) + "\n]\n")

    def in_turn(chosen, seconds, request):
        for worker in chosen:
            together([worker], seconds, request)

    together(workers, options.timeout, ("build",), ("compile",))
    ours = [worker for worker in workers if worker.row["way"] in KGEN_WAYS]
    others = [worker for worker in workers if worker not in ours]
    in_turn(ours + others, TURN_SECONDS, ("time",))
    if options.tune:
        in_turn(ours, options.tune + TURN_SECONDS, ("tune", options.tune))
    if options.profile:  # last, since the profiler slows every later launch
        profiled = ours + [worker for worker in others if worker.row["way"] == "compile" or not ours]
        together(profiled, TURN_SECONDS, ("start_profiler",))
        in_turn(profiled, TURN_SECONDS, ("profile", options.profile))


def show(row, facts, seconds):
    if figures := [f"{key}={value}" for key, value in facts.items() if key != "top"]:
        print(f"{seconds:4.0f} s  {row['model']:36}{row['way']:8}", *figures, flush=True)
    for us, launches, name in facts.get("top", ()):
        print(f"{us:12} µs {launches:4} x {name}", flush=True)


def summarize(rows, baseline):
    """Each way's speed-up over the faster of eager and torch.compile, from this run or else from an earlier one."""
    times = {(row["model"], row["way"]): row["ms"] for row in (*baseline, *rows) if "ms" in row}
    waits = {(row["model"], row["way"]): row["first_call_s"] for row in rows if "first_call_s" in row}
    for name, way in waits:
        if way == "kgen" and (name, "compile") in waits:
            print(f"{name:36}{way:8} compiles in {waits[name, way]} s, and Inductor in {waits[name, 'compile']} s")
    for way in KGEN_WAYS:
        gains = {}
        for name in (row["model"] for row in rows if row["way"] == way and "ms" in row):
            if peers := [times[name, peer] for peer in PYTORCH_WAYS if (name, peer) in times]:
                gains[name] = min(peers) / times[name, way]
                print(f"{name:36}{way:8} {gains[name]:.2f} times PyTorch's best")
        for group, cases in GROUPS.items():
            if len(cases) > 1 and cases.keys() <= gains.keys():
                print(f"{group:36}{way:8} {math.prod(gains[n] for n in cases) ** (1 / len(cases)):.2f} geometric mean")


def dump(names, options):
    from model_job import Job

    from kgen.nn.inspection import layer_calls
    from kgen.problems.files import write_layers

    jobs = (Job(name, "eager", "meta", options.tiny) for name in names)
    entries = [entry for job in jobs for entry in layer_calls(job.model, *job.inputs, backward=job.trains)]
    write_layers(options.dump, entries)
    print(f"{len(entries)} entries in {options.dump}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["audio"], help=f"groups: {', '.join(GROUPS)}; audio by default")
    parser.add_argument("--ways", nargs="+", choices=PYTORCH_WAYS + KGEN_WAYS, default=[*PYTORCH_WAYS, "kgen"])
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="then tune each model, and time it again")
    parser.add_argument("--profile", type=int, metavar="COUNT", help="print this many of each model's top kernels")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results")
    parser.add_argument("--baseline", type=Path, metavar="FILE", help="earlier results: PyTorch's are not timed again")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="for building and compiling")
    parser.add_argument("--keep-cache", action="store_true", help="use your kgen cache and the shipped winners")
    parser.add_argument("--binaries", metavar="FOLDER", help="a cache with no winners, to start each job from")
    parser.add_argument("--dump", metavar="FILE", help="write the models' layers, and time nothing")
    parser.add_argument("--tiny", action="store_true", help="small inputs, to try this script on a CPU")
    options = parser.parse_args()
    names = []
    for word in options.models:
        found = GROUPS.get(word) or [name for name in CASES if word in (name, name.split()[0])]
        names += found or parser.error(f"no such model: {word}. There are: {', '.join(CASES)}")
    if options.dump:
        return dump(names, options)
    baseline = json.loads(options.baseline.read_text()) if options.baseline else []
    known = {(row["model"], row["way"]) for row in baseline if "ms" in row and row["way"] in PYTORCH_WAYS}
    jobs = [(name, way) for name in dict.fromkeys(names) for way in options.ways if (name, way) not in known]
    threads = max(len(os.sched_getaffinity(0)) // len(jobs), 1)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        workers = [Worker(*job, options, f"{folder}/{index}", threads) for index, job in enumerate(jobs)]
        try:
            measure(workers, options)
        finally:
            stop(workers)
    summarize([worker.row for worker in workers], baseline)
    sys.exit(any("failed" in worker.row for worker in workers))


if __name__ == "__main__":
    main()
