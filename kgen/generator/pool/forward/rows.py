"""What the strategies that reduce rows straight from global memory share: see pool/forward/rows.cuh."""

from dataclasses import dataclass
from typing import TypeVar

from kgen.generator.pool.base import MOST_FUSED_INSTRUCTIONS
from kgen.generator.pool.forward.base import ForwardStrategy
from kgen.generator.pool.io import operand_size, operand_words
from kgen.generator.pool.walks import Walk
from kgen.generator.sizes import ceil_div
from kgen.problems import Shape

MOST_ROW = 64  # elements of a row that is loaded in vectors
MOST_HELD = 112  # registers of a fused kernel that stay in use while it loads; half that in blocks of 512 threads


@dataclass(frozen=True)
class RowKnobs:
    threads: int
    vector: int  # elements in one load, along the innermost axis
    patch_d: int
    patch_h: int
    patch_w: int


Knobs = TypeVar("Knobs", bound=RowKnobs)


@dataclass(frozen=True)
class RowWork:
    """What one thread does for one row."""

    lanes: int  # channels
    words: int  # registers that hold one tap
    loads: int
    instructions: float  # to load the row, without merging it
    accesses: float  # to the L1 cache, for a whole warp


class RowStrategy(ForwardStrategy[Knobs]):
    @property
    def patch_shape(self) -> Shape:
        return (self.knobs.patch_d, self.knobs.patch_h, self.knobs.patch_w)

    @property
    def packed(self) -> bool:
        """Taps are then numbered in 16 bits, which must hold those of a whole patch."""
        fits = self.layer.taps <= 1024 or not self.tracks_taps
        return self.problem.channels_last and self.layer.is_max and self.problem.item_size == 2 and fits

    @property
    def words(self) -> int:
        """Registers that hold one tap."""
        return ceil_div(self.knobs.vector, 2 if self.packed else 1) if self.problem.channels_last else 1

    @property
    def lanes(self) -> int:
        """Channels of one thread."""
        return self.knobs.vector if self.problem.channels_last else 1

    @property
    def read_size(self) -> int:
        """The bytes that are loaded for each input element."""
        return self.io.x_size + operand_size(self.io.prologue)

    def fusion_fits(self, registers: int, outputs: int) -> bool:
        """Whether fused work leaves a thread within its registers, and its code small.

        The thread holds `registers` for the pool itself, and stores this many outputs of each of its channels.
        """
        if not self.problem.fusion:
            return True
        registers += self.row_registers(self.lanes) + operand_words(self.io.prologue, self.knobs.vector)
        room = MOST_HELD // 2 if self.knobs.threads > 256 else MOST_HELD
        return registers <= room and outputs * self.lanes * self.io.output_instructions <= MOST_FUSED_INSTRUCTIONS

    def can_load(self, row: Walk) -> bool:
        vector = self.knobs.vector
        if self.problem.channels_last or vector == 1:
            return True
        return not row.unroll and row.span <= MOST_ROW and row.outputs * row.axis.stride % vector == 0

    def in_vectors(self, shape: Shape) -> bool:
        return shape[1 if self.problem.channels_last else -1] % self.knobs.vector == 0

    def row_loads(self, row: Walk, vector: int) -> int:
        if self.problem.channels_last or vector == 1:
            return row.reads
        return ceil_div(row.span + -row.axis.padding % vector, vector)

    def row_work(self, row: Walk, shape: Shape) -> RowWork:
        size, vector = self.problem.item_size, self.knobs.vector if self.in_vectors(shape) else 1
        if self.problem.channels_last:
            lanes, pitch = vector, vector * size
            pitch *= row.outputs * row.axis.stride if shape[1] * size < 128 else 1
        else:
            lanes, pitch = 1, row.outputs * row.axis.stride * size
        loads, words = self.row_loads(row, vector), min(self.words, lanes)
        unpack = row.reads * lanes * (size == 2 and (not self.packed or lanes == 1))
        per_load = 2 + 2 * self.problem.channels_last + ceil_div(vector * size, 4)
        accesses = loads * min(32, pitch / 4 + 0.5) * self.read_size / size
        return RowWork(lanes, words, loads, 4 + per_load * loads + unpack, accesses)
