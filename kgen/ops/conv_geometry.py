"""A convolution's channels and its geometry along each axis: what is valid, and the sizes that follow."""

from dataclasses import dataclass
from typing import Any

from kgen.ops.arguments import MAX_EXTENT, LayerError, check_extent, integer, one_of
from kgen.ops.operand import Shape


@dataclass(frozen=True)
class Axis:
    """A convolution's geometry along one spatial axis."""

    kernel_size: int
    stride: int
    padding: tuple[int, int]  # before and after; a transposed convolution crops this much of its output
    dilation: int
    output_padding: int

    @property
    def window(self) -> int:
        return self.dilation * (self.kernel_size - 1) + 1


FLAT = Axis(1, 1, (0, 0), 1, 0)  # the height of a 1D layer


@dataclass(frozen=True)
class Channels:
    """The arguments of a convolution that belong to no axis."""

    transposed: bool
    in_channels: int
    out_channels: int
    groups: int
    bias: bool
    padding_mode: str

    @property
    def group_in(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_out(self) -> int:
        return self.out_channels // self.groups

    @property
    def weight_channels(self) -> tuple[int, int]:
        """The sizes of the weight's first two axes."""
        return (self.in_channels, self.group_out) if self.transposed else (self.out_channels, self.group_in)


@dataclass(frozen=True)
class RowConv(Axis, Channels):
    """A convolution as a kernel that walks along rows sees it: the channels, and the geometry of the last axis."""

    vertical: Axis = FLAT

    @property
    def kernel_area(self) -> int:
        return self.vertical.kernel_size * self.kernel_size

    @property
    def is_pointwise(self) -> bool:
        """Whether each position meets only itself, so that a whole plane may count as one row."""
        return all(
            (axis.kernel_size, axis.stride, axis.padding, axis.output_padding) == (1, 1, (0, 0), 0)
            for axis in (self, self.vertical)
        )

    @property
    def weight_shape(self) -> Shape:
        """With all of a filter's taps on one axis."""
        return (*self.weight_channels, self.kernel_area)

    def output_height(self, height: int) -> int:
        return output_size(self, self.vertical, height)

    def output_length(self, length: int) -> int:
        return output_size(self, self, length)


def same_padding(window: int) -> tuple[int, int]:
    return (window - 1) // 2, window // 2


def build_axis(transposed: bool, kernel_size: int, stride: int, dilation: int, given: Any, output_padding: int) -> Axis:
    reach = dilation * (kernel_size - 1)
    check_extent("dilation", reach)
    if isinstance(given, str) and not transposed:
        padding = same_padding(reach + 1) if one_of("padding", given, ("same", "valid")) == "same" else (0, 0)
        if given == "same" and stride != 1:
            raise LayerError("padding", "'same' needs a stride of 1")
    else:
        before, after = given if isinstance(given, list | tuple) and len(given) == 2 else (given, given)
        padding = integer("padding", before, 0), integer("padding", after, 0)
    check_extent("padding", sum(padding))
    if output_padding >= max(stride, dilation):
        raise LayerError("output_padding", "must be smaller than the stride or the dilation")
    return Axis(kernel_size, stride, padding, dilation, output_padding)


def output_size(layer: Channels, axis: Axis, size: int) -> int:
    if layer.transposed:
        return (size - 1) * axis.stride + axis.window - sum(axis.padding) + axis.output_padding
    return (size + sum(axis.padding) - axis.window) // axis.stride + 1


def least_size_to_pad(padding: tuple[int, int], mode: str) -> int:
    return {"reflect": max(padding) + 1, "circular": max(padding)}.get(mode, 1)


def least_size(layer: Channels, axis: Axis) -> int:
    padding = sum(axis.padding)
    if layer.transposed:
        return max((padding - axis.window - axis.output_padding) // axis.stride + 1, 0) + 1
    return max(axis.window - padding, least_size_to_pad(axis.padding, layer.padding_mode))


def checked_output_size(layer: Channels, axis: Axis, size: int) -> int:
    most = {"reflect": size - 1, "circular": size}.get(layer.padding_mode, MAX_EXTENT)
    if max(axis.padding) > most:
        raise LayerError("padding", f"{layer.padding_mode} padding of a length of {size} can be at most {most}")
    out = output_size(layer, axis, size)
    if out < 1 and layer.transposed:
        raise LayerError("padding", f"crops the whole output of an input of length {size}")
    if out < 1:
        padded = size + sum(axis.padding)
        raise LayerError("kernel_size", f"a window of {axis.window} is wider than the padded input of {padded}")
    return out
