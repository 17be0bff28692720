"""What the strategies on the float32 units share: the geometry of taps, and the cost of a grid of warps."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from kgen.generator.conv.forward import ConvSizes, forward_layer
from kgen.generator.conv.io import conv_io
from kgen.generator.fitted import fitted
from kgen.generator.sizes import Divisor, ceil_div, round_up
from kgen.generator.strategy import CLOCKS_PER_US, Cost, Knobs, Launch, Space, Strategy, overlapped
from kgen.generator.targets import Ceilings, Target
from kgen.ops import Axis, RowConv
from kgen.problems import Call, Problem


@dataclass(frozen=True)
class DirectRates:
    """What the cost of a grid of warps depends on. Each rank fits its own values."""

    round_trip_us: float = 0.4  # of a load that misses the caches
    block_start_us: float = 0.02
    lone_warp_clocks: float = 1.6  # for each instruction
    access_clocks: float = 0.5
    sm_bytes_per_clock: float = 40  # the most that one multiprocessor moves
    full_flight_bytes: float = 16 * 1024  # of loads in flight on each multiprocessor, to keep the memory busy
    product_clocks: float = 6.2  # of one mma, on a quarter of a multiprocessor
    instruction_clocks: float = 0.9
    few_warps_clocks: float = 1.4  # further ones for each instruction, divided by the warps on a multiprocessor
    lesser_share: float = 0.3  # of instructions or accesses, whichever take less time, that is not hidden
    hiding: float = 3.7  # how well a busy multiprocessor hides a warp's waits
    block_rate_us: float = 0.0006  # between the starts of two blocks, on the whole GPU


@dataclass(frozen=True)
class RowRates(DirectRates):
    """Those of 1D layers, and the rates of their own strategies."""

    scattered_accesses: float = 3.0  # for each cache line of a channels-last load that takes a few channels
    fragment_accesses: float = 3.0  # for each 128 bytes of shared memory that direct_toeplitz reads or writes
    across_instructions: float = 1.4  # of direct_across, for each one that is counted
    crowded_slowdown: float = 1.0  # of direct_small, once its blocks take several waves


@dataclass(frozen=True)
class PlanarRates(DirectRates):
    """The same for 2D layers, and the rates of their own strategies. Traffic counts as a share of the least."""

    column_overlap_traffic: float = 0.04  # for inputs that neighbouring strips both read
    row_overlap_traffic: float = 0.2  # the same for bands
    narrow_load_traffic: float = 0.1  # divided by the bytes of a lane's load
    row_wait_products: float = 100  # in a step, at which half of the wait for a row is hidden
    few_warps_traffic: float = 0.3  # divided by the warps on a multiprocessor
    few_blocks_traffic: float = 0.15  # divided by the blocks on one, where each loads, computes and stores in turn
    split_sector_traffic: float = 0.4  # of output whose sectors two blocks share
    sector_accesses: float = 1.0  # for each sector that a scattered store touches
    spill_slowdown: float = 0.1  # of a kernel that needs nearly all registers
    tile_instructions: float = 300  # with which a block of direct_planes starts
    ramp_share: float = 0.5  # of one wave's memory or compute time there, that nothing overlaps
    conflict_accesses: float = 1.0  # for each turn that a bank conflict adds


RATES, PLANAR_RATES = fitted(RowRates), fitted(PlanarRates)


def in_step(layer: RowConv) -> int:
    """Inputs between two columns. conv/direct/taps.cuh says what a column is."""
    return 1 if layer.transposed else layer.stride


def out_step(layer: RowConv) -> int:
    return layer.stride if layer.transposed else 1


def tap_offset(layer: RowConv, tap: int) -> int:
    reach = tap * layer.dilation - layer.padding[0]
    return -(reach // layer.stride) if layer.transposed else reach


def offset_range(layer: RowConv) -> tuple[int, int]:
    """The least and the greatest offset of a tap."""
    ends = tap_offset(layer, 0), tap_offset(layer, layer.kernel_size - 1)
    return min(ends), max(ends)


def span(axis: Axis, transposed: bool) -> int:
    """Inputs from a column's first to its last."""
    if not transposed:
        return axis.window - 1
    return (axis.window - 1 - axis.padding[0]) // axis.stride - -axis.padding[0] // axis.stride


def contiguous_extent(layer: RowConv, sizes: ConvSizes) -> int:
    """Elements from the first of a contiguous input, which may be a slice, to its last."""
    return (sizes.batch - 1) * sizes.x_batch_stride + (layer.in_channels - 1) * sizes.x_pitch + sizes.length


def depths(count: int, most: int) -> tuple[int, ...]:
    """Numbers of input channels for one step that divide `count`."""
    sizes = (size for size in range(1, most + 1) if count % size == 0)
    return tuple(size for size in sizes if size.bit_count() == 1 or count % 8)


def channel_tiles(count: int, most: int) -> tuple[int, ...]:
    """Numbers of output channels for one thread that waste little of `count`."""
    sizes = {size for size in (1, 2, 4, 8, 16) if size <= count} | {count}
    sizes |= {size for size in (3, 5, 6, 10) if count % size == 0 and count % 16}
    return tuple(sorted(size for size in sizes if size <= most))


