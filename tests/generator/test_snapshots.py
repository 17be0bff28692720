"""The source of one config of each strategy, stored so that a change to a kernel shows in review.

After such a change, rewrite the stored files with `python -m tests.generator.test_snapshots`.
"""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from kgen.generator import H100, STRATEGIES, plan, standalone
from kgen.problems import Call
from tests.support import random_case

SNAPSHOTS = Path(__file__).with_name("snapshots")


def source_of(strategy):
    problem, config, shape = random_case(random.Random(0), strategy, H100)
    return standalone(plan(problem, replace(config, exact=False), H100, Call(shape)).source)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_source_is_the_stored_one(strategy):
    assert source_of(strategy) == (SNAPSHOTS / f"{strategy}.cu").read_text("utf-8")


if __name__ == "__main__":
    for name in STRATEGIES:
        (SNAPSHOTS / f"{name}.cu").write_text(source_of(name), "utf-8")
