"""Times whole models in PyTorch and with each way to use kgen.

    python benchmarks/models.py audio train --ways eager compile kgen --json results.json
    python benchmarks/models.py specialists --ways kgen --tune 10 --profile 3
    python benchmarks/models.py audio train --dump layers.json     # their layers, for `kgen tune --file`; needs no GPU

A model is named by its group in whole_models.py, by its name, or by the first word of that. The ways are eager,
compile (torch.compile), enable (kgen.enable), convert (kgen.convert), kgen (torch.compile with kgen's backend),
both (that and enable) and package (kgen.aoti_compile_and_package, for inference). `resnet50:eager,enable` gives one
model or group its own ways.

Models compile in the order given, several at once. When one is ready, the others' processes are stopped, and its ways
are timed in turns. Each figure is printed and saved as soon as it is known. `error` is relative to the same weights in
float32.

The run starts with empty caches and no shipped winners, but its models share Inductor's cache and the cores. So
`first_call_s`, which includes compiling, is a fair figure only in a run of one model.
"""

import argparse
import json
import math
import os
import signal
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

from whole_models import CASES, GROUPS, KGEN_WAYS, PYTORCH_WAYS

# Eager mode goes first, since cuDNN's search for its plans is then no part of another way's first call. What Dynamo
# decides about a function holds for every backend, so each further compiled way has a process of its own.
PROCESSES = (("eager", "compile", "enable", "convert"), ("kgen",), ("both",), ("package",))
LIBRARIES = ("torch._inductor.compile_fx", "transformers.modeling_utils")


def run(ways_of, options, folder):
    """Gives a row of facts for each model and way."""
    start = time.monotonic()
    rows = {(name, way): {"model": name, "way": way} for name, ways in ways_of.items() for way in ways}

    def report(name, way, facts):
        rows[name, way] |= facts
        show(rows[name, way], facts, time.monotonic() - start)
        if facts and options.json:
            options.json.write_text("[\n" + ",\n".join(map(json.dumps, rows.values())) + "\n]\n")

    def environment(name):
        """A shared cache would let one model's tuning serve another, and a stopped process could hold its lock."""
        return {} if options.keep_cache else {"KGEN_CACHE_DIR": f"{folder}/kgen/{name}", "KGEN_SHIPPED": "0"}

    groups = {
        name: [chosen for shared in PROCESSES if (chosen := [way for way in shared if way in ways])]
        for name, ways in ways_of.items()
    }
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/inductor"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(options.jobs // sum(map(len, groups.values())), 1))
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # a fork cannot use CUDA if an import here has started it
    from model_workers import Worker, measure

    for library in LIBRARIES:  # once, before the workers are forked
        import_module(library)
    workers = [[Worker(name, ways, environment(name), report) for ways in each] for name, each in groups.items()]
    measure(workers, options)
    return list(rows.values())


def show(row, facts, seconds):
    if figures := [f"{key}={value}" for key, value in facts.items() if key != "top"]:
        print(f"{seconds:4.0f} s  {row['model']:36}{row['way']:8}", *figures, flush=True)
    for us, launches, name in facts.get("top", ()):
        print(f"{us:12} µs {launches:4} x {name}", flush=True)


def summarize(rows, baseline):
    """Each way's speed-up over the faster of eager and torch.compile, from this run or else from an earlier one."""
    times = {(row["model"], row["way"]): row["ms"] for row in (*baseline, *rows) if "ms" in row}
    waits = {row["way"]: row["first_call_s"] for row in rows if "first_call_s" in row}
    if len({row["model"] for row in rows}) == 1 and waits.keys() >= {"kgen", "compile"}:
        print(f"From empty caches, kgen compiles it in {waits['kgen']} s, and Inductor in {waits['compile']} s")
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

    jobs = (Job(name, "meta", options.tiny) for name in names)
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
    parser.add_argument("--timeout", type=float, default=900, metavar="SECONDS", help="then it times what is ready")
    parser.add_argument("--keep-cache", action="store_true", help="use your kgen cache and the shipped winners")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes that compile at once")
    parser.add_argument("--dump", metavar="FILE", help="write the models' layers, and time nothing")
    parser.add_argument("--tiny", action="store_true", help="small inputs, to try this script on a CPU")
    options = parser.parse_args()
    ways_of = {}
    for word, _, listed in (each.partition(":") for each in options.models):
        names = GROUPS.get(word) or [name for name in CASES if word in (name, name.split()[0])]
        ways = listed.split(",") if listed else options.ways
        if not names:
            parser.error(f"no such model: {word}. There are: {', '.join(CASES)}")
        if unknown := set(ways) - {*PYTORCH_WAYS, *KGEN_WAYS}:
            parser.error(f"no such way: {', '.join(unknown)}")
        ways_of |= {name: ways for name in names if name not in ways_of}
    if options.dump:
        return dump(ways_of, options)
    baseline = json.loads(options.baseline.read_text()) if options.baseline else []
    known = {(row["model"], row["way"]) for row in baseline if "ms" in row and row["way"] in PYTORCH_WAYS}
    ways_of = {name: left for name, ways in ways_of.items() if (left := [w for w in ways if (name, w) not in known])}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that it ends its workers
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        rows = run(ways_of, options, folder)
    summarize(rows, baseline)
    sys.exit(any("failed" in row for row in rows))


if __name__ == "__main__":
    main()
