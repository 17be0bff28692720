"""Cuts a call into the tiles that blocks stage in shared memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from kgen.generator.pool.forward.geometry import Extents
from kgen.generator.pool.forward.walks import Patch
from kgen.generator.sizes import ceil_div, round_up
from kgen.generator.targets import Target
from kgen.problems import Shape

# Pitches in shared memory equal the tensor's modulo this many elements, which are 16 bytes or more of any type.
ALIGNMENT = 16
RUN_BYTES, BLOCK_BYTES = 192, 2048  # what starting a run or a block costs, as bytes moved


@dataclass(frozen=True)
class Box:
    """Part of a tensor as it lies in shared memory: see pool/forward/boxes.cuh."""

    slice_pitch: int
    row_pitch: int
    elements: int
    runs: int

    @classmethod
    def of(cls, tensor: Shape, part: Shape, items: int, whole: int) -> "Box":
        """`part` is taken from end to end along the innermost `whole` axes."""
        depth, height, width = (size if i >= 3 - whole else min(size, part[i]) for i, size in enumerate(tensor))
        row = width if whole >= 1 or height == 1 else _pitch(width, tensor[2])
        area = height * row if whole >= 2 or depth == 1 else _pitch(height * row, tensor[1] * tensor[2])
        return cls(area, row, items * depth * area, (1 if whole >= 2 else depth) * (1 if whole >= 1 else height))


def _pitch(length: int, tensor_pitch: int) -> int:
    """With room for a run to grow to whole chunks at both ends."""
    return length + ALIGNMENT + (tensor_pitch - length) % ALIGNMENT


@dataclass(frozen=True)
class Tile:
    extents: Extents
    patch: Patch
    patches: Shape  # along depth, height and width
    whole: int  # how many of the innermost axes it covers from end to end
    items: int = 1  # more only if it covers all three

    @cached_property
    def outputs(self) -> Shape:
        return tuple(count * size for count, size in zip(self.patches, self.patch.shape, strict=True))

    @cached_property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.extents.result, self.outputs))

    @property
    def blocks(self) -> int:
        return ceil_div(self.extents.items, self.items) * math.prod(self.counts)

    @property
    def places(self) -> int:
        return self.items * math.prod(self.patches)

    def threads(self, most: int) -> int:
        """Whole warps, and no more than take the patches in the fewest rounds."""
        return round_up(even(self.places, most), 32)

    @property
    def sizes(self) -> Shape:
        """The fields of `TileSizes`."""
        e = self.extents
        return (*e.source, *e.result, *self.patches, *self.counts, self.items, e.items)

    @cached_property
    def spans(self) -> Shape:
        """The most input positions under it, along each axis."""
        axes = zip(self.patch.walks, self.outputs, self.extents.source, strict=True)
        return tuple(min(walk.axis.span(count), size) for walk, count, size in axes)

    @cached_property
    def source(self) -> Box:
        return Box.of(self.extents.source, self.spans, self.items, self.whole)

    @cached_property
    def result(self) -> Box:
        return Box.of(self.extents.result, self.outputs, self.items, self.whole)


def tilings(extents: Extents, patch: Patch, places: int) -> Iterator[Tile]:
    """Tiles of about equal size with at most this many patches, in a range of proportions."""
    totals = patch.counts(extents.result)
    if math.prod(totals) <= places:
        yield Tile(extents, patch, totals, 3, even(extents.items, places // math.prod(totals)))
    for w in _halvings(totals[2], places):
        for d in _halvings(totals[0], places // w):
            h = even(totals[1], places // (w * d))
            whole = 0 if w < totals[2] else 1 if h < totals[1] else 2
            yield Tile(extents, patch, (d, h, w), whole)
            if whole and places == 1:  # what no window reaches may be too large to copy along
                yield Tile(extents, patch, (d, h, w), 0)


def best_tile(
    extents: Extents,
    patch: Patch,
    places: int,
    target: Target,
    shared_bytes: Callable[[Tile], int],
    effort: Callable[[Tile], float],
    least_places: int = 32,
    least_blocks: int = 0,
) -> Tile:
    """The tile with the least effort in all, of the largest that fit and that leave no multiprocessor idle."""
    total = extents.items * math.prod(patch.counts(extents.result))
    places = min(places, max(least_places, ceil_div(total, least_blocks or target.sms)))
    while True:
        room = target.shared_bytes // (2 if places > 1 else 1)
        fitting = [tile for tile in tilings(extents, patch, places) if shared_bytes(tile) <= room]
        if fitting or places == 1:
            return min(fitting, key=lambda tile: tile.blocks * effort(tile))
        places //= 2


def even(total: int, most: int) -> int:
    """The smallest size that cuts `total` into as few pieces as `most` does."""
    return ceil_div(total, ceil_div(total, most))


def _halvings(total: int, most: int) -> list[int]:
    return sorted({even(total, max(1, min(total, most) >> shift)) for shift in range(5)}, reverse=True)
