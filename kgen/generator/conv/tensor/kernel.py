"""The tensor-core kernel at one config: its registers, whether it fits, and its launches."""

import math
from dataclasses import dataclass
from typing import ClassVar

from kgen.generator.conv.forward import ConvSizes, conv_sizes, forward_layer
from kgen.generator.conv.io import conv_io
from kgen.generator.conv.tensor.cut import cut_layer
from kgen.generator.conv.tensor.tiling import (
    LONG_PACKING_BYTES,
    UNIT_BYTES,
    WGMMA_SPARE_REGISTERS,
    Knobs,
    Tiling,
    Weights,
)
from kgen.generator.formula import least, most, where
from kgen.generator.sizes import Divisor, ceil_div, round_up
from kgen.generator.strategy import SCRATCH_BYTES, AddedKnob, Launch, Schedule, Strategy
from kgen.generator.targets import Target
from kgen.problems import Call, Problem


@dataclass(frozen=True)
class TensorSizes(ConvSizes):
    item_columns: Divisor  # from one batch item's first column to the next one's
    tiles: int  # splits counted
    splits: Divisor
    split_chunks: int
    packed: int  # 1 if `w` holds the weights already packed
    strips: int  # these four are a `Lines`
    strip_columns: int
    strip_lines: Divisor
    pitch: Divisor


