import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from kgen import cache
from kgen.generator import H100, STRATEGIES, AddedKnob, Config, RenamedKnob, is_legal, migrate, plans
from kgen.generator.conv.direct.frames import Frames, FramesKnobs
from kgen.generator.registry import ALL_STRATEGIES
from kgen.selection.choice import choose

SAMPLE = Path(__file__).parent.parent / "cache/version_1_tuned"


@dataclass(frozen=True)
class LaterKnobs:
    warps: int
    a_rows: int
    b_rows: int
    depth: int
    stages: int


class LaterFrames(Frames):
    """As a later version might have it: one knob was added, and two were renamed."""

    knobs_type = LaterKnobs
    knob_changes = (AddedKnob("buffers", 2), RenamedKnob("chunk", "depth"), RenamedKnob("buffers", "stages"))

    def __init__(self, problem, target, knobs):
        super().__init__(problem, target, FramesKnobs(knobs.warps, knobs.a_rows, knobs.b_rows, knobs.depth))

    @classmethod
    def space(cls, problem, target):
        space = dict(Frames.space(problem, target))
        return space and {"depth": space.pop("chunk"), **space, "stages": (2, 3)}


@pytest.fixture
def upgrade(monkeypatch):
    def forget():
        for function in (plans.spaces, plans.instantiate, cache.formats._config):
            function.cache_clear()

    def install():
        for table in (STRATEGIES, ALL_STRATEGIES):
            monkeypatch.setitem(table, Frames.name, LaterFrames)
        forget()

    yield install
    forget()


def frames_winner():
    return next(each for each in cache.read_winners(SAMPLE / "winners.json") if each.config.strategy == Frames.name)


def test_a_stored_winner_stays_in_use_when_its_knobs_change(upgrade):
    old = frames_winner()
    knobs = dict(old.config.knobs)
    expected = Config.of(Frames.name, {"depth": knobs.pop("chunk"), **knobs, "stages": 2}, old.config.exact)
    upgrade()
    assert not is_legal(old.problem, old.config, H100)
    assert frames_winner().config == expected
    shutil.copytree(SAMPLE, cache.path().parent, dirs_exist_ok=True)
    found = choose(old.problem, old.shape, H100)
    assert (found.origin, found.config) == ("tuned", expected)


def test_a_present_or_unknown_config_is_unchanged(upgrade):
    upgrade()
    present = Config.of(Frames.name, {"warps": 4, "a_rows": 2, "b_rows": 2, "depth": 16, "stages": 3}, exact=True)
    for config in (present, Config.of("removed", {"chunk": 1})):
        assert migrate(config) == config
