"""What all pooling strategies share, forward and backward."""

import math
from dataclasses import dataclass, make_dataclass
from functools import cache, lru_cache
from typing import Any, ClassVar

from kgen.generator.pool.extents import axes, pool_layer
from kgen.generator.pool.io import operand_size, pool_io
from kgen.generator.sizes import Divisor, Sizes
from kgen.generator.strategy import AddedKnob, Knobs, Launch, Schedule, Strategy
from kgen.generator.targets import Target
from kgen.problems import Operand, Problem, Shape

MOST_FUSED_INSTRUCTIONS = 4096  # of a prologue or an epilogue in one thread's unrolled code


@dataclass(frozen=True)
class PlaneSizes(Sizes):
    """Of the layer's input and output, in every pass."""

    depth: int
    height: int
    width: int
    out_depth: int
    out_height: int
    out_width: int


@dataclass(frozen=True)
class FusedSizes(Sizes):
    channel_count: Divisor  # of the layer, in either layout
    fused_region: int  # bytes into shared memory, of the boxes of `PoolIo.staged`
    fused_elements: int  # of each


@cache
def _with_fused_sizes(own: type) -> Any:
    return make_dataclass(f"Fused{own.__name__}", (), bases=(FusedSizes, own), frozen=True)


class FusingStrategy(Strategy[Knobs]):
    """A strategy for any pool, adaptive or not. It takes a fusion through pool/fusion.jinja."""

    fuses = True
    stages: ClassVar[bool] = False  # whether its results pass through shared memory

    def __init__(self, problem: Problem, target: Target, knobs: Knobs) -> None:
        super().__init__(problem, target, knobs)
        self.io = pool_io(problem)

    def with_fused_sizes(self, sizes: Sizes, shape: Shape, staged: tuple[int, int] = (0, 0)) -> Sizes:
        """A fused kernel's sizes end with `FusedSizes`, of which `staged` are the last two."""
        own: type = type(sizes)
        return _with_fused_sizes(own)(*vars(sizes).values(), shape[1], *staged) if self.problem.fusion else sizes

    def launch(self, blocks: int, threads: int, shared_bytes: int = 0) -> Launch:
        return Launch(self.name, blocks, threads, shared_bytes, overlaps=bool(vars(self.knobs)["overlap"]))

    def schedule_of(self, sizes: Sizes, shape: Shape, launch: Launch, staged: tuple[int, int] = (0, 0)) -> Schedule:
        return Schedule(self.with_fused_sizes(sizes, shape, staged), (launch,))

    @property
    def sizes_fields(self) -> dict[str, str]:
        return super().sizes_fields | (FusedSizes.c_types() if self.problem.fusion else {})

    @property
    def epilogue_size(self) -> int:
        """The bytes that the epilogue moves for each element, besides its first result."""
        return operand_size(self.io.epilogue) + sum(self.io.result_sizes[1:])

    def fused_instructions(self, inputs: float, outputs: float, channels: int = 1) -> float:
        """For a thread that reads and writes this many elements of each of its channels."""
        io = self.io
        per_row = io.prologue.row_instructions + io.epilogue.row_instructions
        return channels * (per_row + inputs * io.input_instructions + outputs * io.output_instructions)

    def row_registers(self, channels: int = 1) -> int:
        """For the values that stay the same along a row, such as a norm's scale."""
        return channels * max(self.io.prologue.row_registers, self.io.epilogue.row_registers)


class PoolStrategy(FusingStrategy[Knobs]):
    """A strategy for pools with a fixed window."""

    knob_changes = (AddedKnob("overlap", 0),)

    def __init__(self, problem: Problem, target: Target, knobs: Knobs) -> None:
        super().__init__(problem, target, knobs)
        self.layer = pool_layer(problem)
        self.axes = axes(self.layer)


def is_pool(problem: Problem) -> bool:
    return problem.layer.family == "pool"


def overlap_space(target: Target) -> tuple[int, ...]:
    """The values of the knob that lets a kernel start, and find its work, while the kernel before it ends."""
    return (0, 1) if target.capability >= 90 else (0,)


def vector_widths(problem: Problem) -> tuple[int, ...]:
    return tuple(width for width in (1, 2, 4, 8) if width * problem.item_size <= 16)


@lru_cache(maxsize=1024)
def operand_kinds(problem: Problem) -> tuple[Operand | None, ...]:
    """The unfused operands at the smallest size, for their dtypes and layouts."""
    return problem.plain.operands((1, 1, *pool_layer(problem).window))


def item_size(operand: Operand | None) -> int:
    """0 for an absent operand."""
    return operand.nbytes // math.prod(operand.shape) if operand else 0
