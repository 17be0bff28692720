"""What kgen costs the host. Each part prints a line of JSON, or one for each side that it compares.

    python benchmarks/host.py [calls passed beaten lengths construction import cold]

All but `construction` and `import` need a GPU, and `cold` needs transformers.
"""

import json
import os
import pty
import random
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from whole_models import CASES

import kgen
from kgen import cache
from kgen.generator import H100, PYTORCH, default_config
from kgen.nn.inspection import layer_calls
from kgen.problems import Problem, make_layer
from kgen.runtime import binary_key, visible_targets
from kgen.selection import background, binaries

DEVICE = "cuda"
LAYERS = {
    "Conv1d": ((64, 64, 3), (1, 64, 64)),
    "Conv1d depthwise": ((64, 64, 3, 1, 0, 1, 64), (1, 64, 64)),
    "ConvTranspose1d": ((64, 64, 4, 2), (1, 64, 64)),
    "Conv2d": ((64, 64, 3, 1, 1), (1, 64, 8, 8)),
    "Conv2d depthwise": ((64, 64, 3, 1, 1, 1, 64), (1, 64, 8, 8)),
    "AvgPool1d": ((2,), (1, 64, 64)),
    "MaxPool2d": ((3, 1, 1), (1, 8, 16, 16)),
}
SETTLE_S = 5  # after a model's first call, by when no size should wait for a compile
DEPTH = 20  # of a training step, so that waking autograd's thread does not dominate


def microseconds(run, calls=200, rounds=9):
    """The median time to queue one call. A round is too short to fill the GPU's queue."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return round(statistics.median(times), 1)


def build(name, side):
    """The layer and its input."""
    args, shape = LAYERS[name]
    layer = getattr(torch.nn, name.split()[0])(*args).to(DEVICE)
    return kgen.convert(layer) if side == "convert" else layer, torch.randn(shape, device=DEVICE)


def warm_up(runs):
    """Kernels for other sizes would compile while they are timed."""
    for run in runs:
        run()
    background.finish()


def passed(side):
    """Microseconds for calls that kgen passes on to PyTorch or never sees."""
    image, row = torch.randn(1, 8, 16, 16, device=DEVICE), torch.randn(1, 8, 16, device=DEVICE).double()
    runs = {
        "Conv3d": partial(torch.nn.Conv3d(8, 8, 1).to(DEVICE), image[:, :, None]),
        "Conv1d float64": partial(torch.nn.Conv1d(8, 8, 3).to(DEVICE).double(), row),
        "AvgPool1d float64": partial(torch.nn.AvgPool1d(2), row),
        "MaxPool2d float64": partial(torch.nn.MaxPool2d(2), image.double()),
        "relu": partial(torch.relu, image),
    }
    with torch.inference_mode():
        return {name: microseconds(run, rounds=25) for name, run in runs.items()}


def beaten(side):
    """Microseconds for calls that kgen has kernels for, and passes on because PyTorch's op has won their tuning."""
    layers = {name: build(name, side) for name in LAYERS}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, KGEN_CACHE_DIR=folder):
        if side == "enable":
            gpu = visible_targets()[0].name
            entries = [entry for layer, x in layers.values() for entry in layer_calls(layer, x)]
            cache.merge(cache.Winner(each.problem, gpu, each.shape, PYTORCH, 1.0, 1.0) for each in entries)
        with torch.inference_mode():
            return {name: microseconds(partial(*call), rounds=25) for name, call in layers.items()}


def calls(side):
    """Microseconds for a call under inference_mode, and for forward plus backward."""
    runs = {name: partial(*build(name, side)) for name in LAYERS}
    steps = {f"{name} training": partial(train, *build(name, side)) for name in ("Conv1d", "Conv2d", "MaxPool2d")}
    warm_up([*map(torch.inference_mode(), runs.values()), *steps.values()])
    with torch.inference_mode():
        found = {name: microseconds(run) for name, run in runs.items()}
    return found | {name: round(microseconds(step, 3) / DEPTH) for name, step in steps.items()}


def train(layer, x):
    y = x.requires_grad_()
    for _ in range(DEPTH):
        y = layer(y)
    y.backward(y)
    x.grad = None
    layer.zero_grad()


def lengths(side):
    """Microseconds for a call at a length that the process has not seen, and for one that it keeps repeating.

    The mean also counts the calls that are the first in their bucket of sizes, and so run the cost model.
    """
    found = {}
    for name in ("Conv1d", "AvgPool1d"):
        layer, x = build(name, side)
        inputs = [x.new_empty(1, 64, length) for length in range(1000, 1301)]
        with torch.inference_mode():
            warm_up([partial(layer, inputs.pop())])
            new = [microseconds(partial(layer, each), 1, 1) for each in inputs]
            seen = [microseconds(partial(layer, inputs[0]), 1, 1) for _ in inputs]
        figures = {"new": statistics.median(new), "new, mean": statistics.mean(new), "seen": statistics.median(seen)}
        found |= {f"{name} {what}": round(figure, 1) for what, figure in figures.items()}
    return found


