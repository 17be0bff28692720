"""benchmarks/table.py, on made-up times."""

import json
from dataclasses import replace

from benchmarks import table
from kgen.cli.timing import row_json
from kgen.generator import H100
from kgen.problems.files import read_layers
from kgen.tuner.bench import Kernel, Row


def test_means_are_over_the_best_peer_and_stored_times_are_marked(tmp_path):
    average, maximum, conv, wide, _ = read_layers(table.HERE / "workloads/headline.json")
    full = replace(conv, problem=replace(conv.problem, tf32=False))
    ours, theirs = (Kernel("forward", "tiles a=1", "tuned"),), (Kernel("forward", "pytorch", "tuned"),)
    rows = [
        Row(average, "forward", H100.name, ours, 900, kgen_us=1868.9 / 2, eager_us=5000),
        Row(maximum, "forward", H100.name, ours, 900, kgen_us=1000, eager_us=9000, compile_us=8000),
        Row(conv, "forward", H100.name, theirs, 900, kgen_us=2000, eager_us=2000),
        Row(full, "forward", H100.name, ours, 900, kgen_us=1000, eager_us=5000),
        Row(wide, "forward", H100.name, error="too large"),
    ]
    (tmp_path / "run.json").write_text(json.dumps([row_json(row) for row in rows]))
    text = table.page(table.read_rows(tmp_path), "chart.svg")
    for line in (
        "| Pools, forward | 2 | 4.00x |",
        "| Dense 1D convolutions, forward | 1 | 1.00x | 1.00x | 45% | 1.00x | 1 |",
        "| 1.87 ms † | 2.00x |",
        "| 8.00 ms | 8.00x |",
        "| conv1d_k3, TF32 off | 1.00 ms | 5.00 ms | 5.00x |",
        "**PyTorch's op**",
        "- conv1d_k3_s3_d4, forward: too large",
    ):
        assert line in text
