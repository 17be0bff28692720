"""Each block copies a tile of contiguous input to shared memory, and its threads make patches of outputs from there."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kgen.generator.pool.base import MOST_FUSED_INSTRUCTIONS, overlap_space
from kgen.generator.pool.cost import BlockWork, launch_cost
from kgen.generator.pool.extents import extents
from kgen.generator.pool.forward.base import ForwardStrategy, TileSizes, is_pool_forward, patch_space
from kgen.generator.pool.io import pool_io
from kgen.generator.pool.tiles import ALIGNMENT, BLOCK_BYTES, RUN_BYTES, Tile, best_tile
from kgen.generator.pool.walks import Patch, make_patch
from kgen.generator.sizes import ceil_div, round_up
from kgen.generator.strategy import Cost, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

MOST_READS = 200  # in the compiled code
MOST_RESULTS = 48  # registers


@dataclass(frozen=True)
class StagedKnobs:
    threads: int  # the most: a tile with fewer patches gets fewer
    rounds: int  # patches for each thread
    patch_d: int
    patch_h: int
    patch_w: int  # odd widths spread a warp's reads over the banks
    bulk: int
    overlap: int


@dataclass(frozen=True)
class StagedSizes(TileSizes):
    slice_pitch: int
    row_pitch: int
    out_slice_pitch: int
    out_row_pitch: int
    y_region: int  # bytes into shared memory
    indices_region: int
    offsets_region: int
    whole: int


class Staged(ForwardStrategy[StagedKnobs]):
    name = "pool_staged"
    template = "pool/forward/staged.cu.jinja"
    knobs_type = StagedKnobs
    sizes_type = StagedSizes
    stages = True

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_pool_forward(problem) or problem.channels_last or not pool_io(problem).reads_only_x:
            return {}
        widths = (1, 2, 3, 5, 7, 9, 13, 17) if problem.layer.rank == 1 else (1, 2, 3, 5, 7)
        return {
            "threads": (64, 128, 256, 512),
            "rounds": (1, 2, 4),
            **patch_space(problem, (1, 2, 4, 8), (1, 2, 4, 7, 8, 16), widths),
            "bulk": (0, 1) if target.capability >= 90 else (0,),
            "overlap": overlap_space(target),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[StagedKnobs]:
        space = cls.space(problem, target)
        blocks = ((64, 1), (128, 1), (256, 1), (256, 2)) if problem.layer.rank < 3 else ((128, 1), (256, 1))
        for d, h, w in itertools.product(space["patch_d"], space["patch_h"], space["patch_w"]):
            for threads, rounds in blocks if d * h * w <= 28 else ():
                yield StagedKnobs(threads, rounds, d, h, w, space["bulk"][-1], space["overlap"][-1])

    @cached_property
    def patch(self) -> Patch | None:
        k = self.knobs
        return make_patch(self.axes, (k.patch_d, k.patch_h, k.patch_w), self.most_reads(MOST_READS))

    @property
    def input_region(self) -> int:
        return round_up(16 + self.axes[2].padding * self.problem.item_size, 128)

    def legal(self) -> bool:
        """The tile of a single patch must fit, whatever the input's size."""
        patch = self.patch
        if patch is None or patch.outputs * (1 + self.tracks_taps) > MOST_RESULTS:
            return False
        if patch.outputs * self.io.output_instructions > MOST_FUSED_INSTRUCTIONS:
            return False
        padded = [
            d * (h * (w + 2 * ALIGNMENT) + 2 * ALIGNMENT) for d, h, w in ([w.span for w in patch.walks], patch.shape)
        ]
        return self._regions(*padded)[-1] <= self.target.shared_bytes

    def _regions(self, source: int, result: int) -> list[int]:
        """Where y, the indices, the offsets and the epilogue's tensors start in shared memory, and where they end."""
        past_the_row = self.axes[2].span(self.knobs.patch_w)
        regions = [(source + past_the_row, self.problem.item_size), *((result, size) for size in self.result_sizes)]
        rounded = (round_up(elements * size + 32, 128) if size else 0 for elements, size in regions)
        fused = self.io.staged_size * self.io.staged_elements(result)
        return list(itertools.accumulate((*rounded, fused), initial=self.input_region))[1:]

    def _tile(self, shape: Shape) -> Tile:
        assert self.patch
        e, places = extents(self.problem, shape), self.knobs.threads * self.knobs.rounds
        return best_tile(e, self.patch, places, self.target, self._shared_bytes, self._moved_bytes)

    def _shared_bytes(self, tile: Tile) -> int:
        return self._regions(tile.source.elements, tile.result.elements)[-1]

    def _moved_bytes(self, tile: Tile) -> int:
        runs = tile.source.runs + tile.result.runs
        return tile.source.elements * self.problem.item_size + runs * RUN_BYTES + BLOCK_BYTES

    def _schedule(self, tile: Tile, shape: Shape) -> Schedule:
        source, result = tile.source, tile.result
        *regions, fused_region, shared_bytes = self._regions(source.elements, result.elements)
        pitches = (source.slice_pitch, source.row_pitch, result.slice_pitch, result.row_pitch)
        fused = (fused_region, self.io.staged_elements(result.elements))
        sizes = (*tile.sizes, *pitches, *regions, tile.whole)
        launch = self.launch(tile.blocks, tile.threads(self.knobs.threads), shared_bytes)
        return self.schedule_of(StagedSizes(*sizes), shape, launch, fused)

    def schedule(self, call: Call) -> Schedule:
        return self._schedule(self._tile(call.shape), call.shape)

    def _conflicts(self, tile: Tile, steps: Shape, pitches: Shape) -> int:
        """How many turns a warp's access takes, if its patches are `steps` apart in a box with these pitches."""
        words = set()
        for lane in range(min(32, tile.places)):
            rest, w = divmod(lane, tile.patches[2])
            d, h = divmod(rest, tile.patches[1])
            element = sum(i * step * pitch for i, step, pitch in zip((d, h, w), steps, pitches, strict=True))
            words.add(element * self.problem.item_size // 4)
        return max(Counter(word % 32 for word in words).values())

    def cost(self, call: Call) -> Cost:
        k, size, tile = self.knobs, self.problem.item_size, self._tile(call.shape)
        patch, source, result = tile.patch, tile.source, tile.result
        launch = self._schedule(tile, call.shape).launches[0]
        rounds, results = ceil_div(tile.places, launch.threads), sum(map(bool, self.result_sizes)) + len(self.io.staged)
        written = result.elements * (sum(self.result_sizes) + self.epilogue_size)
        moved = source.elements * size + written
        steps = [walk.outputs * walk.axis.stride for walk in patch.walks]
        if tile.patches[0] == 1:
            steps[0] = tile.extents.source[0]  # the next patch is in the next item
        reads = patch.reads * self._conflicts(tile, tuple(steps), (source.slice_pitch, source.row_pitch, 1))
        writes = patch.outputs * results * self._conflicts(tile, patch.shape, (result.slice_pitch, result.row_pitch, 1))
        per_read = 1 + (size == 2) + (self.axes[2].padding > 0)
        finish = patch.outputs * (self.finish_instructions + 1.5 * results)
        per_patch = 40 + 5 * patch.rows + per_read * patch.reads + self.merge_instructions * patch.merges + finish
        per_patch += self.fused_instructions(patch.reads, patch.outputs)
        runs = (source.runs + result.runs * results) * 32 / launch.threads
        copies = 40 * runs + (0 if k.bulk else moved * 0.4 / launch.threads)
        work = BlockWork(
            instructions=130 + copies + rounds * per_patch,
            accesses=(reads + writes) * tile.places / 32 + moved / 128,
            cached_bytes=self._moved_bytes(tile) + written,
            in_flight=0.7 * math.prod(call.shape) * size / tile.blocks,
            trips=1,
            registers=26 + int(patch.outputs * (3 if self.tracks_taps else 1.4)) + self.row_registers(),
        )
        return launch_cost(self.problem, self.target, call.shape, launch, work)
