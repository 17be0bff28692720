"""Fused expressions: their validation, their JSON, and their rewriting."""

import json
import math
import pickle
import random
import subprocess
import sys

import pytest
import torch

from kgen.ops import Expression, FusedOperand, Fusion, LayerError, simplify
from kgen.ops.fusion import MAX_OPERANDS, MAX_STEPS, constant
from kgen.ops.pytorch_elementwise import evaluate
from kgen.problems import Problem, make_layer
from tests.expressions import expression, parse_steps, random_expression
from tests.support import random_fused_call

LAYER = make_layer("conv1d", {"in_channels": 6, "out_channels": 4, "kernel_size": 3})
VALID = {"operands": [["c", "float32", "contiguous"]], "steps": ["add x a0"], "results": [["v0", "float32"]]}


def test_fused_problems_survive_json():
    rng = random.Random(0)
    for _ in range(200):
        problem, _ = random_fused_call(rng)
        assert Problem.from_json(json.loads(json.dumps(problem.to_json()))) == problem


def test_a_problem_from_another_process_has_this_ones_hash():
    problem, _ = random_fused_call(random.Random(0))
    code = "import pickle, sys; p = pickle.load(sys.stdin.buffer); hash(p); pickle.dump(p, sys.stdout.buffer)"
    other = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(problem), capture_output=True, check=True)
    assert pickle.loads(other.stdout) in {problem}


@pytest.mark.parametrize("value", [0.1, -0.0, 1e-45, 1e-5, 1.1e-4, 1e15, 1e16, 3.4e38, 1e39, -math.inf, math.nan, 7])
def test_every_number_is_a_valid_argument_and_keeps_its_float32_bits(value):
    (got,) = evaluate(Expression((), (), ((constant(value), "float32"),)), torch.zeros(1), [])
    assert repr(got.item()) == repr(torch.tensor(value, dtype=torch.float64).float().item())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"steps": ["add x v0"]}, "neither an earlier value"),
        ({"steps": ["add x a1"]}, "neither an earlier value"),
        ({"steps": ["add x 0.1"]}, "float32 number"),
        ({"steps": ["add x 1.0);trap("]}, "neither an earlier value"),
        ({"steps": ["add x 1.0\n"]}, "neither an earlier value"),
        ({"steps": ["add x"]}, "takes 2 arguments"),
        ({"steps": ["lgamma x"]}, "not one of"),
        ({"steps": [3]}, "object of operands"),
        ({"steps": ["neg x"] * (MAX_STEPS + 1)}, "at most"),
        ({"operands": VALID["operands"] * (MAX_OPERANDS + 1)}, "at most"),
        ({"operands": [["cn", "float32"]]}, "axes"),
        ({"operands": [["c", "int64"]]}, "dtype"),
        ({"operands": [["c", "float32", "channels_last"]]}, "layout"),
        ({"operands": [["c"]]}, "object of operands"),
        ({"results": []}, "1 to 4 results"),
        ({"results": [["v1", "float32"]]}, "neither an earlier value"),
        ({"results": [["v0", "float64"]]}, "not one of"),
        ({"source": "x"}, "object of operands"),
    ],
)
def test_a_bad_expression_is_refused(change, reason):
    assert Fusion.from_json({"epilogue": VALID}).epilogue == expression("add x a0", "c")
    with pytest.raises(LayerError, match=reason):
        Fusion.from_json({"epilogue": VALID | change})


@pytest.mark.parametrize(
    "data",
    [
        [],
        {"middle": VALID},
        {"prologue": None},
        {"input_dtype": "bool"},
        {"prologue": VALID | {"results": VALID["results"] * 2}},
        {"prologue": VALID | {"operands": [["ncl", "float32", "channels_last"]]}},
    ],
)
def test_a_bad_fusion_is_refused(data):
    with pytest.raises(LayerError, match="fusion"):
        Fusion.from_json(data)


def test_a_prologue_must_give_the_problems_dtype():
    with pytest.raises(LayerError, match="must give float16"):
        Problem(LAYER, "float16", fusion=Fusion(expression("relu x")))


def test_a_fused_kernels_operands():
    residual = FusedOperand("ncl", "float16", "channels_last")
    epilogue = Expression((residual,), parse_steps("add x a0; gt v0 0"), (("v0", "float32"), ("v1", "bool")))
    fusion = Fusion(expression("mul x a0", "nl bool", dtype="float16"), epilogue, "float32", "bfloat16")
    operands = Problem(LAYER, "float16", fusion=fusion).operands((2, 6, 10))
    assert [(each.name, each.shape, each.dtype, each.layout == "channels_last") for each in operands] == [
        ("x", (2, 6, 10), "float32", False),
        ("w", (4, 6, 3), "float16", False),
        ("bias", (4,), "bfloat16", False),
        ("p0", (2, 1, 10), "bool", False),
        ("e0", (2, 4, 8), "float16", True),
        ("y", (2, 4, 8), "float32", False),
        ("y1", (2, 4, 8), "bool", False),
    ]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("neg x; exp v0; add v1 1; div x v2", "silu x"),
        ("neg x; exp v0; add 1 v1; reciprocal v2; mul v3 1; mul v4 x", "silu x"),
        ("mul x 0.5; mul x 0.7071067811865476; erf v1; add v2 1; mul v0 v3", "gelu x"),
        (
            "mul 0.5 x; pow x 3; mul v1 0.044715; add x v2; mul v3 0.7978845608028654; tanh v4; add v5 1; mul v0 v6",
            "gelu_tanh x",
        ),
        ("mul x a0; sin v0; pow v1 2; mul a0 v2; add x v3", "mul x a0; sin_squared v0; mul a0 v1; add x v2"),
        ("exp x; exp x; log x; sub v0 v1", "exp x; sub v0 v0"),
        ("pow x -2", "mul x x; reciprocal v0"),
        ("neg x; exp v0; add v1 1; div a0 v2", None),
        ("sigmoid x; to_bfloat16 v0; mul x v1", None),
        ("pow 2 x", None),
    ],
)
def test_rewrites(given, expected):
    given = expression(given, "c")
    assert simplify(given) == (expression(expected, "c") if expected else given)
    x, operands = torch.linspace(-9, 9, 101).view(1, 1, -1), [torch.full((1, 1, 1), 1.3)]
    torch.testing.assert_close(evaluate(simplify(given), x, operands), evaluate(given, x, operands))


def test_rewriting_keeps_every_result_of_random_expressions():
    rng = random.Random(0)
    for _ in range(200):
        given = random_expression(rng, ["float32"] * 3)
        x, operands = torch.randn(2, 3, 5), [torch.randn(each.shape((2, 3, 5))) for each in given.operands]
        got, expected = (evaluate(each, x, operands) for each in (simplify(given), given))
        torch.testing.assert_close(got, expected, equal_nan=True)


def test_an_expression_that_would_outgrow_the_limit_stays():
    given = expression("pow x 3;" + ";".join(f"pow v{index} 3" for index in range(MAX_STEPS - 1)))
    assert simplify(given) == given
