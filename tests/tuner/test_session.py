import itertools
import json
import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from kgen import cache
from kgen.cache import Status, Winner
from kgen.generator import H100, PYTORCH, TARGETS, default_config, default_configs, is_legal, plan, ranked_guesses
from kgen.ops import Expression, FusedOperand, Fusion
from kgen.problems import Call, Problem, make_layer
from kgen.problems.files import Entry
from kgen.runtime import binary_key, visible_targets
from kgen.selection.choice import choose
from kgen.tuner import executors, run
from kgen.tuner.errors import TuneError
from kgen.tuner.jobs import Outcome
from kgen.tuner.session import precompile, tune

PROBLEM, SHAPE = Problem(make_layer("avg_pool1d", {"kernel_size": 3, "stride": 2})), (4, 3, 101)
ENTRY = Entry(PROBLEM, SHAPE)
DEFAULT = default_config(PROBLEM, H100, SHAPE)
OTHERS = [config for config in ranked_guesses(PROBLEM, H100, SHAPE) if config != DEFAULT]


@pytest.fixture
def plant(emulated_gpu, monkeypatch):
    """Limits the search to the default and the configs that are planted."""

    def plant(behaviours):
        monkeypatch.setenv("PLANTED", json.dumps({str(config): what for config, what in behaviours.items()}))
        allowed = [config for config in dict.fromkeys([DEFAULT, *behaviours]) if config != PYTORCH]
        monkeypatch.setattr(run, "ranked_guesses", lambda *_: allowed)
        monkeypatch.setattr(run, "predicted_us", lambda _, config, **__: 1.0 if config in allowed else float("inf"))

    return plant


def statuses():
    return {trial.config: trial.status for trial in cache.trials(PROBLEM, H100.name, SHAPE)}


def test_wrong_crashing_and_hanging_candidates_do_not_win_and_the_search_goes_on(plant, monkeypatch):
    wrong, crashing, hanging, subtle, good = OTHERS[:5]
    plant({wrong: "wrong", crashing: "crash", hanging: "hang", subtle: "wrong at full size", good: 500})
    monkeypatch.setattr(executors, "HANG_S", 4)
    (result,) = tune([ENTRY], budget=300)

    assert (result.outcome, result.winner.config, result.winner.time_us) == (Outcome.TUNED, good, 500)
    found = statuses()
    assert [found[config] for config in OTHERS[:5]] == ["wrong", "crashed", "timeout", "wrong", "ok"]
    assert cache.all_winners() == [result.winner]
    assert cache.binary(binary_key(plan(PROBLEM, good, H100, Call(SHAPE)).source, H100)).data[:4] == b"\x7fELF"

    (again,) = tune([ENTRY])
    assert (again.outcome, again.winner) == (Outcome.SKIPPED, result.winner)


def test_ctrl_c_keeps_the_best_so_far_and_the_next_run_resumes(plant):
    plant({PYTORCH: 50} | {config: 900 - 100 * place for place, config in enumerate(OTHERS[:5])})
    pressed = []

    def press_once(progress):
        if progress.trials and not pressed:
            pressed.append(True)
            raise KeyboardInterrupt

    (first,) = tune([ENTRY], budget=300, on_progress=press_once)
    assert first.outcome == Outcome.INTERRUPTED
    assert first.winner.runner_up in statuses() and cache.all_winners() == [first.winner]

    (second,) = tune([ENTRY], budget=300)
    assert (second.outcome, second.winner.config, second.winner.runner_up) == (Outcome.TUNED, PYTORCH, OTHERS[4])
    tried = [trial.config for trial in cache.all_trials()]
    assert len(tried) == len(set(tried)) and second.trials < len(tried) - 1


def test_pytorchs_op_does_not_win_with_a_wrong_result(plant):
    plant({PYTORCH: "wrong"})
    (result,) = tune([ENTRY], budget=300)
    assert result.outcome == Outcome.TUNED and result.winner.config.knobs == DEFAULT.knobs
    assert result.winner.torch_us < result.winner.time_us and "PyTorch's op was faster, but failed" in result.note
    assert statuses()[PYTORCH] == Status.WRONG and tune([ENTRY])[0].outcome == Outcome.SKIPPED


