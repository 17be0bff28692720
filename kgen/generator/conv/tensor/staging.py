"""Lays out a consumer warp's staging area, through which results leave and the epilogue's operands arrive."""

import math
from dataclasses import dataclass
from functools import lru_cache

from kgen.generator.conv.forward import forward_layer
from kgen.generator.conv.io import conv_io
from kgen.generator.sizes import ceil_div
from kgen.problems import ITEM_SIZE, Problem

UNIT_BYTES = 16


@dataclass(frozen=True)
class Staging:
    """conv/tensor/planes.cuh says what these mean. Without planes, results leave straight from registers."""

    units: int = 1
    planes: tuple[tuple[int, int], ...] = ()  # the first byte and the number of pieces: results, then operands
    row_pitches: tuple[int, ...] = ()
    piece_rows: int = 0
    run_channels: int = 1
    held_pieces: int = 0
    results_in_place: bool = False
    items_apart: bool = False  # whether each warp's columns must lie in one batch item


def padded(units: int, skew: int) -> int:
    """The next count that is `skew` past a whole row of banks."""
    return units + (skew - units) % 8


@lru_cache(maxsize=4096)
def lay_out_staging(problem: Problem, piece_rows: int, row_length: int, held_pieces: int, team: int) -> Staging:
    """The area that `team` warps share. A row is a channel's outputs or, if channels-last, a position's channels.

    With `piece_rows` of 0, nothing is staged. Each staged operand has room for `held_pieces`.
    """
    io = conv_io(problem)
    if not piece_rows:
        return Staging(items_apart=io.epilogue.by_item)
    row_units = {size: row_length * size // UNIT_BYTES + 1 for size in (1, 2, 4)}
    if not io.out_channels_last:
        row_units = {size: padded(units, max(size // 2, 1)) for size, units in row_units.items()}
    end, widest = 0, 2

    def new_plane(size: int, pieces: int) -> tuple[int, int]:
        nonlocal end, widest
        start, end, widest = end, end + pieces * piece_rows * row_units[size] * UNIT_BYTES, max(widest, size)
        return start, pieces

    operands, reusable = [], []
    for _, _, operand in io.epilogue.streams:
        is_staged, size = operand.is_full and operand.layout == problem.output_layout, ITEM_SIZE[operand.dtype]
        operands.append(new_plane(size, held_pieces) if is_staged else (0, 0))
        reusable += [(size, operands[-1])] * is_staged
    staged_count, results = len(reusable), []
    for size in (ITEM_SIZE[dtype] for dtype in io.result_dtypes):
        match = next((index for index, (own, _) in enumerate(reusable) if own == size), None)
        results.append(new_plane(size, 1) if match is None else reusable.pop(match)[1])
    return Staging(
        units=ceil_div(end, UNIT_BYTES * team),
        planes=(*results, *operands),
        row_pitches=tuple(units * UNIT_BYTES // size for size, units in row_units.items()),
        piece_rows=piece_rows,
        run_channels=math.gcd(forward_layer(problem).group_out, UNIT_BYTES // widest) if io.out_channels_last else 1,
        held_pieces=held_pieces if staged_count else 0,
        results_in_place=staged_count - len(reusable) == len(results),
        items_apart=io.epilogue.by_item or (staged_count < len(operands) and not io.out_channels_last),
    )
