"""Counts where the tensor-core kernel's clocks go. The constants are fitted to trials on an H100."""

import math
from dataclasses import dataclass

from kgen.generator.conv.tensor.kernel import TensorKernel, TensorSizes
from kgen.generator.conv.tensor.tiling import UNIT_BYTES, Weights
from kgen.generator.fitted import fitted
from kgen.generator.sizes import ceil_div
from kgen.generator.strategy import CLOCKS_PER_US, Cost
from kgen.generator.targets import Ceilings
from kgen.problems import Call

BYTES_PER_US = Ceilings().bytes_per_s / 1e6


@dataclass(frozen=True)
class TensorRates:
    """In clocks, unless the name says otherwise."""

    mma_slowdown: float = 1.8
    shared_wavefront: float = 0.84
    chunk: float = 61  # of each consumer, around its products
    l2_byte: float = 0.01
    load_latency: float = 750
    inside_load: float = 13  # of a producer thread's time
    edge_load: float = 14
    vector_word: float = 12  # four bytes of a vector, through registers
    copy_word: float = 8  # and by an asynchronous copy
    scattered_copy: float = 0.9  # of a unit whose neighbours in memory go to other rows
    folded_load: float = 30
    shared_folded_load: float = 20  # where a thread takes all of a position's
    line_position: float = 60  # working out where a column lies in a plane
    weight_unit: float = 81
    filter_unit: float = 70  # of weights that are turned in registers
    raw_unit: float = 100  # of weights that threads copy as they lie
    raw_line: float = 8  # and that the copy engine does
    raw_slowdown: float = 1.1  # of the products, which wait for their weights' loads
    raw_batch: float = 40
    paired_chunk: float = 20  # waiting for the other block
    short_row: float = 4.6  # how much a load slows down for each batch item that its lanes span
    store_accumulator: float = 3.4
    scatter_accumulator: float = 39
    line_accumulator: float = 34  # scattered among the lines of a plane
    stage_accumulator: float = 5  # of channels-last output, as are the next two
    store_run: float = 30
    store_piece: float = 100
    tile_set_up: float = 300  # unless it is done ahead
    store_row: float = 3.3
    store_byte: float = 0.0014
    unhidden: float = 0.5  # the share of the producers' time that adds to the consumers'
    launch_us: float = 2.4
    pack_us: float = 1.2
    early_pack_us: float = 0.7  # in its place, if the packing overlaps the launch before it
    pack_slowdown: float = 0.88
    split_us: float = 1
    split_slowdown: float = 2.1
    resident_unit: float = 1
    resident_filter_unit: float = 0.4
    seam_bytes: float = 100  # what a row's seam costs where it splits a sector
    row_bytes: float = 140  # and what any row of a tile costs
    run_bytes: float = 10  # or a position's channels, if they are neighbours
    short_read_bytes: float = 15  # what it costs to read only part of a position's channels at a time
    small_l1_slowdown: float = 0.044
    crowded_slowdown: float = 0.08  # where the accumulators leave the stores few registers
    epilogue_instruction: float = 0.2
    prologue_instruction: float = 2
    exposed_epilogue: float = 1.1  # more for each instruction, even where other work could overlap it
    exposed_prologue: float = 0.7
    late_piece: float = 2500  # the wait for a piece of the epilogue's operands that was not fetched ahead


RATES = fitted(TensorRates)


