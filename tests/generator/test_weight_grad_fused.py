"""The weight gradient's prologue and epilogue, on each path that x, the operands and the results can take."""

from dataclasses import replace

import pytest
import torch

from kgen.check.checker import Checker, check, default_backend
from kgen.check.operands import Operands
from kgen.generator import H100, plan
from kgen.generator.conv.weight_grad.norm_gradients import MOST_NORMS, NormGradients
from kgen.ops import Expression, FusedOperand, Fusion, LayerError
from kgen.problems import Call
from kgen.runtime import compile_cubin
from tests.expressions import expression
from tests.generator.test_weight_grad import (
    TILES,
    UP,
    best_of_each_strategy,
    gradient,
    short,
    sliding,
    tensor,
    variants,
)

FILLS = ("normal", "integers", "special")
TO_FLOAT32 = Fusion(epilogue=expression(""), bias_dtype="float32")


def affine(dtype):
    """It makes something of a zero, and differs for each item and channel. Whole numbers stay whole."""
    return Fusion(expression("mul x a0; add v0 a1; add v1 1", "c", "nc", dtype=dtype))


def masked(dtype):
    """The input has another dtype, and there is an operand for each way to vary along a row."""
    prologue = expression("where a0 x 2; add v0 a1; add v1 a2", "ncl bool", "nl float16", "cl", dtype=dtype)
    return Fusion(prologue, input_dtype="bfloat16" if dtype == "float32" else "float32")


def snake(dtype):
    steps = "mul x a0; sin_squared v0; add a0 1e-9; reciprocal v2; mul v1 v3; add x v4"
    return replace(TO_FLOAT32, prologue=expression(steps, "c", dtype=dtype))


@pytest.mark.parametrize("fusion", [affine, masked])
@pytest.mark.parametrize(("problem", "config", "tile"), TILES.values(), ids=TILES)
def test_prologues_around_a_tile(problem, config, tile, fusion):
    problem, config = replace(problem, fusion=fusion(problem.dtype)), variants(config)[-1]
    for length, misalign, sliced in ((tile, 0, False), (tile - 1, (1, 3, 2), False), (3 * tile + 2, 0, True)):
        check(problem, config, (3, problem.layer.in_channels, length), fills=FILLS, misalign=misalign, sliced=sliced)


EPILOGUES = {
    "float32 results": TO_FLOAT32,
    "only the bias in float32": Fusion(bias_dtype="float32"),
    "scaled and accumulated": Fusion(
        epilogue=expression("mul x a0; add v0 a1; add v1 a2", "nc", "ncl", "l bfloat16", dtype="float16")
    ),
}


@pytest.mark.parametrize(
    "config", [tensor(16, paired=1), sliding(3), short(32, 16)], ids=lambda config: config.strategy
)
@pytest.mark.parametrize("fusion", EPILOGUES.values(), ids=EPILOGUES)
def test_epilogues_with_and_without_splits(fusion, config):
    problem, target = replace(gradient(6, 11, 3, "bfloat16"), fusion=fusion), default_backend().plan_target
    shapes = (1, 6, 20), (8, 6, 900)
    assert [plan(problem, config, target, Call(shape)).schedule.sizes.splits > 1 for shape in shapes] == [False, True]
    for shape in shapes:
        for misalign in (0, 1):
            check(problem, config, shape, fills=FILLS, misalign=misalign)


@pytest.mark.parametrize("config", [tensor(8), sliding(1)], ids=lambda config: config.strategy)
def test_float32_results_are_not_rounded_on_the_way(config):
    problem, backend = replace(gradient(8, 8, 1, "bfloat16"), fusion=TO_FLOAT32), default_backend()
    operands = Operands(problem, (1, 8, 257), backend.device)
    x, dy, dw, dbias = operands.arguments
    backend.bind(plan(problem, config, backend.plan_target, operands.call))(x.fill_(1), dy.fill_(1), dw, dbias)
    assert dw.dtype == dbias.dtype == torch.float32
    assert dw.unique().tolist() == dbias.unique().tolist() == [257]  # bfloat16 has no such number


@pytest.mark.parametrize("bias", [False, True])
def test_pytorch_computes_the_same(bias):
    fusion = replace(EPILOGUES["scaled and accumulated"], prologue=affine("float32").prologue, bias_dtype="float16")
    problem = replace(gradient(4, 6, 3, tf32=False, padding=2, bias=bias), fusion=fusion)
    operands = Operands(problem, (2, 4, 9), default_backend().device)
    names = [each and each.name for each in operands.described]
    assert names == ["x", "dy", "p0", "p1", "e0", "e1", "e2", "dw", "dbias" if bias else None]
    Checker(operands).check_pytorch()


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (expression("", results=(("x", "float32"), ("x", "float16"))), "one floating-point result"),
        (expression("gt x 0", dtype="bool"), "one floating-point result"),
        (Expression((FusedOperand("ncl", "float32", "channels_last"),), (), (("a0", "float32"),)), "contiguous"),
    ],
)
def test_other_epilogues_are_refused(epilogue, message):
    with pytest.raises(LayerError, match=message):
        replace(gradient(4, 4, 3), fusion=Fusion(epilogue=epilogue))


@pytest.mark.parametrize(
    "problem",
    [gradient(192, 192, 7, "bfloat16", padding=3), gradient(192, 96, 4, "bfloat16", UP, stride=2, padding=1)],
    ids=["x is shifted", "x is plain"],
)
def test_a_snake_does_not_spill(problem):
    problem, shape = replace(problem, fusion=snake(problem.dtype)), (16, 192, 8448)
    for config in best_of_each_strategy(problem, H100, shape):
        assert compile_cubin(plan(problem, config, H100, Call(shape)).source, H100).spill_bytes == 0, config


def test_the_most_norms_of_one_launch_compile():
    kernel = NormGradients(((64, 32, 3),) * MOST_NORMS, "float32")
    assert compile_cubin(kernel.source, H100).spill_bytes == 0
    with pytest.raises(ValueError, match=f"1 to {MOST_NORMS} weights"):
        replace(kernel, shapes=(*kernel.shapes, (1, 1, 1)))


@pytest.mark.parametrize("streams", [3, 6])
def test_a_prologue_that_takes_many_registers_leaves_a_guess_that_runs(streams):
    """The widest blocks of some guesses then no longer fit a multiprocessor."""
    steps = "; ".join(f"add {f'v{nth - 1}' if nth else 'x'} a{nth}" for nth in range(streams))
    fusion = Fusion(expression(steps, *["ncl"] * streams, dtype="bfloat16"))
    problem, shape = replace(gradient(64, 8, 3, "bfloat16", UP, stride=3, groups=8), fusion=fusion), (3, 64, 8)
    for config in best_of_each_strategy(problem, default_backend().target, shape):
        check(problem, config, shape, fills=["integers"])
