"""The estimate of PyTorch's time, against measured times."""

import csv
import json
import random
import statistics

from kgen.generator import Ceilings, pytorch_us
from kgen.problems.files import parse_entry
from tests.support import ROOT, random_planar_call

WORKLOADS = ROOT / "benchmarks/workloads"


def test_it_is_close_to_separate_measurements_of_the_listed_layers():
    with open(WORKLOADS / "h100_baselines.csv") as file:
        measured = {row["name"]: row["eager_us"] for row in csv.DictReader(file) if row["pass"] == "forward"}
    items = json.loads((WORKLOADS / "images.json").read_bytes())
    entries = [entry for entry in map(parse_entry, items) if entry.problem.is_conv2d]
    ratios = [pytorch_us(entry.problem, entry.shape) / float(measured[entry.name]) for entry in entries]
    assert statistics.median(max(ratio, 1 / ratio) for ratio in ratios) < 1.4


def test_it_is_never_far_below_the_floor():
    rng = random.Random(0)
    for _ in range(300):
        problem, shape = random_planar_call(rng)
        for each in (shape, (1000 * shape[0], *shape[1:])):
            assert pytorch_us(problem, each) > 0.5 * Ceilings().floor_us(problem, each), (problem, each)