def tensor_cost(s: TensorKernel, call: Call) -> Cost:
    knobs, tiling, sizes, size = s.knobs, s.tiling, s.sizes(call), s.problem.item_size
    slots = s.target.sms * knobs.blocks
    if tiling.weights == Weights.RESIDENT and tiling.row_tiles < slots:
        slots -= slots % tiling.row_tiles
    rounds, neighbours = ceil_div(sizes.tiles, slots), min(knobs.blocks, ceil_div(sizes.tiles, s.target.sms))

    store = _store_clocks(s, sizes) + _epilogue_clocks(s) + RATES.tile_set_up * (1 - knobs.ahead)
    # The vertical phases of a transposed layer have different numbers of taps.
    down = tiling.cut.down
    share = s.layer.vertical.kernel_size / (down.up * down.chunks * knobs.taps_h) if s.layer.transposed else 1
    gathering = sizes.split_chunks * min(share * knobs.taps_h, 1)
    producer = _producer_clocks(s, sizes)
    # Copies are not waited for, so as many chunks are under way as there are stages to spare.
    each = max(producer - RATES.load_latency, producer / (knobs.stages - 1)) if knobs.copies else producer
    busy, feeding = sizes.split_chunks * _pipe_clocks(s, sizes, share), gathering * each / knobs.producers
    # Producers run ahead during the stores, and a second block fills the tensor cores.
    tile = max(busy * neighbours, busy + store, feeding) + RATES.unhidden * min(feeding, busy + store)

    tile += neighbours * _fused_issue_clocks(s, sizes.split_chunks)

    latency = RATES.launch_us + producer / CLOCKS_PER_US
    if tiling.weights == Weights.PACKED:
        latency += RATES.early_pack_us if s.pack_overlaps else RATES.pack_us
        latency += RATES.pack_slowdown * (s.weight_bytes + tiling.packed_bytes) / BYTES_PER_US
    elif tiling.weights == Weights.RESIDENT:
        per_unit = RATES.resident_filter_unit if tiling.loads_filters else RATES.resident_unit
        latency += min(knobs.waves, rounds) * tiling.chunks * s.chunk_units * per_unit / CLOCKS_PER_US
    if sizes.splits > 1:
        latency += RATES.split_us + RATES.split_slowdown * sizes.tiles * s.partial_bytes / BYTES_PER_US

    row_bytes = tiling.advance * tiling.taps.up * size
    splits_sectors = tiling.seam_bytes < 32 and (sizes.out_length | tiling.taps.crop) * size % 32 > 0
    written = sizes.batch * s.layer.out_channels * sizes.out_length * size
    total = s.problem.nbytes(call.shape) - s.weight_bytes / 2  # weights are often still in L2
    if s.io.out_channels_last:
        total += written * RATES.run_bytes / (min(tiling.rows, s.layer.group_out) * size)
    else:
        total += written * (RATES.row_bytes + RATES.seam_bytes * splits_sectors) / row_bytes
    if tiling.loads_vectors and tiling.cut.run > tiling.units * tiling.unit:
        total += sizes.batch * s.layer.in_channels * sizes.length * size * RATES.short_read_bytes / (tiling.units * 16)
    has_small_l1 = (tiling.shared_bytes + 1024) * knobs.blocks > 196 * 1024
    is_crowded = tiling.accumulators > 120 and not s.io.out_channels_last
    memory = total * (1 + RATES.small_l1_slowdown * has_small_l1 + RATES.crowded_slowdown * is_crowded) / BYTES_PER_US
    return Cost(memory, rounds * tile / CLOCKS_PER_US, latency)


def _store_clocks(s: TensorKernel, sizes: TensorSizes) -> float:
    """One tile's way from the accumulators to memory."""
    knobs, tiling, taps = s.knobs, s.tiling, s.tiling.taps
    stored = tiling.rows * tiling.columns * taps.phases * s.problem.item_size * RATES.store_byte
    if s.io.out_channels_last:
        each = RATES.stage_accumulator + RATES.store_run * (1 + tiling.cut.in_lines) / tiling.staging.run_channels
        return tiling.accumulators * each + tiling.pieces * RATES.store_piece + stored
    is_packed = sizes.item_columns % tiling.advance > 0 and sizes.batch > 1
    spanning = min(tiling.advance / sizes.item_columns, 1) * is_packed if tiling.staging.planes else 1
    scatter = spanning * RATES.scatter_accumulator
    if tiling.cut.in_lines and (sizes.strips * tiling.cut.down.up > 1 or sizes.pitch * taps.up != sizes.out_width):
        in_pairs = (sizes.out_width | sizes.pitch * taps.up | taps.crop) % 2 == 0
        scatter = RATES.line_accumulator / (1 + in_pairs)
    elif s.problem.is_conv2d or (knobs.ahead and taps.up > 1):
        longest = 2 if taps.halo and taps.up % 4 else 4
        scatter /= math.gcd(sizes.out_length, sizes.item_columns * taps.up, taps.crop, longest)
    rows = knobs.row_repeats * 16 / taps.row_phases * RATES.store_row * (1 + knobs.bulk)
    return tiling.accumulators * (RATES.store_accumulator + scatter) + rows + stored


def _epilogue_clocks(s: TensorKernel) -> float:
    """What a fused epilogue adds to the stores of one tile."""
    io, tiling = s.io, s.tiling
    instructions = io.output_instructions + 2 * len(io.epilogue.streams)
    issue = tiling.accumulators * instructions * RATES.epilogue_instruction * tiling.consumer_warps / 4
    further_results = (len(io.results) - 1) * tiling.accumulators * RATES.store_accumulator
    return issue + further_results + tiling.late_pieces * RATES.late_piece


def _fused_issue_clocks(s: TensorKernel, chunks: int) -> float:
    """The part of one tile's fused arithmetic that nothing hides, since every warp competes for the same schedulers."""
    tiling = s.tiling
    outputs, inputs = (
        tiling.accumulators * tiling.consumer_warps / 4,
        chunks * tiling.positions * tiling.units * tiling.unit / 128,
    )
    epilogue = outputs * s.io.output_instructions * RATES.exposed_epilogue
    return epilogue + inputs * s.io.input_instructions * RATES.exposed_prologue


