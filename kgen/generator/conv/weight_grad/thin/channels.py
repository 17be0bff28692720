"""Weight gradients of channels-last depthwise layers and small groups, on tensor cores. Only for 16-bit types."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from kgen.generator.conv.forward import row_conv
from kgen.generator.conv.weight_grad.base import (
    RATES,
    clocks_to_us,
    even_tiles,
    interleaved_sides,
    side_channels,
    side_planes,
)
from kgen.generator.conv.weight_grad.tensor_cores import MAX_STEPS
from kgen.generator.conv.weight_grad.thin.bands import BandSizes, BandStrategy, Walk, walks_in_bands
from kgen.generator.conv.weight_grad.thin.limits import MAX_MMAS, UNIT, resident_blocks
from kgen.generator.fitted import fitted
from kgen.generator.formula import most
from kgen.generator.sizes import ceil_div, even_size, round_up
from kgen.generator.strategy import Cost, Launch, Schedule, Space, overlapped
from kgen.generator.targets import Ceilings, Target
from kgen.problems import Call, Problem, Shape

MAX_WARPS = 24
MAX_GROUP_CHANNELS = 128  # on either side


@dataclass(frozen=True)
class ChannelsRates:
    """In clocks, unless the name says otherwise."""

    product: float = 6  # of one scheduler, which issues little else meanwhile
    lone_warp: float = 2  # for each instruction, where no other warp hides it
    barrier: float = 200  # for each round, unless another block fills the gap
    cold_instruction: float = 3  # in the first round, whose code comes from memory too
    each_round: float = 110  # instructions around a round's copies and products
    copy: float = 8  # instructions
    loaded_unit: float = 40  # instructions for a unit that passes through registers
    final_sum: float = 40  # instructions to add up one sum and store it
    stretch_bytes: float = 8  # that are wasted for each stretch of channels that is read
    part_line_bytes: float = 16  # and more, if it is not whole lines of the cache
    ramp: float = 1  # rounds at the two ends whose loads and products do not overlap
    halo: float = 0.3  # the share of what two strips read that costs as much as a read from memory


CHANNELS = fitted(ChannelsRates)


@dataclass(frozen=True)
class ChannelsKnobs:
    groups: int  # in a block
    tap_rows: int  # a block's part of the filter
    taps: int
    columns: int  # of a strip; below 16, it takes several batch items
    depth: int  # steps in a stage
    stages: int


@cache
def unit_pairs(groups: int, plain: int, shifted: int) -> int:
    """How many pairs of a plain and a shifted unit share a group, where each group has these channels."""

    def units(group: int, channels: int) -> range:
        return range(group * channels // UNIT, ceil_div((group + 1) * channels, UNIT))

    pairs = (itertools.product(units(group, plain), units(group, shifted)) for group in range(groups))
    return len(set(itertools.chain.from_iterable(pairs)))


def _block_groups(groups: int, plain: int, shifted: int) -> tuple[int, ...]:
    """A block's channels must start at a whole unit on both sides."""
    fewest = min(UNIT // math.gcd(UNIT, plain, shifted), groups)
    warps, sets = unit_pairs(fewest, plain, shifted), ceil_div(groups, fewest)
    counts = {even_size(sets, max(limit // warps, 1)) for limit in (2, 3, 4, 6, 8, 12, 16, MAX_WARPS)}
    return tuple(sorted(min(count * fewest, groups) for count in counts)) if warps <= MAX_WARPS else ()


class Channels(BandStrategy[ChannelsKnobs]):
    name = "wgrad_channels"
    template = "conv/weight_grad/thin/channels.cu.jinja"
    knobs_type = ChannelsKnobs
    OVERLAPS = False
    sizes_type = BandSizes

    def __init__(self, problem: Problem, target: Target, knobs: ChannelsKnobs) -> None:
        super().__init__(problem, target, knobs)
        layer = self.layer
        self.tiles = unit_pairs(knobs.groups, self.plain_channels, self.shifted_channels)
        self.items, self.ways = max(16 // knobs.columns, 1), max(knobs.columns // 16, 1)
        self.warps = self.tiles * self.ways
        self.tap_tiles = ceil_div(layer.kernel_size, knobs.taps)
        self.split_blocks = ceil_div(layer.groups, knobs.groups) * self.tap_tiles * self.tap_row_tiles
        self.products = knobs.tap_rows * (knobs.taps // 2) + knobs.taps % 2 * ceil_div(knobs.tap_rows, 2)  # in a step
        self.span = (knobs.columns - 1) * layer.stride + (knobs.taps - 1) * layer.dilation + 1
        self.units = [ceil_div(knobs.groups * side, UNIT) for side in (self.plain_channels, self.shifted_channels)]
        shifted_units = self.phases * round_up(self.span, layer.stride) * (self.units[1] + 1 | 1)
        step_units = self.items * (knobs.columns * (self.units[0] | 1) + shifted_units)
        self.block_sums = knobs.groups * self.plain_channels * (self.shifted_channels * knobs.tap_rows * knobs.taps + 1)
        stages = 16 * knobs.stages * self.depth * step_units
        self.shared_bytes = max(stages, 4 * self.ways * self.block_sums, 128 * self.warps)
        prologue = self.io.prologue
        fused = 32 * self.io.has_prologue + 32 * len(prologue.streams) + UNIT * len(prologue.row_loads)
        operands = 2 * (self.history + min(self.depth, 2)) + 4 * (knobs.taps // 2 + 1)
        self.registers = round_up(4 * (self.products + layer.bias) + operands + fused + 32, 8)
        self.resident = resident_blocks(target, self.warps, self.shared_bytes, self.registers)
        self.fills_room = self.resident > 1  # blocks that finish early leave the tensor cores to the others

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not walks_in_bands(problem) or problem.item_size != 2 or not all(interleaved_sides(problem)):
            return {}
        layer = row_conv(problem)
        channels = side_channels(layer)
        if max(channels) > MAX_GROUP_CHANNELS or not (groups := _block_groups(layer.groups, *channels)):
            return {}
        return {
            "groups": groups,
            "tap_rows": even_tiles(layer.vertical.kernel_size, (1, 3, 5, 7, 9, 16, 32)),
            "taps": even_tiles(layer.kernel_size, (1, 4, 7, 9, 16, 32)),
            "columns": (2, 4, 8, 16, 32, 64),
            "depth": (1, 2, 3, 4, 6, 8),
            "stages": (2, 3, 4, 6),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[ChannelsKnobs]:
        space, layer = cls.space(problem, target), row_conv(problem)
        area = min(layer.kernel_area, 81)
        filters = [pair for pair in itertools.product(space["tap_rows"], space["taps"]) if math.prod(pair) <= area]
        filters.sort(key=lambda pair: (math.prod(pair), pair[0]))
        width = side_planes(layer, shape)[0].width
        columns = (2, 4, 16) if width <= 4 else (8, 16, 32)
        pipelines = ((2, 4), (3, 3), (4, 3), (6, 2), (6, 3))
        for groups, taps, strip, pipeline in itertools.product(
            space["groups"], filters[-1 - (layer.kernel_area > 49) :], columns, pipelines
        ):
            yield ChannelsKnobs(groups, *taps, strip, *pipeline)

    def legal(self) -> bool:
        return (
            self.warps <= MAX_WARPS
            and self.resident > 0
            and self.products * self.depth <= MAX_MMAS
            and self.fits_masks
            and self.split_blocks < 2**31 // self.max_splits
        )

    def _walk(self, call: Call) -> tuple[int, Walk]:
        """The strips in a row, and the walk."""
        plain, _ = side_planes(self.layer, call.shape)
        row_strips = ceil_div(plain.width, self.knobs.columns)
        strips = ceil_div(call.shape[0], self.items) * row_strips
        accurate = ceil_div(strips * plain.height, MAX_STEPS[self.problem.dtype])
        room = most(self.resident * self.target.sms // self.split_blocks, accurate)
        products = self.depth * self.products * CHANNELS.product * ceil_div(self.warps, 4)
        round_us = max(clocks_to_us(products), RATES.round_trip_us / (self.knobs.stages - 1))
        return row_strips, self.walk(call, strips, 1, room, round_us, late_steps=1)

    def schedule(self, call: Call) -> Schedule:
        row_strips, walk = self._walk(call)
        launch = Launch("correlate", self.split_blocks * walk.splits, 32 * self.warps, self.shared_bytes)
        bands = {"band_rows": walk.band_rows, "band_steps": walk.band_steps, "row_strips": row_strips}
        return self.split_schedule(call, walk.bands * row_strips, walk.splits, launch, **bands)

    def _fetch(self, columns: int, units: int, channels: int, is_x: bool) -> tuple[float, int]:
        """A warp's instructions for one line, and how many loads it waits for in turn for every four lines."""
        slots, grain = self.items * columns * units / (32 * self.warps), math.gcd(UNIT, self.layer.groups * channels)
        if grain > 1 and not (is_x and self.io.has_prologue):
            return slots * CHANNELS.copy * UNIT / grain, 0
        waits = math.ceil(slots) * (1 if grain == UNIT else 4)  # single elements are packed as soon as they load
        return slots * (CHANNELS.loaded_unit + is_x * UNIT * self.io.input_instructions), waits

    def cost(self, call: Call) -> Cost:
        knobs, layer = self.knobs, self.layer
        row_strips, walk = self._walk(call)
        plain_line = self._fetch(knobs.columns, self.units[0], self.plain_channels, layer.transposed)
        shifted_line = self._fetch(self.span, self.units[1], self.shifted_channels, not layer.transposed)
        loads = self.phases * ceil_div(knobs.taps, 2) + 0.5
        step = plain_line[0] + self.phases * shifted_line[0] + loads
        each_round = self.depth * step + 4 * self.history + CHANNELS.each_round  # instructions but for products
        products = self.depth * (self.products + layer.bias) * CHANNELS.product
        blocks = ceil_div(self.split_blocks * walk.splits, self.target.sms)  # on the busiest multiprocessor
        turns = ceil_div(blocks, self.resident)
        rounds = min(blocks * walk.rounds, blocks * walk.all_rounds / walk.splits + walk.rounds / 8)  # of its blocks
        issue = rounds * ceil_div(blocks * self.warps, 4) / blocks * (products + each_round)
        lone_warp = turns * walk.rounds * (products + CHANNELS.lone_warp * each_round)
        compute = overlapped(issue, lone_warp, rounds * self.warps * self.depth * loads * 4)
        compute += walk.rounds * turns * CHANNELS.barrier / min(blocks, self.resident)
        memory = self.problem.nbytes(call.shape) / Ceilings.bytes_per_s * 1e6
        if knobs.groups < layer.groups:
            units = min(self.units)
            memory *= 1 + (CHANNELS.stretch_bytes + CHANNELS.part_line_bytes * (units % 8 > 0)) / (16 * units)
        read_twice = (self.span / (knobs.columns * layer.stride) - 1) * (row_strips > 1)
        read_twice += self.history / walk.band_rows * (walk.bands > self.row_step)
        memory *= 1 + CHANNELS.halo * (max(read_twice, 0) / 2 + self.tap_tiles * self.tap_row_tiles - 1)
        batches = plain_line[1] * ceil_div(self.depth, 4) + shifted_line[1] * ceil_div(self.depth * self.phases, 4)
        waiting = walk.rounds * turns * RATES.round_trip_us * max(batches, 1 / (knobs.stages - 1))
        ends = (
            CHANNELS.cold_instruction * (each_round + self.depth * self.products)
            + CHANNELS.final_sum * blocks * self.block_sums / 128
        )
        latency = Ceilings.launch_us + RATES.round_trip_us + clocks_to_us(ends) + self.finish_us(walk.splits)
        latency += CHANNELS.ramp * min(memory, clocks_to_us(compute)) / (walk.rounds * turns)
        return Cost(overlapped(memory, waiting), clocks_to_us(compute), latency)
