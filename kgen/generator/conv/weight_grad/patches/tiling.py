"""What the knobs of the kernel over patches lead to: its tiles, its shared memory and its registers."""

from dataclasses import dataclass
from typing import NamedTuple

from kgen.generator.conv.ring import ring_bytes
from kgen.generator.conv.weight_grad.patches.shapes import Features, make_box, unfolded_features
from kgen.generator.conv.weight_grad.tensor_cores import (
    StagedStrategy,
    channels_touched,
    launch_registers,
    registers_left,
    tf32_terms,
)
from kgen.generator.sizes import ceil_div, round_up
from kgen.generator.targets import Target
from kgen.ops import Axis
from kgen.problems import Problem

BYTES_IN_FLIGHT = 32 * 1024  # that keep a multiprocessor's share of the memory busy
CROWDING_BYTES = 195 * 1024  # more shared memory than this leaves 28 KiB of L1 cache, and not 60
HELPER_REGISTERS = 56  # the fewest that a helper can work with
MAX_TAPS = 1024
UNFOLDED_CHANNELS = 16  # with this many, octets of channels waste little


@dataclass(frozen=True)
class PatchKnobs:
    warpgroups: int  # of consumers
    repeats: int  # times 64 rows for each warpgroup
    columns: int
    depth: int  # the most positions of a patch
    width: int  # of the patch that the box has room for
    stages: int
    helpers: int  # threads that fill the stages
    blocks: int  # on one multiprocessor
    unfold: int  # 1: the columns of the filter count as channels
    wgmma: int  # 0: mma.sync
    mirror: int = 0  # 1: the two sides trade places


class BoxLayout(NamedTuple):
    """The features of a block of the box. The rest count elements: between slots, features and blocks, and in all."""

    block_features: int
    slot_step: int
    feature_step: int
    block_step: int
    elements: int


class Registers(NamedTuple):
    consumer: int
    helper: int
    moved: bool  # from helpers to consumers, after the launch


