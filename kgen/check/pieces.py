"""Cutting a reference into pieces, so that a layer that fills the GPU can still be checked in float64."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

Index = tuple[slice, ...]
Widen = Callable[[Tensor], Tensor]  # from a part of an operand to float64


@dataclass(frozen=True)
class Piece:
    """The exact value of `output[index]`."""

    output: str
    index: Index
    value: Tensor


def blocks(rows: int, columns: int, most: int) -> Iterator[tuple[slice, slice]]:
    """Covers a grid with blocks of at most `most` cells, and at least one: whole rows, or else parts of a row."""
    width = max(min(columns, most), 1)
    height = max(most // columns, 1)
    for row in range(0, rows, height):
        for column in range(0, columns, width):
            yield slice(row, min(row + height, rows)), slice(column, min(column + width, columns))


def boxes(spans: Index, most: int) -> Iterator[Index]:
    """`blocks` for a part of a grid of any rank. Later axes are kept whole where they fit."""
    steps: list[int] = []
    for span in reversed(spans):
        steps.insert(0, max(min(span.stop - span.start, most // math.prod(steps)), 1))
    cuts = (
        [slice(start, min(start + step, span.stop)) for start in range(span.start, span.stop, step)]
        for span, step in zip(spans, steps, strict=True)
    )
    return itertools.product(*cuts)
