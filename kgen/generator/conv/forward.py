"""Every pass of a convolution as a forward one, so that one kernel family serves both ops and both input gradients."""

from dataclasses import dataclass, replace

from kgen.generator.sizes import Long, Sizes
from kgen.ops import RowConv
from kgen.problems import Call, Conv, Problem, dense_strides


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


def forward_layer(problem: Problem) -> RowConv:
    """The layer itself or, for an input gradient, the other op, which reads the same weights."""
    assert isinstance(problem.layer, Conv)
    layer = problem.layer.row
    if problem.pass_ != "grad_input":
        return layer
    ins, outs = layer.out_channels, layer.in_channels
    return replace(layer, transposed=not layer.transposed, in_channels=ins, out_channels=outs, output_padding=0)


def conv_sizes(problem: Problem, call: Call) -> ConvSizes:
    layer = forward_layer(problem)
    source, result = call.shape, problem.layer.output_shape(call.shape)
    strides = call.x_strides or dense_strides(source, problem.layout)
    if problem.pass_ == "grad_input":
        source, result, strides = result, source, dense_strides(result, "contiguous")
    w_pitch = layer.weight_shape[1] * layer.kernel_size if call.weight_stride is None else call.weight_stride
    return ConvSizes(source[0], source[2], result[2], strides[0], strides[2 if problem.channels_last else 1], w_pitch)