def _pipe_clocks(s: TensorKernel, sizes: TensorSizes, share: float) -> float:
    """One chunk's time in the busiest of the tensor cores, shared memory and L2, if it has that share of its taps."""
    knobs, tiling = s.knobs, s.tiling
    products = share * knobs.taps_h * tiling.line_products * tiling.consumer_warps * knobs.row_repeats
    tensor = products * knobs.columns / 8 * (1 if s.wgmma else RATES.mma_slowdown)
    input_units = (tiling.positions - _unused_positions(s, sizes)) * tiling.units
    weight_units = 0 if tiling.weights == Weights.RESIDENT else s.chunk_units
    wavefronts = products * (4 + knobs.columns / (16 if s.wgmma else 4 * knobs.row_repeats))
    if tiling.raw:
        wavefronts += products * (tiling.raw.wavefronts - 4)
    wavefronts += (input_units + weight_units) * tiling.parts / 8
    if tiling.loads_vectors:
        wavefronts += input_units / min(tiling.units, 8)
    else:
        wavefronts += input_units * tiling.unit / 32 * min(tiling.taps.position_step, 2 if knobs.fold else 8)
    from_l2 = (input_units + weight_units * tiling.parts / (1 + knobs.paired)) * UNIT_BYTES * RATES.l2_byte
    from_l2 += input_units * RATES.scattered_copy * (knobs.copies and not s.wgmma)
    clocks = max(tensor, wavefronts * RATES.shared_wavefront, from_l2)
    if tiling.raw:
        clocks = clocks * RATES.raw_slowdown + ceil_div(knobs.depth * tiling.chunk_taps, s.raw_steps) * RATES.raw_batch
    return clocks + RATES.chunk * 8 / tiling.consumer_warps + RATES.paired_chunk * knobs.paired


def _unused_positions(s: TensorKernel, sizes: TensorSizes) -> int:
    """Those that the window has room for, and lines of this pitch do not need."""
    cut = s.tiling.cut
    return cut.down.halo * (s.tiling.most_pitch - sizes.pitch) * cut.along.planes * cut.down.planes


def _producer_clocks(s: TensorKernel, sizes: TensorSizes) -> float:
    """One group's time for one chunk, from start to end."""
    knobs, tiling, layer = s.knobs, s.tiling, s.layer
    in_units, pointwise, is_last = layer.group_in % tiling.unit == 0, layer.kernel_area == 1, s.problem.channels_last
    is_vector = tiling.loads_vectors or (in_units and pointwise and sizes.item_columns == 1)
    unit_threads = tiling.units if (is_vector if knobs.fold else is_last or knobs.across) else min(tiling.units, 4)
    takes_all = tiling.folded_loads and not is_vector
    if takes_all or (tiling.cut.in_lines and tiling.window > 256 and not (is_last or knobs.fold)):
        unit_threads = 1
    positions = ceil_div(tiling.window, 128 // unit_threads) * tiling.cut.down.planes
    units = tiling.units // unit_threads * positions
    loads = units * ((4 if is_vector and s.io.reads_only_x else tiling.unit) + tiling.unit * len(s.io.prologue.streams))
    on_edges = 1 if is_last or tiling.cut.in_lines else min(2 * tiling.columns / sizes.item_columns, 1)
    per_load = RATES.inside_load + on_edges * RATES.edge_load
    if is_vector:
        per_load = RATES.copy_word if knobs.copies else RATES.vector_word
    elif takes_all:
        loads, per_load = positions * tiling.folded_loads, RATES.shared_folded_load
    elif knobs.fold:
        per_load = RATES.folded_load
    elif not is_last:
        along = 32 / unit_threads if knobs.across else 32
        lines = min(along / (sizes.pitch * tiling.taps.planes), sizes.batch * sizes.strip_lines)
        if knobs.across:
            lines = max(lines, 1) * max(unit_threads * min(sizes.length / 8, 1), 1)
        per_load += RATES.short_row * lines
        per_load *= math.sqrt(min(tiling.taps.position_step, 8))
    rounds = 1 if knobs.copies else ceil_div(loads, s.loads_in_flight)
    clocks = rounds * RATES.load_latency + loads * per_load * math.sqrt(tiling.parts)
    clocks += positions * tiling.cut.in_lines * RATES.line_position
    clocks += units * tiling.unit * s.io.input_instructions * RATES.prologue_instruction * (1 + knobs.producers) / 2
    if tiling.raw:
        clocks += tiling.raw.lines * RATES.raw_line if tiling.raw.in_bulk else s.chunk_units / 128 * RATES.raw_unit
    elif tiling.weights == Weights.DIRECT and tiling.loads_filters:
        vectors = tiling.unit if layer.transposed else layer.kernel_area
        batches = ceil_div(ceil_div(s.chunk_units, 128 * vectors), max(s.loads_in_flight // (4 * vectors), 1))
        clocks += batches * RATES.load_latency + s.chunk_units / 128 * RATES.filter_unit * math.sqrt(tiling.parts)
    elif tiling.weights == Weights.DIRECT:
        unit_loads = 1 if tiling.has_weights_in_units else tiling.unit
        clocks += ceil_div(s.chunk_units, 128 * s.weight_batch) * RATES.load_latency
        clocks += s.chunk_units / 128 * RATES.weight_unit * math.sqrt(tiling.parts * unit_loads / 4)
    return clocks