def points(space: Space, **chosen: tuple[int, ...]) -> Iterator[dict[str, int]]:
    """Every point of `space`, with some knobs held to those of the chosen values that it has."""
    chosen = {"prefetch": (0,)} | chosen
    axes = [[v for v in values if v in chosen.get(name, values)] or values[-1:] for name, values in space.items()]
    return (dict(zip(space, point, strict=True)) for point in itertools.product(*axes))


@dataclass(frozen=True)
class TiledSizes(ConvSizes):
    tiles: Divisor  # along one row


@dataclass(frozen=True)
class Work:
    """What one warp does."""

    instructions: float
    accesses: float  # of the L1 cache and shared memory, 128 bytes at most each
    round_trips: float  # waits for global memory, one after the other
    flight_bytes: float  # that it loads at once
    registers: int
    inputs: float  # elements of one thread that go through the prologue
    outputs: float  # and through the epilogue
    stores_along_rows: bool = True  # whether neighbouring lanes store neighbouring positions
    tensor_products: float = 0  # of mma


class DirectStrategy(Strategy[Knobs]):
    fuses = True
    may_overlap = True  # whether its launch starts while the one before it ends, on GPUs that can

    def __init__(self, problem: Problem, target: Target, knobs: Any) -> None:
        super().__init__(problem, target, knobs)
        self.layer, self.io = forward_layer(problem), conv_io(problem)
        self.planar_layer = problem.layer.rank == 2

    def launch(self, blocks: int, threads: int, shared_bytes: int = 0) -> Launch:
        """The kernel must call take_turn() of lib/overlap.cuh."""
        overlaps = self.may_overlap and self.target.capability >= 90
        return Launch(self.name, blocks, threads, shared_bytes, overlaps=overlaps)

    def fused_registers(self, outputs: int) -> int:
        """What the prologue and the epilogue add, where the latter works on `outputs` elements at once."""
        io = self.io
        held = outputs * (len(io.epilogue.streams) + len(io.results) - 1) + len(io.epilogue.row_loads)
        return held + 8 * (io.has_prologue or io.has_epilogue)

    def resident_blocks(self, threads: int, shared_bytes: int, registers: int) -> int:
        """Blocks on one multiprocessor. As a launch bound, it sets how far ahead the compiler may load."""
        scheduler_warps = 512 // round_up(min(registers, 255), 8)  # each of the four has its own registers
        return max(min(self.target.blocks_per_sm(threads, shared_bytes), 4 * scheduler_warps // (threads // 32)), 1)

    def _with_fusion(self, work: Work) -> Work:
        io = self.io
        if not (io.has_prologue or io.has_epilogue or io.out_channels_last):
            return work
        streams = len(io.epilogue.streams)
        scattered = io.out_channels_last and work.stores_along_rows  # each lane then writes a sector of its own
        accesses = work.inputs * len(io.prologue.streams) / 2 + work.outputs * (streams + len(io.results)) * (
            32 * scattered
        )
        return replace(
            work,
            instructions=work.instructions
            + work.inputs * io.input_instructions
            + work.outputs * io.output_instructions,
            accesses=work.accesses + accesses,
            round_trips=work.round_trips + bool(streams),
        )

    def launch_cost(self, call: Call, launch: Launch, work: Work, traffic: float = 1.0) -> Cost:
        """`traffic` is the bytes moved, as a multiple of the least."""
        work, rates = self._with_fusion(work), PLANAR_RATES if self.planar_layer else RATES
        target, warps = self.target, launch.threads // 32
        blocks = ceil_div(launch.blocks, target.sms)  # on the busiest multiprocessor
        fitting = self.resident_blocks(launch.threads, launch.shared_bytes, work.registers)
        resident = min(blocks, fitting)
        if self.planar_layer:
            traffic += PLANAR_RATES.few_warps_traffic / (fitting * warps)
            traffic += PLANAR_RATES.spill_slowdown * (work.registers > 232)
        nbytes = self.problem.nbytes(call.shape) * traffic
        starved = min(rates.full_flight_bytes / (fitting * warps * work.flight_bytes), 8)
        memory = max(
            nbytes / Ceilings.bytes_per_s * 1e6 * max(starved, 1) ** 0.5,
            nbytes / launch.blocks * blocks / rates.sm_bytes_per_clock / CLOCKS_PER_US,
        )
        issue = (
            ceil_div(blocks * warps, 4)
            * work.instructions
            * (rates.instruction_clocks + rates.few_warps_clocks / (resident * warps))
        )
        if work.tensor_products:
            issue = overlapped(issue, ceil_div(blocks * warps, 4) * work.tensor_products * rates.product_clocks)
        lesser, greater = sorted((issue, blocks * warps * work.accesses * rates.access_clocks))
        compute = max((greater + rates.lesser_share * lesser) / CLOCKS_PER_US, launch.blocks * rates.block_rate_us)
        # A warp's own time counts only as far as other warps do not fill it.
        warp_us = work.round_trips * rates.round_trip_us + work.instructions * rates.lone_warp_clocks / CLOCKS_PER_US
        waiting = warp_us * ceil_div(blocks, resident) + blocks * rates.block_start_us
        exposed = waiting * waiting / (waiting + rates.hiding * max(memory, compute))
        return Cost(memory, compute, Ceilings.launch_us + exposed)
