"""Short filters on one or a few input channels, from aligned vectors to aligned vectors, in registers alone."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from kgen.generator.conv.direct.base import (
    DirectStrategy,
    Work,
    contiguous_extent,
    in_step,
    out_step,
    points,
)
from kgen.generator.conv.forward import ConvSizes, conv_sizes, forward_layer, is_forward_like
from kgen.generator.conv.io import conv_io
from kgen.generator.formula import gcd, least, most
from kgen.generator.sizes import Divisor, Long, ceil_div, round_up
from kgen.generator.strategy import Cost, RemovedKnob, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

MOST_WEIGHTS = 48  # of one output channel
MOST_INPUTS = 112  # of one thread
MOST_PRODUCTS = 640
MOST_PLANAR_INPUTS = 160  # of one thread of a 2D layer
LEAST_PLANAR_OUTPUTS = 4  # channels of a group, which share the slow load of a 2D window


@dataclass(frozen=True)
class StreamKnobs:
    threads: int
    vectors: int  # of 16 bytes of output, for one thread
    spread: int  # a group's output channels are shared out until each multiprocessor has about this many warps


@dataclass(frozen=True)
class StreamSizes(ConvSizes):
    x_extent: Long  # elements from the input's first to its last
    span: Divisor  # threads along one row
    channel_step: Divisor  # between output channels whose rows are aligned alike
    channel_sets: Divisor  # threads that share such channels
    rounds: int  # output channels of one thread
    units: Long  # threads in all
    columns: Divisor  # of an output plane


def _serves(problem: Problem) -> bool:
    layer = forward_layer(problem)
    if layer.group_in * (layer.kernel_area + out_step(layer) - 1) > MOST_WEIGHTS:
        return False
    if problem.layer.rank == 2:
        is_wide = layer.group_out >= LEAST_PLANAR_OUTPUTS
        return is_wide and not layer.transposed and problem.output_layout == "contiguous"
    reads_vectors = not problem.channels_last and conv_io(problem).reads_only_x
    return reads_vectors and layer.window <= MOST_INPUTS and min(out_step(layer), layer.dilation) == 1


class Stream(DirectStrategy[StreamKnobs]):
    name = "direct_stream"
    template = "conv/direct/stream.cu.jinja"
    knobs_type = StreamKnobs
    sizes_type = StreamSizes
    knob_changes = (RemovedKnob("overlap"),)
    planar = True

    def __init__(self, problem: Problem, target: Target, knobs: StreamKnobs) -> None:
        super().__init__(problem, target, knobs)
        layer, self.vector = self.layer, 16 // problem.item_size
        if self.planar_layer:
            self.window = self.vector * layer.kernel_area
        elif layer.transposed:
            self.window = (layer.window - 1) // layer.stride + ceil_div(self.vector - 1, layer.stride) + 1
        else:
            self.window = (self.vector - 1) * layer.stride + layer.window
        self.windows = knobs.vectors * layer.group_in
        self.loads = ceil_div(self.window + self.vector - 1, self.vector)
        self.weights = layer.group_in * (layer.kernel_area + out_step(layer) - 1)
        self.products = knobs.vectors * ceil_div(self.vector * self.weights, out_step(layer))
        loaded, unpacked = 4 * self.loads * self.windows, self.window * self.windows
        if layer.group_out == 1:
            self.registers = 20 + self.weights + max(loaded, self.window * layer.group_in + self.vector)
        else:
            self.registers = 20 + self.weights + max(loaded, unpacked + self.weights + self.vector)
        self.registers += self.fused_registers(self.vector)
        self.least_blocks = self.resident_blocks(knobs.threads, 0, self.registers + 8)

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not (is_forward_like(problem) and _serves(problem)):
            return {}
        layer = forward_layer(problem)
        return {
            "threads": (64, 128, 256),
            "vectors": (1, 2, 3, 4),
            "spread": (8, 16, 32, 64, 128) if layer.group_out > 1 else (0,),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterable[StreamKnobs]:
        for point in points(cls.space(problem, target), threads=(128,), spread=(32, 128)):
            yield StreamKnobs(**point)

    def legal(self) -> bool:
        most_inputs = MOST_PLANAR_INPUTS if self.planar_layer else MOST_INPUTS
        return self.window * self.windows <= most_inputs and self.products <= MOST_PRODUCTS and self.registers <= 224

    def schedule(self, call: Call) -> Schedule:
        layer, knobs, sizes = self.layer, self.knobs, conv_sizes(self.problem, call)
        sector = 2 * self.vector
        # A row starts anywhere in its first sector. A thread's vectors share a phase, and warps store whole sectors.
        span = ceil_div(sizes.out_length + sector - 1, self.vector * knobs.vectors)
        span = round_up(span, math.lcm(out_step(layer) if knobs.vectors > 1 else 1, 2))
        step = least(sector // gcd(sector, sizes.out_length), layer.group_out)
        set_units, alike = sizes.batch * layer.groups * step * span, ceil_div(layer.group_out, step)
        rounds = ceil_div(alike, most(32 * knobs.spread * self.target.sms // set_units, 1))
        sets = ceil_div(alike, rounds)
        stream = StreamSizes(
            **vars(sizes),
            x_extent=contiguous_extent(layer, sizes),
            span=span,
            channel_step=step,
            channel_sets=sets,
            rounds=rounds,
            units=set_units * sets,
            columns=sizes.out_width,
        )
        return Schedule(stream, (self.launch(ceil_div(stream.units, knobs.threads), knobs.threads),))

    def cost(self, call: Call) -> Cost:
        knobs, halves = self.knobs, self.problem.item_size == 2
        schedule = self.schedule(call)
        sizes = schedule.sizes
        assert isinstance(sizes, StreamSizes)
        edges = min(64 / (sizes.span * knobs.vectors), 1)  # the share of warps that meet the end of a row
        inputs = min(self.window, self.vector * self.layer.kernel_size)
        window = 8 + 4 * self.loads + inputs * (2 + 3 * edges)
        loads = self.loads
        if self.planar_layer:
            window, loads = 5 * self.window + 10 * self.vector, self.window
        store = 6 + 4 * halves + 4 * self.vector * edges
        round_ = self.products + self.weights * (1 + halves) + knobs.vectors * store + 10
        lines = min(4 * in_step(self.layer) / out_step(self.layer), 32) + 1
        ragged = self.vector * 128 / sizes.span  # sectors of the ends of rows, which are stored one by one
        work = Work(
            instructions=60 + self.windows * window + sizes.rounds * round_,
            accesses=self.windows * loads * lines + sizes.rounds * (self.weights + knobs.vectors * 4 + ragged),
            round_trips=1 + sizes.rounds / 8,
            flight_bytes=512 * knobs.vectors * max(self.layer.group_in * in_step(self.layer), min(sizes.rounds, 8)),
            registers=self.registers,
            inputs=self.windows * self.window,
            outputs=sizes.rounds * knobs.vectors * self.vector,
        )
        return self.launch_cost(call, schedule.launches[0], work, traffic=0.92 + 0.025 * knobs.vectors)
