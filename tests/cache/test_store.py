import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from kgen import cache
from kgen.cache import Binary, Status, database
from kgen.generator import H100, PYTORCH
from kgen.problems import Problem, make_layer
from tests.cache.records import CONFIG, CONV, SHAPE, TRIAL, winner

pytestmark = pytest.mark.filterwarnings("error::kgen.cache.CacheWarning")


def test_a_lookup_creates_nothing():
    assert cache.winners(CONV.layer) == cache.trials(CONV, H100.name, SHAPE) == cache.all_winners() == []
    assert cache.binary("key") is None
    assert not cache.path().parent.exists()


def test_a_lookup_writes_nothing():
    cache.save_winner(winner())
    before = cache.path().read_bytes()
    assert cache.winners(CONV.layer) == [winner()]
    assert cache.path().read_bytes() == before
    assert list(cache.path().parent.iterdir()) == [cache.path()]


def test_a_lookup_imports_nothing_heavy():
    cache.save_winner(winner())
    program = """if True:
        import sys
        from kgen import cache
        assert cache.winners(cache.all_winners()[0].problem.layer)
        assert not {"torch", "numpy", "sqlite_utils", "optuna"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_lookups_use_an_index(monkeypatch):
    cache.save_winner(winner())
    query, plans = database.query, []
    monkeypatch.setattr(
        database, "query", lambda sql, *args: plans.extend(query(f"EXPLAIN QUERY PLAN {sql}", *args)) or []
    )
    cache.winners(CONV.layer), cache.trials(CONV, H100.name, SHAPE), cache.binary("key")
    steps = [step[-1].split()[0] for step in plans]
    assert steps.count("SEARCH") == 4 and "SCAN" not in steps  # the winners of the layer and of its gradient are two


@pytest.mark.parametrize(
    "layer",
    [
        make_layer("conv1d", {**CONV.layer.args(), "padding_mode": "reflect"}),
        make_layer("max_pool1d", {"kernel_size": 2, "return_indices": True}),
    ],
)
def test_one_lookup_finds_every_dtype_pass_and_gpu_and_no_other_layer(layer):
    saved = [
        cache.Winner(problem, gpu, shape, CONFIG, 1.0)
        for dtype in ("float32", "bfloat16")
        for gpu in ("NVIDIA L4", H100.name)
        for problem, shape in Problem(layer, dtype).training_passes(SHAPE)
    ]
    cache.merge([*saved, winner()])
    assert set(cache.winners(layer)) == set(saved)


def test_the_newest_measurement_wins_and_an_estimate_never_replaces_one():
    estimate, pytorch = winner(time_us=None), winner(time_us=9.0, config=PYTORCH, torch_us=9.0, runner_up=CONFIG)
    for saved, expected in [(estimate, estimate), (winner(), winner()), (estimate, winner()), (pytorch, pytorch)]:
        generation = cache.generation()
        cache.save_winner(saved)
        assert cache.winners(CONV.layer) == [expected]
        assert cache.generation() != generation


def test_trials_keep_their_order_and_their_key():
    trials = [replace(TRIAL, status=status, time_us=None, detail="'; DROP TABLE trials") for status in Status]
    cache.save_trials(TRIAL, replace(TRIAL, gpu="NVIDIA L4"), replace(TRIAL, problem=replace(CONV, tf32=False)))
    cache.save_trials(*trials)
    assert cache.trials(CONV, H100.name, SHAPE) == [TRIAL, *trials]


@pytest.mark.parametrize("damage", ["data = substr(data, 2)", "data = 'text'", "registers = 41"])
def test_a_damaged_binary_is_a_miss_until_it_is_saved_again(damage):
    binary = Binary(bytes(range(256)), 40, 8)
    cache.save_binary("key", binary)
    with closing(sqlite3.connect(cache.path())) as connection, connection:
        connection.execute(f"UPDATE binaries SET {damage}")
    assert cache.binary("key") is None
    cache.save_binary("key", binary)
    assert cache.binary("key") == binary


def test_any_thread_may_read_and_write():
    def work(length):
        cache.save_winner(winner(length))
        return winner(length) in cache.winners(CONV.layer)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(1, 13)))
