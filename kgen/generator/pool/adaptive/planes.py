"""Each thread makes the same output in several planes. It serves every contiguous adaptive pool."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.generator.formula import least, most, where
from kgen.generator.pool.adaptive.base import (
    THREADS,
    adaptive_layer,
    bits_for,
    largest_window,
    window_sizes,
)
from kgen.generator.pool.adaptive.teams import Teams, TeamSizes, TeamStrategy
from kgen.generator.pool.base import MOST_FUSED_INSTRUCTIONS, overlap_space
from kgen.generator.pool.cost import BlockWork
from kgen.generator.pool.extents import Extents, extents
from kgen.generator.sizes import Divisor, ceil_div, even_size, round_up
from kgen.generator.strategy import Cost, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

MOST_FUSED_REGISTERS = 32  # for the values that stay the same in a plane
TILE_MARGIN = 48  # bytes: the barrier, and room to widen the tile to whole chunks
LEAST_STEPS = 2  # of a thread in one window
GLOBAL_TRIPS = 16  # of a thread in one window that is not staged


@dataclass(frozen=True)
class PlanesKnobs:
    threads: int  # about
    planes: int  # of one thread
    run: int  # neighbouring taps that a thread takes at once
    tile_kib: int  # the most that a block stages; 0 for none
    overlap: int


@dataclass(frozen=True)
class PlanesSizes(TeamSizes):
    """A place is one output of one slot, and a slot is a thread's planes."""

    slots: Divisor  # in a tile
    pieces: Divisor  # groups of blocks that share a tile
    piece: int  # the places of one
    across_bits: int  # of a team's threads along a row of the window
    staged: int
    barrier_region: int  # bytes into shared memory. The tile follows.


