"""How long the tensor-core kernel takes, which also decides its number of splits."""

from dataclasses import dataclass
from functools import partial

from kgen.generator.conv.weight_grad.base import clocks_to_us, side_planes
from kgen.generator.conv.weight_grad.tensor.tiling import Tiling
from kgen.generator.conv.weight_grad.tensor_cores import Splitter, Workload, cost_of_blocks
from kgen.generator.fitted import fitted
from kgen.generator.formula import by_cases, most
from kgen.generator.sizes import ceil_div, round_up
from kgen.generator.strategy import Cost, overlapped
from kgen.generator.targets import Ceilings
from kgen.problems import Call

# Instructions around a prologue: to find, read and write a unit of a box, and for each operand of a row.
BOX_UNIT_INSTRUCTIONS, ROW_INSTRUCTIONS = 25, 6


@dataclass(frozen=True)
class GradientClocks:
    """What things cost one multiprocessor, fitted to trials on an H100. A unit is 16 bytes."""

    wgmma: float = 1.2  # for each clock at the tensor cores' peak
    mma: float = 1.6
    narrowest: float = 16  # a product of 64 rows, however few its columns
    access: float = 0.95  # to shared memory
    plain_unit: float = 0.12  # writing it there
    split_unit: float = 0.15  # more, where a copy starts inside a 32-byte sector in one memory but not in the other
    box_unit: float = 0.17
    bulk_unit: float = 0.079
    bulk_line: float = 46
    fetched_unit: float = 0.23  # from L2
    fetched_line: float = 0.88  # each stretch of a row, however short
    issue: float = 1.1
    helper_instruction: float = 3.4  # one after the other in a warp
    consumer_instruction: float = 1.5
    gather_wait: float = 81
    handover: float = 150  # a warpgroup's pause between chunks
    round_trip: float = 500  # of a copy
    gathered_slice: float = 2800
    stored_sector: float = 1.7
    tile: float = 400
    start: float = 3500
    stretch_units: float = 0.8  # not clocks: the units that are wasted for each stretch of a row that is read
    reread_share: float = 0.15  # nor this: the traffic that is added when tiles share rows


@dataclass(frozen=True)
class PlaneGradientClocks(GradientClocks):
    """The same, fitted to 2D layers."""


ROW_CLOCKS, PLANE_CLOCKS = fitted(GradientClocks), fitted(PlaneGradientClocks)


def _clocks(tiling: Tiling) -> GradientClocks:
    return ROW_CLOCKS if tiling.one_row else PLANE_CLOCKS


def chunk_clocks(tiling: Tiling, call: Call) -> tuple[float, float]:
    """From one of a block's chunks to the next, and from a chunk's first copy to its last product."""
    unit, (plain, shifted) = 16 // tiling.problem.item_size, side_planes(tiling.layer, call.shape)
    skewed = (tiling.layer.in_channels if tiling.shifted_interleaved else shifted.width) % unit > 0
    spare = tiling.copies_plain and plain.width % unit > 0
    chunk, journey = by_cases(partial(_chunk_clocks, tiling), skewed, spare)
    return chunk, journey


