"""What every op's reference provides: test inputs, and the range of right values for each element of each output."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from kgen.check.intervals import Interval, evaluate, exactly
from kgen.check.pieces import Index
from kgen.problems import Problem, Shape

LEAST_PIECE = 2**22  # elements
PLANTED = 4  # of each special value, at most

ADDITION = 2.0**-23  # tensor cores truncate when they add
SPARE_ADDITIONS = 8  # for the bias, and for an average's divisions


@dataclass(frozen=True)
class Limits:
    """The least and the greatest right value of each element of `output[index]`. Both are NaN where only NaN is."""

    output: str
    index: Index
    low: Tensor
    high: Tensor
    may_be_nan: Tensor | None = None  # where NaN is right as well

    def admits(self, got: Tensor) -> Tensor:
        nan_is_right = self.low.isnan() if self.may_be_nan is None else self.may_be_nan
        return torch.where(got.isnan(), nan_is_right, (self.low <= got) & (got <= self.high))


@dataclass(frozen=True)
class Reference(ABC):
    """One call's reference. The op table names each op's subclass."""

    problem: Problem
    shape: Shape
    tensors: Mapping[str, Tensor]  # the operands, by name

    @abstractmethod
    def limits(self, integers: bool, for_pytorch: bool = False) -> Iterator[Limits]:
        """Limits that cover every output once, for the inputs' present values: all small integers if `integers`.

        With `for_pytorch`, they also admit the coarser arithmetic of PyTorch's own op.
        """

    def names(self, written: bool) -> list[str]:
        """Of the outputs, or of the inputs."""
        return [each.name for each in self.problem.operands(self.shape) if each and each.written == written]

    def after_prologue(self, index: Index) -> Interval:
        """What the layer reads for this part of its first input, in the problem's dtype."""
        prologue, value = self.problem.fusion.prologue, exactly(self.tensors[self.names(written=False)[0]][index])
        if prologue:
            operands = [exactly(part_of(operand, index)) for operand in prologue.pick(self.tensors, "p")]
            (value,) = evaluate(prologue, value, operands)
        return value.rounded(getattr(torch, self.problem.dtype))

    def after_epilogue(self, index: Index, sums: Interval) -> Iterator[Limits]:
        """For this part of the first output and of the epilogue's other results, from the layer's unrounded values."""
        epilogue, values = self.problem.fusion.epilogue, [sums]
        if epilogue:
            operands = [exactly(part_of(operand, index)) for operand in epilogue.pick(self.tensors, "e")]
            values = evaluate(epilogue, sums, operands)
        for name, value in zip(self.names(written=True), values, strict=False):
            yield limits_of(name, index, value, self.tensors[name].dtype)

    @property
    def special_input(self) -> str | None:
        """The input that gets NaNs and infinities, if that is not the first."""
        return None

    def fill_input(self, name: str, integers: bool, generator: torch.Generator) -> None:
        tensor = self.tensors[name]
        tensor = tensor[:1] if tensor.dim() and tensor.stride(0) == 0 else tensor
        if tensor.dtype == torch.bool:
            tensor.random_(0, 2, generator=generator)
        elif integers or not tensor.is_floating_point():
            tensor.random_(-3 if tensor.is_signed() else 0, 4, generator=generator)
        else:
            tensor.normal_(generator=generator)

    def plant_special_values(self, tensor: Tensor, generator: torch.Generator) -> None:
        count = min(tensor.numel() // 200 + 1, PLANTED)
        for value in (min(torch.finfo(tensor.dtype).max, 1e30), math.inf, -math.inf, math.nan):
            at = [torch.randint(size, (count,), generator=generator, device=tensor.device) for size in tensor.shape]
            tensor[tuple(at)] = value

    @property
    def piece_elements(self) -> int:
        """A piece has about ten float64 temporaries. Together they stay near the size of the operands themselves."""
        elements = min(max(self.problem.nbytes(self.shape) // 80, LEAST_PIECE), 2**26)
        return LEAST_PIECE if self.problem.fusion else elements  # an expression keeps more of them

    @property
    def last_place(self) -> float:
        """The relative error of one rounding to the problem's dtype, taken twice."""
        return torch.finfo(getattr(torch, self.problem.dtype)).eps


def within(value: Tensor, error: Tensor | None) -> Interval:
    """The range of a sum. An infinite one may come out as NaN, where one float32 product is split into three."""
    if error is None:
        return exactly(value)
    finite = value.isfinite()
    error = error.masked_fill(~finite, 0)
    return Interval(value - error, value + error, ~finite)


def limits_of(output: str, index: Index, value: Interval, dtype: torch.dtype) -> Limits:
    """Rounding keeps order, so a result lies between the roundings of the two ends of its range."""
    if dtype == torch.bool:
        value, dtype = value.truth(), torch.uint8
    value = value.rounded(dtype)
    return Limits(output, index, value.low, value.high, value.may_be_nan)


def part_of(operand: Tensor, index: Index) -> Tensor:
    """What broadcasts against `index` of a full-size tensor."""
    return operand[tuple(span if size > 1 else slice(None) for span, size in zip(index, operand.shape, strict=False))]
