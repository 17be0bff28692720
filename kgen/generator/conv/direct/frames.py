"""Filter banks as a matrix product, at any stride: short-time transforms and their inverses, say."""

from collections.abc import Iterable
from dataclasses import dataclass

from kgen.generator.conv.direct.base import DirectStrategy, TiledSizes, Work, points
from kgen.generator.conv.forward import conv_sizes, forward_layer, is_forward_like
from kgen.generator.sizes import ceil_div
from kgen.generator.strategy import Cost, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

LEAST_TAPS = 12
LEAST_FILTERS = 8
LEAST_PHASES = 12
MOST_LOADS = 48  # of one thread in one step
MOST_REACH = 2**20  # of the stride and the dilation: a tile's overhang then fits 32 bits


@dataclass(frozen=True)
class FramesKnobs:
    warps: int
    a_rows: int  # of one thread: columns, or phases if transposed
    b_rows: int  # of one thread: output channels, or columns if transposed
    chunk: int  # taps in one step, or input channels if transposed


class Frames(DirectStrategy[FramesKnobs]):
    name = "direct_frames"
    template = "conv/direct/frames.cu.jinja"
    knobs_type = FramesKnobs
    sizes_type = TiledSizes

    def __init__(self, problem: Problem, target: Target, knobs: FramesKnobs) -> None:
        super().__init__(problem, target, knobs)
        self.a_rows, self.b_rows = 16 * knobs.a_rows, 2 * knobs.b_rows * knobs.warps
        self.pitch = knobs.chunk + 4
        self.unrolled_quads = 2 if self.layer.transposed and self.layer.kernel_size % self.layer.stride else 4
        self.shared_bytes = 2 * 4 * (self.a_rows + self.b_rows) * self.pitch
        self.loads = (self.a_rows + self.b_rows) * knobs.chunk // (32 * knobs.warps)
        held = self.loads if problem.item_size == 2 or self.io.has_prologue else self.loads // 2
        held += self.loads // 2 * len(self.io.prologue.streams) + self.fused_registers(1)
        self.registers = 56 + (knobs.b_rows + 4) * knobs.a_rows + held
        self.least_blocks = self.resident_blocks(32 * knobs.warps, self.shared_bytes, self.registers)

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_forward_like(problem):
            return {}
        layer = forward_layer(problem)
        if layer.transposed:
            bank = layer.stride >= LEAST_PHASES and layer.group_in >= LEAST_FILTERS and layer.dilation == 1
        else:
            bank = layer.kernel_size >= LEAST_TAPS and layer.group_out >= LEAST_FILTERS
        if not bank or max(layer.stride, layer.dilation) > MOST_REACH:
            return {}
        return {
            "warps": (1, 2, 4, 8),
            "a_rows": (1, 2, 4, 5, 8),
            "b_rows": (2, 4, 8, 10),
            "chunk": (16, 32),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterable[FramesKnobs]:
        return (FramesKnobs(**point) for point in points(cls.space(problem, target), warps=(2, 4, 8)))

    def legal(self) -> bool:
        return (
            self.loads <= MOST_LOADS
            and self.a_rows * self.knobs.chunk % (32 * self.knobs.warps) == 0
            and self.shared_bytes <= self.target.shared_bytes
        )

    def schedule(self, call: Call) -> Schedule:
        layer, sizes = self.layer, conv_sizes(self.problem, call)
        if layer.transposed:
            tiles = ceil_div(ceil_div(sizes.out_length + layer.padding[0] % layer.stride, layer.stride), self.b_rows)
            weight_tiles = layer.group_out * ceil_div(layer.stride, self.a_rows)
        else:
            tiles, weight_tiles = ceil_div(sizes.out_length, self.a_rows), ceil_div(layer.group_out, self.b_rows)
        blocks = sizes.batch * layer.groups * tiles * weight_tiles
        launch = self.launch(blocks, 32 * self.knobs.warps, self.shared_bytes)
        return Schedule(TiledSizes(**vars(sizes), tiles=tiles), (launch,))

    def cost(self, call: Call) -> Cost:
        layer, knobs = self.layer, self.knobs
        if layer.transposed:
            steps = ceil_div(layer.kernel_size, layer.stride) * ceil_div(layer.group_in, knobs.chunk)
        else:
            steps = layer.group_in * ceil_div(layer.kernel_size, knobs.chunk)
        sums, reads = knobs.a_rows * knobs.b_rows, knobs.chunk / 4 * (knobs.a_rows + knobs.b_rows)
        lines = 16 if self.problem.channels_last else 4 if layer.transposed else min(2 + layer.dilation / 2, 16)
        work = Work(
            instructions=120 + steps * (1.05 * knobs.chunk * sums + reads + self.loads * 4 + 35) + 3 * sums,
            accesses=steps * (2 * reads + self.loads * (1 + lines)) + 4 * sums,
            round_trips=steps / 2 + 1,
            flight_bytes=128 * sums,
            registers=self.registers,
            inputs=steps * self.loads / 2,
            outputs=sums,
        )
        return self.launch_cost(call, self.schedule(call).launches[0], work, traffic=1.2)
