"""The shapes of a patch, of the box that it meets, and of its features: see conv/weight_grad/patches/chunks.cuh."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from kgen.generator.conv.forward import Plane
from kgen.generator.formula import cheapest, gcd, least, most, where
from kgen.generator.sizes import ceil_div, even_size, round_up
from kgen.ops import FLAT, Axis, RowConv

WIDTHS = (8, 16, 32, 64, 128, 256)
# What a patch costs beside its slots, in slots: itself, a slot of its box, and a stretch of a contiguous row.
PATCH_COST, BOX_SLOT_COST, STRETCH_COST = 24, 0.25, 4
WRAP_COST = 0.12  # as a share of a step, for a gather that crosses the end of a row and so meets some banks twice


class Features(NamedTuple):
    """A group's features. The other fields describe the runs of unfolded ones."""

    total: int
    run: int = 1  # features, fillers included
    fillers: int = 0  # before the first real one
    grain: int = 1  # features that one aligned copy can move


@lru_cache(maxsize=1024)
def unfolded_features(layer: RowConv, interleaved: bool, unit: int) -> Features:
    """With the widest grain that needs few fillers."""
    channels = layer.weight_shape[1]
    step, runs = (channels, 1) if interleaved else (1, channels)
    real = layer.kernel_size * step
    is_contiguous = layer.dilation == 1 and layer.padding_mode == "zeros" and (layer.groups == 1 or not interleaved)
    grain = math.gcd(layer.stride * step, unit) if is_contiguous and sum(layer.padding) * step < 2**29 else 1
    while (run := round_up(real + (fillers := -layer.padding[0] * step % grain), grain)) > 1.25 * real and grain > 2:
        grain //= 2
    return Features(runs * run, run, fillers, grain)


class BoxAxis(NamedTuple):
    """Tap i reads phase i % phases, from position i // phases * shift on."""

    phases: int
    shift: int
    halo: int  # how much longer a phase is than the patch


def box_axis(axis: Axis, extent: int) -> BoxAxis:
    """Taps share a phase where they can, unless they are so far apart that a phase for each takes less room."""
    common = math.gcd(axis.stride, axis.dilation)
    phases, shift = axis.stride // common, axis.dilation // common
    halo = (axis.kernel_size - 1) // phases * shift
    is_shared = phases * (extent + halo) < axis.kernel_size * extent
    return BoxAxis(phases, shift, halo) if is_shared else BoxAxis(axis.kernel_size, 0, 0)


@dataclass(frozen=True)
class Box:
    """It has room for a patch of `depth` positions in rows of a knob's width. A call may use it for another shape."""

    depth: int
    vertical: BoxAxis
    horizontal: BoxAxis
    phase_slots: int
    paired: bool  # two neighbouring slots can be one load
    skipped_taps: int  # before the filter's first column, so that a pair starts at an even column

    @property
    def phases(self) -> int:
        return self.vertical.phases * self.horizontal.phases

    def slots(self, rows: int, columns: int) -> int:
        """Of one phase and one batch item."""
        return (rows + self.vertical.halo) * (columns + self.horizontal.halo)


@lru_cache(maxsize=1024)
def make_box(layer: RowConv, depth: int, width: int, unfolded: bool, wants_pairs: bool) -> Box:
    vertical, horizontal = box_axis(layer.vertical, depth // width), box_axis(FLAT if unfolded else layer, width)
    is_run = horizontal.phases == layer.stride and (layer.dilation == 1 or layer.stride == 1)  # of columns in memory
    paired = wants_pairs and is_run and not unfolded and layer.padding_mode == "zeros"
    skipped = layer.padding[0] % 2 * paired
    if skipped and layer.dilation > 1:
        paired, skipped = False, 0
    if paired:
        halo = (skipped + layer.kernel_size - 1) // layer.stride * layer.dilation
        horizontal = BoxAxis(layer.stride, layer.dilation, round_up(halo, 1 + layer.stride % 2))
    slots = (depth // width + vertical.halo) * (width + horizontal.halo)
    return Box(depth, vertical, horizontal, slots, paired, skipped)


class Patch(NamedTuple):
    """A rectangle of one plane, or several whole planes."""

    items: int
    rows: int
    columns: int

    def across(self, plane: Plane) -> int:
        return ceil_div(plane.width, self.columns)

    def in_plane(self, plane: Plane) -> int:
        return ceil_div(plane.height, self.rows) * self.across(plane)

    def steps(self, plane: Plane, step: int) -> int:
        """The products over all the patches of a plane. The last row of patches may have fewer rows."""
        strips, last = (plane.height - 1) // self.rows, (plane.height - 1) % self.rows + 1
        whole, short = (ceil_div(self.items * rows * self.columns, step) for rows in (self.rows, last))
        return (strips * whole + short) * self.across(plane)


def choose_patch(box: Box, batch: int, plane: Plane, step: int, grain: int, has_stretches: bool) -> Patch:
    """`step` is the positions of a product, and `grain` those of a 16-byte copy of the plain side.

    `has_stretches`: a short row of the patch is also a short stretch of memory.
    """
    widest = min(box.depth, box.phase_slots // (1 + box.vertical.halo) - box.horizontal.halo) // 8 * 8
    aligned = gcd(plane.width, grain)
    # Whole rows are one run in memory, which stays as aligned as the plane if they come in multiples of this.
    aligned_rows = gcd(plane.length, grain) // aligned

    def shaped(limit: int) -> Patch:
        columns = least(round_up(even_size(plane.width, limit), aligned), plane.width)
        room = least(box.depth // columns, box.phase_slots // (columns + box.horizontal.halo) - box.vertical.halo)
        multiple = where((columns == plane.width) & (room >= aligned_rows), aligned_rows, 1)
        rows = round_up(even_size(plane.height, room // multiple * multiple), multiple)
        rows = where(room >= plane.height, plane.height, rows)
        planes = least(box.depth // plane.length, box.phase_slots // box.slots(*plane))
        return Patch(where((rows * columns == plane.length), even_size(batch, most(planes, 1)), 1), rows, columns)

    def patches_cost(items: int, rows: int, columns: int) -> float:
        patch = Patch(items, rows, columns)
        stretches = items * where(columns < plane.width, rows, 1) * has_stretches
        each = PATCH_COST + BOX_SLOT_COST * items * box.slots(rows, columns) + STRETCH_COST * stretches
        wraps = where(columns % (step // 2) > 0, step / columns, 0.0) * (box.horizontal.halo > 0)
        slots = patch.steps(plane, step) * step * (1 + WRAP_COST * wraps)
        return ceil_div(batch, items) * (slots + patch.in_plane(plane) * each)

    limits = [limit for limit in WIDTHS if limit < widest] * (not isinstance(plane.height, int) or plane.height > 1)
    _, best = cheapest([(True, tuple(shaped(limit))) for limit in (widest, *reversed(limits))], patches_cost)
    return Patch(*best)
