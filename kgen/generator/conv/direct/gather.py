"""Sums gathered straight from global memory. It serves every layer, and suits small outputs and wide dilations."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from kgen.generator.conv.direct.base import (
    PLANAR_RATES,
    DirectStrategy,
    Work,
    channel_tiles,
    depths,
    in_step,
    out_step,
    points,
    tap_offset,
)
from kgen.generator.conv.forward import ConvSizes, conv_sizes, forward_layer, is_forward_like
from kgen.generator.formula import least, most, where
from kgen.generator.sizes import Divisor, Long, ceil_div, round_up
from kgen.generator.strategy import Cost, RemovedKnob, Schedule, Space
from kgen.generator.targets import Target
from kgen.ops import MAX_EXTENT, RowConv
from kgen.problems import Call, Problem, Shape

MOST_UNROLLED_TAPS = 32
MOST_UNROLLED_PHASES = 16
MOST_UNROLLED_PRODUCTS = 512
LEAST_LANES = 8  # fewer would read parts of sectors


@dataclass(frozen=True)
class GatherKnobs:
    threads: int
    channels: int  # output channels of one thread
    columns: int  # of one thread
    depth: int  # input channels that a thread loads at once
    spread: int  # sums are split until each multiprocessor has this many blocks; 0 never splits


@dataclass(frozen=True)
class GatherSizes(ConvSizes):
    span: Divisor  # threads along one row
    units: Long  # threads along all rows, for one tile of channels
    lanes: Divisor
    slices: int
    rows: Divisor  # of one output plane


def _is_unrolled(layer: RowConv) -> bool:
    return layer.kernel_size <= MOST_UNROLLED_TAPS and out_step(layer) <= MOST_UNROLLED_PHASES


class Gather(DirectStrategy[GatherKnobs]):
    name = "direct_gather"
    template = "conv/direct/gather.cu.jinja"
    knobs_type = GatherKnobs
    sizes_type = GatherSizes
    knob_changes = (RemovedKnob("overlap"),)
    planar = True

    def __init__(self, problem: Problem, target: Target, knobs: GatherKnobs) -> None:
        super().__init__(problem, target, knobs)
        layer = self.layer
        self.unrolled = _is_unrolled(layer)
        self.channel_tiles = ceil_div(layer.group_out, knobs.channels)
        vertical = layer.vertical
        self.row_period = vertical.stride // math.gcd(vertical.stride, vertical.dilation) if layer.transposed else 1
        if self.unrolled:
            self.phases, self.pieces, self.piece_taps = (
                out_step(layer),
                layer.group_in // knobs.depth,
                layer.kernel_size,
            )
            run = layer.kernel_size * (knobs.channels if layer.transposed else knobs.depth)
            is_dense_run = vertical.kernel_size == 1 and (
                layer.kernel_size == 1 or problem.weight_layout == "contiguous"
            )
            self.weight_vector = math.gcd(run, 16 // problem.item_size) if is_dense_run else 1
            self.inputs = knobs.depth * len({tap_offset(layer, tap) for tap in range(layer.kernel_size)})
        else:
            common = math.gcd(out_step(layer), layer.dilation)
            self.tap_period = out_step(layer) // common
            self.tap_reach = -layer.dilation // common if layer.transposed else layer.dilation
            self.tap_inverse = pow(-self.tap_reach, -1, self.tap_period)
            taps = ceil_div(layer.kernel_size, self.tap_period)
            # Enough pieces to split a sum over a whole block, and no more.
            self.piece_taps = min(taps, max(16, ceil_div(taps * layer.group_in, 1024)))
            self.phases, self.pieces = 1, layer.group_in * ceil_div(taps, self.piece_taps)
            self.weight_vector, self.inputs = 1, 4
        row_products = knobs.channels * knobs.columns * knobs.depth * layer.kernel_size
        self.unrolls_rows = (
            self.planar_layer
            and self.unrolled
            and not (layer.transposed or knobs.spread)
            and self.pieces == 1
            and row_products * vertical.kernel_size <= MOST_UNROLLED_PRODUCTS
        )
        self.sums = knobs.channels * knobs.columns * self.phases
        self.registers = 28 + self.sums + (self.inputs + 2) * knobs.columns + 4 * knobs.channels * (not self.unrolled)
        self.registers += self.fused_registers(1) + self.unrolls_rows * min(2 * layer.kernel_area * knobs.depth, 48)
        self.shared_bytes = 4 * self.sums * (knobs.threads + 32) if knobs.spread else 0
        # A split sum waits on its loads, so it gets every register that its few blocks leave.
        fitting = self.resident_blocks(knobs.threads, self.shared_bytes, self.registers + 8)
        self.least_blocks = min(knobs.spread or fitting, fitting)

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_forward_like(problem):
            return {}
        layer = forward_layer(problem)
        splits = layer.group_in > 1 or not _is_unrolled(layer)
        return {
            "threads": (64, 128, 256, 512, 1024) if splits else (64, 128, 256),
            "channels": channel_tiles(layer.group_out, 16),
            "columns": (1, 2, 4, 8),
            "depth": depths(layer.group_in, 16 if _is_unrolled(layer) else 1),
            "spread": (0, 1, 2, 4) if splits else (0,),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterable[GatherKnobs]:
        space = cls.space(problem, target)
        channels, depth = space["channels"][-3:], space["depth"][-4:]
        yield GatherKnobs(threads=128, channels=1, columns=1, depth=1, spread=0)  # legal for every layer
        for point in points(space, threads=(128,), channels=channels, depth=depth, spread=(0,)):
            yield GatherKnobs(**point)
        if len(space["spread"]) > 1:
            for point in points(space, threads=(256, 512), channels=channels, columns=(1, 2), depth=depth, spread=(1,)):
                yield GatherKnobs(**point)

    def legal(self) -> bool:
        knobs = self.knobs
        products = knobs.channels * knobs.columns * knobs.depth * self.layer.kernel_size
        return (
            (not self.unrolled or products <= MOST_UNROLLED_PRODUCTS)
            and (knobs.columns - 1) * out_step(self.layer) <= MAX_EXTENT  # or its last column would pass 32 bits
            and self.registers <= min(168, 65536 // knobs.threads)
            and self.shared_bytes <= self.target.shared_bytes
        )

    def schedule(self, call: Call) -> Schedule:
        layer, knobs, sizes = self.layer, self.knobs, conv_sizes(self.problem, call)
        columns = ceil_div(sizes.out_width, self.phases)
        span = least(round_up(ceil_div(columns, knobs.columns), out_step(layer) // self.phases), columns)
        units = sizes.batch * layer.groups * sizes.out_height * span
        lanes, slices = knobs.threads, 1
        if knobs.spread:
            wanted = ceil_div(units, max(self.target.sms * knobs.spread // self.channel_tiles, 1))
            slices = most(least(knobs.threads // most(wanted, least(units, LEAST_LANES)), self.pieces), 1)
            slices = ceil_div(self.pieces, ceil_div(self.pieces, slices))  # as few as take the same turns
            lanes = where(slices > 1, least(knobs.threads // slices, most(wanted, LEAST_LANES)), knobs.threads)
        launch = self.launch(ceil_div(units, lanes) * self.channel_tiles, knobs.threads, self.shared_bytes)
        own = GatherSizes(**vars(sizes), span=span, units=units, lanes=lanes, slices=slices, rows=sizes.out_height)
        return Schedule(own, (launch,))

    def cost(self, call: Call) -> Cost:
        layer, knobs, item_size = self.layer, self.knobs, self.problem.item_size
        schedule = self.schedule(call)
        assert isinstance(schedule.sizes, GatherSizes)
        sizes = schedule.sizes
        slices = sizes.slices
        turns = ceil_div(self.pieces, slices) * ceil_div(layer.vertical.kernel_size, self.row_period)
        weights = knobs.channels * knobs.depth * self.piece_taps
        loads = knobs.columns * (self.inputs if self.unrolled else self.piece_taps)
        convert = item_size == 2
        piece = weights * (knobs.columns + convert + 1.3 / self.weight_vector) + loads * (3 + convert) + 10
        # A warp's lanes lie in this many rows. One load costs its cache lines, and one store its sectors.
        rows = 32 / min(sizes.span, sizes.lanes, 32)
        row_bytes = sizes.x_pitch * item_size * (layer.group_in if sizes.span < sizes.lanes else 32)
        if self.planar_layer:
            row_bytes = sizes.width * item_size
        lines = min(1 + in_step(layer) * item_size / 4 + (rows - 1) * min(row_bytes / 128, 1), 32)
        lines = 32 if self.problem.channels_last else lines
        own_filters = layer.groups > 1 or slices > 1
        weight_lines = 1 + own_filters * (rows - 1) * min(weights * item_size / 128, 1)
        written_bytes = rows * layer.group_out * sizes.out_width * item_size
        sectors = min(self.phases * item_size + rows, written_bytes / 32 + 1, 32)
        stored = self.sums * min(sizes.out_width / (sizes.span * knobs.columns * self.phases), 1)
        reads = 1.5 * loads * lines + weights / self.weight_vector * (weight_lines + (self.weight_vector > 1))
        writes = sectors * min(rows + 1, 8) / 2 / slices + 2 * (slices > 1)
        if self.planar_layer and sizes.span * self.phases * item_size < 32:  # short rows follow each other in a plane
            writes = PLANAR_RATES.sector_accesses * (self.phases * knobs.columns * item_size + 1) / slices
        waits = turns * (1 + loads / 32 if self.unrolled else self.piece_taps / 8) - self.unrolls_rows * (turns - 1)
        waits += self.unrolls_rows * turns * weights * knobs.columns / 64  # their loads cannot all be in flight
        work = Work(
            instructions=70 + 1.3 * turns * (piece + 15 * self.planar_layer) + self.sums * 6 + (slices > 1) * 90,
            accesses=turns * reads + stored * writes,
            round_trips=waits + (slices > 1),
            flight_bytes=32 * item_size * max(knobs.columns * knobs.depth * min(in_step(layer), 8), self.sums),
            registers=self.registers,
            inputs=turns * loads,
            outputs=self.sums / slices,
        )
        return self.launch_cost(call, schedule.launches[0], work)
