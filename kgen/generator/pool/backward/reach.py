"""A thread's tile of dx and the windows that reach it: the arithmetic behind pool/backward/tile.cuh."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from kgen.generator.pool.backward.base import GradientStrategy
from kgen.generator.pool.base import MOST_FUSED_INSTRUCTIONS
from kgen.generator.pool.extents import PoolAxis, pool_layer
from kgen.generator.strategy import Space
from kgen.problems import Problem, Shape

# Bounds on the unrolled code, over all of a thread's channels.
MOST_SUMS = 128
MOST_WINDOWS = 256
MOST_TAPS = 1400
MOST_ROWS = 48  # of windows: a max pool's are nested instantiations of a template
MOST_ROW_TAPS = 64  # of an average: a loop is faster beyond, as it tests no window
LOOP_UNROLLS = (1, 1, 8)
# A 2D max pool that tests more taps than this for each element is slower for each, as timed at 5x5 and 13x13.
MOST_QUICK_TAPS, SLOW_TAP = 16, 3


@dataclass(frozen=True)
class Reach:
    """A tile of `cells` strides along one axis."""

    axis: PoolAxis
    cells: int

    @property
    def tile(self) -> int:
        return self.cells * self.axis.stride

    @property
    def before(self) -> int:
        """Windows that belong to earlier tiles."""
        return (self.axis.span() - 1 - self.axis.padding) // self.axis.stride

    def windows(self, tiles: int = 1) -> int:
        return self.before + (tiles * self.tile - 1 + self.axis.padding) // self.axis.stride + 1

    @property
    def additions(self) -> int:
        """That an average takes along this axis."""
        plain = self.cells * max(self.axis.kernel - self.axis.stride, 0)
        return min(plain, self.axis.kernel + 2 * self.cells) if self.axis.stride == 1 else plain


@dataclass(frozen=True)
class TileKnobs:
    threads: int
    cells_d: int
    cells_h: int
    cells_w: int
    one_hot: int


Knobs = TypeVar("Knobs", bound=TileKnobs)


def tile_space(problem: Problem, *choices: tuple[int, ...]) -> Space:
    """The knobs of a tile, given the cells along depth, height and width."""
    layer = pool_layer(problem)
    cells = {f"cells_{axis}": choices[i] if i >= 3 - layer.rank else (1,) for i, axis in enumerate("dhw")}
    return {**cells, "one_hot": (0, 1) if layer.is_max and layer.taps > 4 else (0,)}


class TileStrategy(GradientStrategy[Knobs]):
    @cached_property
    def reaches(self) -> tuple[Reach, ...]:
        return tuple(map(Reach, self.axes, (self.knobs.cells_d, self.knobs.cells_h, self.knobs.cells_w)))

    @cached_property
    def tile(self) -> Shape:
        return tuple(reach.tile for reach in self.reaches)

    @cached_property
    def windows(self) -> int:
        return math.prod(reach.windows() for reach in self.reaches)

    @property
    def rows(self) -> int:
        return self.reaches[0].windows() * self.reaches[1].windows()

    @cached_property
    def cells(self) -> int:
        return math.prod(reach.cells for reach in self.reaches)

    @property
    def channels(self) -> int:
        """Of one thread."""
        return 1

    @cached_property
    def unrolls(self) -> Shape:
        """Of each axis's loop over the windows that hold the whole tile, or 0. Only large averages loop."""
        small = self.windows * self.channels <= MOST_WINDOWS and self.axes[2].kernel <= MOST_ROW_TAPS
        if self.layer.is_max or small:
            return (0, 0, 0)
        return tuple(
            unroll * (reach.axis.stride == 1 and reach.axis.kernel > reach.tile + unroll)
            for reach, unroll in zip(self.reaches, LOOP_UNROLLS, strict=True)
        )

    def legal(self) -> bool:
        """A tile must compile quickly, and stay in registers."""
        written = math.prod(
            2 * (reach.tile - 1) + unroll if unroll else reach.windows()
            for reach, unroll in zip(self.reaches, self.unrolls, strict=True)
        )
        if math.prod(self.tile) * self.channels > MOST_SUMS or written * self.channels > MOST_WINDOWS:
            return False
        if math.prod(self.tile) * self.channels * self.io.output_instructions > MOST_FUSED_INSTRUCTIONS:
            return False
        taps = self.cells * self.layer.taps * self.channels
        return not self.layer.is_max or (taps <= MOST_TAPS and self.rows <= MOST_ROWS)

    @property
    def arithmetic(self) -> float:
        """Instructions that turn one channel's windows into its rounded tile."""
        conversions = (self.windows + math.prod(self.tile)) * (self.problem.item_size == 2)
        if self.layer.is_max:
            taps = self.cells * self.layer.taps
            if self.layer.rank == 2 and self.layer.taps > MOST_QUICK_TAPS * math.prod(self.layer.stride):
                taps *= SLOW_TAP
            return conversions + (1.4 * taps + 2 * self.windows if self.knobs.one_hot else 2.3 * taps)
        d, h, w = self.reaches
        sums = (d.additions * h.tile + d.windows() * h.additions) * w.tile + d.windows() * h.windows() * w.additions
        return conversions + self.windows + sums
