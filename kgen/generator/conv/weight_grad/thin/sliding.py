"""Weight gradients on the float32 units, from windows of registers. It serves every layer, and suits depthwise ones."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.generator.conv.forward import row_conv
from kgen.generator.conv.weight_grad.base import (
    RATES,
    SplitSizes,
    SplitStrategy,
    clocks_to_us,
    even_tiles,
    is_weight_grad,
    side_channels,
    side_lengths,
    side_planes,
)
from kgen.generator.fitted import fitted
from kgen.generator.sizes import Divisor, ceil_div, round_up
from kgen.generator.strategy import Cost, Launch, Schedule, Space
from kgen.generator.targets import Ceilings, Target
from kgen.ops import MAX_EXTENT
from kgen.problems import Call, Problem, Shape

MAX_VALUES = 176  # sums and operands that one thread holds
MAX_PRODUCTS = 1024  # in one run, unrolled


@dataclass(frozen=True)
class SlidingRates:
    """In clocks, unless the name says otherwise."""

    lone_warp: float = 2.5  # for each instruction, where no other warp hides it
    cold_instruction: float = 3  # in the first pass, whose code comes from memory too
    access: float = 1  # to one line of the L1 cache
    start: float = 100
    final_sum: float = 5  # to add one sum over the lanes, and store it
    stretch_bytes: float = 16  # that are wasted for each stretch of a row that is read


SLIDING = fitted(SlidingRates)


@dataclass(frozen=True)
class SlidingSizes(SplitSizes):
    row_runs: Divisor  # in one row of the plain side


@dataclass(frozen=True)
class SlidingKnobs:
    lanes: int  # threads that share a set of sums
    rows: int  # plain channels in that set
    taps: int  # in one row of the filter
    run: int  # neighbouring positions that a thread takes at once
    vector: int  # 1: load 16 bytes at a time
    waves: int  # how many times the splits may fill the GPU; 0 for no splits


class Sliding(SplitStrategy[SlidingKnobs]):
    name = "wgrad_sliding"
    template = "conv/weight_grad/thin/sliding.cu.jinja"
    knobs_type = SlidingKnobs
    sizes_type = SlidingSizes
    planar = True

    def __init__(self, problem: Problem, target: Target, knobs: SlidingKnobs) -> None:
        super().__init__(problem, target, knobs)
        layer = self.layer
        self.threads = max(knobs.lanes, 128)
        self.row_tiles = ceil_div(self.plain_channels, knobs.rows)
        self.tap_tiles = ceil_div(layer.kernel_size, knobs.taps)
        self.teams = layer.groups * self.row_tiles * self.shifted_channels * self.tap_tiles
        self.teams *= layer.vertical.kernel_size
        self.split_blocks = ceil_div(self.teams * knobs.lanes, self.threads)
        self.reach = (knobs.run - 1) * layer.stride + (knobs.taps - 1) * layer.dilation
        step = math.gcd(layer.stride * (knobs.run > 1), layer.dilation * (knobs.taps > 1)) or 1
        self.value_step = 1 if knobs.vector and step <= 4 else step
        self.shifted_values = self.reach // self.value_step + 1
        self.values = knobs.rows * (knobs.taps + knobs.run + layer.bias) + self.shifted_values
        self.shared_bytes = self.threads // 32 * knobs.rows * (knobs.taps + 1) * 4 * (knobs.lanes > 32)
        self.resident = target.blocks_per_sm(
            self.threads, self.shared_bytes, round_up(self.values + 36 + self._fused_registers(), 8)
        )

    @property
    def _inputs(self) -> int:
        """The elements of x that a thread takes for one run."""
        return self.knobs.rows * self.knobs.run if self.layer.transposed else self.shifted_values

    def _fused_registers(self) -> int:
        """The prologue works on up to eight elements at once."""
        prologue = self.io.prologue
        at_once = min(self._inputs, 8) * (2 * prologue.has_steps + len(prologue.streams))
        return at_once + len(prologue.row_loads) + 8 * self.io.has_prologue

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_weight_grad(problem):
            return {}
        layer = row_conv(problem)
        return {
            "lanes": (1, 2, 4, 8, 32, 64, 128, 256),
            "rows": even_tiles(side_channels(layer)[0], (1, 2, 4, 8)),
            "taps": even_tiles(layer.kernel_size, (1, 8, 16, 32, 48)),
            "run": (1, 2, 4, 8, 12, 16, 20, 24, 32),
            "vector": (0, 1),
            "waves": (0, 1, 4),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[SlidingKnobs]:
        space = cls.space(problem, target)
        few = shape[0] * side_lengths(row_conv(problem), shape)[0] <= 512
        lanes = (1, 8) * few + (4 if problem.channels_last else 128, 32, 256)
        runs = ((1, 0), (4, 0), (4, 1), (8, 1), (16, 1), (20, 1), (48 // problem.item_size, 1))
        for team, rows, taps, (run, vector) in itertools.product(lanes, space["rows"][-2:], space["taps"][-3:], runs):
            yield SlidingKnobs(team, rows, taps, run, vector, 1)

    def legal(self) -> bool:
        knobs = self.knobs
        return (
            self.values <= MAX_VALUES
            and self.resident > 0
            and knobs.rows * knobs.taps * knobs.run <= MAX_PRODUCTS
            and max(self.reach, knobs.run * self.layer.stride) <= MAX_EXTENT  # so that offsets fit in 32 bits
            and self.teams < 2**31
            and self.split_blocks * self.threads < 2**37
            and not (knobs.vector and knobs.run == 1 and (self.shifted_values <= 2 or self.value_step > 1))
        )

    def _runs(self, call: Call) -> tuple[int, int]:
        """In a row of the plain side, and in a plane."""
        plain, _ = side_planes(self.layer, call.shape)
        in_row = ceil_div(plain.width, self.knobs.run)
        return in_row, in_row * plain.height

    def _passes(self, call: Call) -> int:
        """How many runs each thread would take with no splits."""
        return ceil_div(call.shape[0] * self._runs(call)[1], self.knobs.lanes)

    def _splits(self, passes: int) -> int:
        room = self.knobs.waves * self.resident * self.target.sms // self.split_blocks
        return self.splits_of_rounds(passes, room)

    def schedule(self, call: Call) -> Schedule:
        splits = self._splits(self._passes(call))
        launch = Launch("correlate", self.split_blocks * splits, self.threads, self.shared_bytes)
        in_row, in_plane = self._runs(call)
        return self.split_schedule(call, in_plane, splits, launch, row_runs=in_row)

    def _fetch(self, count: int, step: int, spacing: int, interleaved: bool, item_runs: int) -> tuple[float, float]:
        """A warp's instructions and L1 clocks for windows of `count` values, `spacing` positions from lane to lane.

        After every `item_runs` lanes comes another batch item, and so another line.
        """
        size, lanes = self.problem.item_size, min(self.knobs.lanes, 32)
        if interleaved:
            return 16 + count * 3, count * lanes
        lines = 32 // lanes * min(1 + (lanes - 1) * (spacing * size / 128 + 1 / item_runs), lanes)
        if self.knobs.vector and step == 1 and count > 2:
            loads = count * size / 16 + 1
            lines /= 1 + (spacing * size % 32 == 16)  # an odd number of units from lane to lane meets no bank twice
            return 28 + loads + count * 2.5, loads * max(lines, 4)
        return 16 + count * (1.5 if size == 4 else 2.5), count * lines

    def cost(self, call: Call) -> Cost:
        knobs, passes = self.knobs, self._passes(call)
        splits = self._splits(passes)
        passes = ceil_div(passes, splits)
        (_, item_runs), spacing = self._runs(call), knobs.run * self.layer.stride
        window = self._fetch(self.shifted_values, self.value_step, spacing, self.shifted_interleaved, item_runs)
        run = self._fetch(knobs.run, 1, knobs.run, self.plain_interleaved, item_runs)
        sums = knobs.rows * knobs.taps
        each_pass = 12 + window[0] + knobs.rows * run[0] + (sums + 2) * knobs.run
        each_pass += self._inputs * self.io.input_instructions
        instructions = passes * each_pass + SLIDING.start + SLIDING.final_sum * sums
        accesses = passes * (window[1] + knobs.rows * run[1]) + sums * (32 / min(knobs.lanes, 32))
        accesses += passes * self._inputs * len(self.io.prologue.streams) * knobs.run / 4
        blocks = ceil_div(self.split_blocks * splits, self.target.sms)  # on the busiest multiprocessor
        warps = blocks * self.threads // 32
        compute = clocks_to_us(max(max(warps / 4, SLIDING.lone_warp) * instructions, warps * accesses * SLIDING.access))
        memory = self.problem.nbytes(call.shape) / Ceilings.bytes_per_s * 1e6
        memory *= 1 + SLIDING.stretch_bytes / max(knobs.lanes * knobs.run * self.problem.item_size, 32)
        waiting = passes * ceil_div(blocks, self.resident) * RATES.round_trip_us
        first_pass = clocks_to_us(SLIDING.cold_instruction * each_pass)
        return Cost(math.hypot(memory, waiting), compute, Ceilings.launch_us + first_pass + self.finish_us(splits))
