"""The knobs of the tensor-core kernel, and the tile and shared memory that follow from them."""

from collections import Counter
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

from kgen.generator.conv.forward import forward_layer
from kgen.generator.conv.io import conv_io
from kgen.generator.conv.ring import ring_bytes
from kgen.generator.conv.tensor.cut import Cut, vertical_phases
from kgen.generator.conv.tensor.raw import lay_out_raw
from kgen.generator.conv.tensor.staging import UNIT_BYTES, lay_out_staging, padded
from kgen.generator.conv.tensor.taps import row_phases
from kgen.generator.sizes import ceil_div, round_up
from kgen.generator.targets import Target
from kgen.problems import Problem

PIECE_COLUMNS = 64  # of channels-last output, that are staged at once
UNROLLED_STEPS = 36
LONG_PACKING_BYTES = 4 * 2**20
# ptxas fits each wgmma's accumulators, and this many more, in the registers that a thread has at launch.
WGMMA_SPARE_REGISTERS = 26


class Weights(IntEnum):
    RESIDENT = 0
    PACKED = 1
    DIRECT = 2
    RAW = 3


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
    taps_h: int  # vertical taps in a chunk
    strip: int  # the most columns of a plane's line, or 0 for whole rows, where a window needs no further lines
    fold: int  # a `Fold`
    copies: int  # whether whole vectors go to shared memory by asynchronous copies
    paired: int  # whether two blocks share each load of their weights
    across: int  # whether lanes lie across a contiguous input's channels, which suits rows of a few positions
    ahead: int  # whether consumers spend registers to work out a tile's set-up before they need it

    def but(self, **changes: int) -> "Knobs":
        """`dataclasses.replace` in a fraction of its time. A first call makes tens of thousands of guesses."""
        changed = object.__new__(Knobs)
        vars(changed).update(vars(self), **changes)
        return changed


def parts(problem: Problem) -> int:
    """Full float32 precision takes two TF32 parts of each operand, and three products."""
    return 2 if problem.dtype == "float32" and not problem.tf32 else 1


def group_rows(problem: Problem) -> int:
    """The rows of one group's product. As in conv/tensor/weight_layout.cuh, some may be padding."""
    layer = forward_layer(problem)
    rows, lines = layer.group_out * row_phases(layer), vertical_phases(layer)[0]
    return lines * round_up(rows, 8 if lines > 1 and problem.output_layout == "contiguous" else 1)


