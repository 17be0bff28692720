"""Every pass of a convolution as a forward one, so that one kernel family serves both ops and both input gradients."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from kgen.generator.sizes import Long, Sizes
from kgen.ops import RowConv
from kgen.problems import Call, Conv, Problem, Shape


@dataclass(frozen=True)
class ConvSizes(Sizes):
    """The run-time sizes of `forward_layer`. A length counts through a whole plane, and a 1D plane has one row."""

    batch: int
    length: int
    out_length: int  # any length: outputs that no tap reaches hold the bias alone
    x_batch_stride: Long
    x_pitch: Long  # between channels, or between positions if channels-last
    w_pitch: Long  # of the weight's first axis
    height: int
    width: int
    out_height: int
    out_width: int


class Plane(NamedTuple):
    height: int
    width: int

    @property
    def length(self) -> int:
        return self.height * self.width


def is_forward_like(problem: Problem) -> bool:
    return isinstance(problem.layer, Conv) and problem.pass_ in ("forward", "grad_input")


def row_conv(problem: Problem) -> RowConv:
    assert isinstance(problem.layer, Conv)
    return problem.layer.row


@lru_cache(maxsize=1024)
def forward_layer(problem: Problem) -> RowConv:
    """The layer itself or, for an input gradient, the other op, which reads the same weights."""
    layer = row_conv(problem)
    if problem.pass_ != "grad_input":
        return layer
    ins, outs = layer.out_channels, layer.in_channels
    other = replace(layer, transposed=not layer.transposed, in_channels=ins, out_channels=outs, output_padding=0)
    return replace(other, vertical=replace(layer.vertical, output_padding=0))


@lru_cache(maxsize=256)
def conv_sizes(problem: Problem, call: Call) -> ConvSizes:
    layer = forward_layer(problem)
    (plane, out_plane), strides = planes(row_conv(problem), call.shape), call.x_strides
    if problem.pass_ == "grad_input":
        plane, out_plane, strides = out_plane, plane, None
    length, out_length = plane.length, out_plane.length
    w_pitch = layer.weight_channels[1] * layer.kernel_area if call.weight_stride is None else call.weight_stride
    x_pitches = input_pitches(problem, layer.in_channels, length, strides)
    return ConvSizes(call.shape[0], length, out_length, *x_pitches, w_pitch, *plane, *out_plane)


def planes(layer: RowConv, shape: Shape) -> tuple[Plane, Plane]:
    """Those of the layer's input and of its output."""
    x = Plane(shape[2] if len(shape) > 3 else 1, shape[-1])
    return x, Plane(layer.output_height(x.height), layer.output_length(x.width))


def input_pitches(problem: Problem, channels: int, length: int, strides: Shape | None) -> tuple[int, int]:
    """`x_batch_stride` and `x_pitch`. Without `strides`, the input is dense."""
    if strides is None:
        return channels * length, channels if problem.channels_last else length
    return strides[0], strides[-1 if problem.channels_last else 1]
