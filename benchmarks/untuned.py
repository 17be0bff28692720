"""The default kernels against the tuned ones and eager PyTorch, on layers that the cost model was not fitted to.

    python benchmarks/untuned.py [--file LIST] [--backward] [--budget SECONDS] [--cache DIR]

It needs a GPU. The cache starts empty, and shipped winners are off.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from kgen import cache
from kgen.generator import default_config
from kgen.problems.files import read_layers
from kgen.tuner.jobs import Outcome, Result
from kgen.tuner.session import tune

HELD_OUT = Path(__file__).parent / "workloads/held_out.json"


def times(result: Result) -> tuple[float, float, float]:
    """Of the default, the winner and PyTorch. Every search times the default."""
    winner = result.winner
    if result.outcome != Outcome.TUNED or not (winner and winner.time_us and winner.torch_us):
        raise SystemExit(f"{result.entry} was not timed: {result.outcome}, {result.note}")
    default = default_config(winner.problem, result.job.target, winner.shape)
    trial = next(trial for trial in reversed(cache.trials(*winner.key)) if trial.config == default)
    if trial.time_us is None:
        raise SystemExit(f"the default of {result.entry} failed: {trial.detail}")
    return trial.time_us, winner.time_us, winner.torch_us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--file", type=Path, default=HELD_OUT, help="for 2D layers: workloads/images_held_out.json")
    parser.add_argument("--backward", action="store_true", help="the passes of training")
    parser.add_argument("--budget", type=float, help="seconds of tuning, for all the layers together")
    parser.add_argument("--cache", help="a new folder in which to keep the trials")
    args = parser.parse_args()
    entries = read_layers(args.file)
    if args.backward:
        entries = [each for entry in entries for each in entry.training_passes()]
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(KGEN_CACHE_DIR=args.cache or folder, KGEN_SHIPPED="0")
        rows = [(result.entry, *times(result)) for result in tune(entries, args.budget)]
    print("| Layer | Pass | Default, µs | Tuned, µs | Eager, µs | Default / tuned | Eager / default |")
    print("|---|---|---|---|---|---|---|")
    for entry, default, tuned, eager in rows:
        figures = f"{default:.1f} | {tuned:.1f} | {eager:.1f} | {default / tuned:.2f} | {eager / default:.2f}"
        print(f"| {entry} | {entry.problem.pass_} | {figures} |")
    slowdown = statistics.geometric_mean(default / tuned for _, default, tuned, _ in rows)
    speedups = [eager / default for _, default, _, eager in rows]
    print(f"\nGeometric mean of {len(rows)}: defaults take {slowdown:.2f} times the tuned time.")
    print(
        f"Against eager they are {statistics.geometric_mean(speedups):.2f} times as fast, at worst {min(speedups):.2f}."
    )


if __name__ == "__main__":
    main()
