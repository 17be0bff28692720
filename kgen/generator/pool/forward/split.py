"""Several threads share each window: for large windows with few outputs, such as those that cover a whole plane."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.generator.formula import where
from kgen.generator.pool.base import MOST_FUSED_INSTRUCTIONS, overlap_space, vector_widths
from kgen.generator.pool.cost import BlockWork, launch_cost
from kgen.generator.pool.extents import extents, pool_layer
from kgen.generator.pool.forward.base import ForwardStrategy, PlaceSizes, is_pool_forward, place_sizes
from kgen.generator.pool.io import operand_words
from kgen.generator.sizes import ceil_div
from kgen.generator.strategy import Cost, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

LEAST_TAPS = 16
UNROLLED_LOADS = 16  # the most that pool/forward/split.cu.jinja writes out
MOST_FUSED_REGISTERS = 2**14  # of a block, for a prologue's or an epilogue's operands


@dataclass(frozen=True)
class SplitKnobs:
    threads: int
    parts: int  # threads that share one window
    vector: int  # elements in one load, along the innermost axis
    overlap: int


@dataclass(frozen=True)
class SplitSizes(PlaceSizes):
    dense: int  # whether every window's taps follow one another in memory


class Split(ForwardStrategy[SplitKnobs]):
    name = "pool_split"
    template = "pool/forward/split.cu.jinja"
    knobs_type = SplitKnobs
    sizes_type = SplitSizes

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_pool_forward(problem) or pool_layer(problem).taps < LEAST_TAPS:
            return {}
        parts = tuple(2**power for power in range(1, 11) if 2**power <= pool_layer(problem).taps // 2)
        return {
            "threads": (64, 128, 256, 512, 1024),
            "parts": parts,
            "vector": vector_widths(problem),
            "overlap": overlap_space(target),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[SplitKnobs]:
        space = cls.space(problem, target)
        for parts, vector in itertools.product(space["parts"], space["vector"]):
            yield SplitKnobs(max(128, parts * _abreast(problem, vector)), parts, vector, space["overlap"][-1])

    @property
    def tracks_taps(self) -> bool:
        """Even the value needs its tap, to tell which of two zeros came first."""
        return self.layer.is_max

    @property
    def abreast(self) -> int:
        return _abreast(self.problem, self.knobs.vector)

    def legal(self) -> bool:
        k = self.knobs
        if k.parts * self.abreast > k.threads or not (self.problem.channels_last or self.layer.taps % k.vector == 0):
            return False
        io, lanes = self.io, k.vector if self.problem.channels_last else 1
        registers = self.row_registers(lanes) + max(
            operand_words(io.prologue, k.vector), operand_words(io.epilogue, lanes)
        )
        is_short = UNROLLED_LOADS * k.vector * io.input_instructions <= MOST_FUSED_INSTRUCTIONS
        return is_short and registers * k.threads <= MOST_FUSED_REGISTERS

    def _sizes(self, shape: Shape) -> SplitSizes:
        e, vector = extents(self.problem, shape), self.knobs.vector
        pitches = (e.source[1] * e.source[2], e.source[2], 1)
        dense, in_vectors, inner_taps = True, math.prod(e.source) % vector == 0, 1
        for axis, size, outputs, pitch in reversed(list(zip(self.axes, e.source, e.result, pitches, strict=True))):
            dense &= axis.padding == 0 and axis.span(outputs) <= size
            dense &= axis.kernel == 1 or axis.dilation * pitch == inner_taps
            in_vectors &= (outputs == 1) | (axis.stride * pitch % vector == 0)
            inner_taps *= axis.kernel
        in_vectors = e.channels % vector == 0 if self.problem.channels_last else dense & in_vectors
        places = place_sizes(self.problem, shape, (1, 1, 1), vector, in_vectors)
        return SplitSizes(**vars(places), dense=where(dense, 1, 0))

    def schedule(self, call: Call) -> Schedule:
        k, sizes = self.knobs, self._sizes(call.shape)
        slots = k.threads // 32 * self.abreast * k.vector if k.parts * self.abreast > 32 else 0
        launch = self.launch(ceil_div(sizes.places, k.threads // k.parts), k.threads, 8 * slots)
        return self.schedule_of(sizes, call.shape, launch)

    def cost(self, call: Call) -> Cost:
        k, n, size = self.knobs, self._sizes(call.shape), self.problem.item_size
        vector = k.vector if n.in_vectors else 1
        lanes = vector if self.problem.channels_last else 1
        loads = ceil_div(self.layer.taps * lanes, vector * k.parts)
        team = k.parts * self.abreast
        merges = loads * vector + lanes * (1.5 * math.log2(min(team, 32) / self.abreast) + team // 32 / 4)
        run = vector * size * (self.abreast if self.problem.channels_last else k.parts)  # contiguous bytes
        if not n.dense and not self.problem.channels_last:
            run = min(run, self.axes[2].kernel * size)
        read = loads * vector * size * k.threads
        trips = max(1, loads / 8)
        fused = self.fused_instructions(loads * vector / lanes, 1, lanes)
        work = BlockWork(
            instructions=60 + fused + loads * (3 if n.dense else 20) + merges * (self.merge_instructions + (size == 2)),
            accesses=read / min(run, 128),
            cached_bytes=read * (1 + 16 / run),
            in_flight=min(read, math.prod(call.shape) * size * k.threads / k.parts / n.places) / trips,
            trips=trips,
            registers=24 + min(loads, 8) * ceil_div(vector * size, 4) + self.row_registers(lanes),
        )
        return launch_cost(self.problem, self.target, call.shape, self.schedule(call).launches[0], work)


def _abreast(problem: Problem, vector: int) -> int:
    """Lanes that read neighbouring channels: enough for 64 bytes."""
    return 64 // (vector * problem.item_size) if problem.channels_last else 1
