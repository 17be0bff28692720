"""Files of earlier versions open whole, and fused problems keep apart from plain ones."""

import json
import multiprocessing
import os
import shutil
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

from kgen import cache
from kgen.cache import database, formats
from kgen.generator import H100
from kgen.problems.files import FileError, read_layers
from kgen.selection.choice import choose
from tests.cache.records import CONV, FUSED, SHAPE, TRIAL, finish, start, winner

# Written by the first release, and never to be regenerated. Every strategy of that release wins in it, with a config
# that was not the default. layers.json lists the same problems.
SAMPLE = Path(__file__).with_name("version_1_tuned")
VARIANTS = [CONV, FUSED, replace(CONV, output_layout="channels_last"), replace(FUSED, output_layout="channels_last")]


def check_sample_serves():
    stored = json.loads((SAMPLE / "winners.json").read_bytes())["winners"]
    for item, each in zip(stored, cache.read_winners(SAMPLE / "winners.json"), strict=True):
        choice = choose(each.problem, each.shape, H100)
        assert (choice.origin, choice.config, choice.config.strategy) == (
            "tuned",
            each.config,
            item["config"]["strategy"],
        )


def format_version():
    return database.query("PRAGMA user_version")[0][0]


def test_a_version_1_cache_serves_unchanged_and_its_keys_still_match():
    shutil.copytree(SAMPLE, cache.path().parent)
    check_sample_serves()
    assert cache.path().read_bytes() == (SAMPLE / "cache.db").read_bytes()
    merged = cache.merge(cache.read_winners(SAMPLE / "winners.json"))
    assert (merged.added, merged.replaced, format_version()) == (0, 0, database.VERSION)
    assert cache.prune().winners == 0


def test_a_version_1_winners_file_serves_and_its_layer_file_names_the_same_problems():
    cache.merge(cache.read_winners(SAMPLE / "winners.json"))
    check_sample_serves()
    listed = {(entry.problem, H100.name, entry.shape) for entry in read_layers(SAMPLE / "layers.json")}
    assert listed == {each.key for each in cache.all_winners()}


def test_a_read_only_version_1_cache_serves_with_no_warning(monkeypatch):
    def as_reader():
        warnings.simplefilter("error", cache.CacheWarning)
        expected = cache.read_winners(SAMPLE / "winners.json")
        if os.geteuid() == 0:  # whom no permission binds
            os.setuid(65534)
        assert all(each in cache.winners(each.problem.layer) for each in expected)

    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("KGEN_CACHE_DIR", folder)
        shutil.copy(SAMPLE / "cache.db", folder)
        cache.path().chmod(0o444)
        os.chmod(folder, 0o555)
        finish(start(as_reader))


def test_processes_that_write_to_a_version_1_cache_at_once_lose_nothing():
    def work(rank):
        warnings.simplefilter("error", cache.CacheWarning)
        together.wait()
        cache.save_winner(replace(winner(rank + 1), problem=FUSED))
        assert old <= set(cache.all_winners())

    shutil.copytree(SAMPLE, cache.path().parent)
    old, together = set(cache.all_winners()), multiprocessing.get_context("fork").Barrier(6)
    finish(*[start(work, rank) for rank in range(6)])
    assert set(cache.all_winners()) == old | {replace(winner(rank + 1), problem=FUSED) for rank in range(6)}


def test_each_fusion_and_output_layout_has_its_own_winner_and_trials(tmp_path):
    winners = {replace(winner(time_us=1.0 + index), problem=problem) for index, problem in enumerate(VARIANTS)}
    other_layer = replace(winner(), problem=replace(FUSED, layer=replace(CONV.layer, groups=2)))
    cache.merge([*winners, other_layer])
    cache.save_trials(*(replace(TRIAL, problem=problem) for problem in VARIANTS))
    assert set(cache.winners(CONV.layer)) == winners
    assert all(cache.trials(each, H100.name, SHAPE) == [replace(TRIAL, problem=each)] for each in VARIANTS)
    (tmp_path / "file").write_text(cache.winners_text(winners))
    assert set(cache.read_winners(tmp_path / "file")) == winners


@pytest.mark.parametrize("step", ["trap x", "mul x 2.0);trap(", "mul x v0", "mul x"])
def test_an_imported_fusion_holds_only_known_names_and_numbers(tmp_path, step):
    text = cache.winners_text([replace(winner(), problem=FUSED)])
    (tmp_path / "file").write_text(text.replace("mul x 2.0", step))
    with pytest.raises(FileError, match="entry 1: field 'fusion'"):
        cache.read_winners(tmp_path / "file")


def test_a_time_that_only_version_1_let_in_is_read_as_the_least():
    cache.merge([winner(torch_us=5e-324)])
    assert cache.all_winners() == [winner(torch_us=formats.LEAST_US)]
