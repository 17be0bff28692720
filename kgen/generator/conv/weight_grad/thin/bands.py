"""What the strategies that walk down bands of rows share: see conv/weight_grad/thin/band.cuh."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from kgen.generator.conv.forward import row_conv
from kgen.generator.conv.weight_grad.base import RATES, SplitSizes, SplitStrategy, is_weight_grad, side_planes
from kgen.generator.conv.weight_grad.thin.limits import MAX_STEP
from kgen.generator.formula import cheapest, least, most
from kgen.generator.sizes import Divisor, ceil_div, even_size
from kgen.generator.strategy import Knobs
from kgen.generator.targets import Target
from kgen.problems import Call, Problem

MASK_BITS = 63  # the most rows or columns that a mask has a bit for
TURNS = (1, 2, 3, 4, 8)  # the numbers of strips for each walker that the height of a band is tried for


@dataclass(frozen=True)
class BandSizes(SplitSizes):
    band_rows: int
    band_steps: int
    row_strips: Divisor  # side by side in a band


class Walk(NamedTuple):
    """How one call is cut into strips, and shared among walkers: the threads or the blocks that take a strip each."""

    band_rows: int
    band_steps: int
    bands: int  # in a plane
    splits: int
    rounds: int  # of `depth` steps, for the busiest split
    all_rounds: int  # for all splits together


def walks_in_bands(problem: Problem) -> bool:
    if not is_weight_grad(problem) or problem.layer.rank != 2:
        return False
    layer = row_conv(problem)
    return all(max(axis.stride, axis.dilation) <= MAX_STEP for axis in (layer, layer.vertical))


class BandStrategy(SplitStrategy[Knobs]):
    """Its knobs include `tap_rows` and `depth`."""

    planar = True
    fills_room = False  # whether to take more splits even if the busiest has no less to do

    def __init__(self, problem: Problem, target: Target, knobs: Any) -> None:
        super().__init__(problem, target, knobs)
        vertical = self.layer.vertical
        self.tap_rows: int = knobs.tap_rows
        self.depth: int = knobs.depth
        self.tap_row_tiles = ceil_div(vertical.kernel_size, self.tap_rows)
        self.row_dilation = vertical.dilation if self.tap_rows > 1 else vertical.stride
        common = math.gcd(vertical.stride, self.row_dilation)
        self.row_stride, self.row_step = vertical.stride // common, self.row_dilation // common
        self.phases = min(self.row_stride, self.tap_rows)
        self.history = (self.tap_rows - 1) // self.row_stride
        self.fits_masks = max(self.history + self.depth, self.depth * self.row_stride) <= MASK_BITS

    def walk(self, call: Call, strips: int, walkers: int, room: int, round_us: float, late_steps: int = 0) -> Walk:
        """The quickest band height and number of splits. Short bands share work evenly, but each starts anew.

        One band of the whole batch has `strips`, a split has `walkers`, and `room` splits fit on the GPU. `late_steps`
        are those that the kernel needs after a plane's last shifted row.
        """
        plain, shifted = side_planes(self.layer, call.shape)
        rows, strips = ceil_div(plain.height, self.row_step), strips * self.row_step
        room = most(least(room, self.max_splits), 1)
        padding = self.layer.vertical.padding
        reached = shifted.height + padding[0] + padding[1] * (self.layer.padding_mode != "zeros")
        useful_steps = ceil_div(reached, self.row_stride * self.row_dilation) + late_steps

        def steps_of(band_rows: int) -> int:
            return least(band_rows + self.history, most(band_rows, useful_steps))

        def loads_of(band_rows: int) -> int:
            """How many times the strips fill one split."""
            return ceil_div(strips * ceil_div(rows, band_rows), walkers)

        def rounds_of(band_rows: int, splits: int) -> int:
            return ceil_div(loads_of(band_rows), splits) * ceil_div(steps_of(band_rows), self.depth)

        def walk_us(band_rows: int, splits: int) -> float:
            return rounds_of(band_rows, splits) * most(round_us, RATES.round_trip_us / 2) + self.finish_us(splits)

        def option(turns: int, splits: int) -> tuple[bool, tuple[int, int]]:
            band_rows = ceil_div(rows, most(turns * splits * walkers // strips, 1))
            loads = loads_of(band_rows)
            return True, (band_rows, least(loads, splits) if self.fills_room else even_size(loads, splits))

        _, (band_rows, splits) = cheapest([option(1, 1), *(option(turns, room) for turns in TURNS)], walk_us)
        bands = ceil_div(rows, band_rows) * self.row_step
        return Walk(
            band_rows, steps_of(band_rows), bands, splits, rounds_of(band_rows, splits), rounds_of(band_rows, 1)
        )