def test_a_fused_layer_is_a_job_of_its_own_that_opens_with_the_unfused_winner(emulated_gpu, monkeypatch):
    plain, shape = Problem(make_layer("conv1d", {"in_channels": 2, "out_channels": 2, "kernel_size": 3})), (2, 2, 40)
    residual = Expression((FusedOperand("ncl", "float32"),), (("add", "x", "a0"),), (("v0", "float32"),))
    fused = replace(plain, fusion=Fusion(epilogue=residual), output_layout="channels_last")
    default = default_config(fused, H100, shape)
    unfused = next(each for each in ranked_guesses(fused, H100, shape)[::-1] if each.strategy == default.strategy)
    cache.save_winner(Winner(plain, H100.name, shape, unfused, 5.0))
    monkeypatch.setenv("PLANTED", json.dumps({str(unfused): 200, "pytorch": 100}))
    monkeypatch.setattr(run, "ranked_guesses", lambda *_: [default])
    monkeypatch.setattr(run, "predicted_us", lambda _, config, **__: 1 if config in (default, unfused) else math.inf)
    (result,) = tune([Entry(fused, shape)], budget=300)
    assert (result.winner.problem, result.winner.config, result.winner.runner_up) == (fused, PYTORCH, unfused)


def test_the_smallest_budget_hides_no_better_shipped_winner(plant, monkeypatch):
    plant({OTHERS[0]: 100})
    shipped = Winner(PROBLEM, H100.name, SHAPE, replace(OTHERS[0], exact=True), 90.0, shipped=True)
    monkeypatch.setattr(cache.store, "shipped_winners", lambda _: (shipped,))
    monkeypatch.setattr(run, "HEAD_START", 0)
    monkeypatch.setattr(run.TuningRun, "_has_room", lambda self: not self._candidates.pending)
    (result,) = tune([ENTRY], budget=1e-6)
    assert (result.winner.config, result.winner.time_us) == (OTHERS[0], 100)
    assert cache.all_winners() == [result.winner]


def test_two_gpus_share_a_list_and_a_layer_that_is_too_large_fails_alone(plant, monkeypatch):
    plant({})
    monkeypatch.setattr("kgen.tuner.executors.visible_targets", lambda: [H100, H100])
    huge, empty = Entry(PROBLEM, (2**20, 1000, 10**5)), Entry(PROBLEM, (0, 3, 101))
    results = tune([ENTRY, huge, empty, replace(ENTRY, shape=(4, 3, 99))], budget=300)
    assert [result.outcome for result in results] == [Outcome.TUNED, Outcome.FAILED, Outcome.SKIPPED]
    assert "too large for this GPU" in results[1].note
    assert results[0].entry.count == 2 and [winner.shape for winner in cache.all_winners()] == [SHAPE]


def test_with_no_gpu_it_stores_a_checked_estimate_and_keeps_measured_winners(monkeypatch):
    monkeypatch.setattr("kgen.tuner.executors.visible_targets", list)
    target = TARGETS["A100"]
    config = ranked_guesses(PROBLEM, target, SHAPE)[-1]
    measured = Winner(PROBLEM, target.name, (4, 3, 200), config, time_us=3.0)
    cache.save_winner(measured)
    near, same = tune([ENTRY, Entry(PROBLEM, measured.shape)], target=target, force=True)

    assert (near.outcome, near.winner) == (Outcome.ESTIMATED, Winner(PROBLEM, target.name, SHAPE, config))
    assert "checked on the emulator" in near.note and same.outcome == Outcome.ESTIMATED
    assert set(cache.all_winners()) == {measured, near.winner}
    assert cache.binary(binary_key(plan(PROBLEM, config, target, Call(SHAPE)).source, target))


