"""Weight gradients of long 1D depthwise filters, on tensor cores, in any dtype and at any alignment."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.generator.conv.forward import row_conv
from kgen.generator.conv.weight_grad.base import (
    RATES,
    SplitStrategy,
    clocks_to_us,
    even_tiles,
    is_weight_grad,
    side_channels,
    side_lengths,
)
from kgen.generator.conv.weight_grad.tensor_cores import tf32_terms
from kgen.generator.conv.weight_grad.thin.limits import resident_blocks
from kgen.generator.fitted import fitted
from kgen.generator.sizes import ceil_div, round_up
from kgen.generator.strategy import Cost, Launch, Schedule, Space, overlapped
from kgen.generator.targets import Ceilings, Target
from kgen.problems import Call, Problem, Shape

LEAST_TAPS = 15
MAX_GROUP_PAIRS = 16  # of an input and an output channel; each has blocks of its own


@dataclass(frozen=True)
class LongRates:
    """In clocks of a multiprocessor, unless the name says otherwise."""

    product: float = 1.5
    access: float = 4.5  # a warp's load, which meets four lines of the L1 cache or more
    load_instructions: float = 5  # to guard a load, issue it and convert its value
    split_instructions: float = 6  # to make two terms of a value
    lone_warp: float = 2.5  # for each instruction, where no other warp hides it
    start: float = 900


LONG = fitted(LongRates)


@dataclass(frozen=True)
class LongKnobs:
    taps: int  # a block's part of the filter
    run: int  # positions that eight lanes take at once
    warps: int


class Long(SplitStrategy[LongKnobs]):
    name = "wgrad_long"
    template = "conv/weight_grad/thin/long.cu.jinja"
    knobs_type = LongKnobs

    def __init__(self, problem: Problem, target: Target, knobs: LongKnobs) -> None:
        super().__init__(problem, target, knobs)
        self.terms, self.products = tf32_terms(problem), ceil_div(knobs.taps + 7, 16)
        self.tap_tiles = ceil_div(self.layer.kernel_size, knobs.taps)
        self.split_blocks = self.layer.out_channels * self.shifted_channels * self.tap_tiles
        self.dy_loads, self.x_loads = knobs.run // 8, knobs.run // 8 + 2 * self.products - 1
        self.shared_bytes = 4 * 8 * knobs.warps * (16 * self.products + 4)
        fused = 16 * (self.io.has_prologue + len(self.io.prologue.streams))
        registers = 8 * self.products + self.terms * self.dy_loads + self.x_loads + fused + 36
        self.resident = resident_blocks(target, knobs.warps, self.shared_bytes, round_up(registers, 8))

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_weight_grad(problem) or problem.channels_last:
            return {}
        layer = row_conv(problem)
        if (layer.transposed, layer.stride, layer.dilation, layer.padding_mode) != (False, 1, 1, "zeros"):
            return {}
        if layer.kernel_size < LEAST_TAPS or math.prod(side_channels(layer)) > MAX_GROUP_PAIRS:
            return {}
        return {
            "taps": even_tiles(layer.kernel_size, (57, 105, 137, 201)),
            "run": (32, 48, 64, 80, 96, 128, 160, 192, 256),
            "warps": (2, 4, 8, 12),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[LongKnobs]:
        space = cls.space(problem, target)
        return itertools.starmap(LongKnobs, itertools.product(space["taps"], space["run"], space["warps"][:3]))

    def legal(self) -> bool:
        return self.resident > 0 and self.split_blocks < 2**31 // self.max_splits

    def _runs(self, call: Call) -> tuple[int, int]:
        """In a row, and those that each walker would take with no splits."""
        in_row = ceil_div(side_lengths(self.layer, call.shape)[0], self.knobs.run)
        return in_row, ceil_div(call.shape[0] * in_row, 4 * self.knobs.warps)

    def schedule(self, call: Call) -> Schedule:
        in_row, rounds = self._runs(call)
        splits = self.splits_of_rounds(rounds, self.resident * self.target.sms // self.split_blocks)
        launch = Launch("correlate", self.split_blocks * splits, 32 * self.knobs.warps, self.shared_bytes)
        return self.split_schedule(call, in_row, splits, launch)

    def cost(self, call: Call) -> Cost:
        _, rounds = self._runs(call)
        splits = self.splits_of_rounds(rounds, self.resident * self.target.sms // self.split_blocks)
        rounds, blocks = ceil_div(rounds, splits), ceil_div(self.split_blocks * splits, self.target.sms)
        turns, warps = ceil_div(blocks, self.resident), blocks * self.knobs.warps
        loads = self.dy_loads + self.x_loads
        products = self.products * self.knobs.run // 16 * (2 * self.terms - 1)
        instructions = loads * (LONG.load_instructions + (self.terms - 1) * LONG.split_instructions)
        instructions += 40 + products + 8 * self.products + self.x_loads * self.io.input_instructions
        busy = warps * overlapped(products * LONG.product, loads * LONG.access, instructions / 4)
        alone = max(4 * products * LONG.product, instructions * LONG.lone_warp)
        compute = rounds * overlapped(clocks_to_us(busy), turns * (clocks_to_us(alone) + RATES.round_trip_us))
        memory = self.problem.nbytes(call.shape) / Ceilings.bytes_per_s * 1e6
        return Cost(memory, compute, Ceilings.launch_us + clocks_to_us(turns * LONG.start) + self.finish_us(splits))
