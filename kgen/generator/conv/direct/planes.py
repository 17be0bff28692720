"""Thin layers on contiguous planes: threads walk down strips of a tile in shared memory."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kgen.generator.conv.direct.base import (
    PLANAR_RATES,
    DirectStrategy,
    Work,
    contiguous_extent,
    points,
)
from kgen.generator.conv.direct.walk import Walk, can_walk
from kgen.generator.conv.forward import ConvSizes, conv_sizes, forward_layer, is_forward_like
from kgen.generator.conv.io import conv_io
from kgen.generator.formula import least, most, where
from kgen.generator.sizes import Divisor, Long, ceil_div, even_size, round_up
from kgen.generator.strategy import Cost, RemovedKnob, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import ITEM_SIZE, Call, Problem, Shape

MOST_PRODUCTS = 1280  # in a thread's loop
MOST_STRIPS = 32  # across a tile
MOST_SHARERS = 8  # threads that always share a strip's inputs, each with other output channels of its group
BUSY_THREADS = 256  # on each multiprocessor. With fewer, strips are cut shorter.


@dataclass(frozen=True)
class PlanesKnobs:
    threads: int
    width: int  # output channels of one thread, all in one group
    run: int  # its neighbouring columns in each
    rows: int  # the most steps that it takes down a plane


@dataclass(frozen=True)
class Region:
    """A tile in shared memory. Its pitches count elements, and equal the tensor's modulo 16 bytes (lib/boxes.cuh)."""

    row_pitch: int
    plane_pitch: int

    @classmethod
    def of(cls, rows: int, columns: int, width: int, pitch: int, whole: int, item_size: int) -> "Region":
        """`width` and `pitch` are the tensor's. `whole` is 1 if rows follow each other, and 2 if planes do too."""
        chunk = 16 // item_size

        def apart(length: int, alike: int) -> int:
            """Runs are copied in whole chunks, so no two may share one."""
            return length + chunk - 1 + (alike - length + 1) % chunk

        row_pitch = where(whole >= 1, width, apart(columns, width))
        return cls(row_pitch, where(whole >= 2, rows * width, apart(rows * row_pitch, pitch)))

    def nbytes(self, planes: int, item_size: int) -> int:
        return round_up(planes * self.plane_pitch * item_size + 32, 16)


@dataclass(frozen=True)
class PlanesSizes(ConvSizes):
    x_extent: Long  # elements from the input's first to its last
    # Of a tile.
    strips: Divisor
    bands: Divisor
    steps: int  # of a band
    channels: int
    weight_rows: int
    whole: int  # 1 if it has whole rows, and 2 if whole planes
    x_whole: int  # the same, but only 1 if the input's planes have gaps between them
    row_pitch: int
    plane_pitch: int
    out_row_pitch: int
    out_plane_pitch: int
    # Bytes into shared memory.
    output_region: int
    weights_region: int
    # Tiles of one batch item.
    tiles_across: Divisor
    tiles_down: Divisor
    channel_tiles: Divisor


