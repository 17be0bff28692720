"""What the tensor-core kernel's knobs lead to: its tiles, its shared memory and its registers."""

import math
from dataclasses import dataclass

from kgen.generator.conv.forward import row_conv
from kgen.generator.conv.ring import BARRIER_BYTES, ring_bytes
from kgen.generator.conv.weight_grad.tensor.boxes import choose_box
from kgen.generator.conv.weight_grad.tensor_cores import StagedStrategy, launch_registers, registers_left, tf32_terms
from kgen.generator.sizes import ceil_div, round_up
from kgen.generator.targets import Target
from kgen.problems import Problem

MAX_STAGES = 8
INPUT_REGISTERS = 20  # of a preparer, for units of x that wait for the prologue
MAX_EPILOGUE_INSTRUCTIONS = 4096  # for all of a thread's sums, unrolled


@dataclass(frozen=True)
class TensorKnobs:
    warpgroups: int  # of consumers
    repeats: int  # times 64 rows for each warpgroup
    columns: int
    units: int  # of 16 bytes of each plain row, in a chunk
    pieces: int  # parts of a chunk that may come from different rows or batch items
    helpers: int  # threads that copy, and as many that prepare
    blocks: int  # on one multiprocessor
    paired: int  # 1: a thread's rows are neighbours, so that halves move two at a time
    bulk: int  # 1: each line of the shifted side is one bulk copy
    wgmma: int  # 0: mma.sync
    mirror: int = 0  # 1: the two sides trade places


class Tiling(StagedStrategy[TensorKnobs]):
    HELPER_REGISTERS = 64

    def __init__(self, problem: Problem, target: Target, knobs: TensorKnobs) -> None:
        # Unless each filter fills whole 32-byte sectors, partial sums in the order of dw are slow to store.
        splits_sectors = math.prod(row_conv(problem).weight_shape[1:]) % 8 > 0
        super().__init__(problem, target, knobs, knobs.mirror, by_octets=knobs.mirror > 0 or splits_sectors)
        self.terms = tf32_terms(problem)
        self.one_row = not problem.is_conv2d or self.layer.is_pointwise
        self.rows = 64 * knobs.warpgroups * knobs.repeats
        self.row_tiles = ceil_div(self.filter, self.rows)
        self.column_tiles = ceil_div(self.plain_channels, knobs.columns)
        self.tiles = self.layer.groups * self.row_tiles * self.column_tiles
        self.piece = knobs.units * 16 // problem.item_size // knobs.pieces
        loads_x, transposed = not self.io.reads_only_x, self.layer.transposed  # the preparers do, not the copiers
        self.copies_plain = knobs.pieces <= knobs.units and not (self.plain_interleaved or (loads_x and transposed))
        self.copies_shifted = transposed or not loads_x
        self.box = choose_box(self.posed, self.rows, self.piece, knobs.paired > 0)
        # A slice lies within a copied piece, or has a register for each gathered element.
        most = knobs.units // knobs.pieces if self.copies_plain else 2 * problem.item_size
        if self.io.has_prologue and transposed:
            most = min(most, self._inputs_at_once())
        self.box_batch = min(self._inputs_at_once(), 2 if self.copies_shifted else 4)
        sizes = (size for size in (8, 4, 2, 1) if size <= most)
        self.slice_units = min(sizes, key=lambda size: self.slice_passes(size) * (size + 3))
        self._share_memory()
        self._share_registers()

    def _inputs_at_once(self) -> int:
        """How many units of x a preparer can hold with their operands: see conv/weight_grad/input_run.cuh."""
        io, unit = self.io, 16 // self.problem.item_size
        rows = unit if self.shifted_interleaved else ceil_div(unit, self.piece)
        registers = unit * io.x_size // 4 + unit * len(io.prologue.streams) + rows * len(io.prologue.row_loads)
        return max(INPUT_REGISTERS // registers, 1)

    def slice_passes(self, slice_units: int) -> int:
        return ceil_div(self.knobs.columns * self.knobs.units // slice_units, self.knobs.helpers)

    def _share_memory(self) -> None:
        knobs, slices = self.knobs, self.knobs.units // self.slice_units
        self.bias_channels, self.bias_ways = (knobs.columns, slices) if self.layer.bias else (1, 1)
        if self.layer.bias and self.layer.transposed:
            self.bias_channels = ceil_div(self.box.channels, self.column_tiles)
            self.bias_ways = max(max(knobs.helpers // knobs.pieces, 8) // self.bias_channels, 1) * knobs.pieces
        plain = 16 * (self.terms * knobs.units + (knobs.pieces if self.copies_plain else 1)) * knobs.columns
        stage = round_up(plain + knobs.pieces * self.box.nbytes, 1024)
        beside_ring = BARRIER_BYTES * MAX_STAGES + 4 * self.bias_channels * self.bias_ways
        room = (self.target.shared_bytes + 1024) // knobs.blocks - 1024
        for stages in range(MAX_STAGES, 0, -1):
            self.stages, self.shared_bytes = stages, stages * stage + round_up(ring_bytes(stages) + beside_ring, 1024)
            if self.shared_bytes <= room:
                break

    def _share_registers(self) -> None:
        knobs = self.knobs
        self.threads = 128 * knobs.warpgroups + 2 * knobs.helpers
        self.launch_registers = launch_registers(self.threads * knobs.blocks)
        left = registers_left(self.launch_registers, 128 * knobs.warpgroups, 2 * knobs.helpers, self.HELPER_REGISTERS)
        most = left if knobs.wgmma else self.launch_registers
        indices = 6 * knobs.repeats + (26 if self.problem.item_size == 4 else 32)
        kept = self.terms * knobs.repeats * knobs.columns // 2 + indices
        step = 8 * knobs.repeats * self.terms  # two sets of fragments
        # Narrow tiles gather more steps at once, to cover the wait for each set.
        steps = (count for count in (4, 2) if 4 * count <= knobs.units and count * step <= min(32, most - kept))
        self.gathered_steps = next(steps, 1)
        self.needed_registers = kept + step * self.gathered_steps
        self.moves_registers = knobs.wgmma > 0 and self.needed_registers + 16 > self.launch_registers < most
        self.consumer_registers = most if self.moves_registers else self.launch_registers

    def legal(self) -> bool:
        knobs = self.knobs
        return (
            self.stages >= 2
            and self.launch_registers >= self.HELPER_REGISTERS
            and self.needed_registers <= self.consumer_registers
            and knobs.columns // 2 + 32 <= self.launch_registers  # ptxas fits each wgmma in the registers at launch
            and knobs.repeats * knobs.columns // 2 * self.io.output_instructions <= MAX_EPILOGUE_INSTRUCTIONS
            and self.tiles * self.max_splits < 2**31
            and (knobs.wgmma > 0 or knobs.units * knobs.repeats * knobs.columns * self.terms <= 4096)  # unrolled
        )
