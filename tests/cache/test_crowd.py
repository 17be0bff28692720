"""Whole programs that share one cache."""

import multiprocessing
import warnings
from concurrent.futures import Future
from unittest.mock import Mock

import pytest
import sqlite_utils  # noqa: F401  (once, and not in every child)
import torch
import torch.nn.functional as F

import kgen.nn
from kgen import cache
from kgen.problems import Problem, make_layer
from kgen.problems.files import Entry
from kgen.selection import binaries
from kgen.tuner import executors, session
from kgen.tuner.compilers import Compiled
from tests.cache.records import finish, start, winner

POOL = Problem(make_layer("avg_pool1d", {"kernel_size": 3}))


def compiled_at_once(*job):
    future = Future()
    future.set_result(Compiled(str(job), cache.Binary(b"cubin"), 0.1))
    return future


def test_16_processes_construct_tune_and_import_into_a_new_cache(monkeypatch):
    # The tuner's own workers would make it 64 processes, and they write nothing.
    monkeypatch.setattr(executors, "visible_targets", list)
    monkeypatch.setattr(session, "Launcher", Mock())
    monkeypatch.setattr(executors, "Compilers", lambda: Mock(cores=1, submit=compiled_at_once))
    monkeypatch.setattr(executors.Worker, "call", lambda *args: (1, 1, 3))
    together, conv = multiprocessing.get_context("fork").Barrier(16), kgen.nn.Conv1d

    def work(rank):
        warnings.simplefilter("error", cache.CacheWarning)
        together.wait()
        for step in range(2):
            cache.merge([winner(1 + 2 * rank + step), winner(99, time_us=1.0 + rank)])
            conv(4, 8, 3, padding=1, device="meta")
            session.tune([Entry(POOL, (1 + rank, 1 + step, 64))])

    finish(*[start(work, rank) for rank in range(16)])
    found = cache.all_winners()
    assert {w for w in found if w.measured} == {*map(winner, range(1, 33)), winner(99, time_us=1.0)}
    assert {w.shape for w in found if not w.measured} == {(n, c, 64) for n in range(1, 17) for c in (1, 2)}


def test_a_damaged_cache_changes_no_result(device, monkeypatch):
    monkeypatch.setenv("KGEN_STRICT", "1")
    cache.path().parent.mkdir(exist_ok=True)
    cache.path().write_bytes(b"not a database" * 20)
    x = torch.randn(2, 3, 40, device=device)
    with pytest.warns(cache.CacheWarning) as caught:
        assert torch.equal(kgen.nn.MaxPool1d(3)(x), F.max_pool1d(x, 3))
    assert len(caught) == 1 and cache.path().read_bytes() == b"not a database" * 20


def test_a_damaged_binary_is_compiled_again():
    source, target = 'extern "C" __global__ void nothing() {}', session.H100
    cubin = binaries.cubin(source, target)
    with cache.database.transaction() as db:
        ((key,),) = db.execute("UPDATE binaries SET data = zeroblob(99) RETURNING key").fetchall()
    assert binaries.cubin(source, target) == cubin == cache.binary(key).data
