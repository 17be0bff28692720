"""Convolutions and transposed convolutions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from kgen.ops.arguments import LayerError, check_extent, each_axis, flag, integer, one_of, per_axis
from kgen.ops.conv_geometry import (
    FLAT,
    Axis,
    Channels,
    RowConv,
    build_axis,
    checked_output_size,
    least_size,
    same_padding,
)
from kgen.ops.fusion import Fusion
from kgen.ops.layer import Layer, Op
from kgen.ops.operand import Operand, Shape

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
MAX_CONV_BATCH = 2 * 10**9  # counted in 32 bits, and threads step past its end
MAX_PLANE = 2**28  # of a 2D layer. Kernels count padded planes in 32 bits.
REDUCED_POSITIONS = 1101  # odd, and more than a few of any tile
# Batch and positions.
TYPICAL_SIZES = (
    *((512, 12), (32, 50), (32, 8), (1, 900), (16, 256), (16, 16000), (1, 4), (2, 60), (4, 2001), (64, 700)),
    *((1, 30000), (8, 1200), (128, 1), (1, 250), (4, 7000), (8, 50001), (32, 3000), (8, 100000), (1, 5000)),
    *((256, 40), (128, 200)),
)
# Batch, rows and columns.
TYPICAL_PLANES = (
    *((128, 14, 14), (1, 28, 28), (32, 56, 56), (1, 512, 512), (128, 7, 7)),
    *((2, 8, 8), (2, 64, 64), (128, 56, 56), (16, 200, 5), (8, 90, 129)),
)


@dataclass(frozen=True)
class Conv(Channels, Layer):
    axes: tuple[Axis, ...]

    @classmethod
    def build(cls, op: Op, args: Mapping[str, Any]) -> Self:
        transposed = op.kind == "conv_transpose"
        in_channels, out_channels, groups = (
            integer(name, args.get(name, 1), 1) for name in ("in_channels", "out_channels", "groups")
        )
        sizes = [per_axis(name, args.get(name, 1), op.rank, 1) for name in ("kernel_size", "stride", "dilation")]
        if in_channels % groups or out_channels % groups:
            raise LayerError("groups", f"{groups} must divide {in_channels} input and {out_channels} output channels")
        padding = args.get("padding", 0)
        if isinstance(padding, list | tuple) and any(isinstance(item, str) for item in padding):
            raise LayerError("padding", f"must be whole numbers, not {padding!r:.40}")
        output_padding = per_axis("output_padding", args.get("output_padding", 0), op.rank, 0)
        given = zip(*sizes, each_axis("padding", padding, op.rank), output_padding, strict=True)
        axes = tuple(build_axis(transposed, *values) for values in given)
        mode = one_of("padding_mode", args.get("padding_mode", "zeros"), PADDING_MODES[: 1 if transposed else None])
        mode = mode if any(any(axis.padding) for axis in axes) else "zeros"
        return cls(
            op.name, transposed, in_channels, out_channels, groups, flag("bias", args.get("bias", True)), mode, axes
        )

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def family(self) -> str:
        return "dense" if min(self.group_in, self.group_out) >= 16 else "thin"

    @property
    def can_use_tf32(self) -> bool:
        return self.group_in > 1

    @property
    def is_pointwise(self) -> bool:
        return self.groups == 1 and all(axis == Axis(1, 1, (0, 0), axis.dilation, 0) for axis in self.axes)

    def check_fusion(self, pass_: str, fusion: Fusion) -> None:
        """Every pass takes one."""

    @property
    def takes_sliced_input(self) -> bool:
        return True

    @property
    def weight_shape(self) -> Shape:
        return (*self.weight_channels, *(axis.kernel_size for axis in self.axes))

    @property
    def vertical(self) -> Axis:
        return self.axes[0] if self.rank == 2 else FLAT

    @cached_property
    def row(self) -> RowConv:
        channels = (self.transposed, self.in_channels, self.out_channels, self.groups, self.bias, self.padding_mode)
        return RowConv(*channels, **vars(self.axes[-1]), vertical=self.vertical)

    def args(self) -> dict[str, Any]:
        """Padding that torch.nn cannot state, such as a causal layer's, is a (before, after) pair for each axis."""

        def along(name: str) -> Any:
            values = tuple(getattr(axis, name) for axis in self.axes)
            return values[0] if self.rank == 1 else values

        args = {"in_channels": self.in_channels, "out_channels": self.out_channels}
        args |= {"kernel_size": along("kernel_size"), "stride": along("stride"), "padding": self._stated_padding()}
        args |= {"dilation": along("dilation"), "groups": self.groups, "bias": self.bias}
        last = {"output_padding": along("output_padding")} if self.transposed else {"padding_mode": self.padding_mode}
        return args | last

    def _stated_padding(self) -> Any:
        pairs = tuple(axis.padding for axis in self.axes)
        if all(before == after for before, after in pairs):
            return pairs[0][0] if self.rank == 1 else tuple(before for before, _ in pairs)
        is_same = all(axis.stride == 1 and axis.padding == same_padding(axis.window) for axis in self.axes)
        return "same" if is_same and not self.transposed else pairs

    @property
    def least_sizes(self) -> Shape:
        return tuple(least_size(self, axis) for axis in self.axes)

    def typical_shapes(self) -> list[Shape]:
        def size(axis: Axis, least: int, count: int) -> int:
            if self.transposed:
                return max(least, 2) + count - 1
            return least + min((count - 1) * axis.stride, 2**18 if self.rank == 1 else 2**11)

        typical = TYPICAL_SIZES if self.rank == 1 else TYPICAL_PLANES
        return [(n, self.in_channels, *map(size, self.axes, self.least_sizes, counts)) for n, *counts in typical]

    def output_shape(self, shape: Shape) -> Shape:
        self.check_input(shape)
        if shape[1] != self.in_channels:
            raise LayerError("input", f"has {shape[1]} channels, but the layer takes {self.in_channels}")
        if shape[0] > MAX_CONV_BATCH:
            raise LayerError("input", f"has a batch of {shape[0]}, and kgen's limit is {MAX_CONV_BATCH}")
        sizes = [checked_output_size(self, axis, size) for axis, size in zip(self.axes, shape[2:], strict=True)]
        check_extent("input", math.prod(sizes))
        if self.rank == 2:
            padded = [size + sum(axis.padding) + axis.window for axis, size in zip(self.axes, shape[2:], strict=True)]
            for plane in (padded, sizes):
                check_extent("input", math.prod(plane), MAX_PLANE)
        return (shape[0], self.out_channels, *sizes)

    def operands(self, pass_: str, x: Operand, y: Operand) -> tuple[Operand | None, ...]:
        w = Operand("w", self.weight_shape, x.dtype)
        bias = Operand("bias", (self.out_channels,), x.dtype) if self.bias else None
        if pass_ == "forward":
            return (x, w, bias, y.as_result("y"))
        dy = replace(y, name="dy")
        if pass_ == "grad_input":
            return (replace(dy, layout=x.layout), w, None, replace(x, layout=y.layout).as_result("dx"))
        return (x, dy, w.as_result("dw"), bias and bias.as_result("dbias"))

    def reduced_shape(self, shape: Shape, channels_last: bool, work: float) -> Shape:
        """A plane that is narrow stays so. Any other is made four times as wide as it is high."""
        strides = math.prod(axis.stride for axis in self.axes)
        each = math.prod(self.weight_shape) + 500 * (self.in_channels + self.out_channels) * strides
        batch = 3 if 30 * each < work else 1
        counts = [int(min(REDUCED_POSITIONS, work / each / batch)) | 1]
        if self.rank == 2:
            width = shape[3] if self.transposed else self.row.output_length(shape[3])
            columns = min(width, 2 * math.isqrt(counts[0]), counts[0]) | 1
            counts = [counts[0] // columns | 1, columns]
        return (batch, shape[1], *map(self._odd_size, self.axes, counts))

    def _odd_size(self, axis: Axis, positions: int) -> int:
        """An input size at which the window has at least that many positions."""
        reach = axis.window - sum(axis.padding)
        if self.transposed:
            return positions + max(-reach, 0) // axis.stride + 1 | 1
        least = max(axis.padding) + 1 if self.padding_mode != "zeros" else 1
        return max(positions * axis.stride + max(reach, 0), least) | 1

    def flops(self, shape: Shape) -> int:
        positions = shape[0] * math.prod((shape if self.transposed else self.output_shape(shape))[2:])
        return 2 * positions * math.prod(self.weight_shape)

    def layouts(self, pass_: str, layout: str, output_layout: str | None) -> tuple[str, str]:
        """A 2D pass takes any mix. A 1D gradient reads a contiguous dy."""
        if self.rank == 2:
            return layout, output_layout or layout
        written = output_layout if output_layout and pass_ != "grad_weight" else "contiguous"
        return "contiguous" if pass_ == "grad_input" else layout, written

    def weight_layout(self, layout: str, wanted: str) -> str:
        """Where both layouts place the weights alike, as in a depthwise or 1x1 layer, it is the input's."""
        if self.rank == 1:
            return "contiguous"
        return wanted if wanted and min(self.row.weight_shape[1:]) > 1 else layout

    def for_pass(self, pass_: str, shape: Shape) -> tuple[Self, Shape]:
        """Unless the padding is zeros, "grad_input" gives the gradient of the padded input, for the caller to fold."""
        if pass_ != "grad_input":
            return self, shape
        layer, shape = (self, shape) if self.padding_mode == "zeros" else self.in_training(shape)
        return replace(layer, bias=False), shape

    def in_training(self, shape: Shape) -> tuple[Self, Shape]:
        """PyTorch's own convolution pads only with zeros, and equally on both sides."""
        if self.transposed:
            return self, shape
        kept = [min(axis.padding) * (self.padding_mode == "zeros") for axis in self.axes]
        axes = tuple(replace(axis, padding=(each, each)) for axis, each in zip(self.axes, kept, strict=True))
        copied = (sum(axis.padding) - 2 * each for axis, each in zip(self.axes, kept, strict=True))
        sizes = (size + added for size, added in zip(shape[2:], copied, strict=False))
        return replace(self, padding_mode="zeros", axes=axes), (*shape[:2], *sizes)
