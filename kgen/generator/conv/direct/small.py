"""Small layers on tensor cores, straight from global memory: squeeze-excite, streaming steps and projections."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kgen.generator.conv.direct.base import RATES, DirectStrategy, Work, in_step, out_step, points
from kgen.generator.conv.forward import ConvSizes, conv_sizes, forward_layer, is_forward_like
from kgen.generator.sizes import Divisor, Long, ceil_div
from kgen.generator.strategy import Cost, Schedule, Space
from kgen.generator.targets import Target
from kgen.ops import MAX_EXTENT
from kgen.problems import Call, Problem, Shape

MOST_SLOTS = 16  # inputs of one column in one channel
MOST_LOADS = 128  # of one lane at once
INSTRUCTION_OVERHEAD = 1.6  # for the address arithmetic and predicates around each counted instruction


@dataclass(frozen=True)
class SmallKnobs:
    warps: int
    slices: int  # warps that share a sum
    row_tiles: int  # of one warp: 16 output channels, or phases of them
    column_tiles: int  # of a block: 8 columns
    depth: int  # input channels that a lane loads at once


@dataclass(frozen=True)
class SmallSizes(ConvSizes):
    columns: Divisor  # of one batch item
    all_columns: Long


class Small(DirectStrategy[SmallKnobs]):
    name = "direct_small"
    template = "conv/direct/small.cu.jinja"
    knobs_type = SmallKnobs
    sizes_type = SmallSizes
    planar = True

    def __init__(self, problem: Problem, target: Target, knobs: SmallKnobs) -> None:
        super().__init__(problem, target, knobs)
        layer, size = self.layer, problem.item_size
        self.slots, self.rows = layer.kernel_size // out_step(layer), layer.group_out * out_step(layer)
        self.block_rows = knobs.warps // knobs.slices * 16 * knobs.row_tiles
        self.pieces = ceil_div(layer.group_in, 4 * knobs.depth)  # of a sum, each one load of a warp
        if layer.transposed:  # the rows of a tap are neighbours within a channel, and beyond it if there is one slot
            together = math.gcd(2 * knobs.row_tiles, self.rows if self.slots == 1 else layer.stride)
        else:
            together = knobs.depth * self.slots
        self.weight_vector = math.gcd(together, 16 // size)
        # Of one lane in one piece.
        self.weights, self.inputs = (
            count * knobs.depth * self.slots for count in (2 * knobs.row_tiles, knobs.column_tiles)
        )
        self.sums = 4 * knobs.row_tiles * knobs.column_tiles
        loaded = self.weights * max(self.weight_vector * size // 4, 1) // self.weight_vector
        loaded += self.inputs * (1 + len(self.io.prologue.streams))
        self.registers = 20 + self.sums + loaded + 3 * knobs.column_tiles + self.fused_registers(1)
        self.shared_bytes = 4 * knobs.slices * self.block_rows * (8 * knobs.column_tiles + 1)
        self.least_blocks = self.resident_blocks(32 * knobs.warps, self.shared_bytes, self.registers + 8)

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_forward_like(problem) or not (problem.item_size == 2 or problem.tf32):
            return {}
        layer = forward_layer(problem)
        has_even_phases = not layer.transposed or (layer.dilation == 1 and layer.kernel_size % layer.stride == 0)
        fits = layer.groups == 1 and layer.kernel_size <= MOST_SLOTS * out_step(layer)
        fits &= layer.group_out * out_step(layer) <= MAX_EXTENT  # rows are counted in 32 bits
        # A lane has at least two words of channels.
        depths = tuple(
            depth for depth in (2, 4, 8, 16, 32) if depth * problem.item_size >= 8 and layer.group_in % depth == 0
        )
        if not (has_even_phases and fits and depths and (problem.layer.rank == 1 or layer.is_pointwise)):
            return {}
        counts = (1, 2, 4, 8, 16)
        return {
            "warps": counts[1:],
            "slices": counts,
            "row_tiles": (1, 2, 4),
            "column_tiles": (1, 2, 3, 4),
            "depth": depths,
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterable[SmallKnobs]:
        space, layer = cls.space(problem, target), forward_layer(problem)
        for point in points(space, warps=(4, 8, 16), slices=(1,), row_tiles=(1, 2), depth=space["depth"][-4:]):
            pieces = ceil_div(layer.group_in, 4 * point["depth"])
            slices = min(point["warps"], 1 << pieces.bit_length() - 1)
            if slices == point["warps"] or point["warps"] == 4:
                yield SmallKnobs(**point | {"slices": slices})

    def legal(self) -> bool:
        knobs = self.knobs
        return (
            knobs.slices <= min(knobs.warps, self.pieces)
            and self.inputs + self.weights // self.weight_vector <= MOST_LOADS
            and self.registers <= min(232, 2048 // knobs.warps)
            and self.shared_bytes <= self.target.shared_bytes
        )

    def schedule(self, call: Call) -> Schedule:
        layer, knobs, sizes = self.layer, self.knobs, conv_sizes(self.problem, call)
        columns = ceil_div(sizes.out_length + layer.padding[0] % out_step(layer), out_step(layer))
        blocks = ceil_div(sizes.batch * columns, 8 * knobs.column_tiles) * ceil_div(self.rows, self.block_rows)
        own = SmallSizes(**vars(sizes), columns=columns, all_columns=sizes.batch * columns)
        return Schedule(own, (self.launch(blocks, 32 * knobs.warps, self.shared_bytes),))

    def cost(self, call: Call) -> Cost:
        layer, knobs, size, schedule = self.layer, self.knobs, self.problem.item_size, self.schedule(call)
        sizes, launch = schedule.sizes, schedule.launches[0]
        assert isinstance(sizes, SmallSizes)
        turns = ceil_div(self.pieces, knobs.slices)
        # One load takes a cache line for each row of the weight or of the input that it touches.
        is_across = self.problem.channels_last or sizes.length == 1
        input_loads = self.inputs / (min(knobs.depth, 16 // size) if is_across and not self.io.has_prologue else 1)
        across_lines = 8 * max(knobs.depth * size / 32, 1)
        input_lines = (
            across_lines if is_across else 4 * (1 + 8 / min(sizes.columns, 32) * 0.75 + in_step(layer) * size / 32)
        )
        weight_loads, weight_rows = self.weights / self.weight_vector, min(ceil_div(self.rows, 2 * knobs.row_tiles), 8)
        weight_lines = 5 if layer.transposed else weight_rows * min(max(knobs.depth * self.slots * size / 32, 1), 4)
        products = self.weights * knobs.column_tiles * size // 16
        outputs = min(self.block_rows, self.rows) * knobs.column_tiles / 4 / knobs.warps
        # Each input channel has its own prologue, and each output its own epilogue.
        row_loads = turns * knobs.depth * knobs.column_tiles * len(self.io.prologue.row_loads)
        row_loads += math.ceil(outputs) * len(self.io.epilogue.row_loads)
        piece = products + 3 * (input_loads + weight_loads) + (self.inputs + self.weights) * size / 4
        storing = self.sums + math.ceil(outputs) * (25 + 2 * knobs.slices)
        loaded_lines = turns * (input_loads * input_lines + weight_loads * weight_lines)
        stored_lines = 2 * self.sums + outputs * (knobs.slices + 6 / knobs.column_tiles)
        work = Work(
            instructions=INSTRUCTION_OVERHEAD
            * (70 + 20 * knobs.column_tiles + turns * piece + storing + 4 * row_loads),
            accesses=3 * (loaded_lines + stored_lines + row_loads),
            round_trips=turns + 0.5,
            flight_bytes=32 * size * max(self.inputs + self.weights, outputs),
            registers=self.registers,
            inputs=turns * self.inputs,
            outputs=outputs,
            stores_along_rows=False,
            tensor_products=turns * products,
        )
        cost = self.launch_cost(call, launch, work)
        # Blocks that follow one another overlap little, since each loads, multiplies and stores in turn.
        later_waves = min(max(launch.blocks / (self.target.sms * self.least_blocks) - 1, 0), 4)
        return replace(cost, compute=cost.compute * (1 + RATES.crowded_slowdown * later_waves / 4))
