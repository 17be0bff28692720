"""How long the kernel over patches takes, which also decides its number of splits."""

import math
from dataclasses import dataclass

from kgen.generator.conv.forward import Plane
from kgen.generator.conv.weight_grad.base import clocks_to_us, side_planes
from kgen.generator.conv.weight_grad.patches.shapes import Patch, choose_patch
from kgen.generator.conv.weight_grad.patches.tiling import CROWDING_BYTES, PatchTiling
from kgen.generator.conv.weight_grad.patches.traffic import Traffic, box_traffic, plain_traffic
from kgen.generator.conv.weight_grad.tensor_cores import Splitter, Workload, cost_of_blocks
from kgen.generator.fitted import fitted
from kgen.generator.sizes import ceil_div
from kgen.generator.strategy import Cost, overlapped
from kgen.generator.targets import Ceilings
from kgen.problems import Call


@dataclass(frozen=True)
class PatchClocks:
    """What things cost one multiprocessor, fitted to trials on an H100."""

    wgmma: float = 1.1  # for each clock at the tensor cores' peak
    mma: float = 1.6
    narrowest: float = 16  # a product of 64 rows, however few its columns
    step: float = 70  # the least between a warpgroup's steps
    handover: float = 350  # the consumers' pause between chunks
    operand_access: float = 0.95  # to 128 bytes of shared memory: by the tensor cores
    gather_access: float = 1.1  # by the consumers
    helper_access: float = 1.0
    wide_copy: float = 3  # a warp's instruction, beside its bytes: an asynchronous copy of 16 bytes each
    split_copy: float = 4  # how much longer it takes from inside a 32-byte sector
    narrow_copy: float = 3.5  # of 4 bytes each
    load: float = 2
    small_cache: float = 0.15  # not clocks: what those two lose where shared memory leaves little of the L1 cache
    line: float = 0.7  # more, for each line of the cache that a copy or a load meets
    fetched_sector: float = 0.6  # from L2
    fetched_stretch: float = 0.9
    issue: float = 1.1
    helper_chunk: float = 900  # what a helper does once for each chunk
    helper_instruction: float = 3.5  # one after the other in a warp
    round_trip: float = 1000  # of a load
    arrival: float = 1200  # from a chunk's last copy to its first product
    stored_sector: float = 1.2
    stored_singles: float = 5  # a warp's store of one weight each, beside its sectors
    stored_round: float = 200
    start: float = 3500
    lone_chunk: float = 0.2  # not clocks: how much slower the memory is with one chunk in flight that must be prepared
    stretch_bytes: float = 12  # nor this: the memory traffic that is wasted for each stretch that is read


CLOCKS = fitted(PatchClocks)


def patch_for(tiling: PatchTiling, batch: int, plane: Plane) -> Patch:
    grain = 1 if tiling.plain_interleaved else tiling.unit
    return choose_patch(tiling.box, batch, plane, 2 * tiling.unit, grain, grain > 1 or tiling.knobs.unfold > 0)


def _tensor_clocks(tiling: PatchTiling) -> float:
    """Of one step."""
    knobs = tiling.knobs
    products = knobs.warpgroups * knobs.repeats * (2 * tiling.terms - 1)
    return products * max(knobs.columns / 2, CLOCKS.narrowest) * (CLOCKS.wgmma if knobs.wgmma else CLOCKS.mma)


def _consumer_work(tiling: PatchTiling, patch: Patch) -> tuple[float, float]:
    """One step of one warpgroup: its clocks of shared memory, and a warp's instructions."""
    knobs, products = tiling.knobs, 2 * tiling.terms - 1
    wraps = tiling.box.horizontal.halo > 0 and patch.columns % tiling.unit > 0
    gathers = 4 + 16 * knobs.repeats * (1 + wraps * tiling.unit / patch.columns / 2)
    operands = products * knobs.columns * (knobs.repeats / 4 if knobs.wgmma else 1)
    instructions = 8 + knobs.repeats * (5 if tiling.half else 9 + 4 * tiling.terms**2)
    instructions += 0 if knobs.wgmma else products * knobs.columns * (knobs.repeats + 1) // 16
    return gathers * CLOCKS.gather_access + operands * CLOCKS.operand_access, instructions


