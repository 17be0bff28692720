"""The figures of docs/own-kernels.md.

    python benchmarks/own_kernels.py speed   # on a GPU: the softmax example beside torch.compile
    python benchmarks/own_kernels.py host    # on a GPU: the host's time for a call
    python benchmarks/own_kernels.py record  # on a GPU: times every config of the matrix product example
    python benchmarks/own_kernels.py race    # on a GPU: the wall time of kgen's search and of Kernel Tuner's
    python benchmarks/own_kernels.py replay  # with no GPU: compares the searches on what those two recorded

`race` and `replay` need Kernel Tuner: pip install kernel_tuner. Each GPU run starts with an empty cache.
"""

import argparse
import contextlib
import io
import json
import os
import random
import runpy
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from search import CLOSE, record_tables, searched

import kgen
from kgen import cache
from kgen.generator import PYTORCH
from kgen.generator.template import GUESSES
from kgen.tuner.bench import bench
from kgen.tuner.session import tune

HERE = Path(__file__).parent
SOFTMAX_INPUTS = (((16384, 512), torch.float32), ((8192, 4096), torch.bfloat16), ((2048, 32000), torch.float16))
MATRIX = 1024
# Kernel Tuner's strategies that keep to the legal configs.
STRATEGIES = ("genetic_algorithm", "bayes_opt", "dual_annealing", "simulated_annealing", "pso", "greedy_ils", "mls")
GENETIC_S = 12  # Kernel Tuner's time in the race
MOST_TRIALS = 200  # of a replay. A search that has not come close by then counts as this many.


def example(name: str) -> kgen.Kernel:
    return runpy.run_path(str(HERE.parent / f"examples/{name}.py"))[name]


def speed(budget: float) -> dict[str, Any]:
    softmax = example("softmax")
    entries = [softmax.entry(torch.empty(shape, dtype=dtype, device="meta")) for shape, dtype in SOFTMAX_INPUTS]
    tune(entries, budget)
    rows = [
        {"input": row.entry.shape, "dtype": row.entry.problem.dtype, "ran": [kernel.config for kernel in row.kernels]}
        | {name: getattr(row, name) for name in ("kgen_us", "eager_us", "compile_us", "floor_us", "error")}
        for row in bench(entries, compile=True)
    ]
    return {"gpu": torch.cuda.get_device_name(), "softmax": rows}


def host() -> dict[str, Any]:
    scale, x, batches = example("scale"), torch.randn(1000, device="cuda"), []
    for _ in range(21):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            scale(x, factor=3.0)
        batches.append((time.perf_counter() - start) / 200 * 1e6)
    return {"gpu": torch.cuda.get_device_name(), "host_us": statistics.median(batches)}


def matmul_entry() -> Any:
    return example("matmul").entry(*[torch.empty(MATRIX, MATRIX, device="meta")] * 2)


def race(budget: float) -> dict[str, Any]:
    """For each tuner, the seconds from its start at which each config had been timed."""
    entry, start, reached = matmul_entry(), time.monotonic(), {}
    tune([entry], budget, on_progress=lambda progress: reached.setdefault(progress.trials, time.monotonic() - start))
    trials = [trial for trial in cache.all_trials() if trial.config != PYTORCH]
    ours = [
        [
            min(seconds for count, seconds in reached.items() if count > number),
            [value for _, value in trial.config.knobs],
        ]
        for number, trial in enumerate(trials[: max(reached)])
    ]
    return {"kgen": ours, "kernel_tuner": genetic_search(entry.problem.layer, GENETIC_S)}


def genetic_search(layer: Any, seconds: float) -> list[Any]:
    import kernel_tuner

    definition, timed, start = layer.definition, [], time.monotonic()
    space = dict(sorted(definition.knobs.space.items()))

    def source(knobs: dict[str, int]) -> str:
        timed.append([time.monotonic() - start, [knobs[name] for name in space]])  # before its own time, in its favour
        return "using T = float;\n" + definition.template.render(knobs, "f")

    matrices = list(np.random.default_rng(0).standard_normal((3, MATRIX, MATRIX), np.float32))
    kernel_tuner.tune_kernel(
        "kernel",
        source,
        (MATRIX, MATRIX),
        [*matrices, *[np.int64(MATRIX)] * 3],
        {name: list(values) for name, values in space.items()},
        block_size_names=["threads_x", "threads_y"],
        grid_div_x=["threads_x", "columns"],
        grid_div_y=["threads_y", "rows"],
        restrictions=as_restriction(lambda knobs: definition.is_legal(layer, knobs), list(space)),
        lang="cupy",
        compiler_options=["--std=c++17"],
        strategy="genetic_algorithm",
        strategy_options={"time_limit": seconds},
        quiet=True,
    )
    return timed


def as_restriction(is_legal: Any, names: list[str]) -> Any:
    """Kernel Tuner passes the knobs as a dict in some places, and by position in others."""

    def restriction(*values: Any) -> bool:
        return is_legal(values[0] if isinstance(values[0], dict) else dict(zip(names, values, strict=True)))

    return restriction


