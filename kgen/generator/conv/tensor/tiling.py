"""The knobs of the tensor-core kernel, and the tile and shared memory that follow from them."""

from collections import Counter
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

from kgen.generator.conv.tensor.staging import UNIT_BYTES, lay_out_staging, padded
from kgen.generator.conv.tensor.taps import Taps
from kgen.generator.sizes import ceil_div, round_up
from kgen.generator.targets import Target
from kgen.problems import Problem

RING_BYTES = 128
# ptxas fits each wgmma's accumulators, and this many more, in the registers that a thread has at launch.
WGMMA_SPARE_REGISTERS = 26


class Weights(IntEnum):
    RESIDENT = 0
    PACKED = 1
    DIRECT = 2


@dataclass(frozen=True)
class Knobs:
    row_warps: int
    row_repeats: int  # blocks of 16 rows for each warp
    column_warps: int
    columns: int  # for each warp
    overlap: int  # columns that neighbouring warps both compute, so that their stores meet on a sector's edge
    depth: int  # tensor-core steps of 32 bytes of channels in a chunk
    taps: int  # in a chunk
    stages: int
    weights: int  # a `Weights`
    producers: int  # groups of four warps
    bulk: int  # whether the copy engine stores the rows
    splits: int  # the most blocks that share one tile
    blocks: int  # on each multiprocessor
    waves: int  # of blocks: with more than one, faster multiprocessors take more tiles
    turns: int  # whether the groups of consumers take turns at the tensor cores


def parts(problem: Problem) -> int:
    """Full float32 precision takes two TF32 parts of each operand, and three products."""
    return 2 if problem.dtype == "float32" and not problem.tf32 else 1


class Tiling:
    """The template's constants. Pitches and stages count units of 16 bytes."""

    def __init__(self, problem: Problem, taps: Taps, knobs: Knobs, target: Target) -> None:
        layer, size = taps.layer, problem.item_size
        self.taps, self.weights, self.parts = taps, Weights(knobs.weights), parts(problem)
        self.unit, self.units = UNIT_BYTES // size, 2 * knobs.depth
        self.chunks = ceil_div(layer.group_in, self.unit * self.units) * taps.chunks

        self.rows = 16 * knobs.row_warps * knobs.row_repeats
        self.group_row_tiles = ceil_div(layer.group_out * taps.row_phases, self.rows)
        self.row_tiles = layer.groups * self.group_row_tiles
        self.advance = knobs.columns - knobs.overlap
        self.columns = knobs.column_warps * self.advance
        self.consumer_warps = knobs.row_warps * knobs.column_warps
        self.accumulators = knobs.row_repeats * taps.phases * knobs.columns // 2

        self.row_run = max(taps.row_phases, 2 if self.weights == Weights.PACKED else 1) if taps.staged else 16
        self.w_pitch = self.rows + (self.row_run % 8 if self.weights == Weights.DIRECT else 0)
        self.w_stage = self.parts * self.units * knobs.taps * self.w_pitch
        packed_chunks = self.row_tiles * self.chunks if self.weights == Weights.PACKED else 0
        self.packed_bytes = packed_chunks * self.w_stage * UNIT_BYTES

        window_columns = self.columns + knobs.overlap + taps.halo
        self.window = window_columns * taps.planes
        self.plane_pitch = padded(window_columns, _plane_skew(taps.planes))
        unit_skew = max(8 // self.units, 1) if problem.channels_last else 0
        self.x_pitch = padded(taps.planes * self.plane_pitch, unit_skew)
        self.x_stage = self.parts * self.units * self.x_pitch

        self.seam_bytes = min(1 << (max(knobs.overlap * taps.up, 1) * size).bit_length() - 1, 128)
        weight_stages = self.chunks if self.weights == Weights.RESIDENT else knobs.stages
        pipeline_units = weight_stages * self.w_stage + knobs.stages * self.x_stage
        piece_channels = 8 // taps.row_phases if taps.staged and problem.output_layout == "contiguous" else 0
        self.pieces, self.room = 2 * knobs.row_repeats, (target.shared_bytes + 1024) // knobs.blocks - 1024
        # The epilogue's operands are fetched for the whole tile if they fit, and otherwise a piece at a time.
        for held_pieces in (self.pieces, 1):
            self.staging = lay_out_staging(problem, piece_channels, knobs.columns * taps.up, held_pieces)
            units = pipeline_units + self.consumer_warps * self.staging.units
            self.shared_bytes = round_up(RING_BYTES + units * UNIT_BYTES, 128)
            if self.shared_bytes <= self.room or not self.staging.held_pieces:
                break

    @property
    def late_pieces(self) -> int:
        """How many pieces of the epilogue's operands a warp fetches after multiplying, and so waits for."""
        return self.pieces - self.staging.held_pieces if self.staging.held_pieces else 0


@cache
def _plane_skew(planes: int) -> int:
    """The skew between planes at which eight neighbouring positions clash least."""

    def clashes(skew: int) -> int:
        banks = [(i % planes * skew + i // planes) % 8 for i in range(8 * min(planes, 16))]
        return sum(max(Counter(banks[start : start + 8]).values()) for start in range(0, len(banks), 8))

    return min(range(8), key=clashes)