def _helper_work(tiling: PatchTiling, plain: Traffic, box: Traffic) -> tuple[float, float, float, int]:
    """One chunk: its clocks of shared memory and of L2, all threads' instructions, and the waits for loads."""
    layer, size, registers = tiling.layer, tiling.problem.item_size, tiling.knobs.helpers * tiling.loads_in_flight
    summed = layer.bias * (
        box.elements / tiling.column_tiles if layer.transposed else plain.elements / tiling.row_tiles
    )
    rounded = 0 if tiling.half else plain.elements
    fused = (plain if layer.transposed else box).elements * tiling.io.has_prologue
    touched = plain.elements + box.elements + summed + rounded * (1 + tiling.terms) + 2 * fused
    shared, fetched = touched * size / 128 * CLOCKS.helper_access, 0.0
    instructions = 2 * summed + rounded * (1 + 2 * tiling.terms**2) + fused * (tiling.io.input_instructions + 3)
    waits = math.ceil(summed * size / 4 / registers) if layer.transposed and not tiling.sums_boxes else 0
    crowds_cache = tiling.shared_bytes * tiling.knobs.blocks > CROWDING_BYTES
    for panel in (plain, box):
        moves = panel.elements / panel.grain
        cached = CLOCKS.narrow_copy * math.sqrt(panel.grain * size / 4) if panel.is_copied else CLOCKS.load
        cached *= 1 + CLOCKS.small_cache * crowds_cache
        wide = CLOCKS.wide_copy + CLOCKS.split_copy * (panel.alignment * size % 32 > 0)
        shared += moves / 32 * ((wide if panel.grain == tiling.unit else cached) + panel.lines * CLOCKS.line)
        sectors = (panel.stretch * size + 32 - math.gcd(panel.alignment * size, 32)) / 32
        fetched += panel.elements / panel.stretch * (sectors * CLOCKS.fetched_sector + CLOCKS.fetched_stretch)
        instructions += moves * panel.instructions
        waits += 0 if panel.is_copied else math.ceil(moves / registers)
    return shared, fetched, instructions, waits


def _chunk_clocks(tiling: PatchTiling, patch: Patch, steps: float, plain: Traffic, box: Traffic) -> tuple[float, float]:
    """From one of a block's chunks to the next, and from a chunk's first copy to its last product."""
    knobs = tiling.knobs
    reading, gathering = _consumer_work(tiling, patch)
    filling, fetched, helping, waits = _helper_work(tiling, plain, box)
    tensor, shared = steps * _tensor_clocks(tiling), steps * knobs.warpgroups * reading + filling
    issue = CLOCKS.issue * (helping / 128 + 1.5 * knobs.helpers + knobs.warpgroups * (30 + steps * gathering))
    consumer = overlapped(steps * CLOCKS.step, knobs.blocks * overlapped(tensor, shared, issue)) + CLOCKS.handover
    helper = CLOCKS.helper_chunk + helping / knobs.helpers * CLOCKS.helper_instruction + waits * CLOCKS.round_trip
    arrival = max(helper, fetched) + CLOCKS.arrival * (waits == 0)
    in_flight = tiling.lag or knobs.stages - 1
    return overlapped(consumer, knobs.blocks * fetched, helper, arrival / in_flight), arrival + consumer


def _tile_clocks(tiling: PatchTiling) -> float:
    knobs = tiling.knobs
    sector = CLOCKS.stored_sector + CLOCKS.stored_singles / 4 * (not tiling.stores_vectors)
    rounds = knobs.columns / tiling.stored_columns
    return knobs.blocks * tiling.tile_bands * knobs.columns * sector + rounds * CLOCKS.stored_round


def splitter_for(tiling: PatchTiling, batch: int, plane: Plane, patch: Patch) -> Splitter:
    """It also runs on symbols, so it times a step by a rule of thumb."""
    knobs, groups = tiling.knobs, ceil_div(batch, patch.items)
    chunks, steps = groups * patch.in_plane(plane), groups * patch.steps(plane, 2 * tiling.unit)
    step = knobs.blocks * max(1.4 * _tensor_clocks(tiling), 1.5 * (knobs.columns + 8 * tiling.tile_octets))
    work = Workload(chunks, steps, step * steps / chunks + CLOCKS.helper_chunk, _tile_clocks(tiling), 0.0)
    return Splitter(tiling, tiling.tiles, tiling.target.sms * knobs.blocks, work)


def patches_cost(tiling: PatchTiling, call: Call) -> Cost:
    plane, shifted = side_planes(tiling.layer, call.shape)
    patch = patch_for(tiling, call.shape[0], plane)
    splitter = splitter_for(tiling, call.shape[0], plane, patch)
    splits, work = splitter.best(), splitter.work
    steps = work.steps / work.chunks
    slots = 2 * tiling.unit * steps
    plain = plain_traffic(tiling, plane, patch, slots)
    box = box_traffic(tiling, shifted, patch, min(slots / math.prod(patch), 1))
    chunk, journey = _chunk_clocks(tiling, patch, steps, plain, box)
    work = work._replace(chunk_clocks=chunk, fill_clocks=max(journey - chunk, 0))
    blocks_us = Splitter(tiling, tiling.tiles, splitter.slots, work).blocks_us(splits)
    waste = CLOCKS.stretch_bytes / max(plain.stretch * tiling.problem.item_size, 32)
    waste += CLOCKS.lone_chunk * (tiling.lag == 1) / tiling.knobs.blocks
    memory_us = tiling.problem.nbytes(call.shape) / Ceilings.bytes_per_s * 1e6 * (1 + waste)
    return cost_of_blocks(memory_us, blocks_us, clocks_to_us(CLOCKS.start) + tiling.finish_us(splits))
