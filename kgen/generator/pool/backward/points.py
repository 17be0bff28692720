"""Each thread loops over the windows that hold one point of dx. It serves every channels-last pool."""

from collections.abc import Iterator
from dataclasses import dataclass

from kgen.generator.pool.backward.base import THREADS, GradientStrategy, OwnerSizes, is_pool_gradient
from kgen.generator.pool.base import overlap_space, vector_widths
from kgen.generator.pool.cost import BlockWork, launch_cost
from kgen.generator.pool.io import operand_words
from kgen.generator.strategy import Cost, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

MOST_FUSED_REGISTERS = 48  # for the epilogue's operands


@dataclass(frozen=True)
class PointsKnobs:
    threads: int
    vector: int  # channels of one thread
    overlap: int


class Points(GradientStrategy[PointsKnobs]):
    name = "pool_grad_points"
    template = "pool/backward/points.cu.jinja"
    knobs_type = PointsKnobs
    sizes_type = OwnerSizes

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_pool_gradient(problem) or not problem.channels_last:
            return {}
        return {"threads": THREADS, "vector": vector_widths(problem), "overlap": overlap_space(target)}

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[PointsKnobs]:
        return (PointsKnobs(256, vector, overlap_space(target)[-1]) for vector in vector_widths(problem))

    def legal(self) -> bool:
        vector = self.knobs.vector
        registers = self.row_registers(vector) + operand_words(self.io.epilogue, vector)
        return vector * self.offset_size <= 16 and (vector == 1 or registers <= MOST_FUSED_REGISTERS)

    def _sizes(self, shape: Shape) -> OwnerSizes:
        return self.owner_sizes(shape, (1, 1, 1), self.knobs.vector)

    def schedule(self, call: Call) -> Schedule:
        return self.owner_schedule(self._sizes(call.shape), call.shape, self.knobs.threads)

    def cost(self, call: Call) -> Cost:
        threads, n = self.knobs.threads, self._sizes(call.shape)
        channels, visits = n.channels // n.groups, self.visits((n.out_depth, n.out_height, n.out_width))
        moved = (visits * self.read_bytes + self.result_bytes) * channels * threads
        work = BlockWork(
            instructions=100
            + visits * (30 + 3 * channels * self.tensors_read)
            + self.fused_instructions(0, 1, channels),
            accesses=moved / 64,
            cached_bytes=moved / 2,
            in_flight=self.problem.nbytes(call.shape) / n.owners * threads,
            trips=1 + visits / 4,
            registers=40,
            scatter=self.traffic(call.shape) * 1.05,
        )
        return launch_cost(self.problem, self.target, call.shape, self.schedule(call).launches[0], work)