def _chunk_clocks(tiling: Tiling, skewed: bool, spare: bool) -> tuple[float, float]:
    """`skewed`: the shifted side's lines are not aligned. `spare`: nor are the plain side's, so copies take more."""
    knobs, box, half, clocks = tiling.knobs, tiling.box, tiling.problem.item_size == 2, _clocks(tiling)
    fragments, products = knobs.units * tiling.rows / 128, 2 * tiling.terms - 1
    lines = knobs.pieces * box.tap_boxes * box.lines
    plain_units, box_units = knobs.columns * (knobs.units + 2 * spare * knobs.pieces), lines * box.units
    rewritten = spare or not half or not tiling.copies_plain or (tiling.io.has_prologue and tiling.layer.transposed)

    prologue, prologue_accesses, prologue_waits = _prologue_work(tiling, box_units)

    # The units that a multiprocessor's blocks share.
    tensor = fragments * products * max(knobs.columns / 2, clocks.narrowest)
    tensor *= clocks.wgmma if knobs.wgmma else clocks.mma
    reads = products * knobs.columns / (4 if knobs.wgmma else knobs.repeats) + 16 * box.gather_clocks[skewed]
    shared = clocks.access * (fragments * reads + rewritten * (1 + tiling.terms) * plain_units / 8 + prologue_accesses)
    shared += plain_units * clocks.plain_unit + box_units * (clocks.bulk_unit if knobs.bulk else clocks.box_unit)
    shared += clocks.split_unit * (plain_units * spare + box_units * (not knobs.bulk))
    traffic = (plain_units + box_units + lines * skewed) * clocks.fetched_unit
    traffic += (knobs.pieces * knobs.columns * tiling.copies_plain + lines) * clocks.fetched_line

    # Instructions of one warp of each kind.
    turns = ceil_div(8 * knobs.pieces, knobs.helpers)
    copies = (plain_units + lines * round_up(box.units, 8) * (not knobs.bulk)) / knobs.helpers
    copying = 60 + 50 * turns * (1 + box.tap_boxes) + 5 * copies
    slices = tiling.slice_passes(tiling.slice_units)
    slicing = (
        4 * rewritten + 14 * spare + 8 * (tiling.terms - 1) + 8 * tiling.layer.bias * (not tiling.layer.transposed)
    )
    preparing = 80 * turns + slices * (50 + tiling.slice_units * slicing) + prologue
    gathering = 4 + knobs.repeats * (4 + 4 * tiling.terms + 2 * half)
    if not knobs.wgmma:
        gathering += products * knobs.columns * (knobs.repeats + 1) // 16
    multiplying = 40 + 20 * min(knobs.pieces, knobs.units) + knobs.units * gathering
    issue = (copying + preparing) * knobs.helpers / 128 + multiplying * knobs.warpgroups

    # The time that each kind of warp spends on a chunk, which holds its stage all along.
    copier = copying * clocks.helper_instruction + knobs.bulk * lines * 32 / knobs.helpers * clocks.bulk_line
    preparer = preparing * clocks.helper_instruction + (not tiling.copies_plain) * slices * clocks.gathered_slice
    preparer += prologue_waits * clocks.round_trip
    waits = knobs.units / (2 * tiling.gathered_steps) * clocks.gather_wait
    consumer = overlapped(
        multiplying * clocks.consumer_instruction + waits, tensor / knobs.warpgroups + clocks.handover
    )
    journey = max(copier, traffic) + clocks.round_trip + preparer + max(consumer, tensor, shared)
    busiest = knobs.blocks * overlapped(tensor, shared, traffic, issue * clocks.issue)
    return overlapped(busiest, copier, preparer, consumer, journey / tiling.stages), journey


def _prologue_work(tiling: Tiling, box_units: int) -> tuple[float, float, float]:
    """What the prologue adds to a chunk: a preparer's instructions, accesses to shared memory, and waits for loads."""
    io, knobs, unit = tiling.io, tiling.knobs, 16 // tiling.problem.item_size
    if not io.has_prologue:
        return 0, 0, 0
    each_unit = unit * io.input_instructions
    if tiling.layer.transposed:
        return tiling.slice_passes(tiling.slice_units) * tiling.slice_units * each_unit, 0, 0
    each_unit += BOX_UNIT_INSTRUCTIONS + ROW_INSTRUCTIONS * len(io.prologue.row_loads) * (
        unit if tiling.shifted_interleaved else 1
    )
    units = ceil_div(box_units, knobs.helpers)
    waits = 0 if tiling.copies_shifted else ceil_div(units, tiling.box_batch)
    return units * each_unit, 2 * box_units / 8, waits


def choose_splits(tiling: Tiling, call: Call) -> tuple[int, float]:
    """The best number of splits, and the microseconds that the blocks then take."""
    knobs, clocks = tiling.knobs, _clocks(tiling)
    plain, _ = side_planes(tiling.layer, call.shape)
    pieces = call.shape[0] * plain.height * ceil_div(plain.width, tiling.piece)
    slots, chunks = tiling.target.sms * knobs.blocks, ceil_div(pieces, knobs.pieces)
    chunk, journey = chunk_clocks(tiling, call)
    tile = clocks.tile + knobs.blocks * tiling.rows * knobs.columns / 8 * clocks.stored_sector
    work = Workload(chunks, chunks * knobs.units // 2, chunk, tile, most(journey - chunk, 0))
    splitter = Splitter(tiling, tiling.tiles, slots, work)
    splits = splitter.best()
    return splits, splitter.blocks_us(splits)


def memory_us(tiling: Tiling, call: Call) -> float:
    """Short stretches of a row use the memory poorly, and tiles that share their rows read some of them twice."""
    stretch, clocks = max(tiling.knobs.units / tiling.knobs.pieces, 4), _clocks(tiling)
    waste = clocks.stretch_units / stretch + clocks.reread_share * (tiling.row_tiles * tiling.column_tiles > 1)
    return tiling.problem.nbytes(call.shape) / Ceilings.bytes_per_s * 1e6 * (1 + waste)


def tensor_cost(tiling: Tiling, call: Call) -> Cost:
    splits, blocks_us = choose_splits(tiling, call)
    return cost_of_blocks(
        memory_us(tiling, call), blocks_us, clocks_to_us(_clocks(tiling).start) + tiling.finish_us(splits)
    )
