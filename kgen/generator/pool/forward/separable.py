"""Rows are reduced into shared memory, and then columns from there: for large windows that overlap."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kgen.generator.formula import where
from kgen.generator.pool.base import overlap_space, vector_widths
from kgen.generator.pool.cost import BlockWork, launch_cost
from kgen.generator.pool.extents import axes, extents, pool_layer
from kgen.generator.pool.forward.base import TileSizes, is_pool_forward, patch_space
from kgen.generator.pool.forward.rows import RowKnobs, RowStrategy
from kgen.generator.pool.tiles import Tile, best_tile
from kgen.generator.pool.walks import Patch, make_patch
from kgen.generator.sizes import Divisor, ceil_div, even_size, round_up
from kgen.generator.strategy import Cost, Launch, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

LEAST_TAPS = 20
MOST_READS = 100  # of registers, in the compiled code of each step
MOST_RESULTS = 48  # registers
PADDING_WORDS = 4
LINE_BYTES = 128  # of neighbouring channels in a tile


@dataclass(frozen=True)
class SeparableKnobs(RowKnobs):
    rounds: int  # columns of patches for each thread
    overlap: int


@dataclass(frozen=True)
class SeparableSizes(TileSizes):
    channels: int
    groups: int
    in_vectors: int
    tiles_c: Divisor
    tile_groups: Divisor
    tile_slices: Divisor  # of the input
    tile_rows: Divisor
    tile_columns: Divisor
    row_pitch: int  # words of shared memory
    value_words: int


class Separable(RowStrategy[SeparableKnobs]):
    name = "pool_separable"
    template = "pool/forward/separable.cu.jinja"
    knobs_type = SeparableKnobs
    sizes_type = SeparableSizes

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_pool_forward(problem) or (layer := pool_layer(problem)).taps < LEAST_TAPS:
            return {}
        if layer.kernel_size[-1] < 3 or all(axis.kernel <= axis.stride for axis in axes(layer)[:2]):
            return {}
        patch = patch_space(problem, (1, 2, 4), (4, 7, 10, 16), (4, 5, 7, 8, 10, 16))
        return {
            "threads": (128, 256, 512),
            "vector": vector_widths(problem),
            **patch,
            "rounds": (1, 2, 4),
            "overlap": overlap_space(target),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[SeparableKnobs]:
        space = cls.space(problem, target) | {"threads": (256,), "rounds": (1, 2) if problem.layer.rank == 2 else (2,)}
        space["overlap"] = space["overlap"][-1:]
        return itertools.starmap(SeparableKnobs, itertools.product(*space.values()))

    @cached_property
    def _steps(self) -> tuple[Patch | None, Patch | None]:
        """The walks down a column and along a row."""
        most, shape = MOST_READS // self.words, self.patch_shape
        row = make_patch(self.axes[2:], shape[2:], self.most_reads(most, self.lanes))
        return make_patch(self.axes[:2], shape[:2], most), row

    @cached_property
    def patch(self) -> Patch:
        return Patch(tuple(walk for step in self._steps if step for walk in step.walks))

    def legal(self) -> bool:
        """The tile of a single patch must fit, whatever the input's size."""
        k = self.knobs
        if not all(self._steps) or self.words > 4:
            return False
        depth, height, width = self.patch.walks
        words = self.words * (1 + self.tracks_taps)
        groups = LINE_BYTES // (k.vector * self.problem.item_size) if self.problem.channels_last else 1
        kept = PADDING_WORDS + round_up(depth.span * height.span * k.patch_w * groups, 4)
        fits = 4 * words * kept <= self.target.shared_bytes
        results = max(k.patch_d * k.patch_h, k.patch_w) * words
        fits = fits and results <= MOST_RESULTS and self.fusion_fits(2 * results, k.patch_d * k.patch_h)
        return fits and self.can_load(width)

    def _groups(self, shape: Shape) -> tuple[int, int]:
        """The groups of channels in all, and in one tile."""
        if not self.problem.channels_last:
            return 1, 1
        vector = self.knobs.vector
        groups = where(self.in_vectors(shape), shape[1] // vector, shape[1])
        return groups, even_size(groups, LINE_BYTES // (vector * self.problem.item_size))

    def _turns(self, tile: Tile, groups: int) -> tuple[int, int]:
        """How many rows and columns of patches a tile has."""
        rows = tile.items * math.prod(tile.spans[:2]) * tile.patches[2] * groups
        return rows, tile.places * self.knobs.patch_w * groups

    def _value_words(self, tile: Tile, groups: int) -> int:
        return PADDING_WORDS + round_up(self._turns(tile, groups)[0] * self.knobs.patch_w, 4) * self.words

    def _shared_bytes(self, tile: Tile, groups: int) -> int:
        return 4 * self._value_words(tile, groups) * (1 + self.tracks_taps)

    def _tile(self, shape: Shape) -> Tile:
        k, (all_groups, groups) = self.knobs, self._groups(shape)
        depth, height, width = self.patch.walks

        def effort(tile: Tile) -> float:
            """Narrow tiles repeat fewer rows, but use less of each line of the cache."""
            rows, columns = (round_up(turns, k.threads) for turns in self._turns(tile, groups))
            run = tile.outputs[2] * groups * self.problem.item_size * where(all_groups > 1, k.vector, 1)
            return (rows * width.reads + columns * depth.reads * height.reads) * (1 + 32 / run * (tile.whole == 0))

        columns = k.patch_w * groups
        return best_tile(
            extents(self.problem, shape),
            self.patch,
            ceil_div(k.threads * k.rounds, columns),
            self.target,
            lambda tile: self._shared_bytes(tile, groups),
            effort,
            least_places=ceil_div(64, columns),
            least_blocks=ceil_div(self.target.sms * groups, all_groups),
        )

    def _launch(self, tile: Tile, shape: Shape) -> Launch:
        all_groups, groups = self._groups(shape)
        blocks = tile.blocks * ceil_div(all_groups, groups)
        return self.launch(blocks, self.knobs.threads, self._shared_bytes(tile, groups))

    def schedule(self, call: Call) -> Schedule:
        tile, (all_groups, groups) = self._tile(call.shape), self._groups(call.shape)
        in_vectors = where(self.in_vectors(call.shape), 1, 0)
        channels = (tile.extents.channels, all_groups, in_vectors, ceil_div(all_groups, groups))
        kept = (tile.outputs[2] * groups * self.words, self._value_words(tile, groups))
        sizes = (*tile.sizes, *channels, groups, *tile.spans[:2], tile.outputs[2], *kept)
        return self.schedule_of(SeparableSizes(*sizes), call.shape, self._launch(tile, call.shape))

    def cost(self, call: Call) -> Cost:
        k, tile, size = self.knobs, self._tile(call.shape), self.problem.item_size
        launch, (depth, height, width) = self._launch(tile, call.shape), self.patch.walks
        rows, columns = self._turns(tile, self._groups(call.shape)[1])
        row, results = self.row_work(width, call.shape), sum(map(bool, self.result_sizes))
        arrays, outputs, reads = 1 + self.tracks_taps, k.patch_d * k.patch_h, depth.reads * height.reads
        merge = row.words * self.merge_instructions * (1.3 if self.packed else 1)
        along = 60 + row.instructions + width.merges * merge + k.patch_w * arrays
        along += self.fused_instructions(width.reads, 0, row.lanes)
        finish = outputs * (row.lanes * self.finish_instructions + 4 * results)
        merges = depth.reads * height.merges + depth.merges * height.outputs
        down = 60 + reads * (2 + (1 + row.words) * arrays) + merges * merge + finish
        down += self.fused_instructions(0, outputs, row.lanes)
        words = (rows * k.patch_w + columns * reads) * row.words * arrays
        written = columns * outputs * row.lanes * (sum(self.result_sizes) + self.epilogue_size)
        trips = ceil_div(rows, k.threads)
        work = BlockWork(
            instructions=60 + (rows * along + columns * down) / k.threads,
            accesses=(rows * row.accesses + words) / 32 + written / 64,
            cached_bytes=rows * row.lanes * size * width.axis.span(tile.outputs[2]) / tile.patches[2] + 1.2 * written,
            in_flight=math.prod(call.shape) * size / launch.blocks / trips,
            trips=trips,
            registers=32 + max(outputs, k.patch_w) * row.words * 2 * arrays + self.row_registers(row.lanes),
        )
        return launch_cost(self.problem, self.target, call.shape, launch, work)
