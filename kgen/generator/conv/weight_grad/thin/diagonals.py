"""Weight gradients of large depthwise filters, on tensor cores, in 1D and 2D. Only for 16-bit types."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.generator.conv.forward import row_conv
from kgen.generator.conv.weight_grad.base import (
    RATES,
    Plane,
    SplitSizes,
    SplitStrategy,
    clocks_to_us,
    even_tiles,
    is_weight_grad,
    side_channels,
    side_planes,
)
from kgen.generator.conv.weight_grad.tensor_cores import MAX_STEPS
from kgen.generator.conv.weight_grad.thin.limits import MAX_MMAS, MAX_STEP, UNIT, resident_blocks
from kgen.generator.fitted import fitted
from kgen.generator.formula import least, most, where
from kgen.generator.sizes import Divisor, ceil_div, even_size, round_up
from kgen.generator.strategy import Cost, Launch, Schedule, Space, overlapped
from kgen.generator.targets import Ceilings, Target
from kgen.problems import Call, Problem, Shape

MAX_WARPS = 16
MAX_GROUP_PAIRS = 16  # of a plain and a shifted channel; each has blocks of its own
LEAST_TAPS = {1: 16, 2: 5}  # in a row of the filter, by rank


@dataclass(frozen=True)
class DiagonalsRates:
    """In clocks, unless the name says otherwise."""

    product: float = 6  # of one scheduler, which issues little else meanwhile
    lone_warp: float = 2  # for each instruction, where no other warp hides it
    each_panel: float = 130  # instructions around a panel's copies and products
    each_slice: float = 45  # instructions, likewise
    copy: float = 24  # instructions for a unit
    loaded_unit: float = 90  # instructions for a unit that passes through registers
    gathered_element: float = 1.2  # for an element of a channels-last side
    start: float = 1500
    diagonal: float = 12  # to add up one product's diagonals
    halo: float = 0.3  # the share of what two panels read that costs as much as a read from memory


DIAGONALS = fitted(DiagonalsRates)


@dataclass(frozen=True)
class DiagonalsSizes(SplitSizes):
    row_panels: Divisor  # side by side in a plane


@dataclass(frozen=True)
class DiagonalsKnobs:
    rows: int  # a panel's plain rows, columns and batch items
    columns: int
    items: int
    tap_rows: int  # a warp's part of the filter
    taps: int
    ways: int  # warps that share each such part
    stages: int


def _fitting(sizes: tuple[int, ...], size: int, count: int) -> list[int]:
    """The `count` sizes that waste the least of a plane's `size`, where each piece also costs something."""
    return sorted(sizes, key=lambda each: ceil_div(size, each) * (each + 8))[:count]


