"""Gradients are summed down the columns, and then gathered along the rows. For 2D max pools that overlap a lot."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kgen.generator.formula import least, most, where
from kgen.generator.pool.backward.base import GradientStrategy, is_pool_gradient
from kgen.generator.pool.base import MOST_FUSED_INSTRUCTIONS, PlaneSizes, overlap_space
from kgen.generator.pool.cost import BlockWork, launch_cost
from kgen.generator.pool.extents import extents, pool_layer
from kgen.generator.sizes import Divisor, Long, ceil_div, even_size, round_up
from kgen.generator.strategy import Cost, Launch, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

LEAST_OVERLAP = 16  # windows that hold one element. With fewer, a plain gather is quicker.
MOST_KERNEL, MOST_RUN = 128, 32  # a tap must fit in a byte, and a run in registers
ENTRY_BYTES = 5  # a sum and a tap


@dataclass(frozen=True)
class SeparableKnobs:
    threads: int  # the most. Each walks one column of outputs.
    rows: int  # the most in a tile of dx
    loads: int  # outputs of its column that a thread loads at once
    cells: int  # strides in a thread's run of dx
    channels: int  # of a tile
    overlap: int


@dataclass(frozen=True)
class SeparableSizes(PlaneSizes):
    channels: int
    tiles_h: Divisor
    tiles_w: Divisor
    tiles_c: Divisor
    tile_rows: Divisor  # of dx
    tile_runs: Divisor  # in one row
    tile_columns: Divisor
    out_columns: Divisor  # that reach a tile
    rows_at_once: Divisor  # that the block's threads gather
    tile_items: int  # more than 1 only if a tile has whole rows
    row_entries: int
    sums_region: int  # bytes into shared memory, where the taps come first
    runs_region: int
    items: Long


class Separable(GradientStrategy[SeparableKnobs]):
    name = "pool_grad_separable"
    template = "pool/backward/separable.cu.jinja"
    knobs_type = SeparableKnobs
    sizes_type = SeparableSizes

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_pool_gradient(problem):
            return {}
        layer = pool_layer(problem)
        if not layer.is_max or layer.dilation != (1, 1) or max(*layer.kernel_size, *layer.stride) > MOST_KERNEL:
            return {}
        if math.prod(map(ceil_div, layer.kernel_size, layer.stride)) < LEAST_OVERLAP or layer.kernel_size[1] < 3:
            return {}
        return {
            "threads": (256, 512, 1024) if problem.channels_last else (64, 128, 256, 512),
            "rows": (7, 10, 12, 16, 20, 24, 32),
            "loads": (6, 8, 10, 12, 16, 20, 24),
            "cells": (4, 8, 12),
            "channels": (4, 8, 16, 32) if problem.channels_last else (1,),
            "overlap": overlap_space(target),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[SeparableKnobs]:
        space = cls.space(problem, target)
        walks = (10, 12), (16, 12), (20, 10), (32, 20)
        runs = [cells for cells in space["cells"] if cells <= max(pool_layer(problem).kernel_size[1], 8)]
        for threads, (rows, loads), cells, channels in itertools.product(
            space["threads"][:3], walks, runs, space["channels"][-3:]
        ):
            yield SeparableKnobs(threads, rows, loads, cells, channels, space["overlap"][-1])

    @cached_property
    def first_window(self) -> int:
        """The first column of outputs that would reach a row's first element, if columns went on to the left."""
        axis = self.axes[2]
        return ceil_div(axis.padding - axis.kernel + 1, axis.stride)

    @cached_property
    def windows(self) -> int:
        """The columns of outputs that reach one run."""
        axis = self.axes[2]
        return (self._run - 1 + axis.padding) // axis.stride + 1 - self.first_window

    @property
    def _run(self) -> int:
        return self.knobs.cells * self.axes[2].stride

    @property
    def _most_columns(self) -> int:
        return self.knobs.threads // self.knobs.channels

    def _row_entries(self, runs: int) -> int:
        return (runs - 1) * self.knobs.cells + round_up(self.windows, 4)

    def _row_bytes(self, runs: int) -> int:
        """Of shared memory. Contiguous rows that are not whole vectors pass through it on their way out."""
        staged = 0 if self.problem.channels_last else 4 * runs * self._run
        return ENTRY_BYTES * self._row_entries(runs) * self.knobs.channels + staged

    @cached_property
    def _most_bytes(self) -> int:
        """Of a tile with whole rows, which are just short of another window."""
        width = self.axes[2].span(self._most_columns + 1)
        return self.knobs.rows * self._row_bytes(ceil_div(width, self._run))

    def legal(self) -> bool:
        unrolled = self._run <= MOST_RUN and self.fused_instructions(0, self._run) <= MOST_FUSED_INSTRUCTIONS
        return unrolled and self.windows <= self._most_columns and self._most_bytes + 32 <= self.target.shared_bytes

    def _plan(self, shape: Shape) -> tuple[SeparableSizes, Launch]:
        k, e = self.knobs, extents(self.problem, shape)
        (height, width), out_width = e.source[1:], e.result[2]
        whole_rows, all_runs = out_width <= self._most_columns, ceil_div(width, self._run)
        runs = where(whole_rows, all_runs, even_size(all_runs, (self._most_columns - self.windows) // k.cells + 1))
        out_columns = where(whole_rows, out_width, (runs - 1) * k.cells + self.windows)
        rows = even_size(height, k.rows)
        tiles = ceil_div(height, rows), ceil_div(all_runs, runs), ceil_div(e.channels, k.channels)

        to_fill = ceil_div(e.items * math.prod(tiles), 2 * self.target.sms)
        that_fit = least(self._most_columns // out_columns, self._most_bytes // (rows * self._row_bytes(runs)))
        items = where(whole_rows, most(least(that_fit, to_fill, e.items), 1), 1)
        entries = round_up(items * rows * self._row_entries(runs) * k.channels, 16)
        threads = round_up(items * out_columns * k.channels, 32)
        rows_at_once = most(threads // (items * runs * k.channels), 1)
        tiling = (*tiles, rows, runs, least(runs * self._run, width), out_columns, rows_at_once, items)
        memory = (self._row_entries(runs), entries, ENTRY_BYTES * entries)
        sizes = SeparableSizes(*(*e.source, *e.result, e.channels, *tiling, *memory, e.items))
        staged_bytes = 0 if self.problem.channels_last else 4 * items * rows * runs * self._run
        blocks = ceil_div(e.items, items) * math.prod(tiles)
        return sizes, self.launch(blocks, threads, sizes.runs_region + staged_bytes)

    def schedule(self, call: Call) -> Schedule:
        sizes, launch = self._plan(call.shape)
        return self.schedule_of(sizes, call.shape, launch)

    def cost(self, call: Call) -> Cost:
        k, (n, launch), (_, down, across) = self.knobs, self._plan(call.shape), self.axes
        outputs = min(n.out_height, (n.tile_rows + down.kernel - 2) // down.stride + 1)  # of one column
        trips = ceil_div(outputs, k.loads)
        runs = ceil_div(n.tile_rows, n.rows_at_once)  # of one thread
        points = runs * self._run
        if self.problem.channels_last:
            reads, stores = 2.0 * self.windows, float(self._run)
        else:
            reads, stores = self.windows / 2, self._run / 4 if n.width % 4 == 0 else 2 * self._run
        gathering = 15 + reads + 3 * self.windows + k.cells * across.kernel + 5 * stores
        sector_use = min(k.channels * self.problem.item_size / 32, 1) if self.problem.channels_last else 1
        work = BlockWork(
            instructions=180 + 22 * trips * k.loads + runs * gathering + self.fused_instructions(0, points),
            accesses=(7 * outputs + runs * (1.5 * self.windows + 2 * stores)) * launch.threads / 32,
            cached_bytes=(outputs * self.read_bytes + points * self.result_bytes) * launch.threads / sector_use,
            in_flight=self.problem.nbytes(call.shape) / launch.blocks / trips,
            trips=trips,
            registers=24 + 2 * k.loads,
            scatter=self.traffic(call.shape) / sector_use**0.25,
        )
        return launch_cost(self.problem, self.target, call.shape, launch, work)
