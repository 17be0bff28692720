import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kgen
from kgen.generator import H100, plan
from kgen.nn.inspection import layer_calls
from kgen.problems import Call
from kgen.runtime import Binary, CompileError
from kgen.selection import binaries
from kgen.selection.choice import choose


def finish_compiling():
    for thread in binaries._threads:
        thread.join()


@pytest.fixture
def compiled(monkeypatch):
    """The thread that compiled each source, by a compiler that only echoes it."""
    threads = []
    finish_compiling()  # for an earlier test

    def compile_cubin(source, target):
        threads.append(threading.current_thread().name)
        if source == "bad":
            raise CompileError("refused")
        return Binary(source.encode(), 0, 0, "")

    monkeypatch.setattr(binaries, "compile_cubin", compile_cubin)
    monkeypatch.setattr(binaries.os, "sched_getaffinity", lambda pid: range(4))
    return threads


def test_a_source_compiles_once_and_errors_are_not_kept(compiled):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(binaries.cubin, ["good"] * 8, [H100] * 8)) == {b"good"}
    assert len(compiled) == 1
    for _ in range(2):
        with pytest.raises(CompileError, match="refused"):
            binaries.cubin("bad", H100)
    assert len(compiled) == 3


def test_the_first_layer_starts_the_others(compiled):
    with torch.device("meta"):
        model = torch.nn.Sequential(*(kgen.nn.Conv1d(24, 24, size, padding="same") for size in (3, 5, 7, 9)))
        entries = layer_calls(model, torch.empty(4, 24, 3000))
    for entry in entries:
        source = plan(entry.problem, choose(entry.problem, entry.shape, H100).config, H100, Call(entry.shape)).source
        cubin = binaries.supplier(source, entry.problem, entry.shape, H100, torch.device("meta"), False)
        assert cubin() == source.encode()
        finish_compiling()
    assert sorted(compiled) == ["MainThread"] + ["kgen-compile"] * 3
