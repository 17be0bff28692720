"""What kgen costs the host. Each part prints one line of JSON.

    python benchmarks/host.py [calls passed lengths construction import cold]

`calls`, `passed`, `lengths` and `cold` need a GPU, and `cold` needs transformers.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import kgen
from kgen import cache
from kgen.generator import H100, default_config
from kgen.problems import Problem, make_layer

LAYERS = {
    "Conv1d": ((64, 64, 3), (1, 64, 64)),
    "Conv1d depthwise": ((64, 64, 3, 1, 0, 1, 64), (1, 64, 64)),
    "ConvTranspose1d": ((64, 64, 4, 2), (1, 64, 64)),
    "AvgPool1d": ((2,), (1, 64, 64)),
    "MaxPool2d": ((3, 1, 1), (1, 8, 16, 16)),
}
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


def isolated(part, side):
    """In a process of its own, since kgen's kernels stay in the dispatcher once it has run."""
    return python(f"import json, host\nprint(json.dumps(host.{part.__name__}({side!r})))")


def by_side(part, sides):
    """{what: {side: microseconds}}"""
    found = {side: isolated(part, side) for side in sides}
    return {what: {side: found[side][what] for side in sides} for what in found[sides[0]]}


def build(name, side):
    """The layer and its input, for plain "torch", or under "convert" or "enable"."""
    args, shape = LAYERS[name]
    layer = getattr(torch.nn, name.split()[0])(*args).cuda()
    if side == "enable":
        kgen.enable()
    return kgen.convert(layer) if side == "convert" else layer, torch.randn(shape, device="cuda")


def calls():
    """Microseconds for a call under inference_mode, and for forward plus backward."""
    return by_side(calls_of, ("torch", "enable", "convert"))


def calls_of(side):
    found = {}
    for name in LAYERS:
        layer, x = build(name, side)
        with torch.inference_mode():
            found[name] = microseconds(partial(layer, x))
        if name in ("Conv1d", "MaxPool2d"):
            found[f"{name} training"] = round(microseconds(partial(train, layer, x.requires_grad_()), 3) / DEPTH)
    return found


def passed():
    """Microseconds for calls that kgen passes on to PyTorch or never sees, before and after `kgen.enable()`."""
    return isolated(passed_of, "enable")


def passed_of(side):
    image, row = torch.randn(1, 8, 16, 16, device="cuda"), torch.randn(1, 8, 16, device="cuda").double()
    runs = {
        "Conv2d": partial(torch.nn.Conv2d(8, 8, 3).cuda(), image),
        "Conv1d float64": partial(torch.nn.Conv1d(8, 8, 3).cuda().double(), row),
        "AvgPool1d float64": partial(torch.nn.AvgPool1d(2), row),
        "MaxPool2d float64": partial(torch.nn.MaxPool2d(2), image.double()),
        "relu": partial(torch.relu, image),
    }
    with torch.inference_mode():
        found = {name: {"torch": microseconds(run, rounds=25)} for name, run in runs.items()}
        kgen.enable()
        return {name: found[name] | {side: microseconds(run, rounds=25)} for name, run in runs.items()}


def train(layer, x):
    y = x
    for _ in range(DEPTH):
        y = layer(y)
    y.backward(y)
    x.grad = None
    layer.zero_grad()


def lengths():
    """Microseconds for a call at a length that the process has not seen."""
    return by_side(lengths_of, ("torch", "enable"))


def lengths_of(side):
    found = {}
    for name in ("Conv1d", "AvgPool1d"):
        layer, _ = build(name, side)
        inputs = iter([torch.empty(1, 64, length, device="cuda") for length in range(100, 400)])
        with torch.inference_mode():
            found[name] = microseconds(lambda: layer(next(inputs)), 10, 29)  # noqa: B023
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


def python(program, **variables):
    command, environment = [sys.executable, "-c", f"import time, torch\n{program}"], os.environ | variables
    folder = Path(__file__).parent
    return json.loads(subprocess.run(command, env=environment, cwd=folder, check=True, stdout=subprocess.PIPE).stdout)


def import_seconds():
    """What importing the modules adds to importing torch."""
    program = "start = time.perf_counter()\nfrom kgen.nn import Conv1d\nprint(time.perf_counter() - start)"
    return round(statistics.median(python(program) for _ in range(3)), 3)


def cold():
    """Seconds for a converted HiFi-GAN's first call with an empty cache, and then in a second process."""
    program = """
import kgen, models
model, x = models.build("hifigan", torch.float32, "cuda")
start = time.perf_counter()
with torch.inference_mode():
    kgen.convert(model)(x).sum().item()
print(round(time.perf_counter() - start, 2))
"""
    with tempfile.TemporaryDirectory() as folder:
        return {state: python(program, KGEN_CACHE_DIR=folder) for state in ("cold", "warm")}


PARTS = {
    "calls": calls,
    "passed": passed,
    "lengths": lengths,
    "construction": construction,
    "import": import_seconds,
    "cold": cold,
}

if __name__ == "__main__":
    if set(sys.argv[1:]) - set(PARTS):
        sys.exit(__doc__)
    for part in sys.argv[1:] or PARTS:
        try:
            print(json.dumps({part: PARTS[part]()}), flush=True)
        except Exception:
            traceback.print_exc()