class Planes(TeamStrategy[PlanesKnobs]):
    name = "adaptive_planes"
    template = "pool/adaptive/planes.cu.jinja"
    knobs_type = PlanesKnobs
    sizes_type = PlanesSizes

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not adaptive_layer(problem, gradient=False) or problem.channels_last:
            return {}
        return {
            "threads": THREADS,
            "planes": (1, 2, 4, 8, 16),
            "run": (1, 2, 3, 4, 5, 7),
            "tile_kib": (0, 8, 16, 32, 64),
            "overlap": overlap_space(target),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[PlanesKnobs]:
        for threads, planes, run in itertools.product((128, 256), (1, 2, 4, 8), (1, 3, 7)):
            yield PlanesKnobs(threads, planes, run, 32, overlap_space(target)[-1])

    def legal(self) -> bool:
        k, io = self.knobs, self.io
        code = k.planes * (2 * k.run * io.input_instructions + io.output_instructions)
        fits = code <= MOST_FUSED_INSTRUCTIONS and self.row_registers(k.planes) <= MOST_FUSED_REGISTERS
        return k.planes * k.run == 1 or fits

    def _steps(self, e: Extents) -> tuple[int, int, int]:
        """The slices and rows of the largest window, joined as the kernel joins them, and the runs in each row."""
        slices, rows, columns = largest_window(e)
        joins_rows = e.result[2] == 1
        joins_slices = joins_rows & (e.result[1] == 1)
        columns = columns * where(joins_rows, rows, 1) * where(joins_slices, slices, 1)
        return where(joins_slices, 1, slices), where(joins_rows, 1, rows), ceil_div(columns, self.knobs.run)

    def _plan(self, shape: Shape) -> tuple[PlanesSizes, Teams, int]:
        """Also the bytes of shared memory."""
        k, e = self.knobs, extents(self.problem, shape)
        outputs, all_slots, (_, rows, runs) = math.prod(e.result), ceil_div(e.items, k.planes), self._steps(e)
        slot_bytes = k.planes * math.prod(e.source) * self.io.x_size
        slots_that_fit = 1024 * k.tile_kib // slot_bytes
        # A few large planes would leave most multiprocessors idle, as one block takes a whole tile.
        staged = (slots_that_fit > 0) & ((all_slots >= self.target.sms) | (outputs <= 2 * k.threads))

        # Staged: the threads that a tile's outputs leave over form teams.
        to_fill = ceil_div(all_slots, 2 * self.target.sms)
        tile_slots = most(least(k.threads // outputs, slots_that_fit, to_fill), 1)
        tile_places = tile_slots * outputs
        part_bits = most(least(k.threads // tile_places, rows * runs // LEAST_STEPS), 1).bit_length() - 1
        tile_threads = round_up(even_size(tile_places << part_bits, k.threads), 32)

        # Otherwise a tile has enough slots to keep most of its blocks full.
        slots = where(staged, tile_slots, least(ceil_div(8 * k.threads, outputs), all_slots))
        spread = self.share_out(all_slots * outputs, rows * runs, 1, GLOBAL_TRIPS)
        piece = where(staged, tile_places, spread.threads >> spread.part_bits)
        pieces = ceil_div(slots * outputs, piece)
        teams = Teams(
            abreast_bits=0,
            part_bits=where(staged, part_bits, spread.part_bits),
            splits=where(staged, 1, least(spread.splits, rows)),
            threads=where(staged, tile_threads, spread.threads),
            groups=ceil_div(all_slots, slots) * pieces,
        )
        across_bits = least(teams.part_bits, bits_for(runs))
        barrier_region = round_up(teams.slot_bytes(k.planes), 16)
        own = (slots, pieces, piece, across_bits, where(staged, 1, 0), barrier_region)
        shared_bytes = barrier_region + where(staged, slots * slot_bytes + TILE_MARGIN, 0)
        return PlanesSizes(*(*window_sizes(e), *teams.sizes(e), *own)), teams, shared_bytes

    def schedule(self, call: Call) -> Schedule:
        sizes, teams, shared_bytes = self._plan(call.shape)
        return self.team_schedule(sizes, call.shape, teams, shared_bytes)

    def cost(self, call: Call) -> Cost:
        k, e, (n, teams, shared_bytes) = self.knobs, extents(self.problem, call.shape), self._plan(call.shape)
        (slices, rows, runs), size = self._steps(e), self.io.x_size
        rounds = ceil_div(n.piece << teams.part_bits, teams.threads)
        row_steps = slices * ceil_div(rows, teams.parts >> n.across_bits)
        steps = row_steps * ceil_div(runs, 1 << n.across_bits)
        taps = steps * min(k.run, math.prod(largest_window(e)) / (slices * rows * runs))
        reading = 8 * row_steps + steps * (4 + k.run + k.planes * (1 if n.staged else 2))
        merging = taps * k.planes * (1 + self.merge_instructions)
        each_round = 70 + reading + merging + self.team_instructions(teams, k.planes) + 6 * k.planes
        # Lanes lie across planes if each has one output, and then meet in a bank wherever the planes are even.
        plane_words, is_global = max(math.prod(e.source) * size // 4, 1), math.prod(e.result) == 1
        conflicts = max(math.gcd(plane_words, 32) >> teams.part_bits, 1) if is_global else 2
        lane_bytes = max(k.run * size, (e.source[2] // e.result[2] * size) >> n.across_bits)
        wavefronts = conflicts if n.staged else min(max(lane_bytes / 4, 2), 32)
        read = math.prod(call.shape) * size / (teams.groups * teams.splits)
        trips = 1 if n.staged else steps
        work = BlockWork(
            instructions=50 + rounds * (each_round + self.fused_instructions(taps, 1, k.planes)),
            accesses=rounds * taps * k.planes * wavefronts * teams.threads / 32,
            cached_bytes=read,
            in_flight=read / trips,
            trips=trips,
            registers=32 + 4 * k.planes + self.row_registers(k.planes),
        )
        return self.team_cost(call.shape, self.team_schedule(n, call.shape, teams, shared_bytes), work)
