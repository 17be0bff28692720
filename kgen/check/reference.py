"""What a pass must give, in float64 and in pieces of bounded size, and how far float32 arithmetic may stray from it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from kgen.check import reference_conv, reference_pool
from kgen.check.pieces import Index, Piece
from kgen.problems import Conv, Problem, Shape

LEAST_PIECE = 2**22  # elements

ADDITION = 2.0**-23  # tensor cores truncate when they add
SPARE_ADDITIONS = 8  # for the bias, and for an average's divisions
TF32_PRODUCT = 2.0**-10  # two operands, each rounded to 11 bits
FLOAT32_PRODUCT = 2.0**-20  # three TF32 products may stand for one, and leave out the smallest part


@dataclass(frozen=True)
class Limits:
    """The least and the greatest right value of each element of `output[index]`. NaN stands for "not finite"."""

    output: str
    index: Index
    low: Tensor
    high: Tensor  # the same tensor as `low` where only one value is right

    def admits(self, got: Tensor) -> Tensor:
        if self.low is self.high:
            return (got == self.low) | (got.isnan() & self.low.isnan())
        unknown = self.low.isnan() | self.high.isnan()
        return torch.where(unknown, ~got.isfinite(), (self.low <= got) & (got <= self.high))


def round_off(problem: Problem, shape: Shape, integers: bool) -> float:
    """The error of a result before its last rounding, as a share of the same pass on absolute values."""
    layer = problem.layer
    if isinstance(layer, Conv):
        if integers:
            return 0.0
        terms = {
            "forward": layer.group_in * layer.row.kernel_size,
            "grad_input": layer.group_out * layer.row.kernel_size,
            "grad_weight": shape[0] * max(shape[2], layer.output_shape(shape)[2]),
        }[problem.pass_]
        product = TF32_PRODUCT if problem.tf32 else FLOAT32_PRODUCT if problem.dtype == "float32" else 0.0
        return product + (terms + SPARE_ADDITIONS) * ADDITION
    if layer.is_max and (integers or problem.pass_ != "grad_input"):
        return 0.0
    exact_sum = integers and problem.pass_ == "forward"
    return ((0 if exact_sum else layer.taps) + SPARE_ADDITIONS) * ADDITION


def limits(problem: Problem, shape: Shape, tensors: Mapping[str, Tensor], integers: bool) -> Iterator[Limits]:
    """Limits that cover every output once. `tensors` are the operands by name, all small integers if `integers`.

    Rounding keeps order, so a result lies between the roundings of the two ends of its float32 sum's range.
    """
    share = round_off(problem, shape, integers)
    # A piece has about ten float64 temporaries. Together they stay near the size of the operands themselves.
    elements = min(max(problem.nbytes(shape) // 80, LEAST_PIECE), 2**26)
    pieces: Callable[..., Iterator[Piece]]
    pieces = reference_conv.pieces if isinstance(problem.layer, Conv) else reference_pool.pieces
    values = pieces(problem, shape, tensors, elements, Tensor.double)
    magnitudes = pieces(problem, shape, tensors, elements, lambda tensor: tensor.abs().double())
    for piece in values:
        dtype = tensors[piece.output].dtype
        if share:
            error = next(magnitudes).value.abs_().mul_(share)
            low, high = (piece.value - error).to(dtype), (piece.value + error).to(dtype)
        elif piece.any_of is not None:
            free, count = piece.any_of
            low, high = (piece.value.masked_fill(free, end).to(dtype) for end in (0, count - 1))
        else:
            low = high = piece.value.to(dtype)
        yield Limits(piece.output, piece.index, low, high)


def first_false(mask: Tensor) -> tuple[int, ...]:
    flat = int(mask.flatten().byte().argmin())
    return tuple(flat // math.prod(mask.shape[axis + 1 :]) % size for axis, size in enumerate(mask.shape))
