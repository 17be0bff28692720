"""Depthwise layers from channels-last to channels-last: lanes lie across channels, and nothing is staged."""

from collections.abc import Iterable
from dataclasses import dataclass

from kgen.generator.conv.direct.base import DirectStrategy, TiledSizes, Work, points
from kgen.generator.conv.forward import conv_sizes, forward_layer, is_forward_like
from kgen.generator.sizes import Long, ceil_div
from kgen.generator.strategy import Cost, Launch, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

MOST_WINDOW = 64  # of one output
MOST_STRIDE = 8
MOST_PRODUCTS = 1280  # of one thread


@dataclass(frozen=True)
class ChannelsKnobs:
    threads: int
    width: int  # channels of one thread
    run: int  # its neighbouring outputs in each


@dataclass(frozen=True)
class ChannelsSizes(TiledSizes):
    units: Long  # threads in all


class Channels(DirectStrategy[ChannelsKnobs]):
    name = "direct_channels"
    template = "conv/direct/channels.cu.jinja"
    knobs_type = ChannelsKnobs
    sizes_type = ChannelsSizes

    def __init__(self, problem: Problem, target: Target, knobs: ChannelsKnobs) -> None:
        super().__init__(problem, target, knobs)
        layer, io = self.layer, self.io
        self.window = (knobs.run - 1) * layer.stride + layer.window
        self.products = knobs.run * knobs.width * layer.kernel_size
        words = ceil_div(knobs.width * problem.item_size, 4)
        loaded = (self.window * (1 + len(io.prologue.streams)) + knobs.run * len(io.epilogue.streams)) * words
        converted = min(layer.window, layer.kernel_size + 2) * (problem.item_size == 2)
        each_channel = layer.kernel_size + converted + 2 + len(io.epilogue.row_loads) + len(io.prologue.row_loads)
        self.registers = 20 + loaded + knobs.width * each_channel
        self.least_blocks = self.resident_blocks(knobs.threads, 0, self.registers + 8)

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not (is_forward_like(problem) and problem.channels_last and problem.output_layout == "channels_last"):
            return {}
        layer = forward_layer(problem)
        is_depthwise = layer.group_in == layer.group_out == 1 and not layer.transposed
        if not is_depthwise or layer.window > MOST_WINDOW or layer.stride > MOST_STRIDE:
            return {}
        widths = tuple(width for width in (1, 2, 4, 8) if width * problem.item_size <= 16)
        return {"threads": (64, 128, 256), "width": widths, "run": (1, 2, 4, 6, 8, 12, 16, 24, 32)}

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterable[ChannelsKnobs]:
        return (ChannelsKnobs(**point) for point in points(cls.space(problem, target), threads=(128,)))

    def legal(self) -> bool:
        return self.products <= MOST_PRODUCTS and self.registers <= 232

    def schedule(self, call: Call) -> Schedule:
        knobs, sizes = self.knobs, conv_sizes(self.problem, call)
        tiles = ceil_div(sizes.out_length, knobs.run)
        units = sizes.batch * tiles * ceil_div(self.layer.groups, knobs.width)
        launch = Launch(self.name, ceil_div(units, knobs.threads), knobs.threads)
        return Schedule(ChannelsSizes(**vars(sizes), tiles=tiles, units=units), (launch,))

    def cost(self, call: Call) -> Cost:
        knobs, layer, size = self.knobs, self.layer, self.problem.item_size
        lines = max(knobs.width * size / 4, 1)  # of one access by a warp
        inputs = self.window * (5 + knobs.width * (size == 2))
        work = Work(
            instructions=60
            + inputs
            + self.products
            + knobs.width * (layer.kernel_size + 3)
            + knobs.run * (8 + knobs.width / 2),
            accesses=(self.window + knobs.run + layer.kernel_size**2 + knobs.width) * lines,
            round_trips=1,
            flight_bytes=32 * knobs.width * size * knobs.run * layer.stride,
            registers=self.registers,
            inputs=self.window * knobs.width,
            outputs=knobs.run * knobs.width,
            stores_along_rows=False,
        )
        overlap = self.window / (knobs.run * layer.stride) - 1  # neighbouring runs read it again, from L2
        traffic = 0.9 + 0.1 * overlap + 0.03 / (knobs.width * size) + self.registers / 1500
        return self.launch_cost(call, self.schedule(call).launches[0], work, traffic)
