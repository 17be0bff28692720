import json
import subprocess
import sys

import pytest
import torch

import kgen
from kgen import cache
from kgen.cache import Status
from kgen.generator import Config
from kgen.problems.files import read_layers
from kgen.tuner import session
from kgen.tuner.bench import bench
from kgen.tuner.jobs import Outcome
from tests.kernel.templates import elementwise

X = torch.ones(100)
# 8 threads are wrong, 16 write out of bounds, 24 do not compile, and 2048 cannot launch.
MIXED = "if (i < n + {{ threads == 16 }}) y[i] = x[i] * {{ 3 if threads == 8 else 'missing' if threads == 24 else 2 }};"
THREADS = [8, 16, 24, 2048, 32, 64]


def config(threads):
    return Config.of("template", {"threads": threads})


def test_a_model_that_calls_a_kernel_gets_the_fastest_right_config(emulated_gpu, monkeypatch):
    monkeypatch.setenv("PLANTED", json.dumps({str(config(threads)): threads for threads in THREADS}))
    kernel = elementwise(MIXED, knobs={"threads": THREADS})

    class Model(torch.nn.Module):
        def forward(self, x):
            return kernel(kernel(x).relu())

    (result,) = kgen.tune(Model(), X, budget=300)
    assert (result.outcome, result.entry.count, result.winner.config) == (Outcome.TUNED, 2, config(32))
    trials = {trial.config: trial for trial in cache.all_trials()}
    expected = [Status.WRONG, Status.CRASHED, Status.COMPILE_ERROR, Status.ILLEGAL, Status.OK, Status.OK]
    assert [trials[config(threads)].status for threads in THREADS] == expected
    assert all("the template, line 4: " in trials[config(threads)].detail for threads in (16, 24))

    monkeypatch.setenv("KGEN_EMULATE", "1")
    assert torch.equal(kernel(X), X * 2) and kgen.tune(kernel, X)[0].outcome == Outcome.SKIPPED


@pytest.mark.parametrize("has_gpu", [True, False])
def test_if_no_config_is_right_tuning_says_so_and_stores_no_winner(emulated_gpu, monkeypatch, has_gpu):
    if not has_gpu:
        monkeypatch.setattr("kgen.tuner.executors.visible_targets", list)
    with pytest.warns(UserWarning, match=r"no candidate worked: .*output0\[0\] is .*, but should be"):
        (result,) = kgen.tune(elementwise("if (i < n) y[i] = x[i];"), X, budget=300)
    assert (result.outcome, result.rejected, cache.all_winners()) == (Outcome.FAILED, 2, [])


def test_with_no_gpu_a_default_that_fails_gives_way_to_a_right_config(monkeypatch):
    monkeypatch.setattr("kgen.tuner.executors.visible_targets", list)
    (result,) = session.tune([elementwise(MIXED, knobs={"threads": [2048, 32]}).entry(X)])
    assert (result.outcome, result.winner.config, result.rejected) == (Outcome.ESTIMATED, config(32), 1)


def test_a_program_with_no_source_file_tunes_and_records_its_kernel(device, tmp_path, monkeypatch):
    """As in a notebook: the workers cannot import its functions."""
    monkeypatch.setenv("KGEN_RECORD", str(recorded := tmp_path / "layers.json"))
    program = f"""
import torch, kgen
SIZE = 32
def blocks(count): return -(-count // SIZE)
source = '''extern "C" __global__ void kernel(const T* x, T* y, long long n) {{
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] + {{{{ amount }}}};
}}'''
add = kgen.Kernel(source, reference=lambda x, amount: torch.add(x, amount),
                  launch=lambda x: kgen.Launch(blocks(x.numel()), SIZE, [x.numel()]))
x = torch.randn(3, 50, device="{device}")
assert kgen.tune(add, x, amount=1.0, budget=1)[0].winner and torch.equal(add(x, amount=1.0), x + 1)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    (winner,), (entry,) = cache.all_winners(), read_layers(recorded)
    assert (entry.problem, entry.shape) == (winner.problem, (3, 50)) and not winner.problem.layer.is_defined
    (result,) = session.tune([entry])
    assert result.outcome == Outcome.FAILED and "--kernel" in result.note


@pytest.mark.gpu
def test_on_a_gpu_bad_configs_are_isolated_and_the_winner_is_benched():
    far = "if ({{ threads == 128 }}) y[i + (1LL << 40)] = 0;"
    kernel, x = elementwise(MIXED + far, knobs={"threads": [*THREADS, 128]}), torch.randn(100_001, device="cuda")
    (result,) = kgen.tune(kernel, x, budget=20)
    assert (result.outcome, result.rejected) == (Outcome.TUNED, 5) and torch.equal(kernel(x), x * 2)
    (row,) = bench([kernel.entry(x)], compile=True)
    assert row.error is None and min(row.kgen_us, row.eager_us, row.compile_us) > 0