class PatchTiling(StagedStrategy[PatchKnobs]):
    def __init__(self, problem: Problem, target: Target, knobs: PatchKnobs) -> None:
        super().__init__(problem, target, knobs, knobs.mirror)
        self.half, self.unit, self.terms = problem.item_size == 2, 16 // problem.item_size, tf32_terms(problem)
        self.plain_transposed = self.half and self.plain_interleaved
        wants_pairs = self.half and not self.shifted_interleaved and (self.layer.transposed or self.io.reads_only_x)
        self.box = make_box(self.layer, knobs.depth, min(knobs.width, knobs.depth), knobs.unfold > 0, wants_pairs)
        self.threads = 128 * knobs.warpgroups + knobs.helpers
        self._cut_tiles()
        self.layout, self.stores_vectors = self._lay_out_box(), self._has_runs_of_eight()
        self._share_bias()
        self._share_memory()
        self._share_registers()

    def _cut_tiles(self) -> None:
        knobs = self.knobs
        self.band_taps = taps = self.layer.vertical.kernel_size if knobs.unfold else self.taps
        self.features = Features(self.shifted_channels)
        if knobs.unfold:
            self.features = unfolded_features(self.layer, self.shifted_interleaved, self.unit)
        octets, room = ceil_div(self.features.total, 8), 8 * knobs.warpgroups * knobs.repeats
        self.row_tiles = ceil_div(octets * taps, room)
        whole = ceil_div(octets, self.row_tiles) * taps  # with these, no octet is in two tiles
        self.tile_bands = whole if whole <= room else room
        self.tile_octets = min(channels_touched(self.tile_bands, taps), octets)
        self.column_tiles = ceil_div(self.plain_channels, knobs.columns)
        self.tiles = self.layer.groups * self.row_tiles * self.column_tiles

    def _lay_out_box(self) -> BoxLayout:
        """So that the consumers' loads meet no bank twice, and copied lines stay together."""
        slots, octets = self.box.phases * self.box.phase_slots, self.tile_octets
        odd_slots = round_up(slots + 4, 8) - 4  # an odd number of fours
        if not (self.shifted_interleaved or self.knobs.unfold):
            if self.half:
                return BoxLayout(8, 8, 1, 8 * odd_slots, 8 * octets * odd_slots)
            return BoxLayout(8, 1, odd_slots, 8 * odd_slots, 8 * octets * odd_slots)
        is_swizzled = self.half and (octets in (2, 4) or octets % 8 == 0)
        width = 8 * (min(octets, 8) if is_swizzled else octets | 1)
        block = width * round_up(slots, 8)
        return BoxLayout(width, width, 1, block, ceil_div(8 * octets, width) * block)

    def _has_runs_of_eight(self) -> bool:
        """Whether each tile's weights lie in dw in aligned runs of eight."""
        layer = self.layer
        if self.mirrored:
            return False
        if self.knobs.unfold:
            run = layer.kernel_size * (self.shifted_channels if self.shifted_interleaved else 1)
            is_alike = self.weights_interleaved == self.shifted_interleaved
            return is_alike and run % 8 == 0 and self.features.run == run
        return self.shifted_channels % 8 == 0 and (self.weights_interleaved or self.tile_bands % self.taps == 0)

    def _share_bias(self) -> None:
        """See conv/weight_grad/patches/bias.cuh."""
        knobs, layer = self.knobs, self.layer
        is_tiled = all(map(_tiles_its_output, (layer, layer.vertical)))
        self.sums_boxes = layer.bias and layer.transposed and is_tiled and self.layout.feature_step == 1
        self.sums_boxes &= not knobs.unfold
        self.bias_channels, self.bias_ways = (knobs.columns, 8) if self.layer.bias else (8, 1)
        if self.sums_boxes:
            self.bias_channels = 8 * ceil_div(self.tile_octets, self.column_tiles)
            self.bias_ways = min(max(knobs.helpers * self.unit // self.bias_channels // 8 * 8, 8), 32)
        elif layer.bias and layer.transposed:
            share = ceil_div(self.shifted_channels, self.row_tiles * self.column_tiles)
            self.bias_channels = round_up(share, 2 * self.unit if self.shifted_interleaved else 8)
            lines = self.bias_channels // self.unit if self.shifted_interleaved else self.bias_channels
            self.bias_ways = max(knobs.helpers // lines, 1 if self.shifted_interleaved else 8)

    def _share_memory(self) -> None:
        knobs = self.knobs
        staged_rows = (64 if self.stores_vectors else 72) * knobs.warpgroups * knobs.repeats
        self.staging_pitch = round_up(staged_rows - 4, 16) + 4
        columns = round_up(knobs.columns, 64) if self.plain_transposed else self.terms * knobs.columns
        elements, words = columns * knobs.depth + self.layout.elements, knobs.depth + 2 * self.unit + 2
        stage = round_up(elements * self.problem.item_size + 4 * words, 1024)
        room = (self.target.shared_bytes + 1024) // knobs.blocks - 1024
        self.most_stages = (room - self._other_bytes(8)) // stage
        # A round of stores takes about as long for any number of columns, so they get what the stages leave.
        stages, uncrowded = knobs.stages * stage, CROWDING_BYTES // knobs.blocks
        spare = (min(room, uncrowded) if stages + self._other_bytes(8) <= uncrowded else room) - stages
        counts = (count for count in range(64, 8, -8) if knobs.columns % count == 0)
        self.stored_columns = next((count for count in counts if self._other_bytes(count) <= spare), 8)
        self.shared_bytes = stages + self._other_bytes(self.stored_columns)
        prepares = not self.half or self.layer.bias or self.io.has_prologue
        self.lag = min(1 + ceil_div(BYTES_IN_FLIGHT, stage * knobs.blocks), knobs.stages - 1) if prepares else 0

    def _other_bytes(self, stored_columns: int) -> int:
        """The shared memory beside the stages."""
        sums = self.bias_ways * (self.bias_channels + 4) + stored_columns * self.staging_pitch
        return round_up(256 + ring_bytes(self.knobs.stages) + 4 * sums, 1024)  # 256 covers `zeros` and its padding

    def _share_registers(self) -> None:
        knobs, consumers = self.knobs, 128 * self.knobs.warpgroups
        self.launch_registers = launch = launch_registers(self.threads * knobs.blocks)
        each_repeat = self.terms * (knobs.columns // 2 + 8) + (1 if self.half else 3)  # sums, fragments and offsets
        self.needed_registers = round_up(knobs.repeats * each_repeat + (24 if knobs.wgmma else 40), 8)
        self.registers = Registers(launch, launch, False)
        if knobs.wgmma and self.needed_registers > launch:
            helper = registers_left(launch, knobs.helpers, consumers, self.needed_registers)
            self.registers = Registers(registers_left(launch, consumers, knobs.helpers, helper), helper, True)
        self.loads_in_flight = min(max((self.registers.helper - 44) // 8 * 8, 8), 48)

    def has_registers(self) -> bool:
        return (
            self.registers.helper >= HELPER_REGISTERS
            and self.needed_registers <= self.registers.consumer
            and self.knobs.columns // 2 + 32 <= self.launch_registers  # ptxas fits each wgmma in those at launch
        )

    def legal(self) -> bool:
        knobs = self.knobs
        return (
            knobs.width <= knobs.depth
            and (not knobs.unfold or self.shifted_channels < UNFOLDED_CHANNELS)
            and self.band_taps <= MAX_TAPS
            and knobs.stages <= self.most_stages
            and self.has_registers()
            and self.tiles * self.max_splits < 2**31
        )


def _tiles_its_output(axis: Axis) -> bool:
    """Whether the `stride` taps after a transposed layer's padding meet each position of its output exactly once."""
    fills = axis.window + axis.output_padding - sum(axis.padding) <= axis.stride
    return axis.dilation == 1 and axis.padding[0] + axis.stride <= axis.kernel_size and fills
