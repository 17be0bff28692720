"""Cutting a reference into pieces, so that a layer that fills the GPU can still be checked in float64."""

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
