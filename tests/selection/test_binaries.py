import io
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from random import Random

import pytest
import torch

import kgen
from kgen import cache
from kgen.generator import H100, ranked_guesses
from kgen.problems import Call, Problem, make_layer
from kgen.runtime import Backend, Binary, CompileError, binary_key
from kgen.selection import background, binaries, likely, progress
from kgen.selection.choice import Selector
from kgen.selection.kernels import KernelSet, kernel_set


def conv(kernel_size, channels=24):
    args = {"in_channels": channels, "out_channels": channels, "kernel_size": kernel_size, "padding": "same"}
    return Problem(make_layer("conv1d", args))


class Loader(Backend):
    """Asks for cubins as a GPU does. Its kernels return the cubin and the geometry."""

    target = plan_target = H100
    device = torch.device("meta")

    def load(self, source, launches, cubin=None):
        data = cubin()
        return lambda geometry: (data, geometry)


def run(kernels, shape):
    return kernels.bind(kernels.chooser.choose(shape).config, Call(shape))()


@pytest.fixture
def compiled(monkeypatch):
    """The thread that compiled each source, by a compiler that only echoes it."""
    threads = []
    background.finish()  # for an earlier test

    def compile_cubin(source, target):
        threads.append(threading.current_thread().name)
        if source == "bad":
            raise CompileError("refused")
        return Binary(source.encode(), 0, 0, "")

    monkeypatch.setattr(binaries, "compile_cubin", compile_cubin)
    monkeypatch.setattr(background, "usable_cores", lambda: 4)
    yield threads
    background.finish()
    binaries._forget()  # the echoes


def test_a_source_compiles_once_and_errors_are_not_kept(compiled):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(binaries.cubin, ["good"] * 8, [H100] * 8)) == {b"good"}
    assert len(compiled) == 1
    for _ in range(2):
        with pytest.raises(CompileError, match="refused"):
            binaries.cubin("bad", H100)
    assert len(compiled) == 3


def test_the_first_layer_starts_the_others(compiled):
    problems, backend = [conv(size) for size in (3, 5, 7, 9)], Loader()
    modules = [torch.nn.Linear(1, 1, device="meta") for _ in problems]
    for module, problem in zip(modules, problems, strict=True):
        likely.expect(module, problem.layer)
    for problem in problems:
        run(kernel_set(problem, backend), (4, 24, 3000))
        background.finish()
    assert compiled.count("MainThread") == 1


def test_a_model_under_enable_makes_its_layers_known(device, monkeypatch):
    expected = []
    monkeypatch.setattr(likely, "expect", lambda module, layer: expected.append(module))
    model = torch.nn.Sequential(
        torch.nn.Conv1d(4, 4, 3, padding=1), torch.nn.Tanh(), torch.nn.Conv1d(4, 4, 3, padding=1)
    )
    with kgen.enabled():
        model.to(device)(torch.ones(2, 4, 19, device=device))
    assert expected == [model[0], model[2]]


def test_spare_work_waits_for_urgent_work(compiled, monkeypatch):
    monkeypatch.setattr(background, "QUIET_S", 0)
    order, held_back, is_quiet = [], threading.Event(), background._is_quiet
    monkeypatch.setattr(background, "_is_quiet", lambda: is_quiet() or held_back.set())
    with background.urgent():
        background.submit([lambda: order.append("spare")], soon=False)
        assert held_back.wait(60)
        background.submit([lambda: order.append("soon")], soon=True)
    background.finish()
    assert order == ["soon", "spare"]


def test_only_the_spare_thread_has_a_low_priority():
    def niceness():
        return os.getpriority(os.PRIO_PROCESS, threading.get_native_id())

    before = niceness()
    assert (background.at_low_priority(niceness), niceness()) == (background.NICENESS, before)


def test_a_call_does_not_wait_for_a_spare_compile(compiled, monkeypatch):
    variant = binaries.variants(conv(3), H100)[0]

    def at_low_priority(function):
        binaries.cubin(variant.source(H100), H100)  # a call arrives meanwhile
        return function()

    monkeypatch.setattr(background, "at_low_priority", at_low_priority)
    binaries._compile_spare(variant, H100)
    assert len(compiled) == 2


