"""Many contiguous input channels into a few outputs: inputs are summed over the channels first, apart for each tap."""

from collections.abc import Iterable
from dataclasses import dataclass

from kgen.generator.conv.direct.base import (
    DirectStrategy,
    TiledSizes,
    Work,
    depths,
    out_step,
    points,
    span,
)
from kgen.generator.conv.forward import conv_sizes, forward_layer, is_forward_like
from kgen.generator.conv.io import conv_io
from kgen.generator.formula import most, where
from kgen.generator.sizes import Divisor, ceil_div, even_size, round_up
from kgen.generator.strategy import Cost, RemovedKnob, Schedule, Space
from kgen.generator.targets import Target
from kgen.ops import RowConv
from kgen.problems import Call, Problem, Shape

LEAST_INPUTS = 4  # channels of a group
MOST_PRODUCTS = 64  # of one input, in one block
MOST_PHASES = 32  # of one block
MOST_UNROLLED_PRODUCTS = 1024


@dataclass(frozen=True)
class ScatterKnobs:
    threads: int
    vector: int  # neighbouring inputs of one thread
    depth: int  # input channels that it loads at once


@dataclass(frozen=True)
class ScatterSizes(TiledSizes):
    bands: Divisor  # tiles down a plane
    # Of a tile. A step is to the vertical axis what a column is to a row.
    columns: Divisor
    steps: int
    whole_rows: int


def _row_shares(layer: RowConv) -> int:
    """The blocks that share a filter's rows: one for each vertical phase, if one block cannot hold all the products."""
    can_share = layer.transposed and layer.vertical.dilation == 1
    return layer.vertical.stride if can_share and layer.group_out * layer.kernel_area > MOST_PRODUCTS else 1


def _products(layer: RowConv) -> int:
    return layer.group_out * layer.kernel_size * ceil_div(layer.vertical.kernel_size, _row_shares(layer))


