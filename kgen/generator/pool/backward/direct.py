"""Each thread gathers a tile of dx straight from global memory. For channels-last input, and for aligned rows."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.generator.pool.backward.base import THREADS, OwnerSizes, is_pool_gradient
from kgen.generator.pool.backward.reach import TileKnobs, TileStrategy, tile_space
from kgen.generator.pool.base import overlap_space, vector_widths
from kgen.generator.pool.cost import BlockWork, launch_cost
from kgen.generator.pool.io import operand_words
from kgen.generator.strategy import Cost, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

MOST_HELD = 128  # registers for the sums and the epilogue's operands; half that in blocks of 512 threads


@dataclass(frozen=True)
class DirectKnobs(TileKnobs):
    vector: int  # channels of one thread
    overlap: int


class Direct(TileStrategy[DirectKnobs]):
    name = "pool_grad_direct"
    template = "pool/backward/direct.cu.jinja"
    knobs_type = DirectKnobs
    sizes_type = OwnerSizes

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_pool_gradient(problem):
            return {}
        widths = (1, 2, 4, 8, 16, 32) if problem.channels_last and problem.layer.rank == 1 else (1, 2, 4, 8)
        return {
            "threads": THREADS,
            **tile_space(problem, (1, 2, 4), (1, 2, 4, 8), widths),
            "vector": vector_widths(problem) if problem.channels_last else (1,),
            "overlap": overlap_space(target),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[DirectKnobs]:
        space = cls.space(problem, target) | {"threads": (128,), "overlap": overlap_space(target)[-1:]}
        return itertools.starmap(DirectKnobs, itertools.product(*space.values()))

    @property
    def row_vector(self) -> int:
        return 1 if self.problem.channels_last else math.gcd(self.tile[2], 16 // self.problem.item_size)

    @property
    def channels(self) -> int:
        return self.knobs.vector

    @property
    def _fused_registers(self) -> int:
        """For the epilogue's operands, which are loaded first."""
        runs, vector = math.prod(self.tile) // self.row_vector, self.knobs.vector
        return self.row_registers(vector) + runs * operand_words(self.io.epilogue, vector * self.row_vector)

    def legal(self) -> bool:
        held = math.prod(self.tile) * self.channels + self._fused_registers
        room = MOST_HELD // 2 if self.knobs.threads > 256 else MOST_HELD
        return super().legal() and (not self.problem.fusion or held <= room)

    def _sizes(self, shape: Shape) -> OwnerSizes:
        return self.owner_sizes(shape, self.tile, self.knobs.vector)

    def schedule(self, call: Call) -> Schedule:
        return self.owner_schedule(self._sizes(call.shape), call.shape, self.knobs.threads)

    def cost(self, call: Call) -> Cost:
        k, n, size = self.knobs, self._sizes(call.shape), self.problem.item_size
        channels, points = n.channels // n.groups, math.prod(self.tile)
        run = self.row_vector if n.width % self.row_vector == 0 else 1
        # Elements from one thread's access to its neighbour's.
        load_step, store_step = (channels, channels) if n.groups > 1 else (k.cells_w, self.tile[2])
        loads, stores = self.windows * self.tensors_read, points / run
        lines = (self.windows * load_step * self.read_bytes + stores * store_step * self.result_bytes) / 4 + 0.5 * (
            loads + stores
        )
        arithmetic = channels * (self.arithmetic + self.windows * (channels > 1 and self.layer.is_max))
        # Stores that leave gaps, or whose rows start inside a sector, write sectors in parts. Each row adds a stream.
        written, rows = stores * min(store_step * size, 32), self.tile[0] * self.tile[1]
        scatter = (1.02 + 0.005 * rows) * (written / (points * channels * size)) ** 0.5
        if n.width * n.channels * size % 32:
            scatter *= min(0.9 + 0.06 * rows, 1.5) if rows > 3 else 1.05
        fresh = self.cells * channels * self.read_bytes
        d, h, _ = self.reaches
        reread = d.windows() / d.cells * (1 + (h.windows() / h.cells - 1) * min(1, n.groups * n.places_w / k.threads))
        held = min(self.windows * (channels * size // 4 + self.tensors_read), 48)
        trips = max(1, loads / 48)
        fused = self.fused_instructions(0, points, channels)
        work = BlockWork(
            instructions=50 + 8 * self.rows + 3 * loads + 1.2 * arithmetic + 4 * stores + fused,
            accesses=lines * k.threads / 32,
            cached_bytes=(fresh * reread + written * self.result_bytes / size) * k.threads,
            in_flight=2 * (fresh + points * channels * self.result_bytes) * k.threads,
            trips=trips,
            registers=16 + held + points * channels + self._fused_registers,
            scatter=self.traffic(call.shape) * scatter,
        )
        return launch_cost(self.problem, self.target, call.shape, self.schedule(call).launches[0], work)