class Diagonals(SplitStrategy[DiagonalsKnobs]):
    name = "wgrad_diagonals"
    template = "conv/weight_grad/thin/diagonals.cu.jinja"
    knobs_type = DiagonalsKnobs
    OVERLAPS = False
    sizes_type = DiagonalsSizes
    planar = True

    def __init__(self, problem: Problem, target: Target, knobs: DiagonalsKnobs) -> None:
        super().__init__(problem, target, knobs)
        layer, vertical = self.layer, self.layer.vertical
        self.tap_warps = even_size(ceil_div(vertical.kernel_size, knobs.tap_rows), MAX_WARPS)
        self.warps, block_tap_rows = self.tap_warps * knobs.ways, self.tap_warps * knobs.tap_rows
        self.tap_row_tiles = ceil_div(vertical.kernel_size, block_tap_rows)
        self.tap_tiles = ceil_div(layer.kernel_size, knobs.taps)
        self.split_blocks = layer.weight_shape[0] * self.shifted_channels * self.tap_row_tiles * self.tap_tiles
        self.slices = ceil_div(knobs.rows * knobs.items, 16)
        reach = -layer.padding[0] % UNIT + (knobs.taps - 1) * layer.dilation
        self.distances = (reach + 7 * layer.stride) // UNIT + 2
        self.heights = knobs.rows, (knobs.rows - 1) * vertical.stride + (block_tap_rows - 1) * vertical.dilation + 1
        self.units = knobs.columns // UNIT, ((knobs.columns - 1) * layer.stride + reach) // UNIT + 1
        self.products = knobs.tap_rows * self.units[0] * self.distances / 2  # in a slice
        pitches = self.units[0] | 1, self.units[1] + 1 | 1
        panel = knobs.items * (self.heights[0] * pitches[0] + self.heights[1] * pitches[1])
        final = 4 * self.warps * (knobs.tap_rows * knobs.taps + 128 * self.distances)
        self.shared_bytes = max(16 * (knobs.stages * panel + sum(pitches)), final)
        fused = 16 * (self.io.has_prologue + len(self.io.prologue.streams))
        self.registers = round_up(knobs.tap_rows * (4 * self.distances + 5) + 2 * self.units[0] + fused + 44, 8)
        self.resident = resident_blocks(target, self.warps, self.shared_bytes, self.registers)

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_weight_grad(problem) or problem.item_size != 2:
            return {}
        layer, is_planar = row_conv(problem), problem.layer.rank == 2
        if layer.kernel_size < LEAST_TAPS[problem.layer.rank] or math.prod(side_channels(layer)) > MAX_GROUP_PAIRS:
            return {}
        if max(layer.stride, layer.dilation) > UNIT or max(layer.vertical.stride, layer.vertical.dilation) > MAX_STEP:
            return {}
        # A later tile's columns must be aligned as the first's are.
        taps = {min(tile, layer.kernel_size) for tile in even_tiles(layer.kernel_size, (32, 64, 128, 256), UNIT)}
        return {
            "rows": (4, 8, 14, 16, 28, 32, 56, 64) if is_planar else (1,),
            "columns": (8, 16, 32, 56, 64) if is_planar else (32, 64, 128, 256),
            "items": (1, 2, 4, 8, 16) if is_planar else (8, 16, 32, 64),
            "tap_rows": even_tiles(layer.vertical.kernel_size, (1, 2, 3, 4, 7)),
            "taps": tuple(sorted(taps)),
            "ways": (1, 2, 4, 8),
            "stages": (2, 3, 4),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[DiagonalsKnobs]:
        space, layer = cls.space(problem, target), row_conv(problem)
        plain, _ = side_planes(layer, shape)
        panels = itertools.product(_fitting(space["rows"], plain.height, 2), _fitting(space["columns"], plain.width, 2))
        for (rows, columns), tap_rows, taps in itertools.product(panels, space["tap_rows"][-3:], space["taps"][-2:]):
            tap_warps = ceil_div(layer.vertical.kernel_size, tap_rows)
            for warps, slices in itertools.product((4, 8), (1, 4, 8) if rows == 1 else (4, 8)):
                ways = 1 << max(min(warps // tap_warps, slices), 1).bit_length() - 1
                items = min(space["items"], key=lambda each: abs(each * rows - 16 * slices))
                yield DiagonalsKnobs(rows, columns, items, tap_rows, taps, ways, 2 + (slices < 8))

    def legal(self) -> bool:
        return (
            self.warps <= MAX_WARPS
            and self.knobs.ways <= self.slices
            and max(self.units) <= 32 * self.warps
            and self.resident > 0
            and self.products <= MAX_MMAS
            and self.split_blocks < 2**31 // self.max_splits
        )

    def _panels(self, call: Call) -> tuple[int, int, int]:
        """Side by side, in a plane, and in the batch."""
        plain, _ = side_planes(self.layer, call.shape)
        in_row = ceil_div(plain.width, self.knobs.columns)
        in_plane = in_row * ceil_div(plain.height, self.knobs.rows)
        return in_row, in_plane, in_plane * ceil_div(call.shape[0], self.knobs.items)

    def _splits(self, panels: int) -> int:
        steps = panels * ceil_div(self.slices, self.knobs.ways) * ceil_div(self.units[0], 2)  # of one sum
        accurate = ceil_div(steps, MAX_STEPS[self.problem.dtype])
        room = self.resident * self.target.sms // self.split_blocks
        splits = least(most(room, accurate), self.max_splits, panels)
        panel_us = max(clocks_to_us(self.slices * self.products * DIAGONALS.product), RATES.round_trip_us / 2)
        saved = (panels - ceil_div(panels, splits)) * panel_us
        return where((saved > self.finish_us(splits)) | (accurate > 1), even_size(panels, splits), 1)

    def schedule(self, call: Call) -> Schedule:
        in_row, in_plane, panels = self._panels(call)
        splits = self._splits(panels)
        launch = Launch("correlate", self.split_blocks * splits, 32 * self.warps, self.shared_bytes)
        return self.split_schedule(call, in_plane, splits, launch, row_panels=in_row)

    def _fetch(self, side: int, plane: Plane) -> tuple[float, float, float]:
        """A warp's instructions, its waits for loads, and the block's L1 clocks. Side 0 is the plain one."""
        layer, threads = self.layer, 32 * self.warps
        passes = ceil_div(self.knobs.items * self.heights[side], threads // self.units[side])
        is_x, interleaved = side != layer.transposed, (self.plain_interleaved, self.shifted_interleaved)[side]
        units = self.knobs.items * min(self.heights[side], plane.height) * self.units[side]
        grain = math.gcd(plane.width, UNIT)
        is_mapped = side and layer.padding_mode != "zeros"
        if grain > 1 and not (interleaved or is_mapped or (is_x and self.io.has_prologue)):
            return passes * (DIAGONALS.copy + 3 * UNIT / grain), 0, units / grain
        elements = self.knobs.items * min(self.heights[side], plane.height) * min(self.units[side] * UNIT, plane.width)
        instructions = DIAGONALS.loaded_unit + is_x * UNIT * self.io.input_instructions
        return passes * instructions, passes, elements * DIAGONALS.gathered_element if interleaved else units

    def cost(self, call: Call) -> Cost:
        knobs, layer = self.knobs, self.layer
        planes = side_planes(layer, call.shape)
        in_row, in_plane, panels = self._panels(call)
        splits = self._splits(panels)
        blocks = ceil_div(self.split_blocks * splits, self.target.sms)  # on the busiest multiprocessor
        rounds, turns, warps = ceil_div(panels, splits), ceil_div(blocks, self.resident), blocks * self.warps
        fetching, waits, accesses = map(sum, zip(*(self._fetch(*each) for each in enumerate(planes)), strict=True))
        # Where a panel spans the row, it leaves out the shifted units that are all padding.
        is_whole_row = in_row == self.tap_tiles == 1 and layer.padding_mode == "zeros"
        real = min((self.units[0] * layer.stride + 1) / self.units[1], 1) if is_whole_row else 1
        loads = (knobs.tap_rows * self.units[1] * real + self.units[0]) / 2
        slices = ceil_div(self.slices, knobs.ways)
        products = slices * self.products * (1 + real) / 2 * DIAGONALS.product
        others = DIAGONALS.each_panel + fetching + slices * (DIAGONALS.each_slice + 3 * knobs.tap_rows + loads)
        compute = rounds * overlapped(
            ceil_div(warps, 4) * (products + others),
            turns * (products + DIAGONALS.lone_warp * others),
            warps * slices * loads * 4 * layer.vertical.stride + blocks * accesses,
        )
        rows_read = self.heights[1] / (knobs.rows * layer.vertical.stride) if in_plane > in_row else 1
        columns_read = self.units[1] / (self.units[0] * layer.stride) if in_row > 1 else 1
        readers = self.tap_tiles * self.tap_row_tiles * (self.plain_channels + self.shifted_channels) / 2
        memory = self.problem.nbytes(call.shape) / Ceilings.bytes_per_s * 1e6
        memory *= 1 + DIAGONALS.halo * (readers * (1 + max(rows_read * columns_read, 1)) / 2 - 1)
        waiting = rounds * turns * RATES.round_trip_us * max(waits, 1 / (knobs.stages - 1))
        ends = turns * (DIAGONALS.start + DIAGONALS.diagonal * knobs.tap_rows * (self.distances + 8))
        latency = Ceilings.launch_us + clocks_to_us(ends) + self.finish_us(splits)
        return Cost(overlapped(memory, waiting), clocks_to_us(compute), latency)
