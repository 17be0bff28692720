"""What the forward pooling strategies share: their sizes, and the instructions that their results take."""

import math
from dataclasses import dataclass
from functools import cached_property

from kgen.generator.formula import where
from kgen.generator.pool.base import (
    MOST_FUSED_INSTRUCTIONS,
    PlaneSizes,
    PoolStrategy,
    is_pool,
    item_size,
    operand_kinds,
)
from kgen.generator.pool.extents import extents
from kgen.generator.sizes import Divisor, Long, ceil_div
from kgen.generator.strategy import Knobs
from kgen.problems import Problem, Shape

LEAST_READS = 16  # a patch of one output always fits this many, since its loops are unrolled less


@dataclass(frozen=True)
class PatchSizes(PlaneSizes):
    """A patch is the outputs of one thread."""

    patches_d: Divisor  # of one plane, or of one tile where there are tiles
    patches_h: Divisor
    patches_w: Divisor


@dataclass(frozen=True)
class PlaceSizes(PatchSizes):
    """The sizes that pool/forward/places.cuh expects. A place is one patch of one group of channels."""

    channels: int
    groups: Divisor
    places: Long
    in_vectors: int  # whether every vector is aligned, if the tensor is


@dataclass(frozen=True)
class TileSizes(PatchSizes):
    """The sizes that pool/forward/tile.cuh expects."""

    tiles_d: Divisor
    tiles_h: Divisor
    tiles_w: Divisor
    tile_items: int
    items: Long


def place_sizes(problem: Problem, shape: Shape, patch: Shape, vector: int, in_vectors: bool) -> PlaceSizes:
    e = extents(problem, shape)
    patches = tuple(map(ceil_div, e.result, patch))
    groups = where(in_vectors, ceil_div(e.channels, vector), e.channels)
    places = e.items * math.prod(patches) * groups
    return PlaceSizes(*(*e.source, *e.result, *patches, e.channels, groups, places, where(in_vectors, 1, 0)))


def is_pool_forward(problem: Problem) -> bool:
    return is_pool(problem) and problem.pass_ in ("forward", "forward_train")


def patch_space(problem: Problem, *choices: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The patch's knobs, given their values along depth, height and width."""
    lacking = 3 - problem.layer.rank
    return {f"patch_{axis}": (1,) if i < lacking else choices[i] for i, axis in enumerate("dhw")}


class ForwardStrategy(PoolStrategy[Knobs]):
    @property
    def tracks_taps(self) -> bool:
        return self.layer.return_indices or self.problem.pass_ == "forward_train"

    @cached_property
    def channels_apart(self) -> bool:
        x, y = operand_kinds(self.problem)[:2]
        return bool(x and y and x.layout != y.layout)

    @property
    def merge_instructions(self) -> int:
        """Comparisons count double, since they issue at half the rate of sums."""
        return 8 if self.tracks_taps else 4 if self.layer.is_max else 1

    def most_reads(self, limit: int, channels: int = 1) -> int:
        """In the compiled code. Each read has a copy of the prologue for each of a thread's channels."""
        copies = MOST_FUSED_INSTRUCTIONS // max(channels * self.io.input_instructions, 1)
        return min(limit, max(copies, LEAST_READS))

    @property
    def finish_instructions(self) -> int:
        """To turn one window's result into what is stored."""
        if not self.layer.is_max:
            return 4
        return 1 + 4 * self.tracks_taps + 12 * self.layer.return_indices

    @cached_property
    def result_sizes(self) -> list[int]:
        """The bytes of one output in each of y, indices and offsets: 0 where there is none."""
        return [self.io.result_sizes[0], *map(item_size, operand_kinds(self.problem)[2:])]
