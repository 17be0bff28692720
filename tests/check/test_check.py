import random

import pytest
import torch

from kgen.check import reference
from kgen.check.checker import Checker, WrongResult
from kgen.check.operands import FILLS, Operands
from kgen.problems import Problem, make_layer
from kgen.problems.pytorch import offsets_from_indices, pytorch_call
from tests.support import random_call, random_planar_call

CPU = torch.device("cpu")


def pytorch_kernel(operands, spoil_inputs=lambda tensors: None, spoil_outputs=lambda tensors: None):
    """PyTorch's CPU op in float32, in the place of a kernel."""

    def kernel(*_):
        problem, tensors = operands.problem, operands.tensors
        read = [item.name for item in operands.described if item and not item.written]
        inputs = {name: tensors[name].to(torch.float32, copy=True).contiguous() for name in read}
        spoil_inputs(inputs)
        results = pytorch_call(problem, operands.shape, inputs)()
        if problem.pass_ == "forward_train":
            results["offsets"] = offsets_from_indices(problem.layer, operands.shape, results["indices"])
        for name in results.keys() & tensors.keys():
            tensors[name].copy_(results[name])
        spoil_outputs(tensors)

    return kernel


def conv_operands(dtype="float32", tf32=False, pass_="forward", channels=8):
    layer = make_layer("conv1d", {"in_channels": channels, "out_channels": 4, "kernel_size": 5, "padding": 2})
    return Operands(Problem(layer, dtype, tf32=tf32, pass_=pass_), (2, channels, 40), CPU)


@pytest.mark.parametrize("piece_elements", [1500, reference.LEAST_PIECE])
@pytest.mark.parametrize("draw", [random_call, random_planar_call])
def test_pytorchs_own_results_pass(monkeypatch, piece_elements, draw):
    monkeypatch.setattr(reference, "LEAST_PIECE", piece_elements)
    rng = random.Random(piece_elements)
    for _ in range(40 if draw is random_call else 20):
        problem, shape = draw(rng)
        operands = Operands(
            problem, shape, CPU, misalign=(1, 0, 3), sliced=rng.random() < 0.3, expanded=rng.random() < 0.3
        )
        Checker(operands).check(pytorch_kernel(operands), FILLS)


@pytest.mark.parametrize(("dtype", "tf32"), [("float32", False), ("float32", True), ("bfloat16", False)])
def test_one_dropped_tap_of_thousands_fails(dtype, tf32):
    operands = conv_operands(dtype, tf32, channels=1024)
    kernel = pytorch_kernel(operands, lambda inputs: inputs["w"][:, 700, 3].zero_())
    with pytest.raises(WrongResult, match=r"y\[0, \d, \d+\] is .* but should be"):
        Checker(operands).check(kernel)


def test_one_dropped_position_fails_a_weight_gradient():
    operands = conv_operands("bfloat16", pass_="grad_weight")
    with pytest.raises(WrongResult, match="dw"):
        Checker(operands).check(pytorch_kernel(operands, lambda inputs: inputs["x"][1, :, -1].zero_()))


def test_tf32_operands_pass_only_where_allowed():
    def round_operands(inputs):
        for name in ("x", "w"):
            inputs[name].view(torch.int32).add_(0x1000).bitwise_and_(~0x1FFF)

    allowed, forbidden = conv_operands(tf32=True), conv_operands(tf32=False)
    Checker(allowed).check(pytorch_kernel(allowed, round_operands))
    with pytest.raises(WrongResult, match="on normal inputs"):
        Checker(forbidden).check(pytorch_kernel(forbidden, round_operands))


def test_an_earlier_kernels_output_does_not_pass_for_an_idle_one():
    operands = conv_operands()
    checker = Checker(operands)
    checker.check(pytorch_kernel(operands), ["normal"])
    with pytest.raises(WrongResult, match="unwritten"):
        checker.check(lambda *_: None, ["normal"])


def test_a_write_past_the_output_fails_and_the_next_kernel_is_not_blamed():
    def overrun(tensors):
        tensors["y"].as_strided((tensors["y"].numel() + 1,), (1,))[-1] = 0

    operands = conv_operands()
    checker = Checker(operands)
    with pytest.raises(WrongResult, match="outside y"):
        checker.check(pytorch_kernel(operands, spoil_outputs=overrun))
    checker.check(pytorch_kernel(operands))


def test_a_nan_that_spreads_beyond_its_windows_fails():
    def spread(tensors):
        tensors["y"][..., 1:] += 0 * tensors["y"][..., :-1]

    operands = conv_operands()
    kernel = pytorch_kernel(operands, spoil_outputs=spread)
    Checker(operands).check(kernel)
    with pytest.raises(WrongResult, match="on special inputs"):
        Checker(operands).check(kernel, ["special"])


def test_a_max_pool_that_pads_with_zero_fails():
    def pad_with_zero(x, y, *_):
        y.copy_(torch.max_pool2d(torch.nn.functional.pad(x, (1, 1, 1, 1)), 4, 1))

    problem = Problem(make_layer("max_pool2d", {"kernel_size": 4, "stride": 1, "padding": 1}))
    with pytest.raises(WrongResult, match=r"y\[0, 0, 0, 0\] is 0, but should be -.* exactly"):
        Checker(Operands(problem, (1, 2, 6, 6), CPU)).check(pad_with_zero, ["negative"])


def test_the_last_of_equal_values_may_not_win():
    def last_wins(x, y, _, offsets):
        values, taps = x.unflatten(2, (-1, 4)).flip(3).max(3)
        y.copy_(values)
        offsets.copy_(3 - taps)

    problem = Problem(make_layer("max_pool1d", {"kernel_size": 4}), pass_="forward_train")
    checker = Checker(Operands(problem, (2, 3, 64), CPU))
    checker.check(last_wins, ["normal"])
    with pytest.raises(WrongResult, match="offsets"):
        checker.check(last_wins, ["integers"])
