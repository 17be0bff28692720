import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from kgen import cache
from kgen.cache import Binary, Status, Trial, Winner, shipped
from kgen.cache.manage import Merged, Pruned
from kgen.generator import H100, PYTORCH, Config, default_config
from kgen.problems import Problem, make_layer
from kgen.problems.files import FileError
from tests.cache.records import CONFIG, CONV, SHAPE, TRIAL, winner

# Written by the first release, and never to be regenerated: every later one must read them.
VERSION_1 = Path(__file__).with_name("version_1")
POOL = Problem(
    make_layer("max_pool2d", {"kernel_size": (3, 2), "stride": 2, "ceil_mode": True}), "bfloat16", "channels_last"
)
WINNERS_1 = {
    Winner(CONV, "NVIDIA H100 80GB HBM3", (2, 4, 64), replace(CONFIG, exact=True), 5.25, 10.5, 1.1),
    Winner(replace(CONV, pass_="grad_input"), "NVIDIA L4", (2, 4, 64), PYTORCH, 7.0, 7.0, 2.0, runner_up=CONFIG),
    Winner(POOL, "NVIDIA H100 80GB HBM3", (1, 3, 9, 8), CONFIG),
}
TRIALS_1 = [
    Trial(CONV, "NVIDIA L4", (2, 4, 64), CONFIG, Status.OK, 5.25, 40, 8, revision="first"),
    Trial(CONV, "NVIDIA L4", (2, 4, 64), Config("other"), Status.WRONG, detail="y[0] is 1", revision="first"),
]


def test_a_version_1_cache_is_read_and_written():
    shutil.copytree(VERSION_1, cache.path().parent)
    assert {*cache.winners(CONV.layer), *cache.winners(POOL.layer)} == WINNERS_1
    assert cache.trials(CONV, "NVIDIA L4", (2, 4, 64)) == TRIALS_1
    assert cache.binary("key") == Binary(b"cubin", 40, 8)
    assert cache.merge([*WINNERS_1, winner(7)]) == Merged(added=1, replaced=0, kept=3)


def test_a_version_1_export_is_read():
    assert set(cache.read_winners(VERSION_1 / "winners.json")) == WINNERS_1


def test_an_export_has_one_winner_a_line_in_a_fixed_order():
    text = cache.winners_text(WINNERS_1)
    assert text == cache.winners_text(reversed(list(WINNERS_1)))
    assert len(text.splitlines()) == len(WINNERS_1) + 2


def test_a_merge_keeps_the_better_measured_winner():
    cache.merge([winner(1), winner(2), winner(3), winner(4, None)])
    merged = cache.merge([winner(1, 4.0), winner(2, 6.0), winner(3, None), winner(4, 9.0), winner(5, None)])
    assert merged == Merged(added=1, replaced=2, kept=2)
    assert {w.shape[2]: w.time_us for w in cache.all_winners()} == {1: 4.0, 2: 5.0, 3: 5.0, 4: 9.0, 5: None}


def test_a_merge_prefers_a_winner_that_can_still_be_built():
    legal = winner(time_us=9.0, config=default_config(CONV, H100, SHAPE))
    cache.merge([winner(time_us=1.0), legal, winner(time_us=2.0)])
    assert cache.all_winners() == [legal]


def test_an_interrupted_merge_adds_nothing():
    def interrupted():
        yield winner(2)
        raise KeyboardInterrupt

    cache.save_winner(winner(1))
    with pytest.raises(KeyboardInterrupt):
        cache.merge(interrupted())
    assert cache.all_winners() == [winner(1)]


@pytest.mark.parametrize(
    "change",
    [
        {"gpu": "<script>"},
        {"gpu": "H100\n#include <x>"},
        {"config": {"strategy": "../tiles"}},
        {"config": {"strategy": "tiles", "knobs": {"threads": "1; trap()"}}},
        {"config": {"strategy": "tiles", "knobs": {"*/": 1}}},
        {"config": {"strategy": "tiles", "source": "x"}},
        {"runner_up": "tiles"},
        {"time_us": -1},
        {"torch_us": 5e-324},
        {"time_us": float("nan")},
        {"torch_us": "fast"},
        {"measured": False},
        {"cubin": "AAAA"},
    ],
)
def test_only_numbers_and_names_are_imported(tmp_path, change):
    data = json.loads(cache.winners_text([winner(1), winner(2)]))
    data["winners"][1] |= change
    (tmp_path / "file").write_text(json.dumps(data))
    with pytest.raises(FileError, match=f"entry 2: field '{next(iter(change))}'"):
        cache.read_winners(tmp_path / "file")


@pytest.mark.parametrize(
    ("text", "cause"), [("[]", "not a file from"), ('{"format": "kgen-winners", "version": 99}', "upgrade")]
)
def test_other_and_newer_files_are_refused(tmp_path, text, cause):
    (tmp_path / "file").write_text(text)
    with pytest.raises(FileError, match=cause):
        cache.read_winners(tmp_path / "file")


def test_prune_deletes_only_what_cannot_be_used():
    legal = default_config(CONV, H100, SHAPE)
    good = {winner(1, config=legal), winner(2, config=PYTORCH), replace(winner(3, config=legal), gpu="Future GPU")}
    cache.merge([*good, winner(4), winner(5, config=Config.of(legal.strategy, {"gone": 1}))])
    cache.save_trials(TRIAL, replace(TRIAL, revision="old"))
    cache.save_binary("key", Binary(b"cubin"))
    assert cache.prune(dry_run=True) == cache.prune() == Pruned(winners=2, trials=1, binaries=0)
    assert (set(cache.all_winners()), cache.all_trials()) == (good, [TRIAL])
    assert cache.prune(trials=True, binaries=True) == Pruned(winners=0, trials=1, binaries=1)


def test_shipped_winners_follow_the_users_and_can_be_turned_off(monkeypatch, request):
    monkeypatch.setattr(shipped, "SHIPPED", VERSION_1 / "winners.json")
    for memo in (shipped._by_layer, shipped._parsed):
        memo.cache_clear()
        request.addfinalizer(memo.cache_clear)
    cache.save_winner(winner())
    assert cache.winners(CONV.layer) == [winner()]
    monkeypatch.delenv("KGEN_SHIPPED")
    own, *rest = cache.winners(CONV.layer)
    assert (own, set(rest)) == (winner(), {replace(w, shipped=True) for w in WINNERS_1 if w.problem != POOL})
    assert cache.all_winners() == [winner()]


def test_every_shipped_winner_is_measured_legal_and_found(monkeypatch):
    monkeypatch.delenv("KGEN_SHIPPED")
    for each in cache.read_winners(shipped.SHIPPED):
        assert each.measured and not cache.is_stale(each), each
        assert replace(each, shipped=True) in cache.winners(each.problem.layer)
