"""Interval arithmetic over fused expressions: every value that right float32 code can give, element by element.

An op is monotonic between its turning points and jumps. So its range over an interval is spanned by its float64 values
at the interval's ends, at those points, and at NaN if the argument may be NaN. The op's own error then widens that.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kgen.ops import Expression
from kgen.ops.precision import QUICK
from kgen.ops.pytorch_elementwise import FUNCTIONS

FLOAT32_MAX = torch.finfo(torch.float32).max
FLOAT32_TINY = torch.finfo(torch.float32).tiny
ULP = torch.finfo(torch.float32).eps

# The relative error of each op, in units of 2^-23, as CUDA documents it or as lib/math.cuh has it. The others are
# exact, but for their rounding to float32.
ULPS = {"div": 2, "reciprocal": 2, "sqrt": 2, "rsqrt": 2, "pow": 4, "exp": 2, "expm1": 2, "log": 2, "log1p": 2}
ULPS |= {"sin": 2, "cos": 2, "sin_squared": 4, "tanh": 2, "erf": 2, "sigmoid": 4, "silu": 4, "gelu": 2, "gelu_tanh": 4}
QUICK_WAVES = ("quick_sin", "quick_cos", "quick_sin_squared")
ULPS |= dict.fromkeys(QUICK_WAVES, 8)
# These multiply their argument by a factor from 0 to 1, whose absolute error is at most this.
FACTOR_ERROR = {"silu": 2 * FLOAT32_TINY, "gelu": ULP, "gelu_tanh": ULP}
# A quick op gives what the accurate one gives for an argument that is off by so much, relatively and absolutely.
ARGUMENT_ERROR = {"quick_sigmoid": (ULP, 0.0), "quick_silu": (ULP, 0.0)}
ARGUMENT_ERROR |= dict.fromkeys(QUICK_WAVES, (2 * ULP, 8 * ULP))
LARGEST_QUICK_ANGLE = 2.0**18

_APPROXIMATED = {quick: op for op, quick in QUICK.items()}
_ZEROS = (0.0, -0.0)  # a sum's zero may have either sign
_TURNING_POINTS = {
    **dict.fromkeys(("mul", "abs", "sqrt", "log", "where"), (0.0,)),
    **dict.fromkeys(("logical_not", "logical_and", "logical_or", "logical_xor"), (0.0,)),
    **dict.fromkeys(("div", "reciprocal", "rsqrt"), _ZEROS),
    "pow": (*_ZEROS, 1.0, -1.0, 1 / math.e),  # the last is where x ** x is least
    "log1p": (-1.0,),
    # Their minimum, and where they come back to zero: minus infinity itself gives NaN.
    "silu": (-1.278464542761074, -FLOAT32_MAX),
    "gelu": (-0.751791524693564, -FLOAT32_MAX),
    "gelu_tanh": (-0.752461422071016, -FLOAT32_MAX),
}
# The first turning point of each wave, and the distance to the next.
_WAVES = {"sin": (math.pi / 2, math.pi), "cos": (0.0, math.pi), "sin_squared": (0.0, math.pi / 2)}


@dataclass(frozen=True)
class Interval:
    """For each element, the numbers from `low` to `high`, infinities included. Both are NaN where only NaN is right."""

    low: Tensor
    high: Tensor  # the same tensor as `low` if each element has one value
    may_be_nan: Tensor

    def rounded(self, dtype: torch.dtype) -> "Interval":
        low = self.low.to(dtype)
        return Interval(low, low if self.high is self.low else self.high.to(dtype), self.may_be_nan)

    def truth(self) -> "Interval":
        return apply("logical_and", self, self)

    def hull(self, other: "Interval") -> "Interval":
        return Interval(self.low.fmin(other.low), self.high.fmax(other.high), self.may_be_nan | other.may_be_nan)

    def with_nan_spread(self) -> "Interval":
        """NaN is right anywhere, if it is right somewhere."""
        return Interval(self.low, self.high, self.may_be_nan.any().expand(self.low.shape))

    def open_where(self, mask: Tensor) -> "Interval":
        """Any value is right where the mask is set."""
        low, high = torch.where(mask, -math.inf, self.low), torch.where(mask, math.inf, self.high)
        return Interval(low, high, self.may_be_nan | mask)

    def centre_and_radius(self) -> tuple[Tensor, Tensor]:
        """In float32, for a sum. The radius is infinite where the value may or may not be finite."""
        low, high = self.low.float(), self.high.float()
        certain = low.isnan() | (low == high) & (low.isinf() | ~self.may_be_nan)
        finite = low.isfinite() & high.isfinite() & ~self.may_be_nan
        centre = torch.where(certain, low, (low / 2 + high / 2).masked_fill(~finite, 0))
        radius = (high - centre).maximum(centre - low) * (1 + 4 * ULP)
        return centre, radius.masked_fill(~finite, math.inf).masked_fill(certain, 0)


def exactly(value: Tensor) -> Interval:
    return Interval(value, value, value.isnan())


def evaluate(expression: Expression, x: Interval, operands: Sequence[Interval]) -> list[Interval]:
    """The range of each result before its last rounding, in the shape of `x`."""
    values = {"x": _outward(x)} | {f"a{index}": operand for index, operand in enumerate(operands)}

    def value_of(name: str) -> Interval:
        if name not in values:
            values[name] = exactly(x.low.new_full((), float(name), dtype=torch.float32))
        return values[name]

    for index, (op, *args) in enumerate(expression.steps):
        values[f"v{index}"] = apply(op, *map(value_of, args))
    results = (value_of(name) for name, _ in expression.results)
    return [Interval(*(part.expand(x.low.shape) for part in (r.low, r.high, r.may_be_nan))) for r in results]


def apply(op: str, *args: Interval) -> Interval:
    """An interval that is given twice stands for the same value both times, as in x * x."""
    if op in _APPROXIMATED:
        exact = apply(_APPROXIMATED[op], _blurred(op, args[0]))
        return _outward(_with_error(op, args[0], exact)) if op in ULPS else exact
    distinct = {id(arg): arg for arg in args}
    result = None
    for samples in itertools.product(*(_samples(op, arg, args) for arg in distinct.values())):
        chosen = dict(zip(distinct, samples, strict=True))
        value = exactly(FUNCTIONS[op](*(chosen[id(arg)] for arg in args)).double())
        result = value if result is None else result.hull(value)
    assert result is not None
    if op == "pow":  # a negative base gives a number at each whole exponent, and NaN between them
        result = result.open_where((args[0].low <= 0) & (args[1].low < args[1].high))
    return _outward(_with_error(op, args[0], result) if op in ULPS else result)


def _blurred(op: str, arg: Interval) -> Interval:
    relative, absolute = ARGUMENT_ERROR[op]
    low, high = (end.double() for end in (arg.low, arg.high))
    sizes = [end.abs().nan_to_num(0, 0) for end in (low, high)]
    down, up = (size * relative + absolute for size in sizes)
    if op in QUICK_WAVES:  # it may take any of its values for a large angle, to which adding pi adds nothing
        down, up = (
            torch.where(size > LARGEST_QUICK_ANGLE, size / 2, side)
            for size, side in zip(sizes, (down, up), strict=True)
        )
    return Interval(low - down, high + up, arg.may_be_nan)


def _samples(op: str, arg: Interval, args: Sequence[Interval]) -> list[Tensor]:
    low = arg.low.double()
    if arg.high is arg.low and op not in ("div", "reciprocal", "rsqrt", "pow"):
        return [low]
    high = arg.high.double()
    points: list[float | Tensor] = [*_TURNING_POINTS.get(op, ())]
    if op in ("eq", "ne"):
        points = [other.low.double() for other in args if other is not arg]
    samples = [low, high, *(torch.where((low <= point) & (point <= high), point, low) for point in points)]
    if op in _WAVES:
        samples += _turns_of_wave(op, low, high)
    if arg.may_be_nan.any():
        samples.append(low.masked_fill(arg.may_be_nan, math.nan))
    return samples


def _turns_of_wave(op: str, low: Tensor, high: Tensor) -> Iterator[Tensor]:
    """Its first two turning points in the interval, or `low` where there is none.

    Each is moved to the first period, since only there is the sine at a multiple of pi exactly zero in float64.
    """
    first, spacing = _WAVES[op]
    whole_period = high - low >= 2 * spacing
    passed = ((low - first) / spacing).ceil().masked_fill(whole_period, 0)
    for turn in (passed, passed + 1):
        is_inside = whole_period | (low < high) & (first + turn * spacing <= high)
        yield torch.where(is_inside, first + turn % 2 * spacing, low)


def _with_error(op: str, arg: Interval, result: Interval) -> Interval:
    absolute: float | Tensor = FLOAT32_TINY if op == "sigmoid" else ULPS[op] * ULP * FLOAT32_TINY
    if op in FACTOR_ERROR:
        absolute += arg.low.abs().maximum(arg.high.abs()).double().nan_to_num(0, FLOAT32_MAX) * FACTOR_ERROR[op]
    low, high = (end.abs().nan_to_num(0, 0) * (ULPS[op] * ULP) + absolute for end in (result.low, result.high))
    return Interval(result.low - low, result.high + high, result.may_be_nan)


def _outward(value: Interval) -> Interval:
    """The nearest float32 numbers that enclose it. They also enclose a product that an FMA leaves unrounded."""
    low, high = value.low.float(), value.high.float()
    infinity = low.new_full((), math.inf)
    low = torch.where(low > value.low, low.nextafter(-infinity), low)
    return Interval(low, torch.where(high < value.high, high.nextafter(infinity), high), value.may_be_nan)
