"""What the strategies for a pool's input gradient share."""

import math
from dataclasses import dataclass
from functools import cached_property

from kgen.generator.formula import where
from kgen.generator.pool.base import PlaneSizes, PoolStrategy, is_pool, item_size, operand_kinds
from kgen.generator.pool.extents import extents
from kgen.generator.sizes import Divisor, Long, ceil_div
from kgen.generator.strategy import Knobs, Schedule
from kgen.problems import Problem, Shape

THREADS = (64, 128, 256, 512)


@dataclass(frozen=True)
class OwnerSizes(PlaneSizes):
    """The sizes that channels.cuh expects. An owner is a thread with one place and one group of channels."""

    places_d: Divisor
    places_h: Divisor
    places_w: Divisor
    channels: int
    groups: Divisor  # as many as there are channels, where those do not make whole vectors
    owners: Long


def is_pool_gradient(problem: Problem) -> bool:
    return is_pool(problem) and problem.pass_ == "grad_input"


class GradientStrategy(PoolStrategy[Knobs]):
    @cached_property
    def offset_size(self) -> int:
        """Bytes of one saved offset: 0 for an average."""
        return item_size(operand_kinds(self.problem)[1])

    @property
    def read_bytes(self) -> int:
        """Of one output."""
        return self.problem.item_size + self.offset_size

    @property
    def result_bytes(self) -> int:
        """That are moved for one element of dx."""
        return self.io.result_sizes[0] + self.epilogue_size

    @property
    def tensors_read(self) -> int:
        return 1 + self.layer.is_max

    def traffic(self, shape: Shape) -> float:
        """The bytes moved, over those of the floor, which leaves out the offsets."""
        return 1 + math.prod(self.layer.output_shape(shape)) * self.offset_size / self.problem.nbytes(shape)

    def visits(self, result: Shape) -> float:
        """The windows that pool/backward/point.cuh looks at for one point."""
        return math.prod(
            axis.kernel if axis.dilation > 1 else min(outputs, max(1, axis.kernel / axis.stride))
            for axis, outputs in zip(self.axes, result, strict=True)
        )

    def owner_sizes(self, shape: Shape, place: Shape, vector: int) -> OwnerSizes:
        e = extents(self.problem, shape)
        places = tuple(map(ceil_div, e.source, place))
        groups = where(e.channels % vector, e.channels, e.channels // vector)
        owners = e.items * math.prod(places) * groups
        return OwnerSizes(*(*e.source, *e.result, *places, e.channels, groups, owners))

    def owner_schedule(self, sizes: OwnerSizes, shape: Shape, threads: int) -> Schedule:
        return self.schedule_of(sizes, shape, self.launch(ceil_div(sizes.owners, threads), threads))
