"""Times PyTorch's own op for the passes of random layers like those of models, for fit_pytorch.py. It needs an H100.

    python benchmarks/time_pytorch.py [--seconds 60] [--seed 0] [--kinds KIND ...] [--file LAYERS] [--out FILE]

With --file, the passes of that layer file go first. The times are added to those that --out has.
They are taken as the tuner takes them: in a CUDA graph, with cold L2.
"""

import argparse
import itertools
import math
import random
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from kgen.generator import Ceilings
from kgen.ops import Conv, LayerError, make_layer
from kgen.problems import Problem, Shape
from kgen.problems.files import json_list, parse_entry, problem_json, read_json, read_layers, write_text
from kgen.problems.pytorch import pytorch_call
from kgen.tuner.worker.peers import peer_precision
from kgen.tuner.worker.timing import Stopwatch, copies_to_rotate, median_us

TIMES = Path(__file__).with_name("pytorch_times.json")
MOST_FLOOR_US = 130  # longer layers take more time to measure, and say little more
MOST_CALLS = 16  # in one graph
POOL_BYTES = 2**31  # of random values, from which all inputs are cut

Times = dict[tuple[Problem, Shape], float]


def read_times(path: Path = TIMES) -> Times:
    entries = ((item.pop("us"), parse_entry(item)) for item in (read_json(path) if path.exists() else ()))
    return {(entry.problem, entry.shape): time_us for time_us, entry in entries}


def write_times(path: Path, times: Times) -> None:
    write_text(path, json_list(problem_json(*call) | {"us": round(us, 2)} for call, us in times.items()) + "\n")


def random_planar_layer(rng: random.Random) -> tuple[str, dict]:
    """Most are dense, because that is where PyTorch comes close."""
    kind = rng.choice(["dense"] * 7 + ["pointwise"] * 7 + ["depthwise"] * 4 + ["ends"] * 2 + ["grouped", "transposed"])
    wide = rng.choice([16, 24, 32, 64, 64, 96, 128, 128, 192, 256, 256, 320, 384, 512, 512, 640, 1024, 1280])
    ins, outs, groups = wide, rng.choice([wide, wide, 2 * wide, max(wide // 2, 16)]), 1
    size, stride, dilation = 3, rng.choice([1, 1, 1, 2]), 1
    if kind == "dense":
        size, stride, dilation = rng.choice([(3, stride, 1)] * 9 + [(1, 2, 1), (2, 2, 1), (5, stride, 1), (3, 1, 2)])
    elif kind == "pointwise":
        size, stride, (ins, outs) = 1, 1, rng.sample([wide, wide * rng.choice([1, 2, 4, 4, 6])], 2)
    elif kind == "depthwise":
        size, outs, groups = rng.choice([3, 3, 3, 3, 5, 5, 7, 7, 13]), wide, wide
    elif kind == "grouped":
        outs, groups = wide, wide // rng.choice([4, 8, 16])
    elif kind == "ends":
        size, stride = rng.choice([(3, 1), (3, 2), (7, 2), (4, 4), (14, 14)])
        ins, outs = rng.choice([(3, wide), (1, wide), (wide, 3)])
    else:
        size, stride = rng.choice([(2, 2), (3, 2), (4, 2)])
    args = {"in_channels": ins, "out_channels": outs, "groups": groups, "bias": rng.random() < 0.3}
    args |= {"kernel_size": size, "stride": stride, "dilation": dilation}
    args["padding"] = dilation * (size - stride + 1) // 2
    return "conv_transpose2d" if kind == "transposed" else "conv2d", args


def random_planes(rng: random.Random) -> tuple[str, dict, Shape]:
    side = rng.choice([7, 8, 14, 16, 28, 32, 56, 64, 112, 128, 256])
    return *random_planar_layer(rng), (side, side)


def random_rows(rng: random.Random) -> tuple[str, dict, Shape]:
    """The same kinds of layer in 1D, where filters are often longer."""
    op, args = random_planar_layer(rng)
    if args["kernel_size"] == 3:
        args["kernel_size"] = size = rng.choice([3, 3, 7, 11])
        args["padding"] = args["dilation"] * (size - args["stride"] + 1) // 2
    return op.replace("2d", "1d"), args, (rng.choice([2, 4, 7, 16, 33, 64, 200, 499, 1024, 3000, 16000]),)


def random_vectors(rng: random.Random) -> tuple[str, dict, Shape]:
    """Pointwise layers on one position, as in squeeze-and-excitation."""
    wide, rank = rng.choice([96, 240, 256, 512, 672, 1024, 1152, 2048, 3072]), rng.choice([1, 2])
    ins, outs = rng.sample([wide, max(wide // rng.choice([1, 4, 8, 16, 24]), 4)], 2)
    args = {"in_channels": ins, "out_channels": outs, "kernel_size": 1, "bias": rng.random() < 0.8}
    return f"conv{rank}d", args, (1,) * rank


KINDS = {"planes": random_planes, "rows": random_rows, "vectors": random_vectors}


def random_calls(rng: random.Random, kinds: list[str]) -> Iterator[tuple[Problem, Shape]]:
    while True:
        op, args, sizes = KINDS[rng.choice(kinds)](rng)
        dtype = rng.choice(["float16", "bfloat16", "float32"])
        layout = rng.choice(["contiguous", "channels_last", "channels_last" if len(sizes) == 2 else "contiguous"])
        problem = Problem(make_layer(op, args), dtype, layout, tf32=rng.random() < 0.9)
        shape = (rng.choice([1, 2, 8, 32, 64, 128, 128]), args["in_channels"], *sizes)
        try:
            if Ceilings().floor_us(problem, shape) < MOST_FLOOR_US:
                yield from problem.training_passes(shape)
        except LayerError:  # the filter is wider than the input
            continue


def measure(problem: Problem, shape: Shape, pool: torch.Tensor, stopwatch: Stopwatch) -> float:
    inputs = [each for each in problem.operands(shape) if each and not each.written]
    runs, start, size = [], 0, problem.nbytes(shape)
    for _ in range(min(copies_to_rotate(size, size, pool.device), MOST_CALLS)):
        tensors = {}
        for each in inputs:
            tensors[each.name] = pool.as_strided(each.shape, each.strides, start)
            start += math.ceil(math.prod(each.shape) / 256) * 256
        runs.append(pytorch_call(problem, shape, tensors))
    with peer_precision(problem):
        return median_us(stopwatch.record(runs, Ceilings().floor_us(problem, shape), MOST_CALLS), budget_us=1000)


def main(seconds: float, seed: int, kinds: list[str], file: Path | None, out: Path) -> None:
    deadline, times, stopwatch = time.monotonic() + seconds, read_times(out), Stopwatch()
    dtypes = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16")}
    pools = {name: torch.randn(POOL_BYTES // each.itemsize, dtype=each, device="cuda") for name, each in dtypes.items()}
    entries = (each for entry in (read_layers(file) if file else ()) for each in entry.training_passes())
    listed = ((entry.problem, entry.shape) for entry in entries if isinstance(entry.problem.layer, Conv))
    calls = itertools.chain(listed, random_calls(random.Random(seed), kinds))
    try:
        for problem, shape in itertools.takewhile(lambda _: time.monotonic() < deadline, calls):
            times[problem, shape] = measure(problem, shape, pools[problem.dtype], stopwatch)
    finally:
        write_times(out, times)
        print(f"{out} has {len(times)} times")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--file", type=Path)
    parser.add_argument("--out", type=Path, default=TIMES)
    main(**vars(parser.parse_args()))
