"""Writes docs/results.md and its chart from the `kgen bench --json` output in benchmarks/results/layers.

    kgen bench --file benchmarks/workloads/models.json --json > benchmarks/results/layers/models.json
    python benchmarks/table.py

Of two rows for one layer and pass, that from the file whose name sorts later counts. Needs the `plots` extra.
"""

import argparse
import csv
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from kgen.generator import H100
from kgen.problems.files import parse_entry, read_layers
from kgen.report.wording import duration, share, speedup

HERE = Path(__file__).parent
FAMILIES = {
    "dense": "Dense 1D convolutions",
    "thin": "Thin 1D convolutions",
    "dense2d": "Dense 2D convolutions",
    "thin2d": "Thin 2D convolutions",
    "pool": "Pools",
    "adaptive": "Adaptive pools",
}
PEERS = {
    "eager_us": "Eager",
    "cudnn_benchmark_us": "cudnn.benchmark",
    "compile_us": "torch.compile",
    "matmul_us": "Matrix product",
}
PASSES = {"forward": "Forward", "forward+backward": "Forward and backward"}
COLOURS = dict(zip(FAMILIES, ("#0969da", "#8250df", "#1b7c83", "#bf3989", "#1a7f37", "#9a6700"), strict=True))


@dataclass(frozen=True)
class Row:
    data: dict[str, Any]
    listed: str | None  # its name in the baselines, if it is one of those layers with PyTorch's default flags
    family: str
    stored: dict[str, float]  # the baselines' times of the peers that this run did not time

    @property
    def name(self) -> str:
        data = self.data
        full_precision = (data["family"], data["dtype"], data["tf32"]) == ("dense", "float32", False)
        return self.listed or data["name"] + ", TF32 off" * full_precision

    @property
    def peer_us(self) -> float:
        return min([self.data["best_peer_us"], *self.stored.values()])

    def time(self, field: str) -> str:
        return duration(self.data.get(field) or self.stored.get(field)) + " †" * (field in self.stored)

    @property
    def speedup(self) -> float:
        return self.peer_us / self.data["kgen_us"]


def read_rows(folder: Path) -> list[Row]:
    """The listed layers in the order of the baselines, and then any others."""
    with open(HERE / "workloads/h100_baselines.csv", newline="") as file:
        stored = {(line["name"], line["pass"]): line for line in csv.DictReader(file)}
    listed = (entry for path in (HERE / "workloads").glob("*.json") for entry in read_layers(path))
    names = {(entry.problem, entry.shape): entry.name for entry in listed if (entry.name, "forward") in stored}
    rows = {}
    for path in sorted(folder.glob("*.json")):
        for data in json.loads(path.read_bytes()):
            entry = parse_entry({field: data[field] for field in ("op", "args", "input", "dtype", "layout", "tf32")})
            name = names.get((entry.problem, entry.shape))
            line = stored.get((name, data["pass"]), {}) if data["gpu"] == H100.name else {}
            missing = {field: float(line[field]) for field in PEERS if line.get(field) and not data.get(field)}
            family = stored[name, "forward"]["family"] if name else data["family"]
            rows[entry, data["pass"], data["gpu"]] = Row(data, name, family, missing)
    order = {key: place for place, key in enumerate(stored)}
    return sorted(rows.values(), key=lambda row: order.get((row.listed, row.data["pass"]), len(order)))


