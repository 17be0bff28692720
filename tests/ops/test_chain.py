"""A depthwise chain's description, its PyTorch call and its reference."""

import json
import random
from dataclasses import replace

import pytest
import torch

from kgen.check import reference
from kgen.check.checker import Checker, WrongResult
from kgen.check.operands import FILLS, Operands
from kgen.ops import Fusion, LayerError, label, make_layer
from kgen.problems import Problem
from kgen.problems.files import parse_entry, problem_json
from kgen.problems.pytorch import pytorch_call
from kgen.problems.pytorch_chain import cropped
from tests.chains import bigvgan_activation, bigvgan_in_pytorch, random_chain_call
from tests.expressions import expression

CPU = torch.device("cpu")
PLAIN = {"kernel_size": 3}


def test_the_reference_admits_bigvgans_activation_and_refuses_other_padding():
    def kernel(mode):
        return lambda x, w0, _, w1, __, alpha, beta, y: y.copy_(bigvgan_in_pytorch(x, w0, w1, alpha, beta, mode))

    checker = Checker(Operands(bigvgan_activation(3), (2, 3, 50), CPU))
    checker.check(kernel("replicate"), FILLS)
    with pytest.raises(WrongResult, match=r"y\[0, 0, 0\]"):
        checker.check(kernel("reflect"))


def test_random_chains_survive_json_and_have_pytorchs_sizes_and_values(monkeypatch):
    monkeypatch.setattr(reference, "LEAST_PIECE", 3000)
    rng = random.Random(0)
    for _ in range(40):
        problem, shape = random_chain_call(rng)
        assert Problem.from_json(json.loads(json.dumps(problem.to_json()))) == problem
        operands = Operands(problem, shape, CPU)
        Checker(operands).check_pytorch()
        y = pytorch_call(problem, shape, operands.tensors)()["y"]
        assert (y.shape, y.dtype) == (operands.tensors["y"].shape, operands.tensors["y"].dtype)
        for usual in (*problem.layer.typical_shapes(), problem.layer.reduced_shape(shape, False, 1e8)):
            assert problem.layer.output_shape(usual)[2] > 0


def test_the_least_length_is_the_least_that_leaves_no_stage_empty_in_pytorch(monkeypatch):
    """PyTorch would pad an empty tensor with zeros and go on. The backend never puts one in a chain."""

    def never_empty(stage, rows):
        if not (result := cropped(stage, rows)).numel():
            raise RuntimeError("a stage's result is empty")
        return result

    monkeypatch.setattr("kgen.problems.pytorch_chain.cropped", never_empty)
    rng = random.Random(1)
    for _ in range(60):
        problem, shape = random_chain_call(rng)
        (least,) = problem.layer.least_sizes
        operands = Operands(problem, (*shape[:2], least), CPU)
        operands.fill("normal")
        assert pytorch_call(problem, operands.shape, operands.tensors)()["y"].numel()
        if least > 1:
            shorter = (*shape[:2], least - 1)
            with pytest.raises(LayerError, match=f"need {least}"):
                problem.layer.output_shape(shorter)
            with pytest.raises(RuntimeError):
                pytorch_call(problem, shorter, operands.tensors | {"x": operands.tensors["x"][..., 1:]})()


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ({"stages": [PLAIN]}, "2 to 3"),
        ({"stages": [PLAIN, 3]}, "object of kernel_size"),
        ({"stages": [PLAIN, PLAIN | {"groups": 2}]}, "object of kernel_size"),
        ({"stages": [PLAIN, {"kernel_size": "3);"}]}, "whole number"),
        ({"stages": [PLAIN, {"kernel_size": 33}]}, "window of 32"),
        ({"stages": [PLAIN, PLAIN | {"crop": [1, 2, 3]}]}, "crop"),
        ({"stages": [PLAIN, PLAIN | {"padding_mode": "edge"}]}, "padding_mode"),
        ({"stages": [PLAIN, PLAIN | {"stride": 2, "output_padding": 1}]}, "output_padding"),
        ({"stages": [PLAIN | {"stride": 3}] * 2}, "repeat after 9"),
        ({"stages": [{"kernel_size": 11}] * 3}, "1024"),
        ({"expressions": [None]}, "list of 3"),
        ({"expressions": [None, expression("add x a0", "ncl").to_json(), None]}, "position"),
        ({"expressions": [expression("neg x", dtype="float16").to_json(), None, None]}, "of float32"),
        ({"expressions": [None, None, expression("gt x 0", dtype="bool").to_json()]}, "one result"),
        ({"input_dtype": "int32"}, "input_dtype"),
    ],
)
def test_a_bad_chain_is_refused(args, reason):
    with pytest.raises(LayerError, match=reason):
        make_layer("depthwise_chain1d", {"in_channels": 2, "stages": [PLAIN, PLAIN]} | args)


def test_a_chain_has_no_gradients_and_no_further_fusion():
    with pytest.raises(LayerError, match="pass"):
        replace(bigvgan_activation(2), pass_="grad_input")
    with pytest.raises(LayerError, match="takes none"):
        replace(bigvgan_activation(2), fusion=Fusion(epilogue=expression("relu x")))


def test_its_label_is_short():
    expected = "DepthwiseChain1d(96, 12 taps up 2 > mul exp sin_squared add reciprocal > 12 taps down 2)"
    assert label(bigvgan_activation(96).layer) == expected


def test_a_chain_survives_a_layer_file():
    problem, shape = bigvgan_activation(4, "bfloat16"), (2, 4, 100)
    entry = parse_entry(json.loads(json.dumps(problem_json(problem, shape))))
    assert (entry.problem, entry.shape) == (problem, shape)
