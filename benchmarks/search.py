"""How many trials the search needs to come within 3% of the best known time, against random search.

    python benchmarks/search.py record    # on a GPU: times a table of configs for each layer
    python benchmarks/search.py replay    # with no GPU: prints the counts, and draws docs/search.svg

A table holds every legal config or, where there are too many, the generator's guesses and a uniform sample of the
rest. No measured time decides what is in it. Both searches may try only what it holds.
"""

import argparse
import itertools
import json
import math
import random
import statistics
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from kgen.generator import Config, Target, default_config, is_legal, predicted_us, ranked_guesses, spaces
from kgen.problems.files import Entry, json_list, read_layers
from kgen.tuner.errors import TuneError
from kgen.tuner.executors import WORKER_MODULE, GpuExecutor, local_executors, local_gpus
from kgen.tuner.jobs import Job
from kgen.tuner.process import Launcher
from kgen.tuner.search import Search

HERE = Path(__file__).parent
TABLES, PLOT = HERE / "search_trials.json", HERE.parent / "docs/search.svg"
LAYERS = (  # of workloads/held_out.json, which the cost model is not fitted to
    ("vocoder_res_k7_d3", "forward"),
    ("codec_up_s5", "grad_weight"),
    ("convnext_dw_k7", "forward"),
    ("dna_stem_k15", "forward"),
    ("smoothing_avg_k13", "forward"),
    ("alexnet_pool", "grad_input"),
)
CLOSE = 1.03
IN_FLIGHT = 4  # as when a list is tuned: a result arrives only after three more candidates have been chosen
SEEDS, SHUFFLES = 5, 500


