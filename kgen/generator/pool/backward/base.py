"""What the strategies for a pool's input gradient share."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from kgen.generator.pool.forward.geometry import axes, extents, pool_layer
from kgen.generator.sizes import Divisor, Long, Sizes, ceil_div
from kgen.generator.strategy import Launch, Schedule, Strategy
from kgen.generator.targets import Target
from kgen.problems import ITEM_SIZE, Pool, Problem, Shape

Knobs = TypeVar("Knobs")

THREADS = (64, 128, 256, 512)


@dataclass(frozen=True)
class GradientSizes(Sizes):
    depth: int
    height: int
    width: int
    out_depth: int
    out_height: int
    out_width: int


@dataclass(frozen=True)
class OwnerSizes(GradientSizes):
    """The sizes that channels.cuh expects. An owner is a thread with one place and one group of channels."""

    places_d: Divisor
    places_h: Divisor
    places_w: Divisor
    channels: int
    groups: Divisor  # as many as there are channels, where those do not make whole vectors
    owners: Long


def owner_sizes(problem: Problem, shape: Shape, place: Shape, vector: int) -> OwnerSizes:
    e = extents(problem, shape)
    places = tuple(map(ceil_div, e.source, place))
    groups = e.channels if e.channels % vector else e.channels // vector
    return OwnerSizes(*(*e.source, *e.result, *places, e.channels, groups, e.items * math.prod(places) * groups))


def is_pool_gradient(problem: Problem) -> bool:
    return isinstance(problem.layer, Pool) and problem.pass_ == "grad_input"


class GradientStrategy(Strategy[Knobs]):
    def __init__(self, problem: Problem, target: Target, knobs: Knobs) -> None:
        super().__init__(problem, target, knobs)
        self.layer = pool_layer(problem)
        self.axes = axes(self.layer)

    @cached_property
    def offset_size(self) -> int:
        """Bytes of one saved offset: 0 for an average."""
        offsets = self.problem.operands((1, 1, *self.layer.window))[1]
        return ITEM_SIZE[offsets.dtype] if offsets else 0

    @property
    def read_bytes(self) -> int:
        """Of one output."""
        return self.problem.item_size + self.offset_size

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

    def owner_schedule(self, sizes: OwnerSizes, threads: int) -> Schedule:
        return Schedule(sizes, (Launch(self.name, ceil_div(sizes.owners, threads), threads),))
