"""Lays out a consumer warp's staging area, through which results leave and the epilogue's operands arrive."""

from dataclasses import dataclass
from functools import lru_cache

from kgen.generator.conv.io import conv_io
from kgen.problems import ITEM_SIZE, Problem

UNIT_BYTES = 16


@dataclass(frozen=True)
class Staging:
    """conv/tensor/staging.cuh says what these mean. Without planes, results leave straight from registers."""

    units: int = 1
    planes: tuple[tuple[int, int], ...] = ()  # the first byte and the number of pieces: results, then operands
    row_pitches: tuple[int, ...] = ()
    held_pieces: int = 0
    results_in_place: bool = False
    items_apart: bool = False  # whether each warp's columns must lie in one batch item


def padded(units: int, skew: int) -> int:
    """The next count that is `skew` past a whole row of banks."""
    return units + (skew - units) % 8


@lru_cache(maxsize=4096)
def lay_out_staging(problem: Problem, piece_channels: int, piece_outputs: int, held_pieces: int) -> Staging:
    """With `piece_channels` of 0, nothing is staged. Each staged operand has room for `held_pieces`."""
    io = conv_io(problem)
    if not piece_channels:
        return Staging(items_apart=io.epilogue.by_item)
    row_units = {size: padded(piece_outputs * size // UNIT_BYTES + 1, max(size // 2, 1)) for size in (1, 2, 4)}
    end = 0

    def new_plane(size: int, pieces: int) -> tuple[int, int]:
        nonlocal end
        start, end = end, end + pieces * piece_channels * row_units[size] * UNIT_BYTES
        return start, pieces

    operands, reusable = [], []
    for _, _, operand in io.epilogue.streams:
        is_staged, size = operand.is_full and operand.layout == "contiguous", ITEM_SIZE[operand.dtype]
        operands.append(new_plane(size, held_pieces) if is_staged else (0, 0))
        reusable += [(size, operands[-1])] * is_staged
    staged_count, results = len(reusable), []
    for size in (ITEM_SIZE[dtype] for dtype in io.result_dtypes):
        match = next((index for index, (own, _) in enumerate(reusable) if own == size), None)
        results.append(new_plane(size, 1) if match is None else reusable.pop(match)[1])
    return Staging(
        units=end // UNIT_BYTES,
        planes=(*results, *operands),
        row_pitches=tuple(units * UNIT_BYTES // size for size, units in row_units.items()),
        held_pieces=held_pieces if staged_count else 0,
        results_in_place=staged_count - len(reusable) == len(results),
        items_apart=io.epilogue.by_item or staged_count < len(operands),
    )