def construction():
    """Microseconds to build a layer that has 10 winners, with 100,000 in the cache."""
    problems = [
        Problem(make_layer("conv1d", {"in_channels": 4, "out_channels": 1 + n % 100, "kernel_size": 1 + n // 100}))
        for n in range(10_000)
    ]
    config = default_config(problems[0], H100, (1, 4, 1000))
    winners = [cache.Winner(each, H100.name, (1, 4, 1000 << n), config, 1.0) for each in problems for n in range(10)]
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, KGEN_CACHE_DIR=folder):
        cache.merge(winners)
        found = {}
        for side, kind in (("torch", torch.nn.Conv1d), ("kgen", kgen.nn.Conv1d)):
            start = time.perf_counter()
            for n in range(500):
                kind(4, 1 + n % 100, 1 + n // 100)
            found[side] = round((time.perf_counter() - start) * 1e6 / 500)
    return found


def start_python(program, stderr=None, **variables):
    command, environment = [sys.executable, "-c", f"import time, torch\n{program}"], os.environ | variables
    return subprocess.Popen(command, env=environment, cwd=Path(__file__).parent, stdout=subprocess.PIPE, stderr=stderr)


def python(program, **variables):
    with start_python(program, **variables) as process:
        return json.load(process.stdout)


def import_seconds():
    """What importing the modules adds to importing torch."""
    program = "start = time.perf_counter()\nfrom kgen.nn import Conv1d\nprint(time.perf_counter() - start)"
    return round(statistics.median(python(program) for _ in range(3)), 3)


def cold():
    """HiFi-GAN at batch 1 under `kgen.enable()`, in a new process with an empty cache, and then in a second one."""
    program = "import host\nhost.first_calls()"
    terminal, its_end = pty.openpty()
    with tempfile.TemporaryDirectory() as folder:
        with start_python(program, its_end, KGEN_CACHE_DIR=folder) as process:
            os.close(its_end)
            shown_at = progress_shown_at(terminal)
            found = json.load(process.stdout)
        found["progress after s"] = shown_at and round(shown_at - found["started"], 2)
        del found["started"]
        warm = python("import host\nhost.first_calls(later=False)", KGEN_CACHE_DIR=folder)
    return found | {"first call s, warm cache": warm["first call s"]}


def progress_shown_at(terminal):
    """When kgen's line first appeared, or None. It copies the terminal's text to stderr until the program ends."""
    shown_at = None
    with suppress(OSError), open(terminal, "rb", buffering=0) as output:  # a terminal ends with an error
        while text := output.read(4096):
            if b"\rkgen: " in text:
                shown_at = shown_at or time.time()
            sys.stderr.buffer.write(text)
    return shown_at


def first_calls(later=True):
    """Prints the time of the first call and, from SETTLE_S after it, of calls at new lengths and batches."""
    case = CASES["hifigan_lengths float16"]
    model, shape = case.build().to(DEVICE, torch.float16), case.shape

    def milliseconds(batch, length):
        x = torch.randn(batch, length, shape[2], dtype=torch.float16, device=DEVICE)
        with torch.no_grad():
            torch.cuda.synchronize()
            start = time.perf_counter()
            model(x)
            torch.cuda.synchronize()
        return round((time.perf_counter() - start) * 1000, 2)

    kgen.enable()
    found = {"started": time.time(), "first call s": round(milliseconds(*shape[:2]) / 1000, 2)}
    if later:
        time.sleep(SETTLE_S)
        with mock.patch.object(binaries, "cubin", partial(count_waits, binaries.cubin, waits := [])):
            batches = [milliseconds(batch, length) for batch, length in ((16, 700), (4, 33), (1, 8))]
            new = [milliseconds(1, length) for length in random.Random(0).sample(case.lengths, 100)]
        found |= {"waits for a compile": sum(waits), "other batches ms": batches, "new length, worst ms": max(new)}
        found |= {"new length, mean ms": round(statistics.mean(new), 2), "new length ms": statistics.median(new)}
        found["same length ms"] = statistics.median(milliseconds(*shape[:2]) for _ in range(15))
    print(json.dumps(found))


def count_waits(cubin, waits, source, target, *rest):
    waits.append(cache.binary(binary_key(source, target)) is None)
    return cubin(source, target, *rest)


# kgen's kernels stay in the dispatcher once it has run, so PyTorch's side of every part goes first.
SIDES = {"torch": (calls, lengths, passed, beaten), "enable": (passed, beaten, calls, lengths), "convert": (calls,)}
OTHERS = {"construction": construction, "import": import_seconds, "cold": cold}
PARTS = ["calls", "passed", "beaten", "lengths", *OTHERS]


def report(label, measure):
    try:
        print(json.dumps({label: measure()}), flush=True)
    except Exception:
        traceback.print_exc()


def main(wanted):
    for side, parts in SIDES.items():
        if side == "enable":
            kgen.enable()
        for part in parts:
            if part.__name__ in wanted:
                report(f"{part.__name__}, {side}", partial(part, side))
        kgen.disable()
    for name, measure in OTHERS.items():
        if name in wanted:
            report(name, measure)


if __name__ == "__main__":
    if set(sys.argv[1:]) - set(PARTS):
        sys.exit(__doc__)
    main(sys.argv[1:] or PARTS)
