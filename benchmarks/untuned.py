"""What runs untuned against the tuned kernels and eager PyTorch, on layers that the cost model was not fitted to.

    python benchmarks/untuned.py [--file LIST] [--budget SECONDS] [--cache DIR] [--json FILE]

It times every pass of inference and training, and needs a GPU. The cache starts empty, and shipped winners are off.
"""

import argparse
import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean

from kgen import cache
from kgen.generator import PYTORCH, Config
from kgen.problems.files import Entry, json_list, read_layers, write_text
from kgen.selection.choice import Selector
from kgen.tuner.jobs import Outcome, Result
from kgen.tuner.session import tune

HELD_OUT = Path(__file__).parent / "workloads/held_out.json"


@dataclass(frozen=True)
class Row:
    name: str
    pass_: str
    trials: int
    untuned_us: float
    tuned_us: float
    eager_us: float
    untuned: str
    tuned: str


def eager_us(entry: Entry, best_peer_us: float) -> float:
    """A winner has the time of its fastest peer, which may be a matrix product."""
    from kgen.tuner.worker.harness import KernelHarness  # the tuner's workers start sooner without torch here
    from kgen.tuner.worker.peers import has_matmul_peer
    from kgen.tuner.worker.timing import median_us

    if not has_matmul_peer(entry.problem):
        return best_peer_us
    return median_us(KernelHarness(entry.problem, entry.shape).record_pytorch())


def row_of(result: Result) -> Row | str:
    """The times, or why there are none. Every search times the kernel that would run without it."""
    entry, winner = result.entry, result.winner
    if result.outcome != Outcome.TUNED or not (winner and winner.time_us and winner.torch_us):
        return f"{result.outcome} {result.note}"
    untuned: Config = Selector(entry.problem, result.job.target, ()).choose(entry.shape).config
    eager = eager_us(entry, winner.torch_us)
    times = {trial.config: trial.time_us for trial in cache.trials(*winner.key)}
    times |= {PYTORCH: eager, winner.config: winner.time_us}
    if not (untuned_us := times.get(untuned)):
        return f"the untuned kernel failed: {untuned}"
    figures = (round(each, 2) for each in (untuned_us, winner.time_us, eager))
    return Row(str(entry), entry.problem.pass_, result.trials, *figures, str(untuned), str(winner.config))


def summary(rows: Sequence[Row]) -> str:
    lines = ["| Pass | Layers | Of tuned speed | Worst | Over eager | Worst | Slower than eager |", "|---" * 7 + "|"]
    passes = {pass_: [row for row in rows if row.pass_ == pass_] for pass_ in sorted({row.pass_ for row in rows})}
    for pass_, found in (passes | {"all": rows}).items():
        shares = [row.tuned_us / row.untuned_us for row in found]
        gains = [row.eager_us / row.untuned_us for row in found]
        lines.append(
            f"| {pass_} | {len({row.name for row in found})} | {geometric_mean(shares):.1%} | {min(shares):.0%} "
            f"| {geometric_mean(gains):.2f}x | {min(gains):.2f}x | {sum(gain < 1 for gain in gains)} of {len(found)} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--file", type=Path, default=HELD_OUT, help="for 2D layers: workloads/images_held_out.json")
    parser.add_argument("--budget", type=float, help="seconds of tuning, for all the layers together")
    parser.add_argument("--cache", help="a new folder in which to keep the trials")
    parser.add_argument("--json", type=Path, help="a file for the rows")
    args = parser.parse_args()
    entries = dict.fromkeys(each for entry in read_layers(args.file) for each in (entry, *entry.training_passes()))
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(KGEN_CACHE_DIR=args.cache or folder, KGEN_SHIPPED="0")
        found = {result.entry: row_of(result) for result in tune(entries, args.budget)}
    rows = [row for row in found.values() if isinstance(row, Row)]
    if args.json:
        write_text(args.json, json_list(map(asdict, rows)) + "\n")
    print("| Layer | Pass | Untuned, µs | Tuned, µs | Eager, µs | Of tuned speed | Over eager |\n" + "|---" * 7 + "|")
    for row in rows:
        times = f"{row.untuned_us:.1f} | {row.tuned_us:.1f} | {row.eager_us:.1f}"
        ratios = f"{row.tuned_us / row.untuned_us:.0%} | {row.eager_us / row.untuned_us:.2f}x"
        print(f"| {row.name} | {row.pass_} | {times} | {ratios} |")
    if rows:
        print(f"\nGeometric means, with {sum(row.trials for row in rows) / len(rows):.0f} trials a pass:\n")
        print(summary(rows))
    if missing := [f"{entry}, {entry.problem.pass_}: {why}" for entry, why in found.items() if isinstance(why, str)]:
        raise SystemExit("\n".join(["Not timed:", *missing]))


if __name__ == "__main__":
    main()
