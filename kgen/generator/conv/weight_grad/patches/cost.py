"""How long the kernel over patches takes, which also decides its number of splits."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from kgen.generator.conv.weight_grad.base import Plane, clocks_to_us, side_planes
from kgen.generator.conv.weight_grad.patches.shapes import Patch, choose_patch
from kgen.generator.conv.weight_grad.patches.tiling import PatchTiling
from kgen.generator.conv.weight_grad.tensor_cores import Splitter, Workload, cost_of_blocks
from kgen.generator.fitted import fitted
from kgen.generator.sizes import ceil_div
from kgen.generator.strategy import Cost, overlapped
from kgen.generator.targets import Ceilings
from kgen.problems import Call


@dataclass(frozen=True)
class PatchClocks:
    """What things cost one multiprocessor of an H100."""

    wgmma: float = 1.15  # for each clock at the tensor cores' peak
    mma: float = 1.6
    narrowest: float = 16  # a product of 64 rows, however few its columns
    access: float = 1.0  # to 128 bytes of shared memory
    copy: float = 3  # a warp's asynchronous copy, beside its bytes
    load: float = 2  # a warp's load of single elements
    fetched_sector: float = 0.5  # from L2
    fetched_stretch: float = 0.9
    issue: float = 1.1
    helper_instruction: float = 3.0  # one after the other in a warp
    step: float = 70  # the least between a warpgroup's steps
    handover: float = 200  # its pause between chunks
    round_trip: float = 900  # of a load
    stored_sector: float = 1.5
    stored_round: float = 200
    start: float = 3500
    stretch_bytes: float = 12  # not clocks: the memory traffic that is wasted for each stretch that is read


CLOCKS = fitted(PatchClocks)


class Traffic(NamedTuple):
    """One panel of a chunk, on its way to shared memory."""

    elements: float
    stretch: float  # elements that are contiguous in global memory
    grain: int  # elements of one copy; 0 if they go through registers
    instructions: float  # for each grain, or for each element in registers


def patch_for(tiling: PatchTiling, call: Call) -> tuple[Plane, Patch]:
    plane = side_planes(tiling.layer, call.shape)[0]
    grain = 1 if tiling.plain_interleaved else tiling.unit
    return plane, choose_patch(
        tiling.box, call.shape[0], plane, 2 * tiling.unit, grain, grain > 1 or tiling.knobs.unfold > 0
    )


def _grain(tiling: PatchTiling, is_x: bool, *alignments: int) -> int:
    grain = math.gcd(tiling.unit, *alignments)
    return grain if grain > tiling.half and (tiling.io.reads_only_x or not is_x) else 0


def _plain_traffic(tiling: PatchTiling, plane: Plane, patch: Patch, slots: float) -> Traffic:
    columns, is_x = tiling.plain_channels / tiling.column_tiles, tiling.layer.transposed
    if tiling.plain_interleaved:
        grain = _grain(tiling, is_x, tiling.plain_channels)
        return Traffic(slots * columns, columns, grain, 12 if grain else 6)
    whole = patch.columns == plane.width
    run = patch.rows * patch.columns if whole else patch.columns
    grain = _grain(tiling, is_x, run, plane.length if whole else plane.width)
    return Traffic(slots * columns, run, grain, 7)


def _box_traffic(tiling: PatchTiling, patch: Patch, share: float) -> Traffic:
    """`share` is how much of a full patch the average one has."""
    box, is_x = tiling.box, not tiling.layer.transposed
    width = min(8 * tiling.tile_octets, tiling.features.total)
    elements = share * patch.items * box.phases * box.slots(patch.rows, patch.columns) * width
    if tiling.knobs.unfold:
        grain = _grain(tiling, is_x, tiling.features.grain)
        return Traffic(elements, patch.columns * tiling.features.run, grain, 14 if grain else 20)
    if tiling.shifted_interleaved:
        grain = _grain(tiling, is_x, tiling.shifted_channels)
        return Traffic(elements, width, grain, 12 if grain else 6)
    return Traffic(elements, (patch.columns + box.horizontal.halo) * box.horizontal.phases, _grain(tiling, is_x, 1), 5)


def _tensor_clocks(tiling: PatchTiling) -> float:
    """Of one step."""
    knobs = tiling.knobs
    products = knobs.warpgroups * knobs.repeats * (2 * tiling.terms - 1)
    return products * max(knobs.columns / 2, CLOCKS.narrowest) * (CLOCKS.wgmma if knobs.wgmma else CLOCKS.mma)


def _chunk_clocks(tiling: PatchTiling, plane: Plane, patch: Patch, steps: float) -> tuple[float, float]:
    """From one of a block's chunks to the next, and from a chunk's first copy to its last product."""
    knobs, io, size, slots = tiling.knobs, tiling.io, tiling.problem.item_size, steps * 2 * tiling.unit
    plain = _plain_traffic(tiling, plane, patch, slots)
    box = _box_traffic(tiling, patch, min(slots / math.prod(patch), 1))
    fragments, products = steps * knobs.warpgroups * knobs.repeats, 2 * tiling.terms - 1

    # A gather meets some banks twice where it crosses the end of a row of the patch.
    conflicts = 1 + (tiling.box.horizontal.halo > 0 and patch.columns % tiling.unit > 0) * tiling.unit / patch.columns
    reads = products * knobs.columns / (4 if knobs.wgmma else knobs.repeats) + 16 * conflicts + 4 / knobs.repeats
    summed = tiling.layer.bias / tiling.row_tiles
    accesses = fragments * reads + plain.elements * size / 128 * (summed if tiling.half else 1 + tiling.terms)
    shared = fetched = waits = 0.0
    helping = 150 * knobs.helpers + plain.elements * (2 * summed if tiling.half else 2.5 * tiling.terms + 1)
    for panel in (plain, box):
        moves = panel.elements / (panel.grain or 1)
        accesses += panel.elements * size / 128
        shared += moves / 32 * (CLOCKS.copy if panel.grain else CLOCKS.load)
        fetched += panel.elements * (size / 32 * CLOCKS.fetched_sector + CLOCKS.fetched_stretch / panel.stretch)
        helping += moves * panel.instructions
        waits += 0 if panel.grain else math.ceil(moves / knobs.helpers / tiling.loads_in_flight)
    helping += (plain if tiling.layer.transposed else box).elements * (io.input_instructions + 4) * io.has_prologue
    if tiling.layer.bias and tiling.layer.transposed:
        waits += 1 + tiling.bias_channels * slots * tiling.box.phases * size / 4 // (
            knobs.helpers * tiling.loads_in_flight
        )

    gathering = 8 + knobs.repeats * (4 if tiling.half else 9 + 4 * tiling.terms**2)
    gathering += 0 if knobs.wgmma else products * knobs.columns * (knobs.repeats + 1) // 16
    issue = CLOCKS.issue * (helping / 128 + knobs.warpgroups * (60 + steps * gathering))
    tensor, shared = steps * _tensor_clocks(tiling), shared + accesses * CLOCKS.access
    helper = helping / knobs.helpers * CLOCKS.helper_instruction + waits * CLOCKS.round_trip
    consumer = overlapped(steps * CLOCKS.step, tensor / knobs.warpgroups) + CLOCKS.handover
    arrival = max(helper, fetched) + CLOCKS.round_trip * (plain.grain > 0 or box.grain > 0)
    busiest = knobs.blocks * overlapped(tensor, shared, fetched, issue)
    return overlapped(busiest, helper, consumer, arrival / (tiling.lag or knobs.stages - 1)), arrival + max(
        consumer, tensor, shared
    )


def _tile_clocks(tiling: PatchTiling) -> float:
    knobs = tiling.knobs
    stores = knobs.blocks * tiling.tile_bands * knobs.columns * CLOCKS.stored_sector
    return stores + knobs.columns / tiling.stored_columns * CLOCKS.stored_round


def splitter_for(tiling: PatchTiling, batch: int, plane: Plane, patch: Patch) -> Splitter:
    """It also runs on symbols, so it times a step by a rule of thumb."""
    knobs, groups = tiling.knobs, ceil_div(batch, patch.items)
    chunks, steps = groups * patch.in_plane(plane), groups * patch.steps(plane, 2 * tiling.unit)
    step = knobs.blocks * max(1.4 * _tensor_clocks(tiling), 1.5 * (knobs.columns + 8 * tiling.tile_octets))
    work = Workload(chunks, steps, step * steps / chunks + CLOCKS.handover, _tile_clocks(tiling), 0.0)
    return Splitter(tiling, tiling.tiles, tiling.target.sms * knobs.blocks, work)


def patches_cost(tiling: PatchTiling, call: Call) -> Cost:
    plane, patch = patch_for(tiling, call)
    splitter = splitter_for(tiling, call.shape[0], plane, patch)
    splits, work = splitter.best(), splitter.work
    chunk, journey = _chunk_clocks(tiling, plane, patch, work.steps / work.chunks)
    work = work._replace(chunk_clocks=chunk, fill_clocks=max(journey - chunk, 0))
    blocks_us = Splitter(tiling, tiling.tiles, splitter.slots, work).blocks_us(splits)
    stretch = _plain_traffic(tiling, plane, patch, 1).stretch * tiling.problem.item_size
    memory = (
        tiling.problem.nbytes(call.shape) / Ceilings.bytes_per_s * 1e6 * (1 + CLOCKS.stretch_bytes / max(stretch, 32))
    )
    return cost_of_blocks(memory, blocks_us, clocks_to_us(CLOCKS.start) + tiling.finish_us(splits))
