"""Weight gradients of thin 2D layers on the float32 units: each thread walks down a strip of a plane, in registers."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.generator.conv.forward import row_conv
from kgen.generator.conv.weight_grad.base import (
    RATES,
    clocks_to_us,
    even_tiles,
    interleaved_sides,
    side_channels,
    side_planes,
)
from kgen.generator.conv.weight_grad.thin.bands import MASK_BITS, BandSizes, BandStrategy, Walk, walks_in_bands
from kgen.generator.conv.weight_grad.thin.limits import resident_blocks
from kgen.generator.fitted import fitted
from kgen.generator.formula import most, where
from kgen.generator.sizes import ceil_div, round_up
from kgen.generator.strategy import Cost, Launch, Schedule, Space
from kgen.generator.targets import Ceilings, Target
from kgen.problems import Call, Problem, Shape

MAX_PRODUCTS = 2000  # in the unrolled loop
MAX_HALO = 16  # lanes of a warp that only supply windows
MAX_GROUP_PAIRS = 256  # of a plain and a shifted channel, unless one side has a single channel


@dataclass(frozen=True)
class RollingRates:
    """In clocks, unless the name says otherwise."""

    lone_warp: float = 2.2  # for each instruction, where no other warp hides it
    cold_instruction: float = 3  # in the first round, whose code comes from memory too
    product: float = 1.4  # an FFMA's operands often share a register bank
    row: float = 9  # to find a row, and test whether it is real
    strip: float = 90  # to start on one
    access: float = 1  # to one line of the L1 cache
    final_sum: float = 6  # to add one sum over the lanes, and store it
    stretch_bytes: float = 12  # that are wasted for each stretch of a row that is read
    halo: float = 0.5  # the share of the rows that two bands read which comes from memory twice


ROLLING = fitted(RollingRates)


@dataclass(frozen=True)
class RollingSizes(BandSizes):
    """These matter where lanes lie along a row. The lanes that multiply follow `leading_lanes` that only load."""

    leading_lanes: int
    warp_strips: int
    loading_lanes: int


@dataclass(frozen=True)
class RollingKnobs:
    lanes: int  # threads that share a set of sums
    teams: int  # such sets in a block
    channels: int  # plain channels in a set
    tap_rows: int  # rows of the filter in a set
    run: int  # a strip's columns
    depth: int  # steps whose rows are loaded together


class Rolling(BandStrategy[RollingKnobs]):
    name = "wgrad_rolling"
    template = "conv/weight_grad/thin/rolling.cu.jinja"
    knobs_type = RollingKnobs
    sizes_type = RollingSizes

    def __init__(self, problem: Problem, target: Target, knobs: RollingKnobs) -> None:
        super().__init__(problem, target, knobs)
        layer, across = self.layer, self.plain_interleaved
        self.threads = knobs.lanes * knobs.teams
        self.channel_tiles = ceil_div(self.plain_channels, knobs.channels)
        self.teams = layer.groups * self.channel_tiles * self.shifted_channels
        self.split_blocks = ceil_div(self.teams, knobs.teams) * self.tap_row_tiles
        self.window = (knobs.run - 1) * layer.stride + layer.window
        self.needed = min(self.window, knobs.run * layer.kernel_size)  # the window's columns that meet a tap
        self.loaded = self.needed if across else knobs.run * layer.stride
        beyond = max(self.window - layer.padding[0] - self.loaded, 0)
        self.halo = (0, 0) if across else (ceil_div(layer.padding[0], self.loaded), ceil_div(beyond, self.loaded))
        self.team_sums = knobs.channels * (knobs.tap_rows * layer.kernel_size + layer.bias)
        self.products = knobs.channels * knobs.tap_rows * layer.kernel_size * knobs.run  # in a step
        self.shared_bytes = 4 * (self.team_sums + 1) * (self.threads if across else self.threads // 32)
        self.registers = round_up(self._registers(), 8)
        self.resident = resident_blocks(target, ceil_div(self.threads, 32), self.shared_bytes, self.registers)

    def _registers(self) -> int:
        knobs, prologue = self.knobs, self.io.prologue
        plain_row = knobs.channels * knobs.run
        loads = self.depth * (plain_row + self.phases * self.loaded)
        fused = 8 * (self.io.has_prologue + prologue.has_steps + len(prologue.streams)) + len(prologue.row_loads)
        window = 0 if self.plain_interleaved else self.needed
        return self.team_sums + self.history * plain_row + 2 * loads + window + 2 * knobs.channels + fused + 40

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not walks_in_bands(problem):
            return {}
        layer = row_conv(problem)
        channels = side_channels(layer)
        is_dense = min(channels) > 1 and math.prod(channels) > MAX_GROUP_PAIRS
        if layer.padding_mode != "zeros" or layer.window > MASK_BITS or is_dense:
            return {}
        across = interleaved_sides(problem)[0]
        return {
            "lanes": (1, 2, 4, 8, 16, 32) if across else (32, 64, 128, 256),
            "teams": (8, 16, 32, 64, 128) if across else (1, 2, 4, 8),
            "channels": even_tiles(channels[0], (1, 2, 4, 8)),
            "tap_rows": even_tiles(layer.vertical.kernel_size, (1, 2, 3, 4, 7, 13, 24)),
            "run": (1, 2, 4, 7, 8, 14) if across else (1, 2, 4, 8),
            "depth": (1, 2, 3, 4, 6, 8),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[RollingKnobs]:
        space, layer = cls.space(problem, target), row_conv(problem)
        plain, shifted = side_channels(layer)
        if interleaved_sides(problem)[0]:
            teams = [each for each in (32, 16, 8) if layer.groups * plain * shifted % each == 0] or [16]
            blocks, runs = [(128 // teams[0], teams[0]), (32, 8)], (2, 4, 7, 8)
            channels = space["channels"][: 1 + (shifted > 1) + (plain <= 4)]
        else:
            blocks, runs, channels = [(128, 1), (256, 1), (32, 4)], (1, 2, 4, 8), space["channels"][-2:]
        depths = (1, 2, 3, 4) if interleaved_sides(problem)[0] else (1, 2, 4, 6, 8)
        tap_rows = [rows for rows in space["tap_rows"] if rows * layer.kernel_size <= 96][-2:]
        for block, *others in itertools.product(blocks, channels, tap_rows, runs, depths):
            yield RollingKnobs(*block, *others)

    def legal(self) -> bool:
        return (
            32 <= self.threads <= 512
            and self.resident > 0
            and self.products * self.depth <= MAX_PRODUCTS
            and max(self.window, self.knobs.run * self.layer.stride) <= MASK_BITS
            and self.fits_masks
            and sum(self.halo) <= MAX_HALO
            and self.split_blocks * self.knobs.teams < 2**31
        )

    def _lanes(self, call: Call) -> tuple[int, int, int, int]:
        """The strips in a row, and then the fields of `RollingSizes`."""
        plain, shifted = side_planes(self.layer, call.shape)
        row_strips = ceil_div(plain.width, self.knobs.run)
        if self.plain_interleaved:
            return row_strips, 0, 32, 32
        row_strips = most(row_strips, ceil_div(shifted.width, self.loaded))
        # A warp that takes only whole rows needs no lanes for the windows at its ends.
        in_whole_rows, overlapping = 32 // row_strips * row_strips, 32 - sum(self.halo)
        is_whole = in_whole_rows >= overlapping
        leading, loading = where(is_whole, 0, self.halo[0]), where(is_whole, in_whole_rows, 32)
        return row_strips, leading, most(in_whole_rows, overlapping), loading

    def _walk(self, call: Call, row_strips: int, warp_strips: int) -> Walk:
        lanes = self.knobs.lanes
        walkers = lanes if self.plain_interleaved else lanes // 32 * warp_strips
        room = self.resident * self.target.sms // self.split_blocks
        round_us = clocks_to_us(self.depth * self.products * max(self.resident * self.threads / 128, 2))
        return self.walk(call, call.shape[0] * row_strips, walkers, room, max(round_us, RATES.round_trip_us))

    def schedule(self, call: Call) -> Schedule:
        row_strips, leading_lanes, warp_strips, loading_lanes = self._lanes(call)
        walk = self._walk(call, row_strips, warp_strips)
        launch = Launch("correlate", self.split_blocks * walk.splits, self.threads, self.shared_bytes)
        return self.split_schedule(
            call,
            walk.bands * row_strips,
            walk.splits,
            launch,
            band_rows=walk.band_rows,
            band_steps=walk.band_steps,
            row_strips=row_strips,
            leading_lanes=leading_lanes,
            warp_strips=warp_strips,
            loading_lanes=loading_lanes,
        )

    def _fetch(
        self, count: int, width: int, interleaved: bool, regular: bool, strips: int, band_rows: int
    ) -> tuple[float, float]:
        """A warp's instructions and L1 clocks to load and convert `count` columns of a row."""
        size, across = self.problem.item_size, self.plain_interleaved
        grain = 1 if across or interleaved or not regular else min(count & -count, 16 // size)
        if across != interleaved:
            lines = min(32.0, self.teams)
        elif across:
            lines = max(32 / self.knobs.teams, 1)
        else:
            # The lanes of a warp take several rows, each in a band of its own.
            each_row = min(1 + min(width, 32 * count) * size / 128, band_rows * width * size / 128)
            lines = min(1 + 32 / min(strips, 32) * each_row, 32)
        loads = count // grain
        return ROLLING.row + loads * (2 if regular else 3) + count * (1 + (size == 2)) / 2, loads * lines

    def cost(self, call: Call) -> Cost:
        knobs, layer, across = self.knobs, self.layer, self.plain_interleaved
        plain, shifted = side_planes(layer, call.shape)
        row_strips, _, warp_strips, _ = self._lanes(call)
        walk = self._walk(call, row_strips, warp_strips)
        regular = across or (plain.width % knobs.run == 0 and shifted.width % (self.loaded & -self.loaded) == 0)
        plain_row = self._fetch(knobs.run, plain.width, across, regular, row_strips, walk.band_rows)
        shifted_row = self._fetch(
            self.loaded, shifted.width, self.shifted_interleaved, regular, row_strips, walk.band_rows * self.row_stride
        )
        shuffles = max(self.needed - self.loaded, 0)
        inputs = knobs.channels * knobs.run if layer.transposed else self.phases * self.loaded
        step = self.products * ROLLING.product + knobs.channels * (plain_row[0] + knobs.run * layer.bias)
        step += self.phases * (shifted_row[0] + 2 * shuffles) + (
            0 if regular else knobs.tap_rows * knobs.run + self.products / 8
        )
        step += inputs * self.io.input_instructions
        each_round = self.depth * step + self.history * knobs.channels * knobs.run + 12
        each_round += ROLLING.strip / ceil_div(walk.band_steps, self.depth)
        accesses = self.depth * (knobs.channels * plain_row[1] + self.phases * (shifted_row[1] + shuffles))
        blocks = ceil_div(self.split_blocks * walk.splits, self.target.sms)  # on the busiest multiprocessor
        warps = blocks * self.threads // 32
        issue = max(warps / 4, ROLLING.lone_warp) * (walk.rounds * each_round + ROLLING.final_sum * self.team_sums)
        compute = clocks_to_us(max(issue, warps * walk.rounds * accesses * ROLLING.access))
        stretch = self.problem.item_size * (knobs.teams if across else min(plain.width, 32 * knobs.run))
        memory = self.problem.nbytes(call.shape) / Ceilings.bytes_per_s * 1e6
        memory *= 1 + ROLLING.stretch_bytes / max(stretch, 16)
        memory *= 1 + ROLLING.halo * self.history / walk.band_rows / 2 * (walk.bands > self.row_step)
        waiting = walk.rounds * ceil_div(blocks, self.resident) * RATES.round_trip_us
        first_round = clocks_to_us(ROLLING.cold_instruction * each_round)
        return Cost(
            math.hypot(memory, waiting), compute, Ceilings.launch_us + first_round + self.finish_us(walk.splits)
        )
