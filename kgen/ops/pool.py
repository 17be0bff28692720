"""Average and max pools."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from kgen.ops.arguments import MAX_EXTENT, LayerError, check_extent, flag, integer, per_axis
from kgen.ops.fusion import Fusion
from kgen.ops.layer import Layer, Op
from kgen.ops.operand import Operand, Shape

# Outputs along each axis, by rank: odd, and more than a few of any tile.
REDUCED_OUTPUTS = {1: (4501,), 2: (67, 139), 3: (11, 19, 37)}
TYPICAL_OUTPUTS = {1: (48, 1000, 30000), 2: (7, 28, 200), 3: (3, 14, 48)}
OFFSET_DTYPES = {"int8": 2**7, "uint8": 2**8, "int16": 2**15, "int32": 2**31}  # with the most taps that each counts


@dataclass(frozen=True)
class PoolLayer(Layer):
    """What pools with fixed windows and adaptive pools share."""

    is_max: bool
    return_indices: bool
    argument_names: tuple[str, ...] = field(compare=False, repr=False)

    @property
    @abstractmethod
    def offset_dtype(self) -> str:
        """Of what a max pool saves for its gradient: which element won each window."""

    @property
    @abstractmethod
    def pools_rows(self) -> bool:
        """Whether this 2D pool does to a plane of height 1 what a 1D pool can do to a row."""

    @abstractmethod
    def output_sizes(self, sizes: Shape) -> Shape:
        """Along the spatial axes, unchecked. It also runs on symbols, so it does not branch on a size."""

    def args(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.argument_names}

    def operands(self, pass_: str, x: Operand, y: Operand) -> tuple[Operand | None, ...]:
        offsets = Operand("offsets", y.shape, self.offset_dtype, y.layout)
        if pass_ == "grad_input":
            return (replace(y, name="dy"), offsets if self.is_max else None, x.as_result("dx"))
        return (
            x,
            y.as_result("y"),
            Operand("indices", y.shape, "int64", y.layout, written=True) if self.return_indices else None,
            offsets.as_result("offsets") if pass_ == "forward_train" else None,
        )

    @staticmethod
    def reduced_channels(shape: Shape, channels_last: bool) -> int:
        """For `reduced_shape`. Channels-last kernels take whole vectors where they can, so the real count matters."""
        return (shape[1] if shape[1] <= 64 else 64 + shape[1] % 8) if channels_last else 5

    def check_fusion(self, pass_: str, fusion: Fusion) -> None:
        if fusion.bias_dtype:
            raise LayerError("fusion", f"{self.op} has no bias")
        if not self.takes_prologue(pass_) and (fusion.prologue or fusion.input_dtype):
            raise LayerError("fusion", "a pool's input gradient takes an epilogue, but no prologue or input_dtype")

    def takes_prologue(self, pass_: str) -> bool:
        return pass_ != "grad_input"

    def check_fused_input(self, shape: Shape) -> None:
        if (planes := shape[0] * shape[1]) > MAX_EXTENT:
            raise LayerError("input", f"has {planes} planes, and a fused pool's limit is {MAX_EXTENT}")


@dataclass(frozen=True)
class Pool(PoolLayer):
    """A pool of rank 1 to 3 with a fixed window. Its sizes have one entry for each axis."""

    kernel_size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool
    count_include_pad: bool
    divisor_override: int | None

    @classmethod
    def build(cls, op: Op, args: Mapping[str, Any]) -> Self:
        kernel_size = per_axis("kernel_size", args["kernel_size"], op.rank, 1)
        stride, divisor = args.get("stride"), args.get("divisor_override")
        pool = cls(
            op.name,
            op.kind == "max_pool",
            flag("return_indices", args.get("return_indices", False)),
            op.arguments,
            kernel_size,
            kernel_size if stride in (None, (), []) else per_axis("stride", stride, op.rank, 1),
            per_axis("padding", args.get("padding", 0), op.rank, 0),
            per_axis("dilation", args.get("dilation", 1), op.rank, 1),
            flag("ceil_mode", args.get("ceil_mode", False)),
            flag("count_include_pad", args.get("count_include_pad", True)),
            None if divisor is None else integer("divisor_override", divisor, -MAX_EXTENT),
        )
        if pool.divisor_override == 0:
            raise LayerError("divisor_override", "must not be zero")
        if any(pad > size // 2 for pad, size in zip(pool.padding, kernel_size, strict=True)):
            raise LayerError("padding", "can be at most half of the kernel size")
        check_extent("kernel_size", math.prod(pool.window))
        return pool

    @property
    def rank(self) -> int:
        return len(self.kernel_size)

    @property
    def family(self) -> str:
        return "pool"

    @property
    def window(self) -> Shape:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel_size, self.dilation, strict=True))

    @property
    def taps(self) -> int:
        return math.prod(self.kernel_size)

    @property
    def pools_rows(self) -> bool:
        return self.kernel_size[0] == 1 and self.divisor_override is None

    @property
    def least_sizes(self) -> Shape:
        if self.op == "avg_pool3d":
            return self.kernel_size
        return tuple(max(size - 2 * pad, 1) for size, pad in zip(self.window, self.padding, strict=True))

    def typical_shapes(self) -> list[Shape]:
        axes = list(zip(self.window, self.stride, strict=True))
        shapes = [
            (16, 128, *(window + (count - 1) * min(stride, 8) for window, stride in axes))
            for count in TYPICAL_OUTPUTS[self.rank]
        ]
        if self.taps >= 16 and not any(self.padding):  # such a window often covers the whole plane
            shapes[0] = (16, 1024, *self.window)
        return shapes

    def output_sizes(self, sizes: Shape) -> Shape:
        outputs = []
        for size, window, stride, pad in zip(sizes, self.window, self.stride, self.padding, strict=True):
            out = (size + 2 * pad - window + (stride - 1) * self.ceil_mode) // stride + 1
            # The last window must start inside the input.
            outputs.append(out - ((out - 1) * stride >= size + pad) if self.ceil_mode else out)
        return tuple(outputs)

    def output_shape(self, shape: Shape) -> Shape:
        self.check_input(shape)
        if self.op == "avg_pool3d" and any(n < k for n, k in zip(shape[2:], self.kernel_size, strict=True)):
            raise LayerError("kernel_size", f"{self.kernel_size} is larger than the input's {shape[2:]}")
        sizes = self.output_sizes(shape[2:])
        for out, size, window, pad in zip(sizes, shape[2:], self.window, self.padding, strict=True):
            if out < 1:
                reason = f"a window of {window} is wider than the padded input of {size + 2 * pad}"
                raise LayerError("kernel_size", reason)
        check_extent("input", math.prod(sizes))
        return (*shape[:2], *sizes)

    @property
    def offset_dtype(self) -> str:
        """Of the winning tap's row-major position in its window, padding counted. Inductor saves the same, as int8."""
        return next(dtype for dtype, most in OFFSET_DTYPES.items() if self.taps <= most)

    def reduced_shape(self, shape: Shape, channels_last: bool, work: float) -> Shape:
        channels = self.reduced_channels(shape, channels_last)
        outputs, each = REDUCED_OUTPUTS[self.rank], 2 * channels * (self.taps + 1000 * math.prod(self.stride))
        scale = min(work / each / math.prod(outputs), 1) ** (1 / self.rank)
        axes = zip(outputs, self.stride, self.window, strict=True)
        return (2, channels, *(int(count * scale) * stride + window | 1 for count, stride, window in axes))

    def layouts(self, pass_: str, layout: str, output_layout: str | None) -> tuple[str, str]:
        """As PyTorch has them on CUDA: every pool but avg_pool3d keeps channels-last."""
        written = "contiguous" if self.op == "avg_pool3d" else layout
        return written if pass_ == "grad_input" else layout, written

    def for_pass(self, pass_: str, shape: Shape) -> tuple[Self, Shape]:
        return replace(self, return_indices=False) if pass_ == "grad_input" else self, shape
