"""Small groups on channels-last planes in 16-bit types, on tensor cores, with each warp's weights in its registers."""

from collections.abc import Iterable
from dataclasses import dataclass

from kgen.generator.conv.direct.base import (
    PLANAR_RATES,
    DirectStrategy,
    TiledSizes,
    Work,
    in_step,
    out_step,
    points,
    span,
)
from kgen.generator.conv.forward import conv_sizes, forward_layer, is_forward_like
from kgen.generator.conv.io import conv_io
from kgen.generator.formula import least
from kgen.generator.sizes import Divisor, Long, ceil_div, round_up
from kgen.generator.strategy import Cost, RemovedKnob, Schedule, Space
from kgen.generator.targets import Target
from kgen.ops import RowConv
from kgen.problems import Call, Problem, Shape

MOST_WEIGHT_REGISTERS = 144
MOST_STRIDE = 2
MOST_WARPS = 16


@dataclass(frozen=True)
class GroupsKnobs:
    sets: int  # of a block. A set is one group, or as many small ones as have 8 channels.
    sharers: int  # warps for each set
    rows: int  # of a tile; a transposed layer's outputs are its stride times as many
    columns: int  # likewise
    stages: int  # tiles of the input in shared memory


@dataclass(frozen=True)
class GroupsSizes(TiledSizes):
    bands: Divisor  # tiles down a plane
    all_tiles: Long  # of the whole batch


def _set_channels(layer: RowConv) -> tuple[int, int]:
    return max(layer.group_in, 8), max(layer.group_out, 8)


def _weight_registers(layer: RowConv) -> int:
    inputs, outputs = _set_channels(layer)
    return layer.kernel_area * inputs * outputs // 64


def _splits_sectors(layer: RowConv, sets: int) -> bool:
    """Whether blocks with so many sets write parts of the same 32 bytes."""
    channels = sets * _set_channels(layer)[1]
    return channels % 16 > 0 and channels < layer.out_channels


