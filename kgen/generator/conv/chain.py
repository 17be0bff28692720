"""Depthwise chains in one kernel. conv/chain/levels.cuh describes its tiling."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from kgen.generator.conv.forward import input_pitches
from kgen.generator.expression import ExpressionCode, c_type
from kgen.generator.fitted import fitted
from kgen.generator.formula import least, most
from kgen.generator.sizes import Divisor, Long, Sizes, ceil_div, round_up
from kgen.generator.strategy import CLOCKS_PER_US, Cost, Launch, Schedule, Space, Strategy
from kgen.generator.targets import Ceilings, Target
from kgen.ops import ITEM_SIZE
from kgen.ops.chain import DepthwiseChain, Stage
from kgen.problems import Call, Problem, Shape

MOST_RUN = 64  # of one lane, at any level
LEAST_STORING_LANES = 8


@dataclass(frozen=True)
class ChainRates:
    setup_instructions: float = 90.0  # of a warp, besides its filters
    tile_instructions: float = 45.0
    round_trip_us: float = 0.6
    edge_tap_us: float = 0.02
    strided_traffic: float = 0.04  # for each further vector in a lane's run


RATES = fitted(ChainRates)


@dataclass(frozen=True)
class ChainKnobs:
    threads: int
    periods: int  # in one lane's run
    tiles: int  # of one warp, one after the other


@dataclass(frozen=True)
class ChainSizes(Sizes):
    length: int
    out_length: int
    interior_begin: int  # of the outputs that depend on no padding
    interior_end: int
    x_batch_stride: Long
    x_pitch: Long
    edges: Divisor  # the other outputs of a row, and at least 1
    row_warps: Divisor
    edge_threads: Long  # in all
    edge_warps: Long
    tile_warps: Long


@dataclass(frozen=True)
class Level:
    """A stage, and where its inputs lie for one lane."""

    stage: Stage
    run: int  # outputs
    skip: int  # from the start of the lane's inputs to its first output's first tap, on the stage's long side
    window: int  # the inputs that its outputs reach, from the same start

    def outputs_from(self, inputs: int) -> int:
        """How many outputs that many inputs are enough for."""
        stage = self.stage
        if stage.transposed:
            return inputs * stage.stride - self.skip
        return (inputs - self.skip - stage.window) // stage.stride + 1


class Chain(Strategy[ChainKnobs]):
    name = "depthwise_chain"
    template = "conv/chain/chain.cu.jinja"
    knobs_type = ChainKnobs
    sizes_type = ChainSizes

    def __init__(self, problem: Problem, target: Target, knobs: ChainKnobs) -> None:
        super().__init__(problem, target, knobs)
        assert isinstance(problem.layer, DepthwiseChain)
        self.layer = layer = problem.layer
        self.expressions = [ExpressionCode(each, f"e{index}_") for index, each in enumerate(layer.expressions)]
        self.runs = [period * knobs.periods for period in layer.periods]
        self.x_dtype = layer.input_dtype or problem.dtype
        self.y_dtype = layer.expressions[-1].results[0][1] if layer.expressions[-1] else problem.dtype
        # Elements of one load and of one store.
        self.x_vector = math.gcd(self.runs[0], 16 // ITEM_SIZE[self.x_dtype])
        self.y_vector = math.gcd(self.runs[-1], 16 // ITEM_SIZE[self.y_dtype])

        # From the output back: each level starts at the first position that the next one reads.
        self.levels: list[Level] = []
        self.input_start = 0
        for index, stage in reversed(list(enumerate(layer.stages))):
            level, self.input_start = _place(
                stage, self.runs[index + 1], self.input_start, 1 if index else self.x_vector
            )
            self.levels.insert(0, level)
        known = 32 * self.runs[0]
        for level in self.levels:
            known = min(level.outputs_from(known), 32 * level.run)
        self.storing_lanes = known // self.runs[-1]

    @property
    def pointers(self) -> list[tuple[str, str]]:
        """The kernel's pointer parameters, in the order of `Problem.operands`."""
        inputs = {"x": c_type(self.x_dtype)}
        inputs |= {f"{name}{index}": "T" for index in range(len(self.levels)) for name in ("w", "bias")}
        inputs |= {name: element for code in self.expressions for name, element in code.c_types.items()}
        return [*((name, f"const {element}") for name, element in inputs.items()), ("y", c_type(self.y_dtype))]

    @property
    def registers(self) -> int:
        held = sum(level.stage.kernel_size for level in self.levels)
        held += sum(len(code.row_loads) for code in self.expressions) + self.runs[0] * (self.knobs.tiles > 1)
        return 24 + held + max(level.window + level.run for level in self.levels)

    @property
    def resident_blocks(self) -> int:
        return max(self.target.blocks_per_sm(self.knobs.threads, 0, round_up(min(self.registers, 255), 8)), 1)

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not isinstance(problem.layer, DepthwiseChain):
            return {}
        return {"threads": (64, 128, 256), "periods": (1, 2, 4, 8, 16), "tiles": (1, 2, 3, 4, 6, 8, 16)}

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterable[ChainKnobs]:
        space = cls.space(problem, target)
        return itertools.starmap(ChainKnobs, itertools.product((128,), space["periods"], space["tiles"]))

    def legal(self) -> bool:
        return max(self.runs) <= MOST_RUN and self.storing_lanes >= LEAST_STORING_LANES

    def schedule(self, call: Call) -> Schedule:
        knobs, (batch, _, length) = self.knobs, call.shape
        rows, lengths = batch * self.layer.channels, self.layer.lengths(length)
        begin, end = 0, length
        for stage, stage_length in zip(self.layer.stages, lengths[1:], strict=True):
            begin, end = _interior(stage, begin, end)
            begin, end = max(begin, 0), least(end, stage_length)
        begin = least(begin, lengths[-1])
        end = most(end, begin)
        edges = most(begin + lengths[-1] - end, 1)
        # A row's tiles may start up to one vector early, where that aligns their stores.
        row_warps = most(ceil_div(end + self.y_vector - 1, self.storing_lanes * self.runs[-1] * knobs.tiles), 1)
        edge_warps = ceil_div(rows * edges, 32)
        pitches = input_pitches(self.problem, self.layer.channels, length, call.x_strides)
        counts = (edges, row_warps, rows * edges, edge_warps, rows * row_warps)
        blocks = ceil_div(edge_warps + rows * row_warps, knobs.threads // 32)
        launch = Launch(self.name, blocks, knobs.threads, overlaps=self.target.capability >= 90)
        return Schedule(ChainSizes(length, lengths[-1], begin, end, *pitches, *counts), (launch,))

    def cost(self, call: Call) -> Cost:
        knobs, sizes = self.knobs, self.schedule(call).sizes
        assert isinstance(sizes, ChainSizes)
        stages = list(zip(self.levels, self.runs, strict=False))
        tile = RATES.tile_instructions + sum(
            level.run * level.stage.taps + 2 * (level.window - run) for level, run in stages
        )
        tile += sum(run * code.instructions for run, code in zip(self.runs, self.expressions, strict=True))
        tile *= max(self.registers / 255, 1) ** 2  # it spills
        tiles = max(ceil_div(sizes.interior_end, self.storing_lanes * self.runs[-1]), 1) / sizes.row_warps
        warp = RATES.setup_instructions + sum(level.stage.kernel_size for level in self.levels) + tiles * tile
        edge_taps = math.prod(level.stage.taps for level in self.levels)
        instructions = sizes.tile_warps * warp + sizes.edge_warps * edge_taps * 20
        schedulers = 4 * self.target.sms
        resident = self.resident_blocks * knobs.threads // 32 * self.target.sms
        compute = max(instructions / schedulers, 2 * warp) * (1 + schedulers / resident) / CLOCKS_PER_US
        vectors = self.runs[-1] / self.y_vector
        memory = (
            self.problem.nbytes(call.shape) / Ceilings.bytes_per_s * 1e6 * (1 + RATES.strided_traffic * (vectors - 1))
        )
        # The last warps run alone, and each warp first waits for its filters.
        tail = warp * min(sizes.tile_warps, resident) / schedulers / CLOCKS_PER_US / 2
        waits = RATES.round_trip_us * (1 + sizes.tile_warps / resident / 2)
        return Cost(memory, compute, Ceilings.launch_us + max(tail + waits, edge_taps * RATES.edge_tap_us))


def _place(stage: Stage, run: int, start: int, alignment: int) -> tuple[Level, int]:
    """The level whose outputs start at position `start`, and where its inputs then start: a multiple of `alignment`."""
    uncropped, before = start + stage.crop[0], stage.padding[0]
    if stage.transposed:
        first = (ceil_div(uncropped - stage.window + 1, stage.stride) - before) // alignment * alignment
        skip = uncropped - (first + before) * stage.stride
        return Level(stage, run, skip, max((skip + run - 1) // stage.stride + 1, 1)), first
    first, skip = divmod(uncropped * stage.stride - before, alignment)
    return Level(stage, run, skip, skip + (run - 1) * stage.stride + stage.window), first * alignment


def _interior(stage: Stage, begin: int, end: int) -> tuple[int, int]:
    """The range of outputs that read only the inputs from `begin` to `end`."""
    first, stop, crop = begin + stage.padding[0], end + stage.padding[0], stage.crop[0]
    if stage.transposed:
        return (first - 1) * stage.stride + stage.window - crop, stop * stage.stride - crop
    return ceil_div(first, stage.stride) - crop, (stop - stage.window) // stage.stride + 1 - crop


STRATEGIES = (Chain,)
