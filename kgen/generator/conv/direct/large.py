"""Depthwise layers with large filters, from padded tiles in shared memory: 16-bit types use the tensor cores."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from kgen.generator.conv.direct.base import (
    PLANAR_RATES,
    DirectStrategy,
    TiledSizes,
    Work,
    offset_range,
    points,
)
from kgen.generator.conv.direct.prefetch import PrefetchSizes, prefetch_values, with_prefetch
from kgen.generator.conv.forward import conv_sizes, forward_layer, is_forward_like
from kgen.generator.conv.io import conv_io
from kgen.generator.sizes import Divisor, ceil_div, round_up
from kgen.generator.strategy import Cost, RemovedKnob, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

LEAST_TAPS = 16  # with fewer, a filter in registers keeps up with memory
MOST_WINDOW = 64  # along either axis
MOST_TABLE_ENTRIES = 2560  # a warp holds them in registers
MOST_UNROLLED_PRODUCTS = 320  # on tensor cores
MOST_LOOP_PRODUCTS = 1800  # on the float32 units
MOST_PREFETCHED_BYTES = 14 * 2**20
HALF_DEPTH_SHARE = 0.68  # the time of mma_half_depth, over that of mma


@dataclass(frozen=True)
class LargeKnobs:
    channels: int  # of a block
    turns: int  # channels of one warp
    repeats: int  # a tile has 16 times as many rows
    blocks: int  # and 8 times as many columns
    copies: int  # whether contiguous rows come by asynchronous copies
    prefetch: int = 0  # whether a block asks L2 for the input of the next


@dataclass(frozen=True)
class LargeSizes(TiledSizes, PrefetchSizes):
    bands: Divisor  # tiles down a plane


@dataclass(frozen=True)
class Products:
    """How a warp multiplies its tile."""

    table_entries: int  # of its filter in shared memory
    registers: int  # for the operands
    instructions: float
    accesses: float
    tensor_products: float
    unrolls_rows: bool


class LargeFilter(DirectStrategy[LargeKnobs]):
    template = "conv/direct/large.cu.jinja"
    knobs_type = LargeKnobs
    sizes_type = LargeSizes
    knob_changes = (RemovedKnob("overlap"),)
    planar = True
    item_size: ClassVar[int]
    products_header: ClassVar[str]

    def __init__(self, problem: Problem, target: Target, knobs: LargeKnobs) -> None:
        super().__init__(problem, target, knobs)
        layer, size = self.layer, self.item_size
        self.warps = max(knobs.channels // knobs.turns, 1)
        self.threads = 32 * self.warps
        self.skew = offset_range(layer)[0] % (16 // size) * knobs.copies
        self.band = ceil_div(self.skew + layer.window + 7, 8)
        self.in_rows, self.in_blocks = 16 * knobs.repeats + layer.vertical.window - 1, knobs.blocks + self.band - 1
        self.steps = layer.vertical.window + knobs.repeats - 1
        self.products = products = self.plan_products()
        self.unrolled_rows = self.steps if products.unrolls_rows else 1

        # Pitches are odd multiples of what a row's lanes access at once, to spread over the banks.
        self.in_pitch = 4 * (self.in_blocks * size // 2 | 1)
        self.out_pitch = 8 * (knobs.blocks | 1) if size == 2 else 8 * knobs.blocks + 4
        # The last matrix load of an odd number of blocks takes one more, which is never used.
        input_bytes = 4 * round_up(self.in_rows, knobs.repeats) * self.in_pitch + 16
        self.tile_bytes = max(input_bytes, 16 * knobs.repeats * self.out_pitch * (4 if self.io.has_epilogue else size))
        self.room_bytes = round_up(self.tile_bytes + 4 * products.table_entries, 16) | 16
        self.shared_bytes = knobs.channels * self.room_bytes + 128

        multiplying = 16 + 4 * knobs.repeats * knobs.blocks + products.registers
        self.registers = max(
            multiplying, 52 + knobs.turns * products.table_entries // 32 + self.fused_registers(16 // size)
        )
        self.least_blocks = self.resident_blocks(self.threads, self.shared_bytes, self.registers + 4)

    @abstractmethod
    def plan_products(self) -> Products: ...

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_forward_like(problem) or problem.layer.rank != 2 or problem.item_size != cls.item_size:
            return {}
        layer = forward_layer(problem)
        fits = all(axis.stride == 1 and axis.window <= MOST_WINDOW for axis in (layer, layer.vertical))
        # The tiles also turn one layout into the other, which no kernel for small filters does.
        is_worthwhile = layer.kernel_area >= LEAST_TAPS or problem.layout != problem.output_layout
        if not (fits and layer.group_in == layer.group_out == 1 and is_worthwhile):
            return {}
        can_copy = not (problem.channels_last or conv_io(problem).has_prologue) and layer.padding_mode == "zeros"
        return {
            "channels": (1, 2, 4, 8, 16, 32),
            "turns": (1, 2, 4, 8),
            "repeats": (1, 2, 3, 4),
            "blocks": (1, 2, 3, 4, 5, 6, 7, 8),
            "copies": (0, 1) if can_copy else (0,),
            "prefetch": prefetch_values(problem, target),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterable[LargeKnobs]:
        is_last = "channels_last" in (problem.layout, problem.output_layout)
        teams = (
            {"channels": (8, 16, 32), "turns": (1, 2, 4), "prefetch": (1,)}
            if is_last
            else {"channels": (1, 4), "turns": (1,)}
        )
        chosen = points(cls.space(problem, target), repeats=(1, 2, 4), blocks=(1, 2, 4, 7, 8), **teams)
        return (LargeKnobs(**point) for point in chosen)

    def legal(self) -> bool:
        return (
            self.knobs.turns <= self.knobs.channels
            and self.knobs.turns * self.products.table_entries <= MOST_TABLE_ENTRIES
            and self.registers <= min(232, 65536 // self.threads)
            and self.shared_bytes <= self.target.shared_bytes
        )

    def schedule(self, call: Call) -> Schedule:
        knobs, sizes = self.knobs, conv_sizes(self.problem, call)
        tiles, bands = ceil_div(sizes.out_width, 8 * knobs.blocks), ceil_div(sizes.out_height, 16 * knobs.repeats)
        blocks = sizes.batch * bands * tiles * ceil_div(self.layer.groups, knobs.channels)
        launch = self.launch(blocks, self.threads, self.shared_bytes)
        sizes = with_prefetch(self.problem, sizes, blocks, self.target.sms * self.least_blocks, MOST_PREFETCHED_BYTES)
        return Schedule(LargeSizes(**vars(sizes), tiles=tiles, bands=bands), (launch,))

    def cost(self, call: Call) -> Cost:
        knobs, io, products, schedule = self.knobs, self.io, self.products, self.schedule(call)
        sizes = schedule.sizes
        assert isinstance(sizes, LargeSizes)
        # Of one lane.
        inputs = min(self.in_rows, sizes.height) * self.in_blocks / 4
        outputs = min(16 * knobs.repeats, sizes.out_height) * knobs.blocks / 4
        vector = min(knobs.channels, 16 // self.item_size)
        vector = vector if self.layer.groups % vector == 0 else 1
        in_vector = vector if self.problem.channels_last and not io.has_prologue else 1
        out_vector = vector if io.out_channels_last else 1
        # A channels-last access takes a cache line for each position.
        lines = inputs * (32 / knobs.channels if self.problem.channels_last else 2)
        lines += outputs * (32 / knobs.channels if io.out_channels_last else 2)
        in_wait = inputs / (10 * in_vector if in_vector > 1 or io.has_prologue else 32)
        row_vector = math.gcd(16 // self.item_size, sizes.width)
        if knobs.copies and row_vector * self.item_size >= 4:
            in_vector, in_wait, lines = row_vector, 0, lines - inputs * 1.5
        if not io.out_channels_last:
            out_vector = math.gcd(16 // self.item_size, sizes.out_width)
        staging = inputs * (1 + 14 / in_vector) + outputs * (1 + 16 / out_vector) + products.table_entries / 2
        work = Work(
            instructions=150 + knobs.turns * (staging + 8 * knobs.repeats * knobs.blocks + products.instructions),
            accesses=2 * knobs.turns * (lines + inputs + outputs + products.accesses),
            round_trips=1 + knobs.turns * in_wait,
            flight_bytes=32 * min(inputs, 32),
            registers=self.registers,
            inputs=knobs.turns * inputs,
            outputs=knobs.turns * outputs,
            stores_along_rows=False,
            tensor_products=knobs.turns * products.tensor_products,
        )
        is_last = self.problem.channels_last or io.out_channels_last
        unused = max(32 / (knobs.channels * self.item_size) - 1, 0) * is_last  # of each sector
        launch = schedule.launches[0]
        is_prefetched = knobs.prefetch and sizes.is_prefetched(launch.blocks)
        # A prefetched slice is whole rows, so it holds only part of a narrower tile's input.
        missed = 1 - 1 / sizes.tiles if is_prefetched else 1
        in_turn = missed * PLANAR_RATES.few_blocks_traffic / self.least_blocks**0.5
        return self.launch_cost(call, launch, work, traffic=1 + 0.5 * unused + 2 * in_turn)


class Banded(LargeFilter):
    name = "direct_banded"
    item_size = 2
    products_header = "large_banded.cuh"

    def plan_products(self) -> Products:
        blocks, filter_rows = self.knobs.blocks, self.knobs.repeats * self.layer.vertical.kernel_size
        # An odd block of outputs starts in the middle of a pair of input blocks.
        halves = filter_rows * (blocks if self.band % 2 else blocks // 2 * 2)
        wholes = (filter_rows * blocks * self.band - halves) // 2
        matrix_loads, band_loads = self.steps * self.in_blocks / 2, filter_rows * self.band
        return Products(
            table_entries=8 * self.band * self.layer.vertical.kernel_size + 7,
            registers=2 * self.in_blocks + 2 * self.band,
            instructions=matrix_loads + band_loads + wholes + halves,
            accesses=4 * matrix_loads + band_loads,
            tensor_products=wholes + HALF_DEPTH_SHARE * halves,
            unrolls_rows=wholes + halves <= MOST_UNROLLED_PRODUCTS,
        )


class Large(LargeFilter):
    name = "direct_large"
    item_size = 4
    products_header = "large_floats.cuh"

    @property
    def loop_products(self) -> int:
        return 4 * self.knobs.blocks * self.knobs.repeats * self.layer.kernel_size

    def plan_products(self) -> Products:
        layer, knobs = self.layer, self.knobs
        window, row, rows = (
            4 * knobs.blocks + self.skew + layer.window,
            round_up(layer.kernel_size, 4),
            layer.vertical.kernel_size,
        )
        input_loads, weight_loads = self.steps * window / 4, knobs.repeats * rows * row / 4
        return Products(
            table_entries=rows * row,
            registers=window + 8,
            instructions=rows * self.loop_products + input_loads + weight_loads + 10 * self.steps,
            accesses=4 * input_loads + 2 * weight_loads,
            tensor_products=0,
            unrolls_rows=rows * self.loop_products <= MOST_LOOP_PRODUCTS // 2,
        )

    def legal(self) -> bool:
        return super().legal() and self.loop_products <= MOST_LOOP_PRODUCTS
