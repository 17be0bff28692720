"""Estimates how long PyTorch's own op takes for a pass of a convolution, without running it.

The time is made of six ideal terms. Each is multiplied by a factor for each of the pass's traits, such as being
depthwise or contiguous. benchmarks/fit_pytorch.py fits the factors to times that were measured on an H100.
"""

import json
import math
from pathlib import Path
from typing import NamedTuple

from kgen.generator.targets import H100, Ceilings, Target
from kgen.problems import Conv, Problem, Shape

FACTORS = Path(__file__).with_name("pytorch_time.json")
TILE, LEAST_TILE = 128, 64  # rows and columns of one of cuDNN's blocks
SHORT_POSITIONS = 32  # a batch item with fewer fills little of a block
STEP_BYTES, STEP_US = 128, 0.2  # a block's main loop sums over this many bytes of each row in this time

MATRIX_KINDS = ("dense", "pointwise", "vector")  # of layer, which run as one matrix product

_factors: dict[str, list[float]] = json.loads(FACTORS.read_bytes())  # by trait, one for each term


class Terms(NamedTuple):
    """In microseconds."""

    memory: float  # each operand once
    compute: float
    launch: float
    serial: float  # one block's main loop, which shows where there are too few blocks to fill the GPU
    bias: float  # its traffic: it is added to y in place, or summed from dy, by a further kernel
    copies: float  # the traffic of padding and of changes of layout, which cuDNN's tensor-core kernels need too


def pytorch_us(problem: Problem, shape: Shape, target: Target = H100) -> float:
    """The GPU time of a convolution's pass, without its fusion. It compares with `predicted_us`."""
    times = list(terms(problem, shape, target))
    for trait, power in traits(problem, shape).items():
        for index, factor in enumerate(_factors.get(trait, ())):
            times[index] *= factor**power
    memory, compute, *others = times
    return math.hypot(memory, compute) + sum(others)


def terms(problem: Problem, shape: Shape, target: Target = H100) -> Terms:
    layer, peak = _conv(problem), Ceilings()
    kind, (rows, columns, depth) = _kind(layer, shape), _matrices(problem, shape)
    us_per_element = problem.item_size / peak.bytes_per_s * 1e6
    x, y, w = math.prod(shape), math.prod(layer.output_shape(shape)), math.prod(layer.weight_shape)
    transposes = problem.output_layout == "contiguous" and kind not in ("pointwise", "vector", "depthwise")
    copied = (x + y + w) * transposes + x * (problem.layout != problem.output_layout or layer.padding_mode != "zeros")
    copied += w * (problem.weight_layout != problem.output_layout and min(layer.row.weight_shape[1:]) > 1)
    if not (layer.transposed or problem.pass_ == "grad_input"):  # a stride may step over most of the input
        x = min(x, y // layer.out_channels * layer.in_channels * layer.row.kernel_area)
    if kind == "depthwise":
        seconds, steps = layer.flops(shape) / peak.float32, math.sqrt(layer.row.kernel_area)
    else:
        padded = math.prod(math.ceil(size / LEAST_TILE) * LEAST_TILE for size in (rows, columns)) * depth
        flops = 2 * padded if kind in MATRIX_KINDS else layer.flops(shape)
        seconds, steps = flops / getattr(peak, _arithmetic(problem)), depth * problem.item_size / STEP_BYTES
        steps = math.sqrt(steps) if problem.pass_ == "grad_weight" else steps  # which cuDNN splits among blocks
        steps /= max(math.ceil(rows / TILE) * math.ceil(columns / TILE) * layer.groups / target.sms, 1)
    return Terms(
        memory=(x + y + w) * us_per_element,
        compute=seconds * 1e6 * H100.sms / target.sms,
        launch=peak.launch_us * (2 + layer.bias + 3 * transposes),
        serial=STEP_US * steps,
        bias=y * (1 + (problem.pass_ == "forward")) * layer.bias * us_per_element,
        copies=2 * copied * us_per_element,
    )


def traits(problem: Problem, shape: Shape) -> dict[str, float]:
    """The power to which each trait's factors apply. Most are 0 or 1, and the others count doublings."""
    layer = _conv(problem)
    kind, layout = _kind(layer, shape), problem.output_layout
    role = "weights" if problem.pass_ == "grad_weight" else "scatter" if _scatters(problem) else "gather"
    inner = [shape[1], layer.out_channels] if layout == "channels_last" or kind == "vector" else [math.prod(shape[2:])]
    is_unaligned = any(size * problem.item_size % 16 for size in inner)
    return {
        "all": 1,
        kind: 1,
        role: 1,
        f"{kind} {layout}": 1,
        f"{kind} {layout} {role}": 1,
        f"{kind} {layout} {_arithmetic(problem)}": 1,
        f"{kind} {layout} large filter": layer.row.kernel_area > 9,
        f"{kind} {role} strided": layer.vertical.stride * layer.row.stride > 1,
        f"{kind} {role} 1D": layer.rank == 1,
        f"{kind} {role} unaligned": is_unaligned,
        f"{kind} {role} short": math.prod(shape[2:]) < SHORT_POSITIONS,
        "multiplier": kind == "depthwise" and layer.group_out > 1,
        "dilated": any(axis.dilation > 1 for axis in layer.axes),
    }


def _conv(problem: Problem) -> Conv:
    assert isinstance(problem.layer, Conv)
    return problem.layer


def _kind(layer: Conv, shape: Shape) -> str:
    if layer.is_pointwise and math.prod(shape[2:]) == 1:
        return "vector"
    if layer.groups > 1:
        return "depthwise" if layer.group_in == 1 else "grouped"
    if min(layer.in_channels, layer.out_channels) < 8:
        return "few channels"
    return "pointwise" if layer.is_pointwise else "dense"


def _arithmetic(problem: Problem) -> str:
    """As `Ceilings` names it. With a single input channel kgen never uses TF32, but by default cuDNN does."""
    if problem.dtype != "float32":
        return "half"
    layer = _conv(problem)
    return "tf32" if problem.tf32 or layer.in_channels == 1 else "float32"


def _scatters(problem: Problem) -> bool:
    """Whether cuDNN runs it as the input gradient of a convolution."""
    return _conv(problem).transposed == (problem.pass_ == "forward")


def _matrices(problem: Problem, shape: Shape) -> tuple[int, int, int]:
    """The rows, columns and depth of one group's matrix product."""
    layer = _conv(problem)
    positions = shape[0] * math.prod((shape if layer.transposed else layer.output_shape(shape))[2:])
    channels, group_long, taps = layer.row.weight_shape
    group_short = channels // layer.groups
    if problem.pass_ == "grad_weight":
        return group_long * taps, group_short, positions
    if _scatters(problem):
        return positions, group_long, group_short * taps
    return positions, group_short, group_long * taps
