"""What the forward strategies share: teams of threads on one window, and splits of a window among blocks."""

import math
from dataclasses import dataclass, replace

from kgen.generator.formula import least, most, where
from kgen.generator.pool.adaptive.base import AdaptiveStrategy, WindowSizes, bits_for
from kgen.generator.pool.cost import RATES, BlockWork, launch_cost
from kgen.generator.pool.extents import Extents
from kgen.generator.sizes import Divisor, Long, ceil_div
from kgen.generator.strategy import Cost, Knobs, Launch, Schedule
from kgen.problems import Shape

MOST_THREAD_BITS = 9
PARTIAL_BYTES = 8  # a value and its tap
FINISH_WARPS = 4
LEAST_SPLIT_TRIPS = 3  # to memory, one after another. Fewer take less time than a second launch.
TRIP_WEIGHT = 4  # a trip to device memory, in the trips to a cache that the pools' cost counts
SPLIT_BLOCKS = 4  # on each multiprocessor, that splitting aims for


@dataclass(frozen=True)
class TeamSizes(WindowSizes):
    """The sizes that pool/adaptive/team.cuh and results.cuh expect."""

    items: Long
    channels: int
    patches_d: Divisor  # the output's sizes again, to divide by
    patches_h: Divisor
    patches_w: Divisor
    abreast_bits: int
    team_bits: int
    splits: Divisor
    parts: int


@dataclass(frozen=True)
class Teams:
    """How the windows of one call are shared out."""

    abreast_bits: int
    part_bits: int  # of the threads in one block that share a window
    splits: int
    threads: int
    groups: int  # of `splits` blocks

    @property
    def team_bits(self) -> int:
        return self.abreast_bits + self.part_bits

    @property
    def parts(self) -> int:
        return self.splits << self.part_bits

    def sizes(self, e: Extents) -> Shape:
        """The fields that `TeamSizes` adds."""
        return (e.items, e.channels, *e.result, self.abreast_bits, self.team_bits, self.splits, self.parts)

    def slot_bytes(self, width: int) -> int:
        """The shared memory for merging warps, whose threads each hold `width` results."""
        return where(self.team_bits > 5, (self.threads // 32 << self.abreast_bits) * width * PARTIAL_BYTES, 0)


class TeamStrategy(AdaptiveStrategy[Knobs]):
    most_threads = 1 << MOST_THREAD_BITS

    def share_out(self, places: int, steps: int, at_once: int, trips: int, abreast_bits: int = 0) -> Teams:
        """For windows that one thread would read in `steps` loads, `at_once` of them in each trip to memory.

        A team is large enough for about `trips` trips, and larger where the GPU would otherwise have few threads.
        """
        knobs, sms = vars(self.knobs), self.target.sms
        to_fill = least(ceil_div(sms * 512, places), ceil_div(steps, 2))
        part_bits = least(bits_for(most(ceil_div(steps, at_once * trips), to_fill)), MOST_THREAD_BITS - abreast_bits)
        threads = most(knobs["threads"], 1 << (abreast_bits + part_bits))
        groups = ceil_div(places, threads >> part_bits)
        unsplit_trips = ceil_div(steps, at_once << part_bits)
        is_starved = (4 * groups < 3 * sms) & (unsplit_trips >= LEAST_SPLIT_TRIPS) & (threads == self.most_threads)
        splits = where(is_starved, least(unsplit_trips, ceil_div(SPLIT_BLOCKS * sms, groups)), 1)
        return Teams(abreast_bits, part_bits, splits, threads, groups)

    def team_schedule(self, sizes: TeamSizes, shape: Shape, teams: Teams, shared_bytes: int) -> Schedule:
        outputs = sizes.items * sizes.channels * math.prod((sizes.out_depth, sizes.out_height, sizes.out_width))
        split_outputs = where(teams.splits > 1, outputs, 0)
        main = self.launch(teams.groups * teams.splits, teams.threads, shared_bytes)
        finish_blocks = ceil_div(split_outputs, FINISH_WARPS)
        finish = Launch("finish", finish_blocks, 32 * FINISH_WARPS, overlaps=self.target.capability >= 90)
        scratch_bytes = split_outputs * teams.splits * PARTIAL_BYTES
        return Schedule(self.with_fused_sizes(sizes, shape), (main, finish), scratch_bytes)

    @property
    def merge_instructions(self) -> int:
        """For each element read. Comparisons count double, since they issue at half the rate of sums."""
        return (8 if self.layer.is_max else 1) + (self.problem.item_size == 2)

    def team_instructions(self, teams: Teams, width: int) -> float:
        """To merge a team's shares, and to finish and store `width` results."""
        steps = teams.part_bits + 3 * (teams.team_bits > 5)
        return steps * (4 + width * (14 if self.layer.is_max else 2)) + 20 + 6 * width

    def team_cost(self, shape: Shape, schedule: Schedule, work: BlockWork) -> Cost:
        work = replace(work, trips=TRIP_WEIGHT * work.trips)
        cost = launch_cost(self.problem, self.target, shape, schedule.launches[0], work)
        return replace(cost, latency=cost.latency + RATES.launch_us * (len(schedule.launches) - 1))
