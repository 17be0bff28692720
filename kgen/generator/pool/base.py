"""What all pooling strategies share, forward and backward."""

import math
from dataclasses import dataclass
from functools import lru_cache

from kgen.generator.pool.extents import axes, pool_layer
from kgen.generator.sizes import Sizes
from kgen.generator.strategy import Knobs, Strategy
from kgen.generator.targets import Target
from kgen.problems import Operand, Problem


@dataclass(frozen=True)
class PlaneSizes(Sizes):
    """Of the layer's input and output, in every pass."""

    depth: int
    height: int
    width: int
    out_depth: int
    out_height: int
    out_width: int


class PoolStrategy(Strategy[Knobs]):
    def __init__(self, problem: Problem, target: Target, knobs: Knobs) -> None:
        super().__init__(problem, target, knobs)
        self.layer = pool_layer(problem)
        self.axes = axes(self.layer)


def is_pool(problem: Problem) -> bool:
    return problem.layer.family == "pool"


def vector_widths(problem: Problem) -> tuple[int, ...]:
    return tuple(width for width in (1, 2, 4, 8) if width * problem.item_size <= 16)


@lru_cache(maxsize=1024)
def operand_kinds(problem: Problem) -> tuple[Operand | None, ...]:
    """The operands at the smallest size, for their dtypes and layouts."""
    return problem.operands((1, 1, *pool_layer(problem).window))


def item_size(operand: Operand | None) -> int:
    """0 for an absent operand."""
    return operand.nbytes // math.prod(operand.shape) if operand else 0
