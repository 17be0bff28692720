"""Weight gradients of short rows and small planes, on tensor cores, with no stages in shared memory."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.generator.conv.weight_grad.base import (
    RATES,
    SplitSizes,
    SplitStrategy,
    clocks_to_us,
    even_tiles,
    side_planes,
)
from kgen.generator.conv.weight_grad.tensor_cores import MAX_STEPS, product_sides, tf32_terms
from kgen.generator.conv.weight_grad.thin.limits import resident_blocks
from kgen.generator.fitted import fitted
from kgen.generator.formula import least, most
from kgen.generator.sizes import Divisor, ceil_div, round_up
from kgen.generator.strategy import Cost, Launch, Schedule, Space, overlapped
from kgen.generator.targets import Ceilings, Target
from kgen.problems import Call, Problem, Shape

MOST_LOADS = 64  # that a lane has in flight


@dataclass(frozen=True)
class ShortRates:
    """In clocks of a multiprocessor, unless the name says otherwise."""

    product: float = 1.5
    line: float = 1  # of the L1 cache, for each that a warp's load meets
    plain_instructions: float = 4  # for one load
    shifted_instructions: float = 6
    slot_instructions: float = 14
    store_instructions: float = 3  # for one weight
    lone_warp: float = 3  # for each instruction, where no other warp hides it
    round_trip: float = 700  # of a round's loads, which mostly hit L2
    fetched_sector: float = 0.7  # from L2
    start: float = 1200


SHORT = fitted(ShortRates)


@dataclass(frozen=True)
class ShortSizes(SplitSizes):
    plain_row: Divisor  # the plain side's width


@dataclass(frozen=True)
class ShortKnobs:
    rows: int  # of a block's tile
    columns: int
    ways: int  # warps that share its reduction
    steps: int  # that a warp loads at once


class Short(SplitStrategy[ShortKnobs]):
    name = "wgrad_short"
    template = "conv/weight_grad/short.cu.jinja"
    knobs_type = ShortKnobs
    sizes_type = ShortSizes
    planar = True

    def __init__(self, problem: Problem, target: Target, knobs: ShortKnobs) -> None:
        super().__init__(problem, target, knobs)
        self.terms, self.lane_slots = tf32_terms(problem), 8 // problem.item_size * knobs.steps
        self.row_tiles = ceil_div(self.filter, knobs.rows)
        self.column_tiles = ceil_div(self.plain_channels, knobs.columns)
        self.tiles = self.layer.groups * self.row_tiles * self.column_tiles
        self.loads = self.lane_slots * (knobs.rows + knobs.columns) // 8
        self.shared_bytes = 4 * knobs.ways * knobs.columns * (knobs.rows + 4)
        indices = (
            ((2 + problem.is_conv2d) * knobs.rows + 2 * self.terms * knobs.columns) // 8
            + 16 * self.io.has_prologue
            + 24
        )
        registers = round_up(knobs.rows * knobs.columns // 32 + self.loads + indices, 8)
        self.resident = resident_blocks(target, knobs.ways, self.shared_bytes, registers)

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not (sides := product_sides(problem)):
            return {}
        rows, columns = sides
        return {
            "rows": even_tiles(rows, (16, 32, 64), 16),
            "columns": even_tiles(columns, (16, 32, 64), 8),
            "ways": (1, 2, 4, 8, 16),
            "steps": (1, 2, 4),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[ShortKnobs]:
        space = cls.space(problem, target)
        for rows, columns, ways in itertools.product(space["rows"][-2:], space["columns"], (1, 4, 8)):
            loads = (rows + columns) // problem.item_size
            yield ShortKnobs(rows, columns, ways, 2 if loads <= MOST_LOADS // 2 else 1)

    def legal(self) -> bool:
        return self.loads <= MOST_LOADS and self.resident > 0 and self.tiles * self.max_splits < 2**31

    def _rounds_and_splits(self, call: Call) -> tuple[int, int]:
        """The rounds are those of one warp, if there were no splits."""
        plain, _ = side_planes(self.layer, call.shape)
        rounds = ceil_div(call.shape[0] * plain.length, 4 * self.lane_slots * self.knobs.ways)
        accurate = ceil_div(rounds * self.knobs.steps, MAX_STEPS[self.problem.dtype]) if self.terms == 1 else 1
        quick = self.splits_of_rounds(rounds, self.resident * self.target.sms // self.tiles)
        return rounds, most(quick, least(accurate, self.max_splits))

    def schedule(self, call: Call) -> Schedule:
        plain, _ = side_planes(self.layer, call.shape)
        _, splits = self._rounds_and_splits(call)
        launch = Launch("correlate", self.tiles * splits, 32 * self.knobs.ways, self.shared_bytes)
        return self.split_schedule(call, plain.length, splits, launch, plain_row=plain.width)

    def _lines(self, length: int, slots: int, taps: int, interleaved: bool) -> float:
        """That one load meets. It takes eight rows, `taps` to a channel, at four slots, `slots` to a batch item."""
        channels, items = min(1 + 7 / taps, 8), min(1 + 3 / slots, 4)
        if interleaved:
            return max(items, min(3 + min(taps, 8), length))
        return items * min(1 + (channels - 1) * length * self.problem.item_size / 128, channels)

    def cost(self, call: Call) -> Cost:
        knobs, size, (plain, shifted) = self.knobs, self.problem.item_size, side_planes(self.layer, call.shape)
        rounds, splits = self._rounds_and_splits(call)
        rounds, blocks = ceil_div(rounds, splits), ceil_div(self.tiles * splits, self.target.sms)
        turns, warps = ceil_div(blocks, self.resident), blocks * knobs.ways
        row_loads, column_loads = (self.lane_slots * count // 8 for count in (knobs.rows, knobs.columns))
        lines = row_loads * self._lines(shifted.length, plain.length, self.taps, self.shifted_interleaved)
        lines += column_loads * self._lines(plain.length, plain.length, 1, self.plain_interleaved)
        sectors = self.lane_slots * (knobs.columns + knobs.rows / self.taps * shifted.length / plain.length) * size / 8
        products = knobs.steps * knobs.rows * knobs.columns // 128 * (2 * self.terms - 1)
        instructions = row_loads * SHORT.shifted_instructions + column_loads * SHORT.plain_instructions + products
        instructions += self.lane_slots * SHORT.slot_instructions + (self.terms - 1) * (5 * self.loads + products)
        instructions += (column_loads if self.layer.transposed else row_loads) * self.io.input_instructions
        stores = knobs.rows * knobs.columns / 32 * SHORT.store_instructions
        units = products * SHORT.product, lines * SHORT.line, sectors * SHORT.fetched_sector, instructions / 4
        busy = warps * (rounds * overlapped(*units) + stores / 4)
        alone = turns * (rounds * (instructions * SHORT.lone_warp + SHORT.round_trip) + stores * SHORT.lone_warp)
        memory = self.problem.nbytes(call.shape) / Ceilings.bytes_per_s * 1e6
        latency = Ceilings.launch_us + clocks_to_us(SHORT.start) + self.finish_us(splits)
        if self.layer.transposed and self.layer.bias:
            channels = ceil_div(self.shifted_channels, self.row_tiles * self.column_tiles)
            latency += (
                channels * ceil_div(call.shape[0] * shifted.length, 1024 * knobs.ways * splits) * RATES.round_trip_us
            )
        return Cost(memory, clocks_to_us(overlapped(busy, alone)), latency)