def kernel_tuners_order(table: dict[str, Any], strategy: str, seed: int) -> list[float]:
    """The table's times in the order that this strategy meets them, from Kernel Tuner's simulation mode."""
    import kernel_tuner

    space = dict(sorted(table["spaces"]["template"].items()))
    times = {",".join(map(str, knobs)): (knobs, time_us) for _, knobs, *_, time_us in table["rows"]}
    stored = {key: dict(zip(space, knobs, strict=True)) | {"time": time_us} for key, (knobs, time_us) in times.items()}
    header = {"device_name": table["gpu"], "kernel_name": "kernel", "tune_params_keys": list(space)}
    random.seed(seed)
    np.random.seed(seed)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        file = Path(folder, "table.json")
        file.write_text(json.dumps(header | {"tune_params": space, "objective": "time", "cache": stored}))
        results, _ = kernel_tuner.tune_kernel(
            "kernel",
            "__global__ void kernel() {}",
            1,
            [],
            space,
            block_size_names=["threads_x", "threads_y"],
            restrictions=as_restriction(
                lambda knobs: ",".join(str(knobs[name]) for name in space) in times, list(space)
            ),
            lang="cupy",
            cache=str(file),
            simulation_mode=True,
            strategy=strategy,
            strategy_options={"max_fevals": MOST_TRIALS},
            quiet=True,
        )
    keys = dict.fromkeys(",".join(str(result[name]) for name in space) for result in results)
    return [times[key][1] for key in keys if key in times]


def replay(table: dict[str, Any], raced: dict[str, Any], seeds: int) -> None:
    times = {tuple(knobs): time_us for _, knobs, *_, time_us in table["rows"]}
    goal_us = CLOSE * min(times.values())
    close = sum(time_us <= goal_us for time_us in times.values())
    print(f"{len(times)} configs on an {table['gpu']}, {close} of them within 3% of the best.\n")
    print("| Search | Trials to come within 3%, mean | Median |\n|---|---|---|")

    def show(name: str, orders: list[list[float]]) -> None:
        counts = [
            next((n for n, us in enumerate(order[:MOST_TRIALS], 1) if us <= goal_us), MOST_TRIALS) for order in orders
        ]
        print(f"| {name} | {statistics.mean(counts):.0f} | {statistics.median(counts):.0f} |", flush=True)

    for in_flight in (1, 18):
        orders = [searched(_reshuffled(table, seed), seed, in_flight) for seed in range(seeds)]
        show(f"kgen, {in_flight} at a time", orders)
    print(f"| random, the exact expectation | {(len(times) + 1) / (close + 1):.0f} | |")
    with warnings.catch_warnings(action="ignore"):
        for strategy in STRATEGIES:
            show(f"Kernel Tuner, {strategy}", [kernel_tuners_order(table, strategy, seed) for seed in range(seeds)])
    for name, trials in raced.items():
        seconds = next((at for at, knobs in trials if times.get(tuple(knobs), goal_us + 1) <= goal_us), None)
        outcome = f"was within 3% after {seconds:.1f} s" if seconds else "did not come within 3%"
        print(f"\nOn the GPU, {name} {outcome}. It tried {len(trials)} configs in {trials[-1][0]:.1f} s.")


def _reshuffled(table: dict[str, Any], seed: int) -> dict[str, Any]:
    """A template's guesses are random. Each seed gets its own, and no default, so that no lucky draw decides."""
    rows = random.Random(seed).sample(table["rows"], len(table["rows"]))
    return table | {
        "rows": [[name, knobs, int(place < GUESSES), *rest] for place, (name, knobs, _, *rest) in enumerate(rows)]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["speed", "host", "record", "race", "replay"])
    parser.add_argument("--budget", type=float, help="seconds of tuning: 9 for speed, and 3 for race")
    parser.add_argument("--seeds", type=int, default=20, help="replays of each search")
    parser.add_argument("--results", type=Path, default=HERE / "results", help="the folder to write to, or to read")
    args = parser.parse_args()
    paths = {action: args.results / f"own_kernels_{action}.json" for action in ("speed", "host", "record", "race")}
    if args.action == "replay":
        raced = json.loads(paths["race"].read_bytes()) if paths["race"].exists() else {}
        replay(json.loads(paths["record"].read_bytes()), raced, args.seeds)
        return
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KGEN_CACHE_DIR"] = folder
        if args.action == "record":
            (result,) = record_tables([matmul_entry()], most=2000)
        elif args.action == "host":
            result = host()
        else:
            result = speed(args.budget or 9) if args.action == "speed" else race(args.budget or 3)
    paths[args.action].write_text(json.dumps(result) + "\n", "utf-8")
    print(result if args.action in ("speed", "host") else f"Wrote {paths[args.action]}.")


if __name__ == "__main__":
    main()
