"""Every 2D strategy, and direct_toeplitz, on tensors of more than 2^32 elements.

A small call's inputs are put at the end of large tensors of zeros, as their last items or their last rows. The same
part of the results must then be the small call's. Without a GPU, this runs at sizes that the emulator can take.
"""

import math

import pytest
import torch

from kgen.check.checker import Checker
from kgen.check.operands import Operands
from kgen.generator import STRATEGIES, plan, ranked_guesses
from kgen.generator.plans import spaces
from kgen.problems import LAYOUTS, Call, Problem, make_layer
from kgen.runtime import backend_for

LAYERS = [
    ("conv2d", {"in_channels": 64, "out_channels": 64, "kernel_size": 3, "padding": 1, "groups": 64}),
    ("conv2d", {"in_channels": 64, "out_channels": 64, "kernel_size": 3, "padding": 1}),
    ("conv2d", {"in_channels": 64, "out_channels": 64, "kernel_size": 7, "padding": 3, "groups": 64}),
    ("conv2d", {"in_channels": 64, "out_channels": 64, "kernel_size": 3, "padding": 1, "groups": 16}),
    ("conv2d", {"in_channels": 64, "out_channels": 64, "kernel_size": 1}),
    ("conv2d", {"in_channels": 3, "out_channels": 128, "kernel_size": 3, "stride": 2, "padding": 1}),
    ("conv2d", {"in_channels": 3, "out_channels": 512, "kernel_size": 4, "stride": 4}),
    ("conv2d", {"in_channels": 64, "out_channels": 3, "kernel_size": 3, "padding": 1}),
    ("conv_transpose2d", {"in_channels": 128, "out_channels": 32, "kernel_size": 2, "stride": 2}),
    ("conv1d", {"in_channels": 64, "out_channels": 64, "kernel_size": 31, "padding": 15, "groups": 64}),
]
ACTIVATIONS = ("x", "y", "dx", "dy")


def grown(layer, shape, axis, elements):
    """With so many more items or rows that the larger of x and y has just over that many elements."""
    largest = max(math.prod(shape), math.prod(layer.output_shape(shape)))
    return (*shape[:axis], shape[axis] * (elements // largest + 2), *shape[axis + 1 :])


def first_served(strategy, layout, axis, elements, target):
    """A problem, its small and its large shape, and the strategy's best guess for the large one."""
    for op, args in LAYERS:
        forward = Problem(make_layer(op, args), "float16", layout)
        sizes = (8, 56) if forward.layer.rank == 2 else (451,)
        for problem, small in forward.training_passes((1, args["in_channels"], *sizes)):
            if strategy in spaces(problem, target):
                large = grown(problem.layer, small, axis, elements)
                for config in ranked_guesses(problem, target, large):
                    if config.strategy == strategy:
                        return problem, small, large, config
    pytest.skip(f"{strategy} serves none of these layers")


@pytest.mark.parametrize("axis", [0, 2], ids=["items", "rows"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("strategy", [*(name for name, kind in STRATEGIES.items() if kind.planar), "direct_toeplitz"])
def test_the_end_of_a_large_call(device, strategy, layout, axis):
    backend = backend_for(torch.device(device))
    if device == "cpu" and (layout, axis) != ("contiguous", 2):
        pytest.skip("one case shows that this test itself is sound")
    problem, small, large, config = first_served(strategy, layout, axis, 2**32 * (device != "cpu"), backend.target)
    launch = backend.bind(plan(problem, config, backend.plan_target, Call(large)))

    def kernel(*tensors):
        arguments, ends = list(tensors), {}
        for index, each in enumerate(problem.operands(large)):
            if each and each.name in ACTIVATIONS:
                whole = arguments[index] = tensors[index].new_empty_strided(each.shape, each.strides).zero_()
                size = tensors[index].shape[axis]
                ends[index] = whole.narrow(axis, -size, size).copy_(tensors[index])
        launch(*arguments)
        for index, end in ends.items():
            tensors[index].copy_(end)

    Checker(Operands(problem, small, backend.device), keep=False).check(kernel, ["integers"])