class Scatter(DirectStrategy[ScatterKnobs]):
    name = "direct_scatter"
    template = "conv/direct/scatter.cu.jinja"
    knobs_type = ScatterKnobs
    sizes_type = ScatterSizes
    knob_changes = (RemovedKnob("overlap"),)
    planar = True

    def __init__(self, problem: Problem, target: Target, knobs: ScatterKnobs) -> None:
        super().__init__(problem, target, knobs)
        layer = self.layer
        self.products, self.row_shares = _products(layer), _row_shares(layer)
        self.filter_rows = ceil_div(layer.vertical.kernel_size, self.row_shares)
        self.column_span, self.row_span = span(layer, layer.transposed), span(layer.vertical, layer.transposed)
        self.step_outputs = layer.vertical.stride
        # A tile of parts of rows has enough of them that its overlap with the next one down is small.
        self.part_rows = 1 << (8 * self.row_span - 1).bit_length() if self.row_span else 1
        self.row_threads = knobs.threads // self.part_rows
        self.part_width = (self.row_threads - 1) * knobs.vector + 1  # inputs, wherever the first one lies in its vector
        self.shared_bytes = 4 * max(
            layer.group_in * round_up(self.products, 4), self.products * knobs.threads * knobs.vector
        )
        loaded = knobs.depth * ceil_div(knobs.vector * problem.item_size, 4)
        self.registers = 28 + self.products * knobs.vector + loaded + min(self.products, 16) + self.fused_registers(1)
        self.least_blocks = self.resident_blocks(knobs.threads, self.shared_bytes, self.registers)

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_forward_like(problem) or problem.channels_last:
            return {}
        layer = forward_layer(problem)
        is_narrowing = layer.group_in >= LEAST_INPUTS and _products(layer) <= MOST_PRODUCTS
        # A strided convolution would use only some of the products.
        uses_all = layer.stride * layer.vertical.stride // _row_shares(layer) <= (
            MOST_PHASES if layer.transposed else 1
        )
        if not (is_narrowing and uses_all) or layer.padding_mode != "zeros" or conv_io(problem).prologue.streams:
            return {}
        vectors = tuple(vector for vector in (1, 2, 4, 8) if vector * problem.item_size <= 16)
        return {
            "threads": (64, 128, 192, 256, 320, 384, 512),
            "vector": vectors,
            "depth": depths(layer.group_in, 32),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterable[ScatterKnobs]:
        space = cls.space(problem, target)
        return (
            ScatterKnobs(**point)
            for point in points(space, threads=(128, 192, 256, 320, 384), depth=space["depth"][-4:])
        )

    def legal(self) -> bool:
        knobs = self.knobs
        return (
            self.part_width > self.column_span
            and self.products * knobs.vector * knobs.depth <= MOST_UNROLLED_PRODUCTS
            and self.registers <= min(208, 65536 // knobs.threads)
            and self.shared_bytes <= self.target.shared_bytes
        )

    def schedule(self, call: Call) -> Schedule:
        knobs, sizes = self.knobs, conv_sizes(self.problem, call)
        all_columns = ceil_div(sizes.out_width, out_step(self.layer))
        all_steps = ceil_div(sizes.out_height, self.step_outputs)
        fitting_rows = ((knobs.threads - 1) * knobs.vector + 1) // sizes.width
        is_one_tile = fitting_rows >= sizes.height
        is_whole = is_one_tile | (fitting_rows > 3 * self.row_span)
        most_steps = most(where(is_whole, fitting_rows, self.part_rows) - self.row_span, 1)
        steps = where(is_one_tile, all_steps, even_size(all_steps, most_steps))
        columns = where(is_whole, all_columns, even_size(all_columns, self.part_width - self.column_span))
        tiles, bands = ceil_div(all_columns, columns), ceil_div(all_steps, steps)
        own = ScatterSizes(
            **vars(sizes), tiles=tiles, bands=bands, columns=columns, steps=steps, whole_rows=where(is_whole, 1, 0)
        )
        blocks = sizes.batch * self.layer.groups * self.row_shares * bands * tiles
        return Schedule(own, (self.launch(blocks, knobs.threads, self.shared_bytes),))

    def cost(self, call: Call) -> Cost:
        layer, knobs, size, schedule = self.layer, self.knobs, self.problem.item_size, self.schedule(call)
        sizes = schedule.sizes
        assert isinstance(sizes, ScatterSizes)
        rows = min(sizes.steps + self.row_span, sizes.height)
        inputs = rows * (sizes.width if sizes.whole_rows else self.row_threads * knobs.vector)
        busy = min(round_up(inputs, 32 * knobs.vector) / (knobs.threads * knobs.vector), 1)
        is_aligned = (sizes.x_pitch if sizes.whole_rows else sizes.width) % knobs.vector == 0
        loads = 1 if is_aligned else knobs.vector
        products = layer.group_out * layer.kernel_area / self.row_shares  # on average
        channel = knobs.vector * (products + (size == 2)) + products / 4 + 2 * loads + 2
        finishes = layer.group_out * ceil_div(sizes.steps * sizes.columns, knobs.threads)
        phases = out_step(layer) * self.step_outputs // self.row_shares
        staged_weights = layer.group_in * self.products / knobs.threads
        work = Work(
            instructions=100
            + 12 * staged_weights
            + busy * layer.group_in * channel
            + finishes * (20 + 4 * layer.kernel_area / self.row_shares + 8 * phases),
            accesses=busy * layer.group_in * (loads * max(knobs.vector * size / 4, 1) + self.products / 4)
            + finishes * (2 * layer.kernel_area / self.row_shares + 2 * phases),
            round_trips=1 + staged_weights / 8 + layer.group_in / knobs.depth,
            flight_bytes=busy * 32 * knobs.depth * knobs.vector * size,
            registers=self.registers,
            inputs=layer.group_in * knobs.vector,
            outputs=finishes * phases,
            stores_along_rows=False,
        )
        overlap = inputs * sizes.tiles * sizes.bands / sizes.length - 1  # read again, mostly from L2
        return self.launch_cost(call, schedule.launches[0], work, traffic=1 + 0.4 * max(overlap, 0))
