"""Thin layers with a channels-last output: lanes lie across channels, and each thread walks down a strip of a plane."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from kgen.generator.conv.direct.base import PLANAR_RATES, DirectStrategy, TiledSizes, Work, points
from kgen.generator.conv.direct.prefetch import PrefetchSizes, prefetch_values, with_prefetch
from kgen.generator.conv.direct.walk import Walk, can_walk
from kgen.generator.conv.forward import conv_sizes, forward_layer, is_forward_like
from kgen.generator.formula import cheapest, most
from kgen.generator.sizes import Divisor, Long, ceil_div, even_size
from kgen.generator.strategy import AddedKnob, Cost, RemovedKnob, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

MOST_WINDOW = 64  # of one output of a 1D layer
MOST_STRIDE = 8  # of a 1D layer
MOST_PRODUCTS = 1280  # in a thread's loop
MOST_CONTIGUOUS_INPUTS = 4  # channels. All lanes at one position then load the same elements.
MOST_PREFETCHED_BYTES = 7 * 2**20  # blocks read them slowly, while as much output fills L2
PREFETCHED_TRAFFIC = 0.9  # L2 then reads the input in order, and only once
BAND_CUTS = (1, 2, 3, 4, 7, 14, 64)  # into which a band may be cut, to fill the GPU evenly


@dataclass(frozen=True)
class ChannelsKnobs:
    threads: int
    width: int  # output channels of one thread
    run: int  # its neighbouring columns in each
    rows: int = 1  # the most steps that it takes down a plane
    ahead: int = 1  # steps whose loads are in flight
    prefetch: int = 0  # whether a block asks L2 for the input of the next


@dataclass(frozen=True)
class ChannelsSizes(TiledSizes, PrefetchSizes):
    units: Long  # threads in all
    bands: Divisor  # down a plane
    steps: int  # of a band


class Channels(DirectStrategy[ChannelsKnobs]):
    name = "direct_channels"
    template = "conv/direct/channels.cu.jinja"
    knobs_type = ChannelsKnobs
    sizes_type = ChannelsSizes
    knob_changes = (AddedKnob("rows", 1), AddedKnob("ahead", 1), AddedKnob("prefetch", 0), RemovedKnob("overlap"))
    planar = True

    def __init__(self, problem: Problem, target: Target, knobs: ChannelsKnobs) -> None:
        super().__init__(problem, target, knobs)
        layer, io, size = self.layer, self.io, problem.item_size
        self.walk = walk = Walk(layer, knobs.width, knobs.run, interleaves=self.planar_layer)
        self.lanes = ceil_div(layer.out_channels, knobs.width)
        self.piece = walk.in_width & -walk.in_width if problem.channels_last else 1  # channels in one load
        self.loads = walk.inputs // self.piece  # in a step
        loaded = knobs.ahead * self.loads * ceil_div(self.piece * size, 4) * (1 + len(io.prologue.streams))
        row_values = knobs.width * len(io.epilogue.row_loads) + walk.in_width * len(io.prologue.row_loads)
        if self.planar_layer:
            self.staged_rows = walk.weight_rows(knobs.threads * knobs.width)
            self.shared_bytes = walk.staged_weight_bytes(self.staged_rows, size)
            self.registers = 10 + walk.registers + loaded + row_values + walk.outputs * len(io.epilogue.streams)
        else:
            self.staged_rows = self.shared_bytes = 0
            loaded += knobs.run * len(io.epilogue.streams) * ceil_div(knobs.width * size, 4)
            converted = min(layer.window, layer.kernel_size + 2) * (size == 2)
            self.registers = 20 + loaded + knobs.width * (layer.kernel_size + converted + 2) + row_values
        self.least_blocks = self.resident_blocks(knobs.threads, self.shared_bytes, self.registers + 8)

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not (is_forward_like(problem) and problem.output_layout == "channels_last"):
            return {}
        layer = forward_layer(problem)
        widths = tuple(width for width in (1, 2, 4, 8) if width * problem.item_size <= 16)
        if problem.layer.rank == 1:
            is_depthwise = layer.group_in == layer.group_out == 1 and problem.channels_last and not layer.transposed
            if not is_depthwise or layer.window > MOST_WINDOW or layer.stride > MOST_STRIDE:
                return {}
            runs = (1, 2, 4, 6, 8, 12, 16, 24, 32)
            return {
                "threads": (64, 128, 256),
                "width": widths,
                "run": runs,
                "rows": (1,),
                "ahead": (1,),
                "prefetch": prefetch_values(problem, target),
            }
        if not can_walk(layer) or not (problem.channels_last or layer.in_channels <= MOST_CONTIGUOUS_INPUTS):
            return {}
        # A thread's channels are whole groups, or a part of one.
        widths = tuple(
            width
            for width in widths
            if layer.out_channels % width == 0 and max(width, layer.group_out) % min(width, layer.group_out) == 0
        )
        return {
            "threads": (64, 128, 256),
            "width": widths,
            "run": (1, 2, 3, 4, 5, 6, 7, 8, 14),
            "rows": (1, 4, 8, 16, 32, 64),
            "ahead": (1, 2, 3),
            "prefetch": prefetch_values(problem, target),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterable[ChannelsKnobs]:
        space = cls.space(problem, target)
        chosen = {"run": (1, 2, 4, 7, 8), "rows": (8, 32, 64), "ahead": (1, 2, 3)} if problem.layer.rank == 2 else {}
        yield from (ChannelsKnobs(**point) for point in points(space, threads=(128,), **chosen))
        if len(space["prefetch"]) > 1:  # it needs short bands
            short = points(space, threads=(128,), run=(4,), rows=(4,), ahead=(2,), prefetch=(1,))
            yield from (ChannelsKnobs(**point) for point in short)

    def legal(self) -> bool:
        return (
            self.walk.products * self.knobs.ahead <= MOST_PRODUCTS
            and self.registers <= (255 if self.planar_layer else 232)
            and self.shared_bytes <= self.target.shared_bytes
        )

    def schedule(self, call: Call) -> Schedule:
        knobs, walk, sizes = self.knobs, self.walk, conv_sizes(self.problem, call)
        tiles, steps, bands = walk.strips(sizes), 1, 1
        band_units = sizes.batch * tiles * self.lanes
        if self.planar_layer:
            steps = self._band_steps(walk.steps(sizes), band_units * walk.row_spacing)
            bands = ceil_div(walk.steps(sizes), steps) * walk.row_spacing
        units = band_units * bands
        launch = self.launch(ceil_div(units, knobs.threads), knobs.threads, self.shared_bytes)
        sizes = with_prefetch(
            self.problem, sizes, launch.blocks, self.target.sms * self.least_blocks, MOST_PREFETCHED_BYTES
        )
        return Schedule(ChannelsSizes(**vars(sizes), tiles=tiles, units=units, bands=bands, steps=steps), (launch,))

    def _band_steps(self, all_steps: int, band_units: int) -> int:
        """Long bands start less often, and short ones fill the GPU more evenly."""
        walk, knobs = self.walk, self.knobs
        start = (150 + 1.5 * walk.weights + 2.5 * walk.pending * walk.inputs) / (walk.products + 2.5 * walk.inputs)
        wave = self.target.sms * self.least_blocks * knobs.threads

        def band_time(steps: int) -> float:
            units = band_units * ceil_div(all_steps, steps)
            return (ceil_div(units, wave) + most(units / wave, 0.25)) * (steps + start)

        longest = even_size(all_steps, knobs.rows)
        return cheapest([(True, (ceil_div(longest, cuts),)) for cuts in BAND_CUTS], band_time)[1][0]

    def cost(self, call: Call) -> Cost:
        schedule = self.schedule(call)
        assert isinstance(schedule.sizes, ChannelsSizes)
        work, traffic = self._plane_work(schedule.sizes) if self.planar_layer else self._row_work()
        return self.launch_cost(call, schedule.launches[0], work, traffic)

    def _row_work(self) -> tuple[Work, float]:
        knobs, layer, size, window = self.knobs, self.layer, self.problem.item_size, self.walk.window
        lines = max(knobs.width * size / 4, 1)  # of one access by a warp
        inputs = window * (5 + knobs.width * (size == 2))
        work = Work(
            instructions=60
            + inputs
            + self.walk.products
            + knobs.width * (layer.kernel_size + 3)
            + knobs.run * (8 + knobs.width / 2),
            accesses=(window + knobs.run + layer.kernel_size**2 + knobs.width) * lines,
            round_trips=1,
            flight_bytes=32 * knobs.width * size * knobs.run * layer.stride,
            registers=self.registers,
            inputs=window * knobs.width,
            outputs=knobs.run * knobs.width,
            stores_along_rows=False,
        )
        overlap = window / (knobs.run * layer.stride) - 1  # neighbouring runs read it again, from L2
        return work, 0.9 + 0.1 * overlap + 0.03 / (knobs.width * size) + self.registers / 1500

    def _plane_work(self, sizes: ChannelsSizes) -> tuple[Work, float]:
        knobs, walk, size, rates = self.knobs, self.walk, self.problem.item_size, PLANAR_RATES
        steps, stores = sizes.steps, walk.outputs / knobs.width
        read_steps = steps + walk.pending * (1 if sizes.bands > walk.row_spacing else 0.5)
        reading = 22 * walk.step_inputs + 1.2 * self.loads + walk.inputs + 2 * walk.pending * walk.step_inputs
        writing = 6 + 2 * stores + walk.outputs / 2 * (size == 2)
        new_inputs = walk.inputs * walk.run * walk.in_step / walk.window  # that no neighbouring strip has
        work = Work(
            instructions=150 + 1.5 * walk.weights + read_steps * reading + steps * (walk.products + writing),
            accesses=read_steps * self.loads * max(self.piece * size / 4, 1) * 1.5
            + steps * stores * max(knobs.width * size / 4, 1),
            round_trips=1
            + read_steps / knobs.ahead * rates.row_wait_products / (rates.row_wait_products + walk.products),
            flight_bytes=32 * size * knobs.ahead * max(new_inputs / max(self.layer.group_out / knobs.width, 1), 1)
            + 16 * size * walk.outputs,
            registers=self.registers + 8,
            inputs=read_steps * walk.inputs,
            outputs=steps * walk.outputs,
            stores_along_rows=False,
        )
        # Neighbouring strips and bands read the overlap again, mostly from L2.
        across, down = walk.inputs / new_inputs - 1, walk.pending / steps * (sizes.bands > walk.row_spacing)
        if knobs.prefetch and sizes.is_prefetched(ceil_div(sizes.units, knobs.threads)):
            return replace(work, round_trips=1), PREFETCHED_TRAFFIC + rates.narrow_load_traffic / (knobs.width * size)
        overlaps = rates.column_overlap_traffic * across + rates.row_overlap_traffic * down
        return work, 1 + overlaps + rates.narrow_load_traffic / (knobs.width * size)
