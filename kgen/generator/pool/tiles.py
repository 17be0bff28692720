"""Cuts a call into the tiles that blocks stage in shared memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from kgen.generator.formula import cheapest, equals, first_success, least, most, where
from kgen.generator.pool.extents import Extents
from kgen.generator.pool.walks import Patch
from kgen.generator.sizes import ceil_div, even_size, round_up
from kgen.generator.targets import Target
from kgen.problems import Shape

# Pitches in shared memory equal the tensor's modulo this many elements, which are 16 bytes or more of any type.
ALIGNMENT = 16
RUN_BYTES, BLOCK_BYTES = 192, 2048  # what starting a run or a block costs, as bytes moved
MOST_HALVINGS = 12  # take any number of patches down to one, whose tile fits if the config is legal


@dataclass(frozen=True)
class Box:
    """Part of a tensor as it lies in shared memory: see lib/boxes.cuh."""

    slice_pitch: int
    row_pitch: int
    elements: int
    runs: int

    @classmethod
    def of(cls, tensor: Shape, part: Shape, items: int, whole: int) -> "Box":
        """`part` is taken from end to end along the innermost `whole` axes."""
        depth, height, width = (where(whole >= 3 - i, size, _clip(part[i], size)) for i, size in enumerate(tensor))
        row = where((whole >= 1) | (height == 1), width, _pitch(width, tensor[2]))
        area = where((whole >= 2) | (depth == 1), height * row, _pitch(height * row, tensor[1] * tensor[2]))
        return cls(area, row, items * depth * area, where(whole >= 2, 1, depth) * where(whole >= 1, 1, height))


def _clip(count: int, size: int) -> int:
    """The lesser of two positive numbers. It stays a constant along an axis that the pool's rank lacks."""
    return 1 if equals(size, 1) else least(count, size)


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

    def threads(self, limit: int) -> int:
        """Whole warps, and no more than take the patches in the fewest rounds."""
        return round_up(even_size(self.places, limit), 32)

    @property
    def sizes(self) -> Shape:
        """The fields of `TileSizes`."""
        e = self.extents
        return (*e.source, *e.result, *self.patches, *self.counts, self.items, e.items)

    @cached_property
    def spans(self) -> Shape:
        """The most input positions under it, along each axis."""
        axes = zip(self.patch.walks, self.outputs, self.extents.source, strict=True)
        return tuple(_clip(walk.axis.span(count), size) for walk, count, size in axes)

    @cached_property
    def source(self) -> Box:
        return Box.of(self.extents.source, self.spans, self.items, self.whole)

    @cached_property
    def result(self) -> Box:
        return Box.of(self.extents.result, self.outputs, self.items, self.whole)


def _tilings(extents: Extents, patch: Patch, places: int) -> list[tuple[bool, Shape]]:
    """Tiles of about equal size with at most this many patches, in a range of proportions.

    Each is whether it applies, and then its patches along the three axes, `whole` and `items`.
    """
    totals = patch.counts(extents.result)
    items = even_size(extents.items, most(places // math.prod(totals), 1))
    found: list[tuple[bool, Shape]] = [(math.prod(totals) <= places, (*totals, 3, items))]
    for w in _halvings(totals[2], places):
        for d in _halvings(totals[0], places // w):
            h = even_size(totals[1], places // (w * d))
            found.append((True, (d, h, w, where(w < totals[2], 0, where(h < totals[1], 1, 2)), 1)))
    # The part of a row that no window reaches may be too large to copy along with a single patch.
    return [*found, (places == 1, (1, 1, 1, 0, 1))]


def best_tile(
    extents: Extents,
    patch: Patch,
    places: int,
    target: Target,
    shared_bytes: Callable[[Tile], int],
    effort: Callable[[Tile], float],
    least_places: int = 32,
    least_blocks: int | None = None,
) -> Tile:
    """The tile with the least effort in all, of the largest that fit and that leave no multiprocessor idle."""
    total = extents.items * math.prod(patch.counts(extents.result))
    start = least(places, most(least_places, ceil_div(total, target.sms if least_blocks is None else least_blocks)))

    def search(halvings: int) -> tuple[bool, Shape]:
        count = start >> halvings
        room = where(count > 1, target.shared_bytes // 2, target.shared_bytes)

        def total_effort(d: int, h: int, w: int, whole: int, items: int) -> float:
            tile = Tile(extents, patch, (d, h, w), whole, items)
            return where(shared_bytes(tile) <= room, tile.blocks * effort(tile), math.inf)

        lowest, best = cheapest(_tilings(extents, patch, count), total_effort)
        return lowest < math.inf, best

    *patches, whole, items = first_success(search, MOST_HALVINGS, start)
    return Tile(extents, patch, tuple(patches), whole, items)


def _halvings(total: int, limit: int) -> list[int]:
    """Even sizes of pieces of `total`, from the largest within `limit` down to about a sixteenth of that."""
    largest = _clip(limit, total)
    return list(dict.fromkeys(even_size(total, most(1, largest >> shift)) for shift in range(5)))
