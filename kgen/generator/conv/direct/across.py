"""Small groups on channels-last input: lanes lie across channels, and the results turn through shared memory."""

from collections.abc import Iterable
from dataclasses import dataclass

from kgen.generator.conv.direct.base import (
    RATES,
    DirectStrategy,
    TiledSizes,
    Work,
    in_step,
    offset_range,
    out_step,
    points,
)
from kgen.generator.conv.forward import conv_sizes, forward_layer, is_forward_like
from kgen.generator.conv.io import conv_io
from kgen.generator.sizes import ceil_div
from kgen.generator.strategy import Cost, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

MOST_INPUTS = 160  # of one thread
MOST_PRODUCTS = 1280


@dataclass(frozen=True)
class AcrossKnobs:
    warps: int
    width: int  # channels of one thread
    run: int  # its neighbouring outputs in each


class Across(DirectStrategy[AcrossKnobs]):
    name = "direct_across"
    template = "conv/direct/across.cu.jinja"
    knobs_type = AcrossKnobs
    sizes_type = TiledSizes

    def __init__(self, problem: Problem, target: Target, knobs: AcrossKnobs) -> None:
        super().__init__(problem, target, knobs)
        layer, self.sector = self.layer, 32 // problem.item_size
        self.low_offset, high_offset = offset_range(layer)
        columns = knobs.run // out_step(layer)
        self.window = (columns - 1) * in_step(layer) + high_offset - self.low_offset + 1
        self.loads, self.weights = layer.group_in * self.window, layer.group_in * layer.kernel_size
        self.products = columns * self.weights * knobs.width
        self.kept = knobs.warps * knobs.run - self.sector
        self.row_words = knobs.warps * knobs.run * (4 if self.io.has_epilogue else problem.item_size) // 4 + 1
        self.filter_pitch = (self.weights + 1) | 1
        self.shared_bytes = 4 * 32 * knobs.width * (self.row_words + self.filter_pitch)
        self.registers = (
            24 + self.loads * ceil_div(knobs.width * problem.item_size, 4) + min(knobs.run, layer.kernel_size)
        )

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_forward_like(problem) or not problem.channels_last or not conv_io(problem).reads_only_x:
            return {}
        layer = forward_layer(problem)
        if layer.groups == 1 or 8 % out_step(layer) or layer.group_in * max(layer.window, layer.stride) > MOST_INPUTS:
            return {}
        depthwise = layer.group_in == layer.group_out == 1
        return {
            "warps": (4, 8, 16),
            "width": (1, 2, 4) if depthwise else (1,),
            "run": (8, 16, 24, 32),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterable[AcrossKnobs]:
        return (AcrossKnobs(**point) for point in points(cls.space(problem, target), run=(8, 16, 32)))

    def legal(self) -> bool:
        return (
            self.loads * self.knobs.width <= MOST_INPUTS
            and self.products <= MOST_PRODUCTS
            and self.registers * 32 * self.knobs.warps <= 60000
            and self.shared_bytes <= self.target.shared_bytes
        )

    def schedule(self, call: Call) -> Schedule:
        sizes = conv_sizes(self.problem, call)
        tiles = ceil_div(sizes.out_length + self.sector - 1, self.kept)
        blocks = sizes.batch * tiles * ceil_div(self.layer.out_channels, 32 * self.knobs.width)
        launch = self.launch(blocks, 32 * self.knobs.warps, self.shared_bytes)
        return Schedule(TiledSizes(**vars(sizes), tiles=tiles), (launch,))

    def cost(self, call: Call) -> Cost:
        knobs, item_size, taps = self.knobs, self.problem.item_size, self.weights
        words = knobs.width * knobs.run * item_size / 4
        is_word = knobs.width * item_size >= 4  # a lone half is loaded with a clamped index and a mask
        loads = self.loads * ((3 if is_word else 12) + knobs.width * (item_size == 2))
        counted = 140 + loads + self.products + words * 11 + knobs.width * taps * (1 + 16 / knobs.warps)
        work = Work(
            instructions=RATES.across_instructions * counted,
            accesses=self.loads * max(knobs.width * self.layer.group_in * item_size / 4, 1)
            + words * 7
            + knobs.width * taps,
            round_trips=3,
            flight_bytes=128 * words * in_step(self.layer) / 2,
            registers=self.registers,
            inputs=self.loads * knobs.width,
            outputs=knobs.width * knobs.run,
        )
        traffic = 0.95 + 0.3 * self.sector / self.kept + 0.2 / (knobs.width * item_size) + self.kept / 4000
        return self.launch_cost(call, self.schedule(call).launches[0], work, traffic)
