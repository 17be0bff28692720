"""Each thread makes a patch of outputs straight from global memory. It serves every pool, in both layouts."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kgen.generator.pool.base import overlap_space, vector_widths
from kgen.generator.pool.cost import RATES, BlockWork, launch_cost
from kgen.generator.pool.extents import extents
from kgen.generator.pool.forward.base import PlaceSizes, is_pool_forward, patch_space, place_sizes
from kgen.generator.pool.forward.rows import RowKnobs, RowStrategy
from kgen.generator.pool.io import operand_words
from kgen.generator.pool.walks import Patch, make_patch
from kgen.generator.sizes import ceil_div
from kgen.generator.strategy import Cost, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

MOST_READS = 160  # of registers, in the compiled code
MOST_RESULTS = 64  # registers


@dataclass(frozen=True)
class DirectKnobs(RowKnobs):
    hoist: int  # whether loads are issued early, at the price of registers
    overlap: int


class Direct(RowStrategy[DirectKnobs]):
    name = "pool_direct"
    template = "pool/forward/direct.cu.jinja"
    knobs_type = DirectKnobs
    sizes_type = PlaceSizes

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_pool_forward(problem):
            return {}
        widths = (1, 2, 4, 8, 16) if problem.layer.rank == 1 else (1, 2, 4, 8)
        patch = patch_space(problem, (1, 2, 4, 8), (1, 2, 4, 8), widths)
        return {
            "threads": (64, 128, 256, 512),
            "vector": vector_widths(problem),
            **patch,
            "hoist": (0, 1),
            "overlap": overlap_space(target),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[DirectKnobs]:
        space = cls.space(problem, target)
        for vector, *patch in itertools.product(*(space[name] for name in ("vector", "patch_d", "patch_h", "patch_w"))):
            yield DirectKnobs(256 if math.prod(patch) <= 2 else 128, vector, *(*patch, 1, space["overlap"][-1]))

    @cached_property
    def patch(self) -> Patch | None:
        return make_patch(self.axes, self.patch_shape, self.most_reads(MOST_READS // min(self.words, 4), self.lanes))

    def legal(self) -> bool:
        patch = self.patch
        if patch is None or (results := patch.outputs * self.words * (1 + self.tracks_taps)) > MOST_RESULTS:
            return False
        is_least = patch.outputs * self.knobs.vector == 1  # so that every fusion has a kernel
        return is_least or (
            self.can_load(patch.walks[2]) and self.fusion_fits(results + self._operand_words, patch.outputs)
        )

    @property
    def _operand_words(self) -> int:
        """The registers that hold the epilogue's operands, which are loaded first."""
        run = self.lanes if self.problem.channels_last else self.knobs.patch_w
        return math.prod(self.patch_shape) * self.lanes // run * operand_words(self.io.epilogue, run)

    @cached_property
    def early_loads(self) -> int:
        """All of a patch's loads if they are hoisted above a prologue, which needs registers for them. Otherwise 0."""
        k, patch = self.knobs, self.patch
        assert patch
        if not (k.hoist and self.io.has_prologue) or any(walk.unroll for walk in patch.walks):
            return 0
        loads = patch.rows * self.row_loads(patch.walks[2], k.vector)
        words = ceil_div(k.vector * self.io.x_size, 4) + operand_words(self.io.prologue, k.vector)
        return loads if self.fusion_fits(loads * words + self._operand_words, patch.outputs) else 0

    def _sizes(self, shape: Shape) -> PlaceSizes:
        return place_sizes(self.problem, shape, self.patch_shape, self.knobs.vector, self.in_vectors(shape))

    def schedule(self, call: Call) -> Schedule:
        sizes, threads = self._sizes(call.shape), self.knobs.threads
        return self.schedule_of(sizes, call.shape, self.launch(ceil_div(sizes.places, threads), threads))

    def cost(self, call: Call) -> Cost:
        k, patch, size, n = self.knobs, self.patch, self.problem.item_size, self._sizes(call.shape)
        assert patch
        depth, height, width = patch.walks
        row = self.row_work(width, call.shape)
        if self.channels_apart:
            stores, store_pitch = patch.outputs * row.lanes, 32
        elif self.problem.channels_last:
            stores, store_pitch = patch.outputs, row.lanes * size
        else:
            stores, store_pitch = patch.outputs // (1 if n.out_width % k.patch_w else k.patch_w), k.patch_w * size
        results = [result for result in (*self.result_sizes, self.epilogue_size) if result]
        merge = patch.merges * row.words * self.merge_instructions * (1.3 if self.packed else 1)
        finish = patch.outputs * row.lanes * self.finish_instructions + 3 * stores * len(results)
        sectors = stores * sum(min(32, store_pitch * result / size + 0.5) for result in results)  # of a whole warp
        # Neighbours share their input through L1 only along the axes that a block spans.
        e = extents(self.problem, call.shape)
        fresh = math.prod(call.shape) * self.read_size / n.places
        rows_in_block = max(1, k.threads / (n.groups * n.patches_w))
        shared_h = 1 + max(0, height.reads * n.patches_h / e.source[1] - 1) / rows_in_block
        shared_w = 1 + max(0, width.reads * n.patches_w / e.source[2] - 1) * min(1, n.groups / k.threads)
        reread = depth.reads * n.patches_d / e.source[0] * shared_h * shared_w
        hoists = self.early_loads if self.io.has_prologue else k.hoist
        held = min(patch.written_reads * row.words, 100 if hoists else 12 * row.words)
        trips = max(1, patch.reads * row.words / held / 2)
        fused = self.fused_instructions(patch.reads, patch.outputs, row.lanes)
        fused_registers = self.row_registers(row.lanes) + self._operand_words
        work = BlockWork(
            instructions=45 + patch.rows * row.instructions + merge + finish + fused,
            accesses=(patch.rows * row.accesses + sectors * RATES.sector_accesses) * k.threads / 32,
            cached_bytes=(fresh * reread + sectors) * k.threads,
            in_flight=fresh * k.threads / trips,
            trips=trips,
            registers=20 + held + patch.outputs * row.words * self.tracks_taps // 2 + fused_registers,
            scatter=1 + min(0.002 * patch.rows, 0.15) + 0.05 * (not hoists),
        )
        return launch_cost(self.problem, self.target, call.shape, self.schedule(call).launches[0], work)
