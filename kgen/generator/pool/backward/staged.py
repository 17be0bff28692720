"""Each block makes a box of dx in shared memory, from a box of dy there. For contiguous input at any alignment."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.generator.formula import most
from kgen.generator.pool.backward.base import THREADS, is_pool_gradient
from kgen.generator.pool.backward.reach import TileKnobs, TileStrategy, tile_space
from kgen.generator.pool.base import PlaneSizes, overlap_space
from kgen.generator.pool.cost import BlockWork, launch_cost
from kgen.generator.pool.extents import Extents, extents
from kgen.generator.pool.tiles import ALIGNMENT, BLOCK_BYTES, RUN_BYTES, Box, Tile, best_tile
from kgen.generator.pool.walks import Patch, Walk
from kgen.generator.sizes import Divisor, Long, ceil_div, round_up
from kgen.generator.strategy import Cost, Launch, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

ONE_TILE_BYTES = 32 * 1024  # more than any one tile of a float32 dx takes, with its rows and slices padded


@dataclass(frozen=True)
class StagedKnobs(TileKnobs):
    rounds: int  # tiles for each thread
    bulk: int
    overlap: int


@dataclass(frozen=True)
class StagedSizes(PlaneSizes):
    tiles_d: Divisor  # of one box
    tiles_h: Divisor
    tiles_w: Divisor
    boxes_d: Divisor  # of one item
    boxes_h: Divisor
    boxes_w: Divisor
    slice_pitch: int  # in shared memory
    row_pitch: int
    out_slice_pitch: int
    out_row_pitch: int
    dy_region: int  # bytes into shared memory
    offsets_region: int
    dx_region: int
    whole: int  # how many of the innermost axes a box covers from end to end
    box_items: int
    items: Long


@dataclass(frozen=True)
class Staging:
    """One block's part of a call. The tiling is the forward pass's, over dx."""

    dx: Tile
    dy: Box
    regions: Shape  # where dy, the offsets, dx and the epilogue's tensors start in shared memory
    shared_bytes: int


class Staged(TileStrategy[StagedKnobs]):
    name = "pool_grad_staged"
    template = "pool/backward/staged.cu.jinja"
    knobs_type = StagedKnobs
    sizes_type = StagedSizes
    stages = True

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_pool_gradient(problem) or problem.channels_last:
            return {}
        # Odd widths spread a warp's accesses over the banks.
        widths = (1, 3, 5, 7, 9, 13, 17) if problem.layer.rank == 1 else (1, 2, 3, 5, 7)
        return {
            "threads": THREADS,
            **tile_space(problem, (1, 2, 3, 4), (1, 2, 3, 4, 6, 8), widths),
            "rounds": (1, 2, 4),
            "bulk": (0, 1) if target.capability >= 90 else (0,),
            "overlap": overlap_space(target),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[StagedKnobs]:
        space = cls.space(problem, target)
        one_hot, bulk, overlap = (space[name][-1] for name in ("one_hot", "bulk", "overlap"))
        for d, h, w in itertools.product(space["cells_d"], space["cells_h"], space["cells_w"]):
            if h != 6 and w != 2 and d * h * w <= 40 and d <= max(2, h):
                for threads, rounds in ((128, 1), (256, 1), (256, 2)):
                    yield StagedKnobs(threads, d, h, w, one_hot, rounds, bulk, overlap)

    def legal(self) -> bool:
        """The box of a single tile must fit, whatever the input's size."""
        slices, rows, columns = (reach.windows() for reach in self.reaches)
        padded = (slices * (rows + 1) + 3) * (columns + 3 * ALIGNMENT) * self.read_bytes
        d, h, w = self.tile
        fused = self.io.staged_size * self.io.staged_elements(d * (h * (w + 2 * ALIGNMENT) + 2 * ALIGNMENT))
        return super().legal() and padded + ONE_TILE_BYTES + fused <= self.target.shared_bytes // 2

    def _staging(self, tile: Tile) -> Staging:
        windows = tuple(reach.windows(count) for reach, count in zip(self.reaches, tile.patches, strict=True))
        dy = Box.of(tile.extents.source, windows, tile.items, tile.whole)
        # A row of zeros comes before the box. Threads read past both ends of a row, where their windows do not exist.
        before = self.reaches[2].windows() + ALIGNMENT
        after = most(0, windows[2] - tile.extents.source[2]) + before + ALIGNMENT
        regions, end = [], 16  # the barrier comes first
        for size in (self.problem.item_size, self.offset_size):
            regions.append(round_up(end + before * size, 16))
            end = regions[-1] + (dy.elements + after) * size
        regions.append(round_up(end, 128))
        io, end = self.io, regions[-1] + tile.result.elements * self.io.result_sizes[0] + 16
        regions.append(round_up(end, 16) if io.staged else end)
        return Staging(
            tile, dy, tuple(regions), regions[-1] + io.staged_size * io.staged_elements(tile.result.elements)
        )

    def _effort(self, tile: Tile) -> int:
        """The bytes that a block reads, with what it costs to start the block and its copies."""
        dy = self._staging(tile).dy
        runs = dy.runs * self.tensors_read + tile.result.runs
        return dy.elements * self.read_bytes + runs * RUN_BYTES + BLOCK_BYTES

    def _shared_bytes(self, tile: Tile) -> int:
        return self._staging(tile).shared_bytes

    def _choose(self, shape: Shape) -> Staging:
        e, places = extents(self.problem, shape), self.knobs.threads * self.knobs.rounds
        backwards, patch = Extents(e.items, 1, e.result, e.source), Patch(tuple(map(Walk, self.axes, self.tile)))
        return self._staging(best_tile(backwards, patch, places, self.target, self._shared_bytes, self._effort))

    def _launch(self, staging: Staging) -> Launch:
        return self.launch(staging.dx.blocks, staging.dx.threads(self.knobs.threads), staging.shared_bytes)

    def schedule(self, call: Call) -> Schedule:
        e, staging = extents(self.problem, call.shape), self._choose(call.shape)
        tile, dy = staging.dx, staging.dy
        pitches = (tile.result.slice_pitch, tile.result.row_pitch, dy.slice_pitch, dy.row_pitch)
        sizes = (*e.source, *e.result, *tile.patches, *tile.counts, *pitches, *staging.regions[:3])
        fused = (staging.regions[3], self.io.staged_elements(tile.result.elements))
        own = StagedSizes(*(*sizes, tile.whole, tile.items, e.items))
        return self.schedule_of(own, call.shape, self._launch(staging), fused)

    def cost(self, call: Call) -> Cost:
        k, size, staging = self.knobs, self.problem.item_size, self._choose(call.shape)
        tile, launch, points = staging.dx, self._launch(staging), math.prod(self.tile)
        written = tile.result.elements * self.result_bytes
        moved = staging.dy.elements * self.read_bytes + written
        loads = self.windows * self.tensors_read
        per_tile = 40 + 5 * self.rows + self.windows + loads + self.arithmetic + 2 * points
        per_tile += self.fused_instructions(0, points)
        boxes = 1 + len(self.io.staged)
        runs = (staging.dy.runs * self.tensors_read + tile.result.runs * boxes) * 32 / launch.threads
        copies = 40 * runs + (0 if k.bulk else moved * 0.4 / launch.threads)
        conflicts = 1 if tile.patches[2] >= 32 else 2  # a warp that spans rows hits some banks twice
        turns = loads + boxes * points * math.gcd(max(1, self.tile[2] * size // 4), 32)
        registers = 32 + points + min(self.windows, 256) // 8
        least = self.problem.nbytes(call.shape) / tile.blocks
        work = BlockWork(
            instructions=130 + copies + ceil_div(tile.places, launch.threads) * per_tile,
            accesses=turns * conflicts * tile.places / 32 + moved / 128,
            cached_bytes=moved,
            in_flight=least,
            trips=1,
            registers=registers,
            scatter=self.traffic(call.shape) * (0.85 + 0.15 * (self._effort(tile) + written) / least),
        )
        cost = launch_cost(self.problem, self.target, call.shape, launch, work)
        # A block does not compute while it waits for its copies, so few resident blocks leave gaps.
        resident = max(1, self.target.blocks_per_sm(launch.threads, launch.shared_bytes, registers))
        return Cost(cost.memory, cost.compute * (1 + 0.5 / resident), cost.latency)
