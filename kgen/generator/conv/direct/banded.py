"""Depthwise layers with large filters in 16-bit types: each row of a filter is a banded matrix for the tensor cores."""

from collections.abc import Iterable
from dataclasses import dataclass

from kgen.generator.conv.direct.base import DirectStrategy, TiledSizes, Work, overlap_values, points
from kgen.generator.conv.forward import conv_sizes, forward_layer, is_forward_like
from kgen.generator.sizes import Divisor, ceil_div, round_up
from kgen.generator.strategy import CLOCKS_PER_US, Cost, Schedule, Space, overlapped
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

LEAST_TAPS = 16  # with fewer, the float32 units keep up with memory
MOST_WINDOW = 64  # along either axis
MOST_TABLE_ENTRIES = 2560  # a warp holds them in registers
MOST_UNROLLED_PRODUCTS = 320
PRODUCT_CLOCKS, HALF_PRODUCT_CLOCKS = 6.2, 4.2  # of mma and mma_half_depth, on a quarter of a multiprocessor


@dataclass(frozen=True)
class BandedKnobs:
    channels: int  # of a block, with a warp for each
    repeats: int  # a tile has 16 times as many rows
    blocks: int  # and 8 times as many columns
    overlap: int = 0


@dataclass(frozen=True)
class BandedSizes(TiledSizes):
    bands: Divisor  # tiles down a plane


class Banded(DirectStrategy[BandedKnobs]):
    name = "direct_banded"
    template = "conv/direct/banded.cu.jinja"
    knobs_type = BandedKnobs
    sizes_type = BandedSizes
    planar = True

    def __init__(self, problem: Problem, target: Target, knobs: BandedKnobs) -> None:
        super().__init__(problem, target, knobs)
        layer = self.layer
        self.threads = 32 * knobs.channels
        self.band = ceil_div(layer.window + 7, 8)
        self.in_rows, self.in_blocks = 16 * knobs.repeats + layer.vertical.window - 1, knobs.blocks + self.band - 1
        self.in_pitch = 8 * (self.in_blocks | 1)  # odd, to spread over the banks
        self.outputs = 128 * knobs.repeats * knobs.blocks
        # The last matrix load of an odd number of blocks takes one more, which is never used.
        input_bytes = 2 * round_up(self.in_rows, knobs.repeats) * self.in_pitch + 16
        output_bytes = 128 * knobs.repeats * (knobs.blocks | 1) * (4 if self.io.has_epilogue else 2)
        self.table_entries = 8 * self.band * layer.vertical.kernel_size + 7
        self.tile_bytes = max(input_bytes, output_bytes)
        self.room_bytes = round_up(self.tile_bytes + 4 * self.table_entries, 16) | 16  # odd, like the pitch
        self.shared_bytes = knobs.channels * self.room_bytes + 64

        # An odd block of outputs starts in the middle of a pair of input blocks.
        odd_blocks = knobs.blocks // 2
        half_products = knobs.blocks if self.band % 2 else 2 * odd_blocks
        filter_rows = knobs.repeats * layer.vertical.kernel_size
        self.half_products = filter_rows * half_products
        self.products = filter_rows * (knobs.blocks * self.band - half_products) // 2
        self.steps = layer.vertical.window + knobs.repeats - 1
        self.unrolled_rows = self.steps if self.products + self.half_products <= MOST_UNROLLED_PRODUCTS else 1
        multiplying = 16 + self.outputs // 32 + 2 * self.in_blocks + 2 * self.band
        self.registers = max(multiplying, 52 + self.table_entries // 32 + self.fused_registers(8))
        self.least_blocks = self.resident_blocks(self.threads, self.shared_bytes, self.registers + 4)

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_forward_like(problem) or problem.layer.rank != 2 or problem.item_size != 2:
            return {}
        layer = forward_layer(problem)
        fits = all(axis.stride == 1 and axis.window <= MOST_WINDOW for axis in (layer, layer.vertical))
        if not (fits and layer.group_in == layer.group_out == 1 and layer.kernel_area >= LEAST_TAPS):
            return {}
        return {
            "channels": (1, 2, 4, 8, 16),
            "repeats": (1, 2, 3, 4),
            "blocks": (1, 2, 3, 4, 5, 6, 7, 8),
            "overlap": overlap_values(problem, target),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterable[BandedKnobs]:
        channels = (4, 8, 16) if "channels_last" in (problem.layout, problem.output_layout) else (1, 4)
        chosen = points(cls.space(problem, target), channels=channels, repeats=(1, 2, 4), blocks=(1, 2, 4, 7, 8))
        return (BandedKnobs(**point) for point in chosen)

    def legal(self) -> bool:
        return (
            self.table_entries <= MOST_TABLE_ENTRIES
            and self.registers <= min(232, 65536 // self.threads)
            and self.shared_bytes <= self.target.shared_bytes
        )

    def schedule(self, call: Call) -> Schedule:
        knobs, sizes = self.knobs, conv_sizes(self.problem, call)
        tiles, bands = ceil_div(sizes.out_width, 8 * knobs.blocks), ceil_div(sizes.out_height, 16 * knobs.repeats)
        blocks = sizes.batch * bands * tiles * ceil_div(self.layer.groups, knobs.channels)
        launch = self.launch(blocks, self.threads, self.shared_bytes)
        return Schedule(BandedSizes(**vars(sizes), tiles=tiles, bands=bands), (launch,))

    def cost(self, call: Call) -> Cost:
        knobs, io, schedule = self.knobs, self.io, self.schedule(call)
        sizes, launch = schedule.sizes, schedule.launches[0]
        assert isinstance(sizes, BandedSizes)
        # Of one lane.
        inputs = min(self.in_rows, sizes.height) * self.in_blocks / 4
        outputs = min(16 * knobs.repeats, sizes.out_height) * knobs.blocks / 4
        vector = min(knobs.channels, 8) if self.layer.groups % min(knobs.channels, 8) == 0 else 1
        in_vector = vector if self.problem.channels_last and not io.has_prologue else 1
        out_vector = vector if io.out_channels_last else 1
        # A channels-last access takes a cache line for each position.
        lines = inputs * (32 / knobs.channels if self.problem.channels_last else 2)
        lines += outputs * (32 / knobs.channels if io.out_channels_last else 2)
        matrix_loads, band_loads = self.steps * self.in_blocks / 2, knobs.repeats * self.table_entries / 8
        staging = inputs * (1 + 14 / in_vector) + outputs * (2 + 16 / out_vector) + self.table_entries / 2
        work = Work(
            instructions=150
            + staging
            + self.outputs / 16
            + matrix_loads
            + band_loads
            + self.products
            + self.half_products,
            accesses=2 * (lines + inputs + outputs + 4 * matrix_loads + band_loads),
            round_trips=1 + inputs / (10 * in_vector if in_vector > 1 or io.has_prologue else 32),
            flight_bytes=32 * min(inputs, 32),
            registers=self.registers,
            inputs=inputs,
            outputs=outputs,
            stores_along_rows=False,
        )
        is_last = self.problem.channels_last or io.out_channels_last
        cost = self.launch_cost(call, launch, work, traffic=1.1 + is_last * (16 / knobs.channels - 1) * 0.5)
        warps = ceil_div(ceil_div(launch.blocks, self.target.sms) * knobs.channels, 4)
        tensor = warps * (self.products * PRODUCT_CLOCKS + self.half_products * HALF_PRODUCT_CLOCKS) / CLOCKS_PER_US
        return Cost(cost.memory, overlapped(cost.compute, tensor), cost.latency)
