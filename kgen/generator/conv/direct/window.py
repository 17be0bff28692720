"""Windows in shared memory that slide past the taps in registers, for long filters and for sums over many channels."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from kgen.generator.conv.direct.base import (
    RATES,
    DirectStrategy,
    TiledSizes,
    Work,
    channel_tiles,
    depths,
    in_step,
    offset_range,
    out_step,
    points,
    span,
)
from kgen.generator.conv.forward import conv_sizes, forward_layer, is_forward_like
from kgen.generator.formula import least, most
from kgen.generator.sizes import Divisor, Long, ceil_div, round_up
from kgen.generator.strategy import Cost, Knobs, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

MOST_STRIDE = 32
MOST_WINDOW = 4096
MOST_SUMS = 128
MOST_LOADS = 256  # of one thread in one step
MOST_HELD_LOADS = 48  # halves that wait in registers during a step
MOST_CHUNK_INPUTS = 400
UNROLLED_PRODUCTS = 1280  # keeps the inner loop within the instruction cache


@dataclass(frozen=True)
class WindowKnobs:
    warps: int
    channels: int  # output channels of one thread
    columns: int  # of one thread
    depth: int  # input channels in one step
    spread: int  # sums are split until each multiprocessor has about this many warps; 0 never splits


@dataclass(frozen=True)
class WindowSizes(TiledSizes):
    tasks: Long  # tiles of every row
    slices: Divisor  # warps that share a tile: a power of two


def _conflicts(lane_stride: int) -> int:
    """How many times slower shared memory is when lanes are this many floats apart."""
    return math.gcd(lane_stride, 32) // math.gcd(lane_stride, 4)


class WindowStrategy(DirectStrategy[Knobs]):
    """Teams that each copy windows of the input to shared memory. A subclass says how they multiply."""

    sizes_type = WindowSizes
    products_header: ClassVar[str]
    team_warps = 1
    copies = stores_vectors = False  # whether inputs come, and outputs leave, in aligned vectors
    team_columns: int

    def __init__(self, problem: Problem, target: Target, knobs: Any) -> None:
        super().__init__(problem, target, knobs)
        self.warps, self.channels, self.depth, self.spread = knobs.warps, knobs.channels, knobs.depth, knobs.spread
        self.channel_tiles = ceil_div(self.layer.group_out, self.channels)
        self.steps = self.layer.group_in // self.depth
        self.splits = self.spread > 0
        # Split sums make one wave of long blocks. Starting early, they would pile up on the first free SMs.
        self.may_overlap = not self.splits
        self.low_offset = offset_range(self.layer)[0]

    def plan_buffers(self, window: int, filter_size: int, weight_loads: int, staged_size: int, sums_pitch: int) -> None:
        """`window` and `filter_size` count the elements of one input channel, which have `staged_size` bytes each."""
        problem, vector = self.problem, 16 // staged_size
        self.window, self.weight_loads, self.sums_pitch = window, weight_loads, sums_pitch
        lane_rows = self.depth if problem.channels_last else 1
        self.window_pitch = round_up(window, vector)
        if lane_rows > 1:  # the rows of one load fall in different banks
            self.window_pitch = round_up(window, 8 * vector) + round_up(32 // lane_rows, vector)
        self.filter_pitch = round_up(filter_size, vector)
        self.buffer = self.depth * (self.window_pitch + self.filter_pitch)
        buffer_floats = self.buffer * min(self.steps, 2) * staged_size // 4
        self.team_floats = max(buffer_floats, round_up(self.channels * sums_pitch, 4))
        self.shared_bytes = 4 * self.team_floats * self.warps // self.team_warps
        self.input_loads = self.depth // lane_rows * ceil_div(window, 32 * self.team_warps // lane_rows)

        if self.copies:
            self.input_loads = self.depth * ceil_div(self.window_pitch // vector, 32 * self.team_warps)
        self.held = ((self.depth if self.copies else self.input_loads) + weight_loads) * (problem.item_size == 2)
        if self.io.has_prologue:  # inputs of any dtype then wait in registers, with the operands
            self.held += self.input_loads * (len(self.io.prologue.streams) + (problem.item_size == 4))

    def plan_registers(self, multiplying: int, outputs: int) -> None:
        """`multiplying` are those of the sums and their operands. The epilogue works on `outputs` elements at once."""
        working = multiplying + (self.held if self.steps > 1 else 0)
        self.registers = round_up(
            (36 if self.steps > 1 else 24) + max(working, self.held) + self.fused_registers(outputs), 8
        )
        self.least_blocks = self.resident_blocks(32 * self.warps, self.shared_bytes, self.registers)

    def legal(self) -> bool:
        return (
            self.input_loads + self.weight_loads <= MOST_LOADS
            and self.held <= (MOST_HELD_LOADS if self.steps > 1 else MOST_SUMS + MOST_HELD_LOADS)
            and (not self.splits or min(self.steps, self.warps) > 1)
            and self.registers <= min(255, 2048 // self.warps)
            and self.shared_bytes <= self.target.shared_bytes
        )

    def schedule(self, call: Call) -> Schedule:
        layer, sizes = self.layer, conv_sizes(self.problem, call)
        tiles = ceil_div(sizes.out_length, self.team_columns * out_step(layer))
        tasks = sizes.batch * layer.groups * tiles * self.channel_tiles
        wanted = least(self.warps, self.steps, self.spread * self.target.sms * 3 // (2 * tasks)) if self.splits else 1
        slices = 1 << most(wanted.bit_length() - 1, 0)
        blocks = ceil_div(tasks * slices, self.warps // self.team_warps)
        own = WindowSizes(**vars(sizes), tiles=tiles, tasks=tasks, slices=slices)
        return Schedule(own, (self.launch(blocks, 32 * self.warps, self.shared_bytes),))

    @property
    def load_accesses(self) -> float:
        """Of one load of inputs by a warp, with its way into shared memory."""
        if not self.problem.channels_last:
            return 6 if self.copies else 3
        positions = 32 / self.depth
        lines = min(positions, 1 + positions * self.layer.in_channels * self.problem.item_size / 128)
        return 3 + RATES.scattered_accesses * lines

    def reached_share(self, sizes: WindowSizes) -> float:
        """The share of a long filter's chunks that a warp multiplies. It skips those that meet only padding."""
        layer = self.layer
        reached = (sizes.length + self.team_columns // self.team_warps) * out_step(layer) / layer.dilation
        return min(reached / sizes.out_length, 1) if layer.transposed else 1


class Window(WindowStrategy[WindowKnobs]):
    name = "direct_window"
    template = "conv/direct/window_floats.cu.jinja"
    products_header = "window_floats.cuh"
    knobs_type = WindowKnobs

    def __init__(self, problem: Problem, target: Target, knobs: WindowKnobs) -> None:
        super().__init__(problem, target, knobs)
        layer, taps = self.layer, self.layer.kernel_size
        self.team_columns = 32 * knobs.columns
        self.sums = knobs.channels * knobs.columns * out_step(layer)
        self.input_vector = math.gcd(knobs.columns * in_step(layer), 4)
        self.output_vector = math.gcd(knobs.columns * out_step(layer), 4)
        self.chunk = self._chunk()
        self.chunk_inputs = (
            (knobs.columns - 1) * in_step(layer) + (self.chunk - 1) * layer.dilation // out_step(layer) + 1
        )
        unrolled = UNROLLED_PRODUCTS // 2 // (taps * knobs.channels * knobs.columns)
        self.unrolled_channels = max(
            size for size in (1, 2, 3, 4) if size == 1 or (size <= unrolled and knobs.depth % size == 0)
        )

        self.plan_buffers(
            window=(self.team_columns - 1) * in_step(layer) + span(layer, layer.transposed) + 1,
            filter_size=taps * knobs.channels,
            weight_loads=knobs.depth * ceil_div(taps, 32 // knobs.channels),
            staged_size=4,
            sums_pitch=self.team_columns * out_step(layer),
        )
        sliding = knobs.columns * min(in_step(layer), max(taps - in_step(layer), self.input_vector)) + min(
            knobs.channels * 2, 16
        )
        self.plan_registers(self.sums + sliding, knobs.columns)

    def _chunk(self) -> int:
        """Taps in one turn of the inner loop. Every turn must see the same phases and alignments."""
        layer, knobs = self.layer, self.knobs
        limit = min(
            UNROLLED_PRODUCTS // (knobs.channels * knobs.columns),
            MOST_CHUNK_INPUTS // 2 * out_step(layer) // layer.dilation + 1,
        )
        if layer.kernel_size <= limit:
            return layer.kernel_size
        shift = out_step(layer) * self.input_vector
        unit = math.lcm(shift // math.gcd(shift, layer.dilation), 4 // math.gcd(4, knobs.channels))
        # Each turn reads a thread's whole run again, and the taps left over make a second copy of the code.
        sizes = range(unit, max(limit, unit) + 1, unit)
        best = min(sizes, key=lambda size: ceil_div(layer.kernel_size, size) + layer.kernel_size % size / (limit + 1))
        return min(best, layer.kernel_size)

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_forward_like(problem):
            return {}
        layer = forward_layer(problem)
        if layer.stride > MOST_STRIDE or layer.window > MOST_WINDOW:
            return {}
        columns = (1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14, 17, 20, 25)
        return {
            "warps": (1, 2, 4, 8, 16) if layer.group_in > 1 else (1, 2, 4, 8),
            "channels": channel_tiles(layer.group_out, 16),
            "columns": tuple(count for count in columns if count * layer.stride <= MOST_SUMS),
            "depth": depths(layer.group_in, 16 if problem.channels_last else 8),
            "spread": (0, 8, 16, 32) if layer.group_in > 1 else (0,),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterable[WindowKnobs]:
        space = cls.space(problem, target)
        channels, columns = space["channels"][-3:], (1, 2, 3, 4, 5, 7, 10, 11, 12, 17, 20)
        depth = space["depth"][-2:] if problem.channels_last else space["depth"][:3]
        for point in points(space, warps=(4,), channels=channels, columns=columns, depth=depth, spread=(0,)):
            yield WindowKnobs(**point)
        if len(space["spread"]) > 1:
            for point in points(space, warps=(8,), channels=channels, columns=columns, depth=depth[:2], spread=(16,)):
                yield WindowKnobs(**point)

    def legal(self) -> bool:
        knobs = self.knobs
        return (
            self.sums <= MOST_SUMS
            and self.chunk_inputs <= MOST_CHUNK_INPUTS
            and self.chunk * knobs.channels * knobs.columns <= 2 * UNROLLED_PRODUCTS
            and super().legal()
        )

    def cost(self, call: Call) -> Cost:
        layer, knobs, item_size = self.layer, self.knobs, self.problem.item_size
        schedule = self.schedule(call)
        sizes = schedule.sizes
        assert isinstance(sizes, WindowSizes)
        turns = ceil_div(self.steps, sizes.slices)
        chunks = knobs.depth * layer.kernel_size / self.chunk
        chunks *= self.reached_share(sizes) if self.chunk < layer.kernel_size else 1
        inputs = min(self.chunk_inputs, self.chunk * (knobs.columns + self.input_vector))
        weights, loads = self.chunk * knobs.channels / 4, self.input_loads + self.weight_loads
        chunk = 4 * weights * knobs.columns + inputs / self.input_vector + weights + 4
        code = (self.chunk + layer.kernel_size % self.chunk) * knobs.channels * knobs.columns
        chunk *= 1 + 0.1 * max(code / UNROLLED_PRODUCTS - 1, 0)  # misses of the instruction cache
        step = chunks * chunk + loads * (4 if item_size == 2 else 1.7) + 25
        accesses = chunks * (inputs * _conflicts(knobs.columns * in_step(layer)) + 2 * weights)
        accesses += self.input_loads * self.load_accesses + self.weight_loads * (1 + knobs.channels)
        stores = self.sums + knobs.channels
        work = Work(
            instructions=90 + turns * step + stores * (4 + 1 / self.output_vector) + 12 * knobs.channels,
            accesses=turns * accesses + stores * (2.5 + _conflicts(knobs.columns * out_step(layer))),
            round_trips=turns + (sizes.slices > 1) / 2,
            flight_bytes=32 * item_size * max(self.input_loads, self.sums / turns),
            registers=self.registers,
            inputs=turns * self.input_loads,
            outputs=self.sums / sizes.slices,
        )
        return self.launch_cost(call, schedule.launches[0], work, traffic=1.04)
