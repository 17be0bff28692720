"""Depthwise convolutions in a row, with elementwise work around them: BigVGAN's upsample, activate and downsample."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

from kgen.ops.arguments import LayerError, check_extent, flag, integer, one_of, per_axis
from kgen.ops.conv import MAX_CONV_BATCH, PADDING_MODES, REDUCED_POSITIONS, TYPICAL_SIZES, Conv
from kgen.ops.conv_geometry import Axis, least_size_to_pad
from kgen.ops.fusion import Expression
from kgen.ops.layer import Layer, Op
from kgen.ops.operand import DTYPES, Operand, Shape

MAX_STAGES = 3
MAX_WINDOW = 32  # of one stage
MAX_PERIOD = 8  # see `DepthwiseChain.periods`
MAX_PRODUCTS = 1024  # the stages' taps multiplied together: an output at the end of a row is computed by itself
MAX_MARGIN = 1024  # of padding or of cropping


@dataclass(frozen=True)
class Stage:
    """Pads its input, convolves each channel with its own filter, and crops the result."""

    kernel_size: int
    stride: int = 1
    dilation: int = 1
    transposed: bool = False
    padding: tuple[int, int] = (0, 0)  # before and after
    padding_mode: str = "zeros"
    crop: tuple[int, int] = (0, 0)
    output_padding: int = 0
    bias: bool = False
    shared_filter: bool = False  # the weight holds one filter, which serves every channel

    @classmethod
    def from_json(cls, data: Any) -> "Stage":
        names = [field.name for field in fields(cls)]
        if not isinstance(data, Mapping) or "kernel_size" not in data or not data.keys() <= set(names):
            raise LayerError("stages", f"each is an object of kernel_size, and any of {', '.join(names[1:])}")
        given = vars(cls(**data))
        checked: dict[str, Any] = {name: integer(name, given[name], 1) for name in names[:3]}
        checked |= {name: flag(name, given[name]) for name in ("transposed", "bias", "shared_filter")}
        checked |= {name: per_axis(name, given[name], 2, 0) for name in ("padding", "crop")}
        mode = one_of("padding_mode", given["padding_mode"], PADDING_MODES)
        stage = cls(
            **checked,
            padding_mode=mode if any(checked["padding"]) else "zeros",
            output_padding=integer("output_padding", given["output_padding"], 0),
        )
        if stage.window > MAX_WINDOW or max(stage.dilation, *stage.padding, *stage.crop) > MAX_MARGIN:
            limits = f"a window of {MAX_WINDOW}, and padding and crops of {MAX_MARGIN}"
            raise LayerError("stages", f"kgen's limits are {limits}")
        if stage.output_padding >= (max(stage.stride, stage.dilation) if stage.transposed else 1):
            raise LayerError("output_padding", "is for a transposed stage, and is less than its stride or dilation")
        return stage

    def to_json(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        defaults = vars(Stage(0))
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}

    @property
    def window(self) -> int:
        return self.dilation * (self.kernel_size - 1) + 1

    @property
    def phases(self) -> int:
        """From one tap that an output meets to the next."""
        return self.stride // math.gcd(self.stride, self.dilation) if self.transposed else 1

    @property
    def taps(self) -> int:
        """The most inputs that one output reads."""
        return -(-self.kernel_size // self.phases)

    def output_length(self, length: int) -> int:
        padded = length + sum(self.padding)
        if self.transposed:
            return (padded - 1) * self.stride + self.window + self.output_padding - sum(self.crop)
        return (padded - self.window) // self.stride + 1 - sum(self.crop)

    def least_length(self, outputs: int) -> int:
        """The shortest input that it takes, and makes that many outputs of."""
        uncropped = outputs + sum(self.crop)
        if self.transposed:
            padded = -((self.window + self.output_padding - uncropped) // self.stride) + 1
        else:
            padded = (uncropped - 1) * self.stride + self.window
        return max(padded - sum(self.padding), least_size_to_pad(self.padding, self.padding_mode))

    def as_conv(self, channels: int) -> Conv:
        """The convolution between its padding and its crop."""
        axis = Axis(self.kernel_size, self.stride, (0, 0), self.dilation, self.output_padding)
        op = "conv_transpose1d" if self.transposed else "conv1d"
        return Conv(op, self.transposed, channels, channels, channels, self.bias, "zeros", (axis,))

    def __str__(self) -> str:
        change = f" {'up' if self.transposed else 'down'} {self.stride}" * (self.stride > 1)
        return f"{self.kernel_size} taps{change}"


@dataclass(frozen=True)
class DepthwiseChain(Layer):
    """Expression i runs before stage i, and the last one after the last stage. Zero padding is zero after them.

    Values stay float32 from the input to the output, whose dtype is that of the last expression's result. Weights and
    biases have the problem's dtype.
    """

    channels: int
    stages: tuple[Stage, ...]
    expressions: tuple[Expression | None, ...]
    input_dtype: str | None  # where it is not the problem's

    @classmethod
    def build(cls, op: Op, args: Mapping[str, Any]) -> Self:
        given = args["stages"]
        if not isinstance(given, list | tuple) or not 2 <= len(given) <= MAX_STAGES:
            raise LayerError("stages", f"must be a list of 2 to {MAX_STAGES}")
        stages = tuple(map(Stage.from_json, given))
        given = args.get("expressions", [None] * (len(stages) + 1))
        if not isinstance(given, list | tuple) or len(given) != len(stages) + 1:
            raise LayerError("expressions", f"must be a list of {len(stages) + 1}, each an expression or null")
        expressions = tuple(None if each is None else Expression.from_json(each) for each in given)
        for index, each in enumerate(expressions):
            dtypes = DTYPES if index == len(stages) else ("float32",)
            if each and (len(each.results) > 1 or each.results[0][1] not in dtypes):
                raise LayerError("expressions", f"number {index} must have one result, of {' or '.join(dtypes)}")
            if each and any("l" in operand.axes for operand in each.operands):
                raise LayerError("expressions", "a chain's operands cannot vary with the position")
        input_dtype = args.get("input_dtype")
        input_dtype = None if input_dtype is None else one_of("input_dtype", input_dtype, DTYPES)
        chain = cls(op.name, integer("in_channels", args["in_channels"], 1), stages, expressions, input_dtype)
        if max(chain.periods) > MAX_PERIOD:
            raise LayerError("stages", f"their strides repeat after {max(chain.periods)}; kgen's limit is {MAX_PERIOD}")
        if math.prod(stage.taps for stage in stages) > MAX_PRODUCTS:
            raise LayerError("stages", f"their taps multiply to more than kgen's limit of {MAX_PRODUCTS}")
        return chain

    @property
    def rank(self) -> int:
        return 1

    @property
    def family(self) -> str:
        return "thin"

    @property
    def takes_sliced_input(self) -> bool:
        return True

    @cached_property
    def periods(self) -> Shape:
        """The fewest positions of the input, and of each stage's output, that cover the same stretch of the signal."""
        changes = (Fraction(stage.stride) ** (1 if stage.transposed else -1) for stage in self.stages)
        rates = list(accumulate(changes, Fraction.__mul__, initial=Fraction(1)))
        return tuple(int(rate * math.lcm(*(each.denominator for each in rates))) for rate in rates)

    def args(self) -> dict[str, Any]:
        return {
            "in_channels": self.channels,
            "stages": [stage.to_json() for stage in self.stages],
            "expressions": [each and each.to_json() for each in self.expressions],
            "input_dtype": self.input_dtype,
        }

    def summary(self) -> str:
        parts = [each.summary if each else "" for each in self.expressions]
        steps = [parts[0], *(text for pair in zip(map(str, self.stages), parts[1:], strict=True) for text in pair)]
        return f"{self.channels}, {' > '.join(filter(None, steps))}"

    def lengths(self, length: int) -> Shape:
        """Of the input, and of each stage's output."""
        return tuple(accumulate(self.stages, lambda size, stage: stage.output_length(size), initial=length))

    def output_shape(self, shape: Shape) -> Shape:
        self.check_input(shape)
        if shape[1] != self.channels:
            raise LayerError("input", f"has {shape[1]} channels, but the layer takes {self.channels}")
        if shape[2] < self.least_sizes[0]:
            raise LayerError("input", f"has a length of {shape[2]}, but the stages need {self.least_sizes[0]}")
        if shape[0] > MAX_CONV_BATCH:
            raise LayerError("input", f"has a batch of {shape[0]}, and kgen's limit is {MAX_CONV_BATCH}")
        lengths = self.lengths(shape[2])
        for length in lengths:
            check_extent("input", length)
        return (*shape[:2], lengths[-1])

    @property
    def least_sizes(self) -> Shape:
        length = 1
        for stage in reversed(self.stages):
            length = stage.least_length(length)
        return (length,)

    def typical_shapes(self) -> list[Shape]:
        return [(batch, self.channels, self.least_sizes[0] + count - 1) for batch, count in TYPICAL_SIZES]

    def reduced_shape(self, shape: Shape, channels_last: bool, work: float) -> Shape:
        positions = int(min(REDUCED_POSITIONS, work / (4000 * self.channels * max(self.periods))))
        return (2, self.channels, self.least_sizes[0] + positions * self.periods[0] | 1)

    def operands(self, pass_: str, x: Operand, y: Operand) -> tuple[Operand | None, ...]:
        """x; each stage's "w0" and "bias0"; each expression's operands, "e0_0" and so on; and y."""
        inputs: list[Operand | None] = [replace(x, dtype=self.input_dtype or x.dtype)]
        for index, stage in enumerate(self.stages):
            filters = 1 if stage.shared_filter else self.channels
            inputs.append(Operand(f"w{index}", (filters, 1, stage.kernel_size), x.dtype))
            inputs.append(Operand(f"bias{index}", (self.channels,), x.dtype) if stage.bias else None)
        for index, each in enumerate(self.expressions):
            for number, operand in enumerate(each.operands if each else ()):
                inputs.append(Operand(f"e{index}_{number}", operand.shape(x.shape), operand.dtype))
        last = self.expressions[-1]
        return (*inputs, replace(y, dtype=last.results[0][1] if last else y.dtype).as_result("y"))

    def flops(self, shape: Shape) -> int:
        lengths = self.lengths(shape[2])
        each_row = (
            stage.kernel_size * lengths[index + (not stage.transposed)] for index, stage in enumerate(self.stages)
        )
        return 2 * shape[0] * self.channels * sum(each_row)

    def layouts(self, pass_: str, layout: str, output_layout: str | None) -> tuple[str, str]:
        return "contiguous", "contiguous"
