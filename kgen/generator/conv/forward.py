"""Every pass of a convolution as a forward one, so that one kernel family serves both ops and both input gradients."""

from dataclasses import dataclass, replace
from functools import lru_cache

from kgen.generator.sizes import Long, Sizes
from kgen.ops import RowConv
from kgen.problems import Call, Conv, Problem, Shape


@dataclass(frozen=True)
class ConvSizes(Sizes):
    """The run-time sizes of `forward_layer`. Its output is contiguous."""

    batch: int
    length: int
    out_length: int  # any length: outputs that no tap reaches hold the bias alone
    x_batch_stride: Long
    x_pitch: Long  # between channels, or between positions if channels-last
    w_pitch: Long  # of the weight's first axis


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
    return replace(layer, transposed=not layer.transposed, in_channels=ins, out_channels=outs, output_padding=0)


def conv_sizes(problem: Problem, call: Call) -> ConvSizes:
    layer = forward_layer(problem)
    batch, _, length = call.shape
    out_length, strides = row_conv(problem).output_length(length), call.x_strides
    if problem.pass_ == "grad_input":
        length, out_length, strides = out_length, length, None
    w_pitch = layer.weight_shape[1] * layer.kernel_size if call.weight_stride is None else call.weight_stride
    return ConvSizes(batch, length, out_length, *input_pitches(problem, layer.in_channels, length, strides), w_pitch)


def input_pitches(problem: Problem, channels: int, length: int, strides: Shape | None) -> tuple[int, int]:
    """`x_batch_stride` and `x_pitch`. Without `strides`, the input is dense."""
    if strides is None:
        return channels * length, channels if problem.channels_last else length
    return strides[0], strides[2 if problem.channels_last else 1]
