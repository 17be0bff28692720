"""Approximate ops appear only where the layer's own rounding hides them."""

from dataclasses import replace

import pytest

from kgen.ops import Fusion, make_layer
from kgen.problems import Problem
from tests.expressions import expression

LAYER = make_layer("conv1d", {"in_channels": 4, "out_channels": 4, "kernel_size": 3})
SNAKE = "mul x a0; sin_squared v0; div v1 a0; add x v2; silu v3; sigmoid a0; mul v4 v5"


def quick_ops(problem):
    return [op for op, *_ in problem.fusion.epilogue.steps if op.startswith("quick_")]


def test_full_float32_stays_accurate_whatever_the_problem_was_before():
    problem = Problem(LAYER, "float32", tf32=True, fusion=Fusion(epilogue=expression(SNAKE, "c")))
    assert quick_ops(problem) == ["quick_sin_squared", "quick_silu"]
    assert quick_ops(replace(problem, tf32=False)) == []
    assert replace(replace(problem, tf32=False), tf32=True) == problem


@pytest.mark.parametrize(
    "steps",
    [
        "mul x a0; sin_squared v0",
        "mul x a0; sin_squared v0; add v1 a0",
        "mul x a0; sin_squared v0; div a0 v1; add x v2",
        "mul x a0; sin_squared v0; add x v1; mul v2 v1",
    ],
)
def test_a_squared_sine_that_is_not_snake_stays_accurate(steps):
    assert quick_ops(Problem(LAYER, "bfloat16", fusion=Fusion(epilogue=expression(steps, "c")))) == []


@pytest.mark.parametrize(
    ("steps", "axes", "is_quick"),
    [
        ("mul a0 a1; sin v0; cos v0; mul v1 v2; mul x v3", "ncl", True),
        ("mul a0 a1; sin v0; cos v0; mul v1 v2; mul x v3", "l", False),  # a rotary embedding's angles are large
        ("sin a1; cos a1; mul v0 v1; mul x v2", "ncl", False),
        ("mul a0 a1; sin v0; mul x v1", "ncl", False),
        ("mul a0 a1; sin v0; cos v0; mul v1 v2", "ncl", False),
    ],
)
def test_only_snakes_derivative_takes_the_quick_sine_and_cosine(steps, axes, is_quick):
    problem = Problem(LAYER, "bfloat16", fusion=Fusion(epilogue=expression(steps, "c", axes)))
    assert quick_ops(problem) == ["quick_sin", "quick_cos"] * is_quick