class TensorKernel(Strategy[Knobs]):
    template = "conv/tensor/tensor.cu.jinja"
    knobs_type = Knobs
    sizes_type = TensorSizes
    wgmma: ClassVar[bool]
    fuses = True
    planar = True
    knob_changes = (
        AddedKnob("turns", 0),
        *(AddedKnob("taps_h", 1), AddedKnob("strip", 0), AddedKnob("fold", 0), AddedKnob("copies", 0)),
        AddedKnob("paired", 0),
        AddedKnob("across", 0),
        AddedKnob("ahead", 0),
    )
    PACK_THREADS = 256

    def __init__(self, problem: Problem, target: Target, knobs: Knobs) -> None:
        super().__init__(problem, target, knobs)
        self.layer, self.io = forward_layer(problem), conv_io(problem)
        self.weight_bytes = math.prod(self.layer.weight_shape) * problem.item_size
        cut = cut_layer(problem, knobs.taps, knobs.taps_h, knobs.fold)
        self.is_cut = cut is not None
        if cut is None:
            return
        self.tiling = tiling = Tiling(problem, cut, knobs, target, self.wgmma)
        self.threads = 32 * tiling.consumer_warps + 128 * knobs.producers
        self.chunks_in_flight = int(self.wgmma and tiling.parts == 1 and knobs.stages > 2 and not tiling.raw)

        self.registers = min(65536 // (self.threads * knobs.blocks), 255) // 8 * 8
        held = round_up(tiling.accumulators * tiling.parts, 8)
        self.consumer_registers = held + (40 if knobs.bulk or held > 104 else 56) if self.wgmma else held + 48
        self.consumer_registers += 8 * (self.io.has_epilogue or (knobs.ahead and self.wgmma and knobs.producers == 1))
        if tiling.raw:  # two batches of fragments, and one as it was loaded
            batches = min(ceil_div(knobs.depth * tiling.chunk_taps, self.raw_steps), 2) + 0.5
            fragments = round_up(int(batches * 4 * knobs.row_repeats * self.raw_steps), 8)
            self.consumer_registers = max(self.consumer_registers, held + 24 + fragments)
        self.moves_registers = self.wgmma and self.consumer_registers > self.registers
        spare = self.registers * self.threads - self.consumer_registers * 32 * tiling.consumer_warps
        self.producer_registers = spare // (128 * knobs.producers) // 8 * 8 if self.moves_registers else self.registers
        row_values = tiling.unit * len(self.io.prologue.row_loads)
        self.loads_in_flight = min(max(self.producer_registers - 48 - row_values, 16), 96)

        self.chunk_units = tiling.units * tiling.chunk_taps * tiling.rows
        is_long = tiling.packed_bytes > LONG_PACKING_BYTES
        self.pack_count = tiling.chunk_taps if tiling.loads_filters else 4 if is_long else 1
        # An early start gained nothing for a long packing, and lost for one that needs L1 to gather its units.
        self.pack_overlaps = target.capability >= 90 and tiling.has_weights_in_units and not is_long
        self.pack_blocks = ceil_div(tiling.chunks * self.chunk_units, self.PACK_THREADS * self.pack_count)

    @property
    def weight_batch(self) -> int:
        """The units that a thread gathers at once: equal batches, as large as its registers allow."""
        tiling = self.tiling
        if tiling.weights == Weights.RESIDENT:
            count, loads = ceil_div(tiling.chunks * self.chunk_units, 32 * tiling.consumer_warps), 48
        elif tiling.weights == Weights.PACKED:
            count, loads = self.pack_count, 32
        else:
            count, loads = ceil_div(self.chunk_units, 128), min(self.loads_in_flight, 64)
        return ceil_div(count, ceil_div(count, loads // tiling.unit))

    @property
    def raw_steps(self) -> int:
        """The steps whose raw weights a consumer loads together. Taps that share a load should be among them."""
        taps = self.tiling.chunk_taps
        steps = 4 if taps % 4 == 0 else 3 if taps % 6 == 3 else 4 // self.knobs.row_repeats
        return min(steps, self.knobs.depth * taps)

    def legal(self) -> bool:
        if not self.is_cut:
            return False
        knobs, tiling = self.knobs, self.tiling
        steps = tiling.line_products * (1 if tiling.loops_over_lines else knobs.taps_h)
        stores_rows = bool(tiling.staging.planes) and not self.io.out_channels_last
        return (
            tiling.consumer_warps in (4, 8, 12)
            and self.target.blocks_per_sm(self.threads, tiling.shared_bytes) >= knobs.blocks
            and self.consumer_registers <= (248 if self.wgmma else self.registers)
            and self.producer_registers >= 56
            and (tiling.raw is not None or tiling.weights != Weights.RAW)
            and knobs.columns // 2 + WGMMA_SPARE_REGISTERS + 4 * bool(tiling.raw) <= self.registers
            and knobs.producers <= knobs.stages
            and (tiling.consumer_warps > 4 or not knobs.turns)
            and (stores_rows or knobs.overlap == knobs.bulk == 0)
            and (knobs.strip >= max(tiling.taps.halo, 1) if tiling.cut.down.halo else knobs.strip == 0)
            and (tiling.loads_vectors or not knobs.copies)
            and (self.layer.group_in >= 4 or knobs.fold > 0 or tiling.cut.in_lines)
            and (not knobs.paired or (tiling.weights_in_bulk and knobs.splits == 1))
            and not (knobs.across and knobs.fold)
            and 2 * knobs.overlap < knobs.columns
            and (knobs.splits == 1 or (tiling.weights != Weights.RESIDENT and knobs.overlap == 0))
            and tiling.packed_bytes <= self.weight_bytes + SCRATCH_BYTES // 2
            # These two bound the unrolling, and so the time to compile.
            and tiling.positions * tiling.units * (2 if knobs.fold else tiling.unit) <= 128 * 192
            and steps * knobs.row_repeats * (1 if self.wgmma else knobs.columns // 16) <= (192 if self.wgmma else 400)
        )

    def sizes(self, call: Call) -> TensorSizes:
        tiling, sizes = self.tiling, conv_sizes(self.problem, call)
        slots, sharers = self.target.sms * self.knobs.blocks, 1 + self.knobs.paired

        def tile_count(item_columns: int) -> int:
            return ceil_div(sizes.batch * item_columns, tiling.columns * sharers) * sharers * tiling.row_tiles

        lines = tiling.cut.lines(sizes, self.knobs.strip)
        item_columns = lines.columns
        if tiling.staging.items_apart:
            item_columns = round_up(item_columns, tiling.advance)
        elif not self.io.out_channels_last:
            # Rows store faster if they are aligned, and if warps stay within a batch item. That is worth idle columns.
            close = where(item_columns >= 2 * tiling.advance, round_up(item_columns, tiling.unit), item_columns)
            apart = round_up(close, tiling.advance)
            is_cheap = ceil_div(tile_count(apart), slots) <= 1.02 * ceil_div(tile_count(close), slots)
            if self.knobs.splits > 1:
                is_cheap &= tile_count(close) > slots // 2
            item_columns = where(is_cheap, apart, close)
        tiles = tile_count(item_columns)
        room = SCRATCH_BYTES // 2 // (tiles * self.partial_bytes)
        wanted = most(least(self.knobs.splits, slots // tiles, room), 1) if self.knobs.splits > 1 else 1
        split_chunks = ceil_div(tiling.chunks, wanted)
        splits = ceil_div(tiling.chunks, split_chunks)
        return TensorSizes(
            **vars(sizes),
            item_columns=item_columns,
            tiles=tiles * splits,
            splits=splits,
            split_chunks=split_chunks,
            packed=int(call.packed is not None),
            **vars(lines),
        )

    @property
    def spreads_evenly(self) -> bool:
        """Whether a multiprocessor holds no more than its share of blocks. If not, a launch that starts during the one
        before it would pile its blocks on the multiprocessors that finish first."""
        registers = self.registers if self.moves_registers else max(self.consumer_registers - 48, 16)  # at least
        return self.target.blocks_per_sm(self.threads, self.tiling.shared_bytes, registers) <= self.knobs.blocks

    @property
    def partial_bytes(self) -> int:
        return self.tiling.accumulators * 32 * self.tiling.consumer_warps * 4

    def schedule(self, call: Call) -> Schedule:
        tiling, sizes = self.tiling, self.sizes(call)
        slots, is_resident = self.target.sms * self.knobs.blocks * self.knobs.waves, tiling.weights == Weights.RESIDENT
        # Vertical phases differ in their taps, so each block should meet them all.
        sharers = 1 + self.knobs.paired
        teams = slots // sharers
        while tiling.cut.down.phases > 1 and not is_resident and math.gcd(teams, tiling.row_tiles) > 1:
            teams -= 1
        blocks = least(sizes.tiles, teams * sharers)
        if is_resident:
            blocks = most(blocks // tiling.row_tiles, 1) * tiling.row_tiles
        may_overlap, packs = self.target.capability >= 90, tiling.packed_bytes > 0 and not sizes.packed
        overlaps = may_overlap and (packs or self.spreads_evenly)
        launches = [Launch("convolve", blocks, self.threads, tiling.shared_bytes, overlaps)]
        scratch = tiling.packed_bytes * packs
        if packs:
            packers = tiling.row_tiles * self.pack_blocks
            launches.insert(0, Launch("pack_weights", packers, self.PACK_THREADS, 0, self.pack_overlaps))
        if self.knobs.splits > 1:
            threads = 32 * tiling.consumer_warps
            quads = self.partial_bytes // UNIT_BYTES // threads
            adding = where(sizes.splits > 1, sizes.tiles // sizes.splits * quads, 0)
            launches.append(Launch("add_splits", adding, threads, 0, may_overlap))
            scratch += where(sizes.splits > 1, sizes.tiles * self.partial_bytes, 0)
        return Schedule(sizes, tuple(launches), scratch)