def random_shapes(count):
    random = Random(0)
    return [(int(2 ** random.uniform(0, 9)), 24, int(2 ** random.uniform(0, 17))) for _ in range(count)]


def save_winners(problem):
    first, second = ranked_guesses(problem, H100, (2, 24, 500))[7:9]
    cache.save_winner(cache.Winner(problem, H100.name, (2, 24, 500), replace(first, exact=True), 1.0))
    cache.save_winner(cache.Winner(problem, H100.name, (64, 24, 40), second, 1.0))


def test_after_one_call_no_size_waits_for_a_compile(compiled):
    save_winners(conv(3))
    kernels = kernel_set(conv(3), Loader())
    run(kernels, (1, 24, 100_000))
    background.finish()
    before = len(compiled)
    assert len({run(kernels, shape)[0] for shape in [(2, 24, 500), *random_shapes(200)]}) > 3
    assert len(compiled) == before


def test_a_graph_compiles_ahead(compiled):
    calls = [(conv(size), (4, 24, 3000)) for size in (3, 5)]
    binaries.compile_ahead(calls, H100)
    background.finish()
    for problem, shape in calls:
        run(kernel_set(problem, Loader()), shape)
    assert len(compiled) > 2 and "MainThread" not in compiled


def test_a_spare_task_that_someone_waits_for_keeps_its_priority(compiled):
    def priority():
        return os.getpriority(os.PRIO_PROCESS, threading.get_native_id())

    seen = []
    with background.urgent():  # holds the task back until `finish` has begun
        background.submit([lambda: seen.append(background.at_low_priority(priority))], soon=False)
    background.finish()
    assert seen == [priority()]


def test_spare_tasks_can_be_dropped(compiled):
    ran = []
    with background.urgent():
        background.submit([lambda: ran.append("spare")], soon=False)
        background.submit([lambda: ran.append("soon")], soon=True)
        background.finish(spare=False)
    assert ran == ["soon"]


def test_a_graph_of_fixed_sizes_compiles_nothing_else(compiled):
    save_winners(conv(3))
    call = Call((2, 24, 500), weight_stride=0)
    binaries.compile_ahead([(conv(3), call)], H100, other_sizes=False)
    background.finish()
    kernels = kernel_set(conv(3), Loader())
    kernels.bind(kernels.chooser.choose(call.shape).config, call)
    background.finish()
    assert compiled == ["kgen-compile"]


def test_a_problems_variants_serve_every_size_with_no_cache(compiled, monkeypatch):
    problem = conv(3)
    save_winners(problem)
    cubins = binaries.compile_all(binaries.variants(problem, H100), H100)
    assert all(key == binary_key(data.decode(), H100) and cache.binary(key) for key, data in cubins.items())
    winners = cache.winners(problem.layer)
    monkeypatch.setattr(cache, "binary", None)
    monkeypatch.setattr(cache, "winners", None)
    kernels = KernelSet(Selector(problem, H100, winners), Loader(), cubins)
    assert {run(kernels, shape)[0] for shape in [(2, 24, 500), *random_shapes(200)]} <= set(cubins.values())


def test_an_exact_kernel_does_not_get_a_slice(compiled):
    save_winners(conv(3))
    kernels, shape = kernel_set(conv(3), Loader()), (2, 24, 500)
    config = kernels.chooser.choose(shape).config
    sources = [kernels.bind(config, call)()[0] for call in (Call(shape), Call(shape, (24000, 1000, 1)))]
    assert [b"sizes of the one call" in source for source in sources] == [True, False]


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.written = lambda: is_terminal, threading.Event()

    def flush(self):
        self.written.set()


def test_only_a_long_wait_on_a_terminal_shows_progress(monkeypatch):
    for is_terminal, delay_s in ((True, 1e6), (False, 0), (True, 0)):
        monkeypatch.setattr(sys, "stderr", screen := Screen(is_terminal))
        monkeypatch.setattr(progress, "DELAY_S", delay_s)
        with progress.waiting(lambda: "compiling 3 kernels"):
            if is_terminal and not delay_s:
                screen.written.wait()
        assert bool(screen.getvalue()) == (is_terminal and not delay_s)
    *_, shown, erased, after = screen.getvalue().split("\r")
    assert shown.startswith("kgen: compiling 3 kernels, ")
    assert (erased, after) == (" " * len(shown), "")
