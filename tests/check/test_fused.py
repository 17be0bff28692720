"""The check of fused problems admits right results, and refuses planted faults."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from kgen.check import checker, reference
from kgen.check.checker import Checker, WrongResult
from kgen.check.operands import FILLS, Operands
from kgen.ops import Fusion
from kgen.ops.pytorch_elementwise import evaluate
from kgen.problems import Problem, make_layer
from kgen.problems.pytorch import offsets_from_indices, pytorch_call
from tests.expressions import expression
from tests.support import SCALE, random_call, random_fused_call, random_planar_call

CPU = torch.device("cpu")
LEAKY_RELU = "gt x 0; mul x 0.1; where v0 x v1"
SNAKE = "mul x a0; sin_squared v0; mul v1 a1; add x v2"


def fused_planar_call(rng):
    return random_planar_call(rng, fused=True)


def float32_kernel(operands, fusion=None, spoil_sums=lambda sums: sums):
    """Does as a kernel must: it rounds the layer's input to the problem's dtype, and not its sums."""
    problem, tensors = operands.problem, operands.tensors
    fusion = problem.fusion if fusion is None else fusion
    source, written = operands.described[0].name, [each.name for each in operands.described if each and each.written]

    def kernel(*_):
        x = tensors[source]
        x = evaluate(fusion.prologue, x, fusion.prologue.pick(tensors, "p"))[0] if fusion.prologue else x
        inputs = {name: tensors[name].float() for name in ("w", "bias", "dy") if name in tensors}
        inputs |= {name: tensors[name] for name in {"offsets"} & tensors.keys()}
        inputs[source] = x.to(getattr(torch, problem.dtype)).float()
        plain = pytorch_call(problem.plain, operands.shape, inputs)()
        sums = spoil_sums(plain[written[0]])
        results = evaluate(fusion.epilogue, sums, fusion.epilogue.pick(tensors, "e")) if fusion.epilogue else [sums]
        for name, result in zip(written, results, strict=False):
            tensors[name].copy_(result)
        if "offsets" in written:
            plain["offsets"] = offsets_from_indices(problem.layer, operands.shape, plain["indices"])
        for name in plain.keys() & written[1:]:
            tensors[name].copy_(plain[name])

    return kernel


def fused_operands(dtype="float32", tf32=False, channels=8, **fusion):
    layer = make_layer("conv1d", {"in_channels": channels, "out_channels": 4, "kernel_size": 5, "padding": 2})
    return Operands(Problem(layer, dtype, tf32=tf32, fusion=Fusion(**fusion)), (2, channels, 40), CPU)


@pytest.mark.parametrize("piece_elements", [1500, reference.LEAST_PIECE])
def test_right_results_pass(monkeypatch, piece_elements):
    monkeypatch.setattr(reference, "LEAST_PIECE", piece_elements)
    rng = random.Random(piece_elements)
    for draw in [random_fused_call] * int(25 * SCALE) + [fused_planar_call] * int(8 * SCALE):
        problem, shape = draw(rng)
        operands = Operands(problem, shape, CPU, misalign=(1, 0, 3), sliced=rng.random() < 0.3)
        Checker(operands).check(float32_kernel(operands), FILLS)


def test_sums_that_are_off_by_a_few_percent_fail_wherever_that_shows():
    def results(operands, kernel):
        operands.fill("normal")
        kernel(*operands.arguments)
        written = (each for each in operands.problem.operands(operands.shape) if each and each.written)
        return torch.cat([operands.tensors[each.name].flatten().double() for each in written])

    rng, shown = random.Random(0), 0
    for _ in range(40):
        operands = Operands(*random_fused_call(rng), CPU)
        spoiled = float32_kernel(operands, spoil_sums=lambda sums: sums * 1.03)
        right = results(operands, float32_kernel(operands))
        # Some expressions keep only a sign, or make NaN of every sum.
        if not torch.allclose(results(operands, spoiled), right, rtol=0.01, atol=1e-5, equal_nan=True):
            shown += 1
            with pytest.raises(WrongResult):
                Checker(operands).check(spoiled)
    assert shown >= 30


def test_pytorchs_call_passes_its_own_check_and_has_the_problems_layouts(device):
    rng = random.Random(2)
    for draw in [random_call, random_fused_call] * int(25 * SCALE) + [random_planar_call, fused_planar_call] * 8:
        operands = Operands(*draw(rng), torch.device(device), sliced=rng.random() < 0.3)
        problem = operands.problem
        if device == "cuda" and (problem.layer.family, problem.pass_, problem.channels_last) == (
            "pool",
            "grad_input",
            True,
        ):
            continue  # PyTorch 2.11 gets some of these wrong
        if device == "cpu" and problem.layer.op == "avg_pool3d" and problem.dtype != "float32":
            continue  # PyTorch has no such kernel
        Checker(operands).check_pytorch()
        results = pytorch_call(problem, operands.shape, operands.tensors)()
        for each in operands.described:
            if each and each.written and each.name != "offsets":
                got, expected = results[each.name], operands.tensors[each.name]
                assert (got.shape, got.dtype) == (expected.shape, expected.dtype), problem
                assert got.squeeze().stride() == expected.squeeze().stride(), problem


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("op", ["conv1d", "avg_pool1d"])
def test_a_wrong_result_of_pytorch_fails(monkeypatch, op, dtype):
    def shifted(*args):
        return lambda: {name: result.roll(1, -1) for name, result in pytorch_call(*args)().items()}

    args = {"kernel_size": 3} | ({"in_channels": 64, "out_channels": 8} if op == "conv1d" else {})
    operands = Operands(Problem(make_layer(op, args), dtype, tf32=True, pass_="grad_input"), (2, 64, 50), CPU)
    monkeypatch.setattr(checker, "pytorch_call", shifted)
    with pytest.raises(WrongResult, match="dx"):
        Checker(operands).check_pytorch()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("side", ["prologue", "epilogue"])
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (LEAKY_RELU, LEAKY_RELU.replace("0.1", "0.11")),
        (SNAKE, SNAKE.replace("v1 a1", "v1 a0")),
        ("gt x 0; where v0 a0 a1", "ge x 0; where v0 a0 a1"),
        ("relu x", "gt x 0; where v0 x 0"),  # loses NaN
        ("tanh x", "sign x; mul v0 x; add v1 1; div x v2"),
    ],
)
def test_another_expression_fails(dtype, side, right, wrong):
    right, wrong = (expression(text, "c", "c", dtype=dtype) for text in (right, wrong))
    operands = fused_operands(dtype, tf32=True, **{side: right})
    Checker(operands).check(float32_kernel(operands), FILLS)
    with pytest.raises(WrongResult):
        Checker(operands).check(float32_kernel(operands, Fusion(**{side: wrong})), FILLS[:3])


def test_the_tanh_form_of_gelu_does_not_pass_for_gelu():
    operands = fused_operands(epilogue=expression("gelu x"))
    with pytest.raises(WrongResult):
        Checker(operands).check(float32_kernel(operands, Fusion(epilogue=expression("gelu_tanh x"))))


def test_padding_that_went_through_the_prologue_fails():
    def pad_first(x, w, bias, y):
        y.copy_(F.conv1d(F.pad(x, (2, 2)).sigmoid(), w, bias))

    with pytest.raises(WrongResult, match=r"y\[0, 0, 0\]"):
        Checker(fused_operands(prologue=expression("sigmoid x"))).check(pad_first)


def test_sums_that_were_rounded_before_a_residual_fail():
    operands = fused_operands("bfloat16", epilogue=expression("add x a0", "ncl bfloat16", dtype="bfloat16"))
    with pytest.raises(WrongResult):
        Checker(operands).check(float32_kernel(operands, spoil_sums=lambda sums: sums.bfloat16()))


@pytest.mark.parametrize(("dtype", "tf32"), [("float32", False), ("float32", True), ("bfloat16", False)])
def test_one_dropped_tap_of_thousands_fails_between_two_activations(dtype, tf32):
    sides = {"prologue": expression(SNAKE, "c", "c", dtype=dtype), "epilogue": expression("silu x", dtype=dtype)}
    operands = fused_operands(dtype, tf32, channels=512, **sides)
    right = float32_kernel(operands)

    def kernel(x, w, *_):
        kept = w.clone()
        w[:, 300, 3] = 0
        right()
        w.copy_(kept)

    with pytest.raises(WrongResult):
        Checker(operands).check(kernel)


def test_an_unwritten_mask_fails():
    epilogue = expression("relu x; ge v0 0", results=(("v0", "float32"), ("v1", "bool")))
    operands = fused_operands(epilogue=epilogue)
    first_only = Fusion(epilogue=replace(epilogue, results=epilogue.results[:1]))
    with pytest.raises(WrongResult, match=r"y1\[0, 0, 0\] is 255"):
        Checker(operands).check(float32_kernel(operands, first_only))


def test_a_prologues_full_size_operand_is_sliced_as_the_input_is():
    problem = fused_operands(prologue=expression("mul x a0; add v0 a1", "ncl bool", "nc")).problem
    tensors = Operands(problem, (2, 8, 40), CPU, sliced=True).tensors
    assert tensors["p0"].stride() == tensors["x"].stride() and not tensors["x"].is_contiguous()
    assert tensors["p1"].shape == (2, 8, 1) and tensors["p1"].is_contiguous()
