import itertools
import json
import math
import random
import statistics

from benchmarks.search import CLOSE, HERE, searched
from kgen.generator import Config
from kgen.tuner.search import Search

SPACES = {"a": {"x": (1, 2, 4, 8, 16, 32), "y": (1, 2, 4, 8, 16, 32), "z": (0, 1, 2, 3)}, "b": {"x": (1, 2, 4)}}
GUESSES = [Config.of("b", {"x": 1}), Config.of("a", {"x": 1, "y": 1, "z": 0})]
BEST = Config.of("a", {"x": 16, "y": 4, "z": 2})


def prior_us(config):
    """It knows only what is legal."""
    return math.inf if dict(config.knobs).get("y") == 2 else 10.0


def time_us(config):
    if config.strategy == "b":
        return 18.0
    x, y, z = (value for _, value in config.knobs)
    return math.inf if (x, z) == (2, 0) else 10 + abs(math.log2(x / 16)) + abs(math.log2(y / 4)) + abs(z - 2)


def run(search, in_flight=3):
    asked, pending = [], []
    while pending := [*pending, *itertools.islice(iter(search.ask, None), in_flight - len(pending))]:
        asked.append(pending.pop(0))
        search.tell(asked[-1], time_us(asked[-1]))
    return asked


def test_it_opens_with_its_starts_finds_a_far_optimum_and_stops_by_itself():
    start = Config.of("b", {"x": 4})
    search = Search(SPACES, prior_us, [start], GUESSES)
    asked = run(search)
    assert asked[0] == start and set(asked[1:3]) == set(GUESSES)
    assert search.ranking()[0] == BEST and asked.index(BEST) < 40
    assert len(set(asked)) == len(asked) < 100  # of 123 legal ones
    assert all(prior_us(config) < math.inf for config in asked)


def test_the_descent_steps_over_illegal_values():
    search = Search(SPACES, prior_us, [], GUESSES)
    near = Config.of("a", {"x": 16, "y": 1, "z": 2})
    for config in (*GUESSES, near):
        search.tell(config, time_us(config))
    assert BEST in [search.ask(finishing=True) for _ in range(5)]


def test_a_space_of_one_config_that_fails_ends():
    only = Config.of("b", {"x": 1})
    search = Search({"b": {"x": (1,)}}, prior_us, [only], [only])
    assert search.ask() == only
    search.tell(only, math.inf)
    assert search.ask() is None and search.ranking() == []


def test_with_no_cost_model_it_needs_fewer_trials_than_kernel_tuners_best_strategy():
    table, counts = json.loads((HERE / "results/own_kernels_record.json").read_bytes()), []
    for seed in range(12):
        shuffled = enumerate(random.Random(seed).sample(table["rows"], len(table["rows"])))
        rows = [[name, knobs, place < 256, *rest] for place, (name, knobs, _, *rest) in shuffled]
        times = searched(table | {"rows": rows}, seed, in_flight=1)
        counts.append(next(count for count, time in enumerate(times, 1) if time <= CLOSE * min(times)))
    assert statistics.mean(counts) < 35