class Groups(DirectStrategy[GroupsKnobs]):
    name = "direct_groups"
    template = "conv/direct/groups.cu.jinja"
    knobs_type = GroupsKnobs
    sizes_type = GroupsSizes
    knob_changes = (RemovedKnob("overlap"),)
    planar = True

    def __init__(self, problem: Problem, target: Target, knobs: GroupsKnobs) -> None:
        super().__init__(problem, target, knobs)
        layer, io = self.layer, self.io
        self.set_in, self.set_out = _set_channels(layer)
        self.threads = 32 * knobs.sets * knobs.sharers
        step_inputs, self.step_outputs = (1, layer.vertical.stride) if layer.transposed else (layer.vertical.stride, 1)
        self.in_rows = (knobs.rows - 1) * step_inputs + span(layer.vertical, layer.transposed) + 1
        self.in_columns = (knobs.columns - 1) * in_step(layer) + span(layer, layer.transposed) + 1
        self.outputs = knobs.rows * knobs.columns * self.step_outputs * out_step(layer)  # of a tile, in one channel
        # Odd multiples of 8 elements spread over the banks.
        self.in_pitch, self.out_pitch = knobs.sets * self.set_in | 8, knobs.sets * self.set_out | 8
        self.in_tile = self.in_rows * round_up(self.in_columns, in_step(layer)) * self.in_pitch
        staged_bytes = self.outputs * self.out_pitch * (4 if io.has_epilogue else 2)
        self.shared_bytes = 2 * knobs.stages * self.in_tile + staged_bytes
        self.registers = 56 + _weight_registers(layer) + self.fused_registers(16) + 8 * len(io.epilogue.row_loads)
        self.least_blocks = self.resident_blocks(self.threads, self.shared_bytes, self.registers)

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_forward_like(problem) or problem.layer.rank != 2 or problem.item_size != 2:
            return {}
        if not problem.layout == problem.output_layout == "channels_last" or conv_io(problem).has_prologue:
            return {}
        layer = forward_layer(problem)
        is_small = layer.group_in == layer.group_out in (2, 4) and layer.in_channels % 8 == 0
        is_whole = layer.group_in % 8 == layer.group_out % 8 == 0
        fits = (
            _weight_registers(layer) <= MOST_WEIGHT_REGISTERS
            and max(layer.stride, layer.vertical.stride) <= MOST_STRIDE
        )
        if not (layer.groups > 1 and (is_small or is_whole) and fits):
            return {}
        sets = layer.in_channels // _set_channels(layer)[0]
        return {
            "sets": tuple(count for count in range(1, MOST_WARPS + 1) if sets % count == 0),
            "sharers": (1, 2, 4),
            "rows": (2, 4, 7, 8, 14),
            "columns": (4, 7, 8, 14, 16, 28),
            "stages": (1, 2, 3),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterable[GroupsKnobs]:
        space, layer = cls.space(problem, target), forward_layer(problem)
        set_in = _set_channels(layer)[0]
        # A block's channels should be about a cache line, and best whole sectors.
        nearest = sorted(space["sets"], key=lambda count: abs(count * set_in - 72))
        sets = (*nearest[:2], *[count for count in nearest if not _splits_sectors(layer, count)][:1])
        chosen = points(space, sets=sets, rows=(2, 4, 7, 8), columns=(7, 8, 14, 16), stages=(1, 2))
        return (
            GroupsKnobs(**point) for point in chosen if point["sets"] * point["sharers"] >= 4 or point["sharers"] == 4
        )

    def legal(self) -> bool:
        warps = self.threads // 32
        return (
            warps <= MOST_WARPS
            and self.registers <= min(512 // ceil_div(warps, 4), 255)
            and self.shared_bytes <= self.target.shared_bytes
        )

    def schedule(self, call: Call) -> Schedule:
        knobs, sizes = self.knobs, conv_sizes(self.problem, call)
        tiles = ceil_div(sizes.out_width, knobs.columns * out_step(self.layer))
        bands = ceil_div(sizes.out_height, knobs.rows * self.step_outputs)
        all_tiles, slabs = sizes.batch * bands * tiles, self.layer.out_channels // (knobs.sets * self.set_out)
        blocks = slabs * least(all_tiles, max(self.target.sms * self.least_blocks // slabs, 1))
        own = GroupsSizes(**vars(sizes), tiles=tiles, bands=bands, all_tiles=all_tiles)
        return Schedule(own, (self.launch(blocks, self.threads, self.shared_bytes),))

    def cost(self, call: Call) -> Cost:
        layer, knobs, schedule = self.layer, self.knobs, self.schedule(call)
        sizes, launch = schedule.sizes, schedule.launches[0]
        assert isinstance(sizes, GroupsSizes)
        turns = ceil_div(sizes.all_tiles * layer.out_channels // (knobs.sets * self.set_out), launch.blocks)
        # Of one warp, in one tile.
        loads = self.in_rows * self.in_columns * self.set_in / 256 / knobs.sharers
        stores = self.outputs * self.set_out / 256 / knobs.sharers
        places, weights = ceil_div(knobs.rows * knobs.columns, 16 * knobs.sharers), _weight_registers(layer)
        products, matrix_loads = places * weights / 2, places * layer.kernel_area * self.set_in / 16
        work = Work(
            instructions=60
            + 4 * weights
            + turns * (100 + 25 * loads + 35 * stores + 15 * places + products + 2 * matrix_loads),
            accesses=2 * turns * (8 * loads + 12 * stores + 5 * matrix_loads),
            round_trips=1 + turns * 2 / knobs.stages,
            flight_bytes=512 * loads * knobs.stages / 2,
            registers=self.registers,
            inputs=0,
            outputs=8 * turns * stores,
            stores_along_rows=False,
            tensor_products=turns * products,
        )
        overlap = (
            sizes.tiles * sizes.bands * self.in_rows * self.in_columns / sizes.length - 1
        )  # read again, mostly from L2
        written = layer.out_channels * sizes.out_length
        splits_sectors = _splits_sectors(layer, knobs.sets)
        split = (
            splits_sectors * PLANAR_RATES.split_sector_traffic * written / (written + layer.in_channels * sizes.length)
        )
        in_turn = PLANAR_RATES.few_blocks_traffic / self.least_blocks
        return self.launch_cost(
            call,
            launch,
            work,
            traffic=1
            + PLANAR_RATES.row_overlap_traffic * max(overlap, 0)
            + 4 / (knobs.sets * self.set_in)
            + split
            + in_turn,
        )
