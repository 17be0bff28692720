"""Each output adds its gradient to its winner in shared memory. For contiguous 2D max pools of about 5x5."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kgen.generator.formula import least, most, where
from kgen.generator.pool.backward.base import GradientStrategy, is_pool_gradient
from kgen.generator.pool.base import PlaneSizes, overlap_space
from kgen.generator.pool.cost import BlockWork, launch_cost
from kgen.generator.pool.extents import extents, pool_layer
from kgen.generator.pool.tiles import ALIGNMENT, Box
from kgen.generator.sizes import Divisor, Long, ceil_div, even_size, round_up
from kgen.generator.strategy import CLOCKS_PER_US, Cost, Launch, Schedule, Space
from kgen.generator.targets import Target
from kgen.ops import Pool
from kgen.problems import Call, Problem, Shape

LEAST_CELL, MOST_CELL = 20, 36  # outputs. With fewer a plain gather is quicker, and with more the separable one.
STORE_RUN = 4  # elements
INSTRUCTION_CLOCKS = 4  # of a thread that copies or stores, with few other warps beside it
STEP_CLOCKS, ROW_CLOCKS = 50, 120  # that a thread waits for each output of its cell, and for each row besides


@dataclass(frozen=True)
class ScatterKnobs:
    threads: int
    cells_h: int  # the most in a tile, with a thread for each
    cells_w: int
    overlap: int


@dataclass(frozen=True)
class ScatterSizes(PlaneSizes):
    tiles_h: Divisor  # of one plane
    tiles_w: Divisor
    tile_rows: Divisor  # of dx
    tile_columns: Divisor
    cells_h: Divisor  # in one plane of a tile
    cells_w: Divisor
    rows_in_warp: int  # of cells
    whole: int  # how many of the innermost axes a tile covers from end to end
    tile_items: int  # more than 1 only if it covers both
    out_row_pitch: int  # in shared memory
    sums: int  # in a tile, rounded up to whole vectors
    dy_region: int  # bytes into shared memory
    offsets_region: int
    sums_region: int
    items: Long


def _cell(layer: Pool) -> Shape:
    """The outputs from one window to the next that does not overlap it, along each axis."""
    return tuple(map(ceil_div, layer.kernel_size, layer.stride))


class Scatter(GradientStrategy[ScatterKnobs]):
    name = "pool_grad_scatter"
    template = "pool/backward/scatter.cu.jinja"
    knobs_type = ScatterKnobs
    sizes_type = ScatterSizes

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_pool_gradient(problem) or problem.channels_last:
            return {}
        layer = pool_layer(problem)
        if not layer.is_max or layer.dilation != (1, 1):
            return {}
        if not LEAST_CELL <= math.prod(_cell(layer)) <= MOST_CELL:
            return {}
        return {
            "threads": (64, 128, 256, 512),
            "cells_h": (2, 3, 4, 6, 8, 12, 16),
            "cells_w": (2, 4, 8, 10, 16, 32),
            "overlap": overlap_space(target),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[ScatterKnobs]:
        for threads, h, w in itertools.product((128, 256), (2, 4, 8), (4, 8, 16)):
            yield ScatterKnobs(threads, h, w, overlap_space(target)[-1])

    @cached_property
    def cell(self) -> Shape:
        return _cell(self.layer)

    @cached_property
    def _most_outputs(self) -> Shape:
        return self.knobs.cells_h * self.cell[0], self.knobs.cells_w * self.cell[1]

    @cached_property
    def _most_inputs(self) -> Shape:
        """Of a tile that covers part of an axis."""
        return tuple(n * a.stride - a.kernel + 1 for n, a in zip(self._most_outputs, self.axes[1:], strict=True))

    @cached_property
    def _tile_bytes(self) -> int:
        """About enough for one plane's largest tile, which covers whole axes and is just short of another window."""
        rows, columns = self._most_outputs
        axes = zip(self._most_outputs, self.axes[1:], strict=True)
        sums = math.prod(axis.span(count + 1) - 2 * axis.padding for count, axis in axes)
        return (rows + 2) * (columns + 2 * ALIGNMENT) * self.read_bytes + 4 * sums

    @property
    def _warps(self) -> int:
        return self.knobs.threads // 32

    def legal(self) -> bool:
        k = self.knobs
        has_threads = k.cells_h <= self._warps * (32 // k.cells_w)
        return has_threads and self._most_inputs[1] >= STORE_RUN and self._tile_bytes <= self.target.shared_bytes // 2

    def _plan(self, shape: Shape) -> tuple[ScatterSizes, Launch, Box]:
        k, e, (most_rows, most_columns) = self.knobs, extents(self.problem, shape), self._most_inputs
        (height, width), planes = e.source[1:], e.result[1:]
        all_rows, all_columns = (size <= limit for size, limit in zip(planes, self._most_outputs, strict=True))
        rows = where(all_rows, height, even_size(height, most_rows))
        columns = where(
            all_columns, width, STORE_RUN * even_size(ceil_div(width, STORE_RUN), most_columns // STORE_RUN)
        )
        axes = zip((rows, columns), planes, self.axes[1:], strict=True)
        outputs = tuple(least((count + a.kernel - 2) // a.stride + 1, size) for count, size, a in axes)
        cells_h, cells_w = map(ceil_div, outputs, self.cell)
        whole, rows_in_warp = where(all_columns, where(all_rows, 2, 1), 0), 32 // cells_w

        plane_bytes = math.prod(planes) * self.read_bytes + 4 * height * width
        to_fill = ceil_div(e.items, 2 * self.target.sms)
        together = least(self._warps * rows_in_warp // cells_h, self._tile_bytes // plane_bytes, to_fill)
        items = where(whole == 2, most(together, 1), 1)
        dy = Box.of(e.result, (1, *outputs), items, whole)
        regions = [16]  # the barrier comes first
        for size in (self.problem.item_size, self.offset_size):
            regions.append(round_up(regions[-1] + dy.elements * size + 32, 16))  # in whole chunks
        tiles = (ceil_div(height, rows), ceil_div(width, columns))
        sums = round_up(items * rows * columns, STORE_RUN)
        tiling = (*tiles, rows, columns, cells_h, cells_w, rows_in_warp, whole, items, dy.row_pitch, sums)
        shared_bytes = regions[-1] + 4 * sums
        blocks = ceil_div(e.items, items) * math.prod(tiles)
        launch = self.launch(blocks, k.threads, shared_bytes)
        return ScatterSizes(*(*e.source, *e.result, *tiling, *regions, e.items)), launch, dy

    def schedule(self, call: Call) -> Schedule:
        sizes, launch, _ = self._plan(call.shape)
        return self.schedule_of(sizes, call.shape, launch)

    def cost(self, call: Call) -> Cost:
        threads, (n, launch, dy), steps = self.knobs.threads, self._plan(call.shape), math.prod(self.cell)
        warps, points = ceil_div(n.tile_items * n.cells_h, n.rows_in_warp), n.tile_items * n.tile_rows * n.tile_columns
        storing = points * (5 if n.width % STORE_RUN == 0 else 14) + self.fused_instructions(0, points)
        copying = 2 * 40 * 32 * dy.runs
        moved = dy.elements * self.read_bytes + points * self.result_bytes
        work = BlockWork(
            instructions=200 + (32 * warps * steps * 20 + storing + copying) / threads,
            accesses=warps * steps * 9 + points / 16 + moved / 128,
            cached_bytes=moved,
            in_flight=self.problem.nbytes(call.shape) / launch.blocks,
            trips=1,
            registers=32 + 2 * self.cell[1],
            scatter=self.traffic(call.shape),
        )
        cost = launch_cost(self.problem, self.target, call.shape, launch, work)
        resident = max(1, self.target.blocks_per_sm(threads, launch.shared_bytes, work.registers))
        waves = ceil_div(launch.blocks, resident * self.target.sms)
        chain_us = self.cell[0] * (self.cell[1] * STEP_CLOCKS + ROW_CLOCKS) / CLOCKS_PER_US
        chain_us += (copying + storing) / threads * INSTRUCTION_CLOCKS / CLOCKS_PER_US
        return Cost(cost.memory, cost.compute + (waves - 1) * chain_us, cost.latency + chain_us)