def table_configs(entry: Entry, target: Target, most: int) -> list[Config]:
    problem, rng = entry.problem, random.Random(0)
    guesses = ranked_guesses(problem, target, entry.shape)
    chosen = dict.fromkeys([default_config(problem, target, entry.shape), *guesses[: most // 2]])
    options = spaces(problem, target)
    sizes = [math.prod(map(len, space.values())) for space in options.values()]
    for name in rng.choices(list(options), sizes, k=100 * most):
        config = Config.of(name, {knob: rng.choice(values) for knob, values in options[name].items()})
        if len(chosen) < most and is_legal(problem, config, target):
            chosen[config] = None
    return list(chosen)


def record(most: int, output: Path) -> None:
    listed = {entry.name: entry for entry in read_layers(HERE / "workloads/held_out.json")}
    entries = [Entry(*listed[name].problem.for_pass(pass_, listed[name].shape), name) for name, pass_ in LAYERS]
    output.write_text(json_list(record_tables(entries, most)) + "\n", "utf-8")


def record_tables(entries: list[Entry], most: int) -> list[dict[str, Any]]:
    gpus = local_gpus(None, [0])
    if not gpus:
        raise SystemExit("recording needs a GPU")
    with closing(Launcher(WORKER_MODULE)) as launcher, local_executors(launcher, gpus, gpus[0], 1) as (executor,):
        assert isinstance(executor, GpuExecutor)
        compiling = {
            entry: {
                config: executor.compilers.submit(entry.problem, config, executor.target, entry.shape)
                for config in table_configs(entry, executor.target, most)
            }
            for entry in entries
        }
        return [measure_table(executor, entry, futures) for entry, futures in compiling.items()]


def measure_table(executor: GpuExecutor, entry: Entry, futures: dict[Config, Any]) -> dict[str, Any]:
    """It holds the spaces and the predictions too, so that it can be replayed after the generator has changed."""
    problem, target, shape = entry.problem, executor.target, entry.shape
    guesses, rows, best_us = set(ranked_guesses(problem, target, shape)), [], math.inf
    for config, future in futures.items():
        try:
            time_us = executor.call(Job(entry, target), "measure", config, future.result().binary.data, best_us)
        except TuneError:
            raise
        except (AssertionError, RuntimeError) as error:
            print(f"{entry}, {config}: {error}")
            continue
        best_us, predicted = min(best_us, time_us), predicted_us(problem, config, target, shape)
        knobs = [value for _, value in config.knobs]
        rows.append([config.strategy, knobs, int(config in guesses), round(predicted, 2), round(time_us, 2)])
    return {"name": f"{entry}, {problem.pass_}", "gpu": target.name, "spaces": spaces(problem, target), "rows": rows}


def searched(table: dict[str, Any], seed: int, in_flight: int = IN_FLIGHT) -> list[float]:
    """The table's times in the order that the search meets them. What it never asks for follows at random."""
    options = {name: {knob: tuple(values) for knob, values in space.items()} for name, space in table["spaces"].items()}
    rows = {
        Config(name, tuple(zip(sorted(options[name]), knobs, strict=True))): rest
        for name, knobs, *rest in table["rows"]
    }
    guesses = sorted((config for config in rows if rows[config][0]), key=lambda config: rows[config][1])
    search = Search(options, lambda config: rows[config][1] if config in rows else math.inf, [*rows][:1], guesses, seed)
    pending: list[Config] = []
    while pending := [*pending, *itertools.islice(iter(search.ask, None), in_flight - len(pending))]:
        search.tell(pending[0], rows[pending.pop(0)][2])
    rest = [row[2] for config, row in rows.items() if config not in search.times]
    return [*search.times.values(), *random.Random(seed).sample(rest, len(rest))]


def best_so_far(orders: list[list[float]]) -> np.ndarray:
    times = np.array(orders)
    return np.minimum.accumulate(times, axis=1) / times.min()


def replay(tables: list[dict[str, Any]]) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kgen", "font.size": 9})
    figure, panels = plt.subplots(2, -(-len(tables) // 2), figsize=(10, 5.5), sharey=True, layout="constrained")
    print("| Layer | Configs | Within 3% | Search, trials | Random, trials |\n|---|---|---|---|---|")
    needed = []
    for table, panel in zip(tables, panels.flat, strict=False):
        times, rng = [row[-1] for row in table["rows"]], random.Random(0)
        ours = best_so_far([searched(table, seed) for seed in range(SEEDS)])
        theirs = best_so_far([rng.sample(times, len(times)) for _ in range(SHUFFLES)])
        close = sum(time <= CLOSE * min(times) for time in times)
        needed.append(((ours > CLOSE).sum(1).mean() + 1, (len(times) + 1) / (close + 1)))
        print(f"| {table['name']} | {len(times)} | {close} | {needed[-1][0]:.1f} | {needed[-1][1]:.1f} |")
        for curves, label, colour in ((theirs, "random", "#999999"), (ours, "kgen", "#0072b2")):
            panel.step(np.arange(len(times)) + 1, np.median(curves, 0), where="post", label=label, color=colour)
        panel.axhline(CLOSE, color="black", linestyle=":", linewidth=1, label="within 3%")
        panel.set(title=table["name"], xscale="log", ylim=(0.98, 1.6))
        panel.xaxis.set_major_formatter("{x:.0f}")
    ours_mean, random_mean = map(statistics.mean, zip(*needed, strict=True))
    print(f"| Mean | | | {ours_mean:.1f} | {random_mean:.1f} |")
    panels.flat[0].legend()
    figure.supxlabel(f"Trials, replayed from times on an {tables[0]['gpu']}")
    figure.supylabel("Best time so far / best known (median)")
    figure.savefig(PLOT, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["record", "replay"])
    parser.add_argument("--configs", type=int, default=200, help="the most to record for a layer")
    parser.add_argument("--tables", type=Path, default=TABLES)
    args = parser.parse_args()
    if args.action == "record":
        record(args.configs, args.tables)
    else:
        replay(json.loads(args.tables.read_bytes()))


if __name__ == "__main__":
    main()
