"""What the forward pooling strategies share: their sizes, their operations and the terms of their cost."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from kgen.generator.pool.forward.geometry import axes, extents, pool_layer
from kgen.generator.sizes import Divisor, Long, Sizes, ceil_div
from kgen.generator.strategy import Cost, Launch, Strategy
from kgen.generator.targets import Ceilings, Target
from kgen.problems import Pool, Problem, Shape

Knobs = TypeVar("Knobs")

# These are fitted to trials on an H100, so each also makes up for how roughly `Work` is counted.
LAUNCH_US, BARRIER_US = 1.4, 0.6
BLOCK_US = 0.05  # between the starts of two blocks on one multiprocessor
TRIP_US = 0.2
ISSUE_US = 4.3e-4  # for a multiprocessor to issue 128 threads' instructions
CHAIN_US = 1.8e-3  # for a thread's instruction, where no other warp hides it
ACCESS_US = 3.3e-4
L2_BYTES_PER_US = 2e7
BYTES_IN_FLIGHT = 4500  # for each multiprocessor


@dataclass(frozen=True)
class PoolSizes(Sizes):
    depth: int
    height: int
    width: int
    out_depth: int
    out_height: int
    out_width: int
    patches_d: Divisor  # of one plane, or of one tile where there are tiles
    patches_h: Divisor
    patches_w: Divisor


@dataclass(frozen=True)
class PlaceSizes(PoolSizes):
    """The sizes that pool/forward/places.cuh expects. A place is one patch of one group of channels."""

    channels: int
    groups: Divisor
    places: Long
    in_vectors: int  # whether every vector is aligned, if the tensor is


@dataclass(frozen=True)
class TileSizes(PoolSizes):
    """The sizes that pool/forward/tile.cuh expects."""

    tiles_d: Divisor
    tiles_h: Divisor
    tiles_w: Divisor
    tile_items: int
    items: Long


def place_sizes(problem: Problem, shape: Shape, patch: Shape, vector: int, in_vectors: bool) -> PlaceSizes:
    e = extents(problem, shape)
    patches = tuple(map(ceil_div, e.result, patch))
    groups = ceil_div(e.channels, vector) if in_vectors else e.channels
    places = e.items * math.prod(patches) * groups
    return PlaceSizes(*(*e.source, *e.result, *patches, e.channels, groups, places, int(in_vectors)))


@dataclass(frozen=True)
class Work:
    """What one block does."""

    instructions: float  # of one thread
    accesses: float  # to the L1 cache or shared memory, of 128 bytes each
    cached_bytes: float  # read from or written to the L2 cache
    in_flight: float  # bytes of new input that it waits for at one time
    trips: float  # to memory, one after another
    registers: int
    scatter: float = 1  # how much slower device memory is for the order in which it is read


def account(problem: Problem, target: Target, shape: Shape, launch: Launch, work: Work) -> Cost:
    per_sm = ceil_div(launch.blocks, target.sms)
    resident = max(1, min(per_sm, target.blocks_per_sm(launch.threads, launch.shared_bytes, work.registers)))
    waves = per_sm / resident
    dram = problem.nbytes(shape) / Ceilings().bytes_per_s * 1e6
    cached = per_sm * target.sms * work.cached_bytes / L2_BYTES_PER_US
    starved = dram * BYTES_IN_FLIGHT / (resident * work.in_flight) * (1 - 1 / (waves * work.trips))
    lifetime = work.trips * TRIP_US + work.instructions * CHAIN_US
    issue = work.instructions * launch.threads / 128 * ISSUE_US
    busy = _slowest(issue, work.accesses * ACCESS_US, BLOCK_US)
    compute = _slowest(per_sm * busy, (waves - 1) * lifetime)
    latency = LAUNCH_US + lifetime / 2 + BARRIER_US * (launch.shared_bytes > 0)
    return Cost(_slowest(dram * work.scatter, cached, starved), compute, latency)


def _slowest(*times: float) -> float:
    """The time of things that overlap: the longest, and a little more where others come close."""
    return sum(time**4 for time in times) ** 0.25


def is_pool_forward(problem: Problem) -> bool:
    return isinstance(problem.layer, Pool) and problem.pass_ in ("forward", "forward_train")


def vector_widths(problem: Problem) -> tuple[int, ...]:
    return tuple(width for width in (1, 2, 4, 8) if width * problem.item_size <= 16)


def patch_space(problem: Problem, *choices: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The patch's knobs, given their values along depth, height and width."""
    lacking = 3 - problem.layer.rank
    return {f"patch_{axis}": (1,) if i < lacking else choices[i] for i, axis in enumerate("dhw")}


class PoolStrategy(Strategy[Knobs]):
    def __init__(self, problem: Problem, target: Target, knobs: Knobs) -> None:
        super().__init__(problem, target, knobs)
        self.layer = pool_layer(problem)
        self.axes = axes(self.layer)

    @property
    def tracks_taps(self) -> bool:
        return self.layer.return_indices or self.problem.pass_ == "forward_train"

    @cached_property
    def channels_apart(self) -> bool:
        x, y = self.problem.operands((1, 1, *self.layer.window))[:2]
        return bool(x and y and x.layout != y.layout)

    @property
    def merge_instructions(self) -> int:
        """Comparisons count double, since they issue at half the rate of sums."""
        return 8 if self.tracks_taps else 4 if self.layer.is_max else 1

    @property
    def finish_instructions(self) -> int:
        """To turn one window's result into what is stored."""
        if not self.layer.is_max:
            return 4
        return 1 + 4 * self.tracks_taps + 12 * self.layer.return_indices

    @cached_property
    def result_sizes(self) -> list[int]:
        """The bytes of one output in each of y, indices and offsets: 0 where there is none."""
        operands = self.problem.operands((1, 1, *self.layer.window))[1:]
        return [operand.nbytes // math.prod(operand.shape) if operand else 0 for operand in operands]
