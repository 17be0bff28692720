"""Lets a layer's two sides trade places, so that one with few outputs can still fill the tensor cores' columns.

At stride 1, a convolution is a transposed one with its filter flipped. Its plain side is then x, and not dy.
"""

import math
from dataclasses import replace
from functools import lru_cache

from kgen.generator.strategy import SCRATCH_BYTES
from kgen.ops import Axis, Conv
from kgen.problems import Problem

FEW_OUTPUTS = 64  # in a group
MOST_BYTES = SCRATCH_BYTES // 8  # of the float32 sums, which always pass through scratch, some with fillers


@lru_cache(maxsize=1024)
def both_ways(problem: Problem) -> tuple[Problem, ...]:
    """The problem itself and, where that may be quicker, its mirror image. The knob `mirror` picks one."""
    layer = problem.layer
    assert isinstance(layer, Conv)
    if layer.transposed or layer.padding_mode != "zeros":
        return (problem,)
    if any(axis.stride > 1 or max(axis.padding) >= axis.window for axis in layer.axes):
        return (problem,)
    if layer.group_out >= min(layer.group_in, FEW_OUTPUTS) or 4 * math.prod(layer.weight_shape) > MOST_BYTES:
        return (problem,)
    axes = tuple(map(_mirrored_axis, layer.axes))
    image = replace(layer, op=layer.op.replace("conv", "conv_transpose"), transposed=True, axes=axes)
    return problem, replace(problem, layer=image)


def _mirrored_axis(axis: Axis) -> Axis:
    before, after = axis.padding
    return replace(axis, padding=(axis.window - 1 - before, axis.window - 1 - after))