def test_with_no_gpu_a_layer_too_large_for_the_named_one_is_refused(monkeypatch):
    monkeypatch.setattr("kgen.tuner.executors.visible_targets", list)
    (result,) = tune([Entry(PROBLEM, (2**20, 3, 2**20))], target=TARGETS["L4"])
    assert result.outcome == Outcome.FAILED and "too large for NVIDIA L4" in result.note
    assert cache.all_winners() == []


def test_an_unsupported_gpu_is_named_and_nothing_is_estimated_in_its_place(monkeypatch):
    monkeypatch.setattr("kgen.tuner.executors.visible_targets", lambda: [replace(H100, name="Tesla T4", capability=75)])
    with pytest.raises(TuneError, match="Tesla T4 is unsupported"):
        tune([ENTRY])


def test_ctrl_c_during_an_estimate_stores_nothing(monkeypatch):
    monkeypatch.setattr("kgen.tuner.executors.visible_targets", list)
    presses = [KeyboardInterrupt]

    def press_once(_):
        if presses:
            raise presses.pop()

    assert [result.outcome for result in tune([ENTRY], on_progress=press_once)] == [Outcome.INTERRUPTED]
    assert cache.all_winners() == []


def test_precompiling_stores_every_kernel_that_a_list_can_run_at_any_size():
    exact = replace(OTHERS[0], exact=True)
    cache.save_winner(Winner(PROBLEM, H100.name, SHAPE, exact, time_us=3.0))
    count = precompile([ENTRY, replace(ENTRY, shape=(0, 3, 9))], H100)
    assert count == len({exact, OTHERS[0], *default_configs(PROBLEM, H100)})
    for shape in [SHAPE, *itertools.product((1, 4, 300), (3, 512), (3, 101, 5000, 10**5))]:
        config = choose(PROBLEM, shape, H100).config
        assert cache.binary(binary_key(plan(PROBLEM, config, H100, Call(shape)).source, H100))


@pytest.mark.parametrize("budget", [0, -1, float("nan"), float("inf")])
def test_a_budget_must_be_a_positive_number(budget):
    with pytest.raises(ValueError, match="budget"):
        tune([ENTRY], budget)


def test_a_script_without_a_main_guard_tunes_a_model_once_and_its_live_modules_use_the_winner(tmp_path, device):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch, kgen\n"
        "print('started')\n"
        f"model, x = kgen.nn.AvgPool1d(3, 2), torch.randn(4, 3, 101, device='{device}')\n"
        "print(kgen.explain(model, x).rows[0].why)\n"
        "kgen.tune(model, x, budget=1)\n"
        "print(kgen.explain(model, x).rows[0].why)\n"
    )
    lines = subprocess.run([sys.executable, script], stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["started", "default,", "estimate" if device == "cpu" else "tuned"]


@pytest.mark.gpu
def test_on_a_gpu_every_pass_gets_a_measured_winner():
    layer = make_layer("conv1d", {"in_channels": 32, "out_channels": 48, "kernel_size": 3})
    results = tune(Entry(Problem(layer, "float16"), (4, 32, 3001)).training_passes(), budget=4, devices=[0])
    assert [result.outcome for result in results] == [Outcome.TUNED] * 3
    for result in results:
        winner = result.winner
        assert winner.gpu == torch.cuda.get_device_name(0) and 0 < winner.time_us <= 1.01 * winner.torch_us
        assert is_legal(winner.problem, winner.runner_up or winner.config, visible_targets()[0])
    assert {trial.status for trial in cache.all_trials()} == {Status.OK}


def test_the_best_trial_of_earlier_templates_is_timed_again(plant, monkeypatch):
    plant({OTHERS[-1]: 500})
    monkeypatch.setattr(run, "ranked_guesses", lambda *_: [DEFAULT])
    monkeypatch.setattr("kgen.tuner.search.Search._sample", lambda *_: None)
    cache.save_trials(cache.Trial(PROBLEM, H100.name, SHAPE, OTHERS[-1], Status.OK, 7.0, revision="earlier"))
    (result,) = tune([ENTRY], budget=300)
    assert (result.winner.config.knobs, result.winner.time_us) == (OTHERS[-1].knobs, 500)
