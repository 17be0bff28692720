"""Teams of threads read windows in wide loads: across channels, or along windows that are runs of memory."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.generator.formula import least, where
from kgen.generator.pool.adaptive.base import (
    SECTOR_BYTES,
    THREADS,
    adaptive_layer,
    bits_for,
    largest_window,
    window_sizes,
)
from kgen.generator.pool.adaptive.teams import LEAST_SPLIT_TRIPS, Teams, TeamSizes, TeamStrategy
from kgen.generator.pool.base import MOST_FUSED_INSTRUCTIONS, overlap_space, vector_widths
from kgen.generator.pool.cost import BlockWork
from kgen.generator.pool.extents import extents
from kgen.generator.pool.io import operand_words
from kgen.generator.sizes import Divisor, Long, ceil_div
from kgen.generator.strategy import Cost, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

LINE_BYTES = 128  # that neighbouring lanes read of one channels-last position
MOST_REGISTERS = 96  # for the loads in flight, the partial results and a fusion's operands


@dataclass(frozen=True)
class VectorsKnobs:
    threads: int  # unless a team needs more
    vector: int  # elements in one load
    loads: int  # that a thread has in flight
    trips: int  # to memory, that a thread makes before more threads share its window
    overlap: int


@dataclass(frozen=True)
class VectorsSizes(TeamSizes):
    """A place is one output of one group of channels."""

    groups: Divisor  # as many as there are channels, where those do not make whole vectors
    places: Long
    most_rows: Divisor  # of any window
    most_columns: Divisor


class Vectors(TeamStrategy[VectorsKnobs]):
    name = "adaptive_vectors"
    template = "pool/adaptive/vectors.cu.jinja"
    knobs_type = VectorsKnobs
    sizes_type = VectorsSizes

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        layer = adaptive_layer(problem, gradient=False)
        if not layer or not (problem.channels_last or all(size == 1 for size in layer.output_size[1:])):
            return {}
        return {
            "threads": THREADS,
            "vector": vector_widths(problem),
            "loads": (1, 2, 3, 4, 6, 8, 13, 16),
            "trips": (1, 2, 4, 8, 16),
            "overlap": overlap_space(target),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[VectorsKnobs]:
        vectors, overlap = vector_widths(problem), overlap_space(target)[-1]
        for vector, loads, trips in itertools.product(vectors[-2:], (13, 8, 4), (1, 4)):
            yield VectorsKnobs(128, vector, loads, trips, overlap)
        yield VectorsKnobs(128, 1, 1, 8, overlap)  # which takes any fusion

    @property
    def _registers(self) -> int:
        k, io = self.knobs, self.io
        width = k.vector if self.problem.channels_last else 1
        in_flight = k.loads * (ceil_div(k.vector * io.x_size, 4) + operand_words(io.prologue, k.vector) + 1)
        held = k.vector * (1 + self.layer.is_max) + self.row_registers(width)
        return held + max(in_flight, operand_words(io.epilogue, width))

    def legal(self) -> bool:
        k = self.knobs
        is_short = k.loads * k.vector * self.io.input_instructions <= MOST_FUSED_INSTRUCTIONS
        return k.loads * k.vector == 1 or (is_short and self._registers <= MOST_REGISTERS)

    def _abreast_bits(self, places: int, steps: int, groups: int, load_bytes: int) -> int:
        """Lanes read whole cache lines, unless reading sectors makes enough blocks to save splitting the windows."""
        k = self.knobs
        line, sector = (bits_for(least(groups, size // load_bytes, 32)) for size in (LINE_BYTES, SECTOR_BYTES))
        would_split = self.share_out(places, steps, k.loads, k.trips, line).splits > 1
        is_quick = ceil_div(steps, k.loads * (self.most_threads >> sector)) < LEAST_SPLIT_TRIPS
        return where(would_split & is_quick, sector, line)

    def _plan(self, shape: Shape) -> tuple[VectorsSizes, Teams, int]:
        """Also the loads that one window takes."""
        k, e = self.knobs, extents(self.problem, shape)
        window, outputs = largest_window(e), e.items * math.prod(e.result)
        if self.problem.channels_last:
            width = where(e.channels % k.vector, 1, k.vector)
            steps, groups = math.prod(window), e.channels // width
            abreast_bits = self._abreast_bits(outputs * groups, steps, groups, width * self.io.x_size)
        else:
            steps, groups, abreast_bits = ceil_div(math.prod(window), k.vector), 1, 0
        places = outputs * groups
        teams = self.share_out(places, steps, k.loads, k.trips, abreast_bits)
        return VectorsSizes(*(*window_sizes(e), *teams.sizes(e), groups, places, *window[1:])), teams, steps

    def _schedule(self, shape: Shape, sizes: VectorsSizes, teams: Teams) -> Schedule:
        width = self.knobs.vector if self.problem.channels_last else 1
        return self.team_schedule(sizes, shape, teams, teams.slot_bytes(width))

    def schedule(self, call: Call) -> Schedule:
        return self._schedule(call.shape, *self._plan(call.shape)[:2])

    def cost(self, call: Call) -> Cost:
        k, (n, teams, steps), channels_last = self.knobs, self._plan(call.shape), self.problem.channels_last
        width = n.channels // n.groups
        vector = width if channels_last else k.vector
        loads = ceil_div(steps, teams.parts)
        trips = ceil_div(loads, k.loads)
        each_load = (6 + 3 * self.layer.rank if channels_last else 7) + vector * self.merge_instructions
        instructions = 90 + trips * k.loads * each_load + self.team_instructions(teams, width)
        if not channels_last:  # the ends of a run, and merging a vector's elements
            is_aligned = n.width % (n.out_width * vector) == 0 or math.prod(call.shape[2:]) % vector == 0
            end_trips = 0 if is_aligned else ceil_div(max(vector - teams.parts, 0), teams.parts * k.loads)
            instructions += 30 + (vector + 1 + 2 * end_trips * k.loads) * (1 + self.merge_instructions)
            trips += end_trips
        load_bytes = vector * self.io.x_size
        run = load_bytes << (teams.abreast_bits if channels_last else teams.part_bits)  # contiguous bytes
        read = steps / teams.parts * load_bytes * teams.threads
        work = BlockWork(
            instructions=instructions + self.fused_instructions(loads * vector / width, 1, width),
            accesses=read / min(run, 128),
            cached_bytes=read * (1 + 16 / run),
            in_flight=read / trips,
            trips=trips,
            registers=24 + self._registers,
        )
        return self.team_cost(call.shape, self._schedule(call.shape, n, teams), work)