def markdown_table(columns: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    rule = ["---", *["---:"] * (len(columns) - 1)]
    return "\n".join(f"| {' | '.join(str(c).replace('|', '/') for c in line)} |" for line in [columns, rule, *lines])


def groups(rows: list[Row], pass_: str) -> dict[str, list[Row]]:
    """The listed layers of each family that have a time."""
    timed = [row for row in rows if row.listed and row.data["pass"] == pass_ and not row.data["error"]]
    return {family: found for family in FAMILIES if (found := [row for row in timed if row.family == family])}


def summary(rows: list[Row]) -> str:
    lines = []
    for pass_, title in PASSES.items():
        for family, found in groups(rows, pass_).items():
            over_eager = [row.data["eager_us"] / row.data["kgen_us"] for row in found]
            lines.append(
                [
                    f"{FAMILIES[family]}, {title.lower()}",
                    len(found),
                    speedup(geometric_mean(row.speedup for row in found), 1),
                    speedup(geometric_mean(over_eager), 1),
                    share(geometric_mean(row.data["floor_us"] / row.data["kgen_us"] for row in found), 1),
                    speedup(min(over_eager), 1),
                    sum(row.data["ran_pytorch"] for row in found),
                ]
            )
    columns = [
        "Geometric means",
        "Layers",
        "Over best peer",
        "Over eager",
        "Of floor",
        "Worst over eager",
        "Ran PyTorch",
    ]
    return markdown_table(columns, lines)


def layers(rows: list[Row]) -> str:
    peers = [field for field in PEERS if any(row.data.get(field) or field in row.stored for row in rows)]

    def cells(row: Row) -> list[str]:
        data = row.data
        ran = ", ".join(dict.fromkeys(kernel["config"].split()[0] for kernel in data["kernels"]))
        return [
            row.name,
            *map(row.time, ("kgen_us", *peers)),
            speedup(row.speedup, 1),
            share(data["floor_us"], data["kgen_us"]),
            ran.replace("pytorch", "**PyTorch's op**"),
        ]

    columns = ["Layer", "kgen", *map(PEERS.get, peers), "Over best peer", "Of floor", "Ran"]
    return markdown_table(columns, map(cells, rows))


def page(rows: list[Row], chart_name: str) -> str:
    machines = sorted({f"{row.data['gpu']} with torch {row.data['torch']}" for row in rows})
    parts = [
        "# Results by layer",
        f"Measured by `kgen bench --json` on {' and '.join(machines)}. `python benchmarks/table.py` writes\n"
        "this page from [benchmarks/results](../benchmarks/results/layers), for the layers of "
        "[benchmarks/workloads](../benchmarks/workloads).",
        "The best peer is the fastest of eager PyTorch, `cudnn.benchmark`, `torch.compile` and, for pointwise and\n"
        "patch layers, a matrix product. A time marked † was not measured in this run, and is from\n"
        "`h100_baselines.csv`. A layer in which kgen ran PyTorch's op counts in the means at the time that this took.\n"
        "A peer with a dash was not timed.",
        summary(rows),
        f"![Each layer's speedup over the best peer]({chart_name})",
    ]
    for pass_, title in PASSES.items():
        for family, found in groups(rows, pass_).items():
            parts += [f"## {title}: {FAMILIES[family][0].lower()}{FAMILIES[family][1:]}", layers(found)]
        if others := [row for row in rows if not row.listed and row.data["pass"] == pass_ and not row.data["error"]]:
            parts += [f"## {title}: other layers and settings, not in the means", layers(others)]
    if failed := [f"- {row.name}, {row.data['pass']}: {row.data['error']}" for row in rows if row.data["error"]]:
        parts += ["## Not timed", "\n".join(failed)]
    return "\n\n".join(parts) + "\n"


def chart(rows: list[Row], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullLocator

    passes = {pass_: found for pass_ in PASSES if (found := groups(rows, pass_))}
    shown = [
        row
        for found in passes.values()
        for family in found.values()
        for row in sorted(family, key=lambda r: -r.speedup)
    ]
    places = {name: place for place, name in enumerate(dict.fromkeys(row.name for row in shown))}
    figure = Figure(figsize=(2 + 4 * len(passes), 1.2 + 0.17 * len(places)), layout="constrained")
    panels = figure.subplots(1, len(passes), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (pass_, families) in zip(panels, passes.items(), strict=True):
        for family, found in families.items():
            label = f"{FAMILIES[family]}: {speedup(geometric_mean(row.speedup for row in found), 1)}"
            widths = [row.speedup - 1 for row in found]
            bars = axes.barh([places[row.name] for row in found], widths, left=1, color=COLOURS[family], label=label)
            texts = [speedup(row.speedup, 1) + " (PyTorch's op)" * row.data["ran_pytorch"] for row in found]
            axes.bar_label(bars, texts, padding=2, fontsize=7)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=PASSES[pass_], xlabel="Speedup over the best peer", ylim=(len(places), -1))
        axes.set_xlim(min(1, *(row.speedup / 1.5 for row in shown)), 2 * max(1, *(row.speedup for row in shown)))
        axes.set_yticks(range(len(places)), list(places), fontsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(title="Geometric mean", loc="lower right", fontsize=8, title_fontsize=8)
    with matplotlib.rc_context({"svg.hashsalt": "kgen", "svg.fonttype": "none"}):  # the same file every time
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=HERE / "results/layers", help="the folder of JSON files")
    parser.add_argument("--output", type=Path, default=HERE.parent / "docs/results.md", help="the page")
    args = parser.parse_args()
    rows = read_rows(args.results)
    if not any(groups(rows, pass_) for pass_ in PASSES):
        parser.error(f"{args.results} holds no time of a layer from benchmarks/workloads")
    if len({row.data["gpu"] for row in rows}) > 1:
        parser.error(f"{args.results} holds times from several GPUs; give each a folder")
    chart(rows, args.output.with_suffix(".svg"))
    args.output.write_text(page(rows, args.output.with_suffix(".svg").name), "utf-8")
    print(summary(rows))


if __name__ == "__main__":
    main()