class Tiling:
    """The template's constants. Pitches and stages count units of 16 bytes."""

    def __init__(self, problem: Problem, cut: Cut, knobs: Knobs, target: Target, wgmma: bool) -> None:
        layer, size, taps, down = forward_layer(problem), problem.item_size, cut.along, cut.down
        self.problem, self.layer, self.knobs, self.cut, self.taps = problem, layer, knobs, cut, taps
        self.weights, self.parts, self.is_swizzled = Weights(knobs.weights), parts(problem), wgmma and knobs.copies > 0
        self.unit, self.units, self.chunk_taps = UNIT_BYTES // size, 2 * knobs.depth, knobs.taps * knobs.taps_h
        self.chunks = ceil_div(cut.runs * ceil_div(cut.run, self.unit), self.units) * taps.chunks * down.chunks

        self.rows = 16 * knobs.row_warps * knobs.row_repeats
        self.group_row_tiles = ceil_div(group_rows(problem), self.rows)
        self.row_tiles = layer.groups * down.phases * self.group_row_tiles
        self.advance = knobs.columns - knobs.overlap
        self.columns = knobs.column_warps * self.advance
        self.consumer_warps = knobs.row_warps * knobs.column_warps
        self.turns = self.consumer_warps // 4 if knobs.turns else 1
        self.accumulators = knobs.row_repeats * taps.phases * knobs.columns // 2

        is_channels_last = problem.output_layout == "channels_last"
        self.row_run = max(taps.row_phases, 2 if self.weights == Weights.PACKED else 1) if taps.staged else 16
        if layer.transposed and problem.weight_layout == "channels_last":
            self.row_run = 16
        is_skewed = self.weights == Weights.DIRECT and not (layer.transposed and self.loads_filters)
        self.w_pitch = self.rows + self.row_run % 8 * is_skewed
        self.w_stage = self.parts * self.units * self.chunk_taps * self.w_pitch
        is_raw = self.weights == Weights.RAW and not knobs.fold and not self.loops_over_lines
        self.raw = lay_out_raw(problem, cut, self.rows, self.units, knobs.taps, knobs.taps_h) if is_raw else None
        if self.raw:
            self.w_stage = self.raw.units
        packed_chunks = self.row_tiles * self.chunks if self.weights == Weights.PACKED else 0
        self.packed_bytes = packed_chunks * self.w_stage * UNIT_BYTES

        self.most_pitch = knobs.strip + taps.halo
        window_columns = self.columns + knobs.overlap + taps.halo + down.halo * self.most_pitch
        self.window = window_columns * taps.planes
        self.positions = self.window * down.planes
        self.plane_pitch = padded(window_columns, _plane_skew(taps.planes))
        lanes_cross_units = self.folds_vectors if knobs.fold else problem.channels_last or knobs.across
        self.x_pitch = padded(down.planes * taps.planes * self.plane_pitch, max(8 // self.units, 1) * lanes_cross_units)
        if self.is_swizzled:
            self.x_pitch = round_up(self.x_pitch, 8)
        self.x_stage = self.parts * self.units * self.x_pitch

        self.seam_bytes = min(1 << (max(knobs.overlap * taps.up, 1) * size).bit_length() - 1, 128)
        weight_stages = self.chunks if self.weights == Weights.RESIDENT else knobs.stages
        alignment = 1024 if self.is_swizzled else UNIT_BYTES
        weight_bytes = weight_stages * self.w_stage * UNIT_BYTES
        pipeline_bytes = round_up(ring_bytes(knobs.stages, self.turns) + weight_bytes, alignment)
        pipeline_bytes += knobs.stages * self.x_stage * UNIT_BYTES
        if is_channels_last:
            team, piece_rows = min(knobs.row_warps, 4), min(knobs.columns, PIECE_COLUMNS)
            row_length, self.pieces = 16 * team, knobs.row_repeats * taps.phases * ceil_div(knobs.columns, piece_rows)
        else:
            team, piece_rows = 1, 8 // taps.row_phases if taps.staged else 0
            row_length, self.pieces = knobs.columns * taps.up, 2 * knobs.row_repeats
        self.room = (target.shared_bytes + 1024) // knobs.blocks - 1024
        # The epilogue's operands are fetched for the whole tile if they fit, and otherwise a piece at a time.
        for held_pieces in (self.pieces, 1):
            self.staging = lay_out_staging(problem, piece_rows, row_length, held_pieces, team)
            staging_bytes = self.consumer_warps * self.staging.units * UNIT_BYTES
            self.shared_bytes = round_up(pipeline_bytes + staging_bytes, max(alignment, 128))
            if self.shared_bytes <= self.room or not self.staging.held_pieces:
                break

    @property
    def loads_filters(self) -> bool:
        """Whether aligned weights are loaded in whole vectors: see conv/tensor/filters.cuh."""
        layer = self.layer
        if self.weights == Weights.RAW or self.problem.weight_layout != "contiguous":
            return False
        if self.weights != Weights.DIRECT:  # few weights are sooner done by many threads, an element at a time
            if self.weights == Weights.PACKED:
                are_few = self.packed_bytes <= LONG_PACKING_BYTES
            else:
                loads = self.chunks * self.w_stage * self.unit // (32 * self.consumer_warps)
                are_few = loads <= 48 or self.problem.item_size == 4  # float32 takes half as many loads for its bytes
            if layer.transposed or are_few:
                return False
        in_vectors = (layer.group_in | layer.group_out * layer.transposed) % self.unit == 0
        return in_vectors and self.cut.down.up == 1 and 1 < self.chunk_taps == layer.kernel_area <= 12

    @property
    def has_weights_in_units(self) -> bool:
        """Whether each unit of aligned weights is one load."""
        layer = self.layer
        in_order = layer.kernel_area == 1 or self.knobs.fold > 0 or self.problem.weight_layout == "channels_last"
        return in_order and self.cut.run % self.unit == 0 and not layer.transposed

    @property
    def weights_in_bulk(self) -> bool:
        """Whether Hopper's copy engine brings the weights."""
        return self.weights == Weights.PACKED or bool(self.raw and self.raw.in_bulk)

    @property
    def folds_vectors(self) -> bool:
        """Whether each folded unit can be an aligned vector of one input row."""
        layer, problem = self.layer, self.problem
        in_order = problem.layout == problem.weight_layout == "contiguous" and not conv_io(problem).has_prologue
        is_whole = (layer.kernel_size | layer.stride) % self.unit == 0 and (layer.dilation, *layer.padding) == (1, 0, 0)
        return self.knobs.fold > 0 and in_order and is_whole

    @property
    def folded_loads(self) -> int:
        """The elements of a position, if they are few and one chunk holds them all, or else 0."""
        count = self.cut.runs * self.cut.run
        return count if self.knobs.fold and self.chunks == self.cut.down.chunks and count <= 48 else 0

    @property
    def loads_vectors(self) -> bool:
        """Whether each unit of an aligned input is one load."""
        if self.knobs.fold:
            return self.folds_vectors
        return self.problem.channels_last and self.layer.group_in % self.unit == 0

    @property
    def line_products(self) -> int:
        """The tensor-core steps that one vertical tap takes, in each block of rows."""
        return self.knobs.taps * self.knobs.depth * (2 * self.parts - 1)

    @property
    def loops_over_lines(self) -> bool:
        """Vertical taps are unrolled, unless there are many or their number varies."""
        down, count = self.cut.down, self.knobs.taps_h
        return count > 1 and (down.phases > 1 or down.last_count < count or count * self.line_products > UNROLLED_STEPS)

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