class Planes(DirectStrategy[PlanesKnobs]):
    name = "direct_planes"
    template = "conv/direct/planes.cu.jinja"
    knobs_type = PlanesKnobs
    sizes_type = PlanesSizes
    knob_changes = (RemovedKnob("overlap"),)
    planar = True
    INPUT_REGION = 16

    def __init__(self, problem: Problem, target: Target, knobs: PlanesKnobs) -> None:
        super().__init__(problem, target, knobs)
        layer, io = self.layer, self.io
        self.walk = walk = Walk(layer, knobs.width, knobs.run)
        self.bulk = target.capability >= 90
        self.late_epilogue = bool(io.epilogue.streams) or len(io.results) > 1 or io.result_dtypes == ["bool"]
        self.x_size = ITEM_SIZE[problem.fusion.input_dtype or problem.dtype]
        self.staged_size = 4 if self.late_epilogue else ITEM_SIZE[io.result_dtypes[0]]
        sets = layer.group_out // knobs.width
        self.sharers = max(count for count in range(1, MOST_SHARERS + 1) if sets % count == 0)
        self.team_channels = self.sharers * knobs.width  # the fewest in a tile
        # How many strips and bands a tile may have. Those of a dilated layer come in interleaved sets.
        self.places = knobs.threads // (self.sharers * walk.spacing * walk.row_spacing)
        self.most_across = min(MOST_STRIPS // walk.spacing, self.places)
        row_values = knobs.width * len(io.epilogue.row_loads) + walk.in_width * len(io.prologue.row_loads)
        self.registers = 24 + walk.registers + row_values + 8 * (io.has_prologue or io.has_epilogue)
        self.least_blocks = self.resident_blocks(knobs.threads, 0, max(self.registers + 8, 64))

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_forward_like(problem) or problem.layer.rank != 2:
            return {}
        layer = forward_layer(problem)
        is_contiguous = problem.layout == problem.output_layout == "contiguous"
        if (
            not (is_contiguous and can_walk(layer))
            or layer.padding_mode != "zeros"
            or conv_io(problem).prologue.streams
        ):
            return {}
        return {
            "threads": (32, 64, 128, 256),
            "width": tuple(width for width in (1, 2, 3, 4, 8) if layer.group_out % width == 0),
            "run": (1, 2, 3, 4, 5, 7, 9, 11, 14),
            "rows": (1, 2, 4, 7, 8, 14, 16, 28),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterable[PlanesKnobs]:
        space = cls.space(problem, target)
        chosen = points(space, threads=(64, 128), width=space["width"][-3:], run=(1, 3, 5, 7), rows=(2, 4, 8, 16))
        return (PlanesKnobs(**point) for point in chosen)

    def legal(self) -> bool:
        if self.walk.products > MOST_PRODUCTS or self.registers > 255 or self.most_across < 1:
            return False
        # A tile's size is convex in its width, so the largest is at an end of the range of whole rows, or of parts.
        extremes = (1, self.most_across // 2 + 1, self.most_across)
        return all(self._most_bytes(across) <= self.target.shared_bytes for across in extremes)

    def _most_bytes(self, across: int) -> int:
        """A bound on the shared memory of a tile with the fewest channels, whatever the sizes and alignments."""
        walk, down = self.walk, ceil_div(self.places, across)
        gap = 32 * (across > self.most_across // 2)  # between parts of rows, which narrower tiles never have
        columns, steps = across * walk.spacing * walk.run, down * walk.row_spacing * self.knobs.rows
        # A tile that covers an axis also takes the inputs that no output needs: under a stride, or what is cropped.
        cropped = [sum(axis.padding) * self.layer.transposed for axis in (self.layer.vertical, self.layer)]
        in_rows = steps * walk.step_inputs + walk.row_span + cropped[0]
        in_columns = columns * walk.in_step + walk.column_span + cropped[1]
        inputs = self.layer.group_in * (in_rows * (in_columns * self.x_size + gap) + 32)
        outputs = self.team_channels * (
            steps * walk.step_outputs * (columns * walk.out_step * self.staged_size + gap) + 32
        )
        weights = walk.staged_weight_bytes(walk.weight_rows(self.team_channels), self.problem.item_size)
        return self.INPUT_REGION + inputs + outputs + weights + 96

    def schedule(self, call: Call) -> Schedule:
        layer, walk, sizes = self.layer, self.walk, conv_sizes(self.problem, call)
        all_across, all_steps = walk.strips(sizes) // walk.spacing, walk.steps(sizes)
        strips = sizes.batch * (layer.out_channels // walk.width) * walk.strips(sizes) * walk.row_spacing
        steps = even_size(
            all_steps, least(ceil_div(strips * all_steps, self.target.sms * BUSY_THREADS), self.knobs.rows)
        )
        all_down = ceil_div(all_steps, steps)
        across = even_size(all_across, self.most_across)
        down = even_size(all_down, self.places // across)
        tiles_across, tiles_down = ceil_div(all_across, across), ceil_div(all_down, down)
        whole = where(tiles_across == 1, where(tiles_down == 1, 2, 1), 0)
        x_whole = where(sizes.x_pitch == sizes.length, whole, least(whole, 1))

        columns, tile_steps = across * walk.spacing * walk.run, down * walk.row_spacing * steps
        in_columns = (columns - 1) * walk.in_step + walk.column_span + 1
        in_rows = least((tile_steps - 1) * walk.step_inputs + walk.row_span + 1, sizes.height)
        in_rows = where(whole == 2, sizes.height, in_rows)
        inputs = Region.of(in_rows, in_columns, sizes.width, sizes.x_pitch, x_whole, self.x_size)
        out_rows = least(tile_steps * walk.step_outputs, sizes.out_height)
        outputs = Region.of(
            out_rows, columns * walk.out_step, sizes.out_width, sizes.out_length, whole, self.staged_size
        )

        # As many channels as there are threads for, if two such blocks fit a multiprocessor.
        team_bytes = self._regions(inputs, outputs, self.team_channels)[-1]
        teams = most(least(self.places // (across * down), self.target.shared_bytes // 2 // team_bytes), 1)
        if layer.groups > 1 and layer.group_out > self.team_channels:
            teams = 1  # so that no tile straddles two groups
        channels = even_size(layer.out_channels // self.team_channels, teams) * self.team_channels
        output_region, weights_region, shared_bytes = self._regions(inputs, outputs, channels)
        channel_tiles = ceil_div(layer.out_channels, channels)
        blocks = sizes.batch * channel_tiles * tiles_down * tiles_across
        own = PlanesSizes(
            **vars(sizes),
            x_extent=contiguous_extent(layer, sizes),
            strips=across * walk.spacing,
            bands=down * walk.row_spacing,
            steps=steps,
            channels=channels,
            weight_rows=self._weight_rows(channels),
            whole=whole,
            x_whole=x_whole,
            **vars(inputs),
            out_row_pitch=outputs.row_pitch,
            out_plane_pitch=outputs.plane_pitch,
            output_region=output_region,
            weights_region=weights_region,
            tiles_across=tiles_across,
            tiles_down=tiles_down,
            channel_tiles=channel_tiles,
        )
        return Schedule(own, (self.launch(blocks, self.knobs.threads, shared_bytes),))

    def _in_channels(self, channels: int) -> int:
        """Of a tile with so many output channels."""
        return ceil_div(channels, self.layer.group_out) * self.layer.group_in

    def _weight_rows(self, channels: int) -> int:
        return self._in_channels(channels) if self.layer.transposed else channels

    def _regions(self, inputs: Region, outputs: Region, channels: int) -> tuple[int, int, int]:
        """The ends of the input, the output and the weights in shared memory."""
        input_end = self.INPUT_REGION + inputs.nbytes(self._in_channels(channels), self.x_size)
        output_end = input_end + outputs.nbytes(channels, self.staged_size)
        weights = self.walk.staged_weight_bytes(self._weight_rows(channels), self.problem.item_size)
        return input_end, output_end, output_end + weights

    def _bank_conflicts(self, sizes: PlanesSizes, column: int, step: int, plane: float, item_size: int) -> float:
        """How many turns one access of the first warp takes, given the distances between neighbouring columns, steps
        and output channels."""
        walk, words = self.walk, set()
        for lane in range(min(32, sizes.strips * sizes.bands * sizes.channels // walk.width)):
            rest, across = divmod(lane, sizes.strips)
            planes, down = divmod(rest, sizes.bands)
            x = across // walk.spacing * walk.run * walk.spacing + across % walk.spacing
            y = down // walk.row_spacing * sizes.steps * walk.row_spacing + down % walk.row_spacing
            words.add((x * column + y * step + int(planes * walk.width * plane)) * item_size // 4)
        return 1 + PLANAR_RATES.conflict_accesses * (max(Counter(word % 32 for word in words).values()) - 1)

    def cost(self, call: Call) -> Cost:
        walk, schedule = self.walk, self.schedule(call)
        sizes, launch = schedule.sizes, schedule.launches[0]
        assert isinstance(sizes, PlanesSizes)
        in_plane = sizes.plane_pitch * self.layer.group_in if self.layer.group_out == walk.width else 0
        reads = self._bank_conflicts(
            sizes, walk.in_step, walk.step_inputs * sizes.row_pitch, in_plane / walk.width, self.x_size
        )
        writes = self._bank_conflicts(
            sizes, walk.out_step, walk.step_outputs * sizes.out_row_pitch, sizes.out_plane_pitch, self.staged_size
        )
        is_one_band = sizes.bands * sizes.tiles_down == walk.row_spacing
        read_steps = sizes.steps + walk.pending * (0.5 if is_one_band else 1)
        reading = 10 * walk.step_inputs + walk.inputs * (3 + (self.x_size == 2)) + 3 * walk.pending * walk.step_inputs
        writing = 6 + walk.outputs * (2 + (self.staged_size == 2) + 10 * self.late_epilogue)
        warps = launch.threads // 32
        busy = ceil_div(sizes.strips * sizes.bands * sizes.channels // walk.width, 32) / warps
        walking = 1.5 * walk.weights + read_steps * reading + sizes.steps * (walk.products + writing)
        accesses = read_steps * walk.inputs * reads + sizes.steps * walk.outputs * writes + walk.weights
        work = Work(
            instructions=PLANAR_RATES.tile_instructions + busy * walking,
            accesses=busy * accesses + sizes.weights_region / 128 / warps,
            round_trips=3 + self.late_epilogue * sizes.steps * walk.outputs / 4,
            flight_bytes=sizes.weights_region / 3 / warps,
            registers=self.registers + 8,
            inputs=read_steps * walk.inputs,
            outputs=sizes.steps * walk.outputs,
        )
        overlap = walk.pending / (sizes.steps * sizes.bands) * (sizes.tiles_down > 1)  # read again, mostly from L2
        resident = self.resident_blocks(launch.threads, launch.shared_bytes, work.registers)
        traffic = 1 + PLANAR_RATES.row_overlap_traffic * overlap + PLANAR_RATES.few_blocks_traffic / resident
        cost = self.launch_cost(call, launch, work, traffic)
        # The first wave of blocks computes nothing while it loads, and the last moves nothing while it computes.
        waves = ceil_div(launch.blocks, self.target.sms * resident)
        ramp = PLANAR_RATES.ramp_share * min(cost.memory, cost.compute) / waves
        return replace(cost, latency=cost.latency + ramp)
