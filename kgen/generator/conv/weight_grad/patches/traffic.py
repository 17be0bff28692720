"""How the two panels of a chunk reach shared memory, for the cost model: see conv/weight_grad/patches/fill.cuh."""

import math
from typing import NamedTuple

from kgen.generator.conv.forward import Plane
from kgen.generator.conv.weight_grad.patches.shapes import Patch
from kgen.generator.conv.weight_grad.patches.tiling import PatchTiling


class Traffic(NamedTuple):
    elements: float
    stretch: float  # elements that are contiguous in global memory
    alignment: int  # of a stretch's start, in elements
    grain: int  # elements that one instruction moves
    is_copied: bool  # else they go through registers
    instructions: float  # for each grain
    lines: float = 0  # of the cache that a warp's instruction meets, if its lanes lie along rows


def _moved(tiling: PatchTiling, is_x: bool, *alignments: int) -> tuple[int, bool]:
    grain = math.gcd(tiling.unit, *alignments)
    is_copied = grain > tiling.half and (tiling.io.reads_only_x or not is_x)
    return grain if is_copied else 1, is_copied


def _lines(tiling: PatchTiling, run: int, step: int) -> float:
    """For lanes that are `step` elements apart, and move to another row after every `run`."""
    return min(32 * step * tiling.problem.item_size / 128 + 32 / run, 32)


def _across_channels(tiling: PatchTiling, is_x: bool, slots: float, width: float, channels: int, tile: int) -> Traffic:
    """`width` of a group's `channels`, where tiles start at multiples of `tile`."""
    grain, is_copied = _moved(tiling, is_x, channels)
    return Traffic(slots * width, width, math.gcd(channels, tile), grain, is_copied, 14 if is_copied else 6)


def plain_traffic(tiling: PatchTiling, plane: Plane, patch: Patch, slots: float) -> Traffic:
    columns, is_x = tiling.plain_channels / tiling.column_tiles, tiling.layer.transposed
    if tiling.plain_interleaved:
        return _across_channels(tiling, is_x, slots, columns, tiling.plain_channels, tiling.knobs.columns)
    is_whole = patch.columns == plane.width
    run = patch.rows * patch.columns if is_whole else patch.columns
    alignment = math.gcd(run, plane.length if is_whole else plane.width)
    grain, is_copied = _moved(tiling, is_x, alignment)
    return Traffic(slots * columns, run, alignment, grain, is_copied, 7, _lines(tiling, run // grain, grain))


def box_traffic(tiling: PatchTiling, plane: Plane, patch: Patch, share: float) -> Traffic:
    """`plane` is the shifted side's, and `share` is how much of a full patch the average one has."""
    box, is_x = tiling.box, not tiling.layer.transposed
    width = min(8 * tiling.tile_octets, tiling.features.total)
    slots = share * patch.items * box.phases * box.slots(patch.rows, patch.columns)
    if tiling.knobs.unfold:
        step = tiling.shifted_channels if tiling.shifted_interleaved else 1
        grain, is_copied = _moved(tiling, is_x, tiling.features.grain, plane.width * step)
        return Traffic(
            slots * width,
            patch.columns * tiling.features.run,
            tiling.features.run,
            grain,
            is_copied,
            16 if is_copied else 20,
        )
    if tiling.shifted_interleaved:
        tile = 8 * tiling.tile_octets if tiling.tile_bands % tiling.band_taps == 0 else 8
        return _across_channels(tiling, is_x, slots, width, tiling.shifted_channels, tile)
    stretch = (patch.columns + box.horizontal.halo) * box.horizontal.phases
    run, step = patch.columns + box.horizontal.halo, tiling.layer.stride
    if box.paired and (plane.width | stretch) % 2 == 0:
        return Traffic(slots * width, stretch, 1, 2, False, 7, _lines(tiling, run, max(step, 2)))
    return Traffic(slots * width, stretch, 1, *_moved(tiling, is_x, 1), 6, _lines(tiling, run, step))
