"""What the weight gradient's strategies share: the two sides of the product, and the split of its reduction.

conv/weight_grad/sides.cuh says what the plain and the shifted side are.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from kgen.generator.conv.forward import Plane, input_pitches, planes, row_conv
from kgen.generator.conv.weight_grad.io import weight_grad_io
from kgen.generator.conv.weight_grad.mirror import both_ways
from kgen.generator.fitted import fitted
from kgen.generator.formula import least, most, where
from kgen.generator.sizes import Divisor, Flag, Long, Sizes, ceil_div, even_size, round_up
from kgen.generator.strategy import CLOCKS_PER_US, SCRATCH_BYTES, Knobs, Launch, Schedule, Strategy
from kgen.generator.targets import Target
from kgen.ops import RowConv
from kgen.problems import Call, Problem, Shape

MAX_SPLITS = 4096
MAX_FINISH_WAYS = 64


@dataclass(frozen=True)
class SplitRates:
    """What the strategies' costs share. They also decide the number of splits."""

    clock_slowdown: float = 1750 / 1700
    round_trip_us: float = 0.7  # of a load that misses the caches
    l2_bytes_per_us: float = 5e6
    finish_us: float = 1.8  # to launch the kernel that adds the splits


RATES = fitted(SplitRates)


def clocks_to_us(clocks: float) -> float:
    return clocks / (CLOCKS_PER_US / RATES.clock_slowdown)


@dataclass(frozen=True)
class SplitSizes(Sizes):
    """A length counts through a whole plane, and a 1D plane has one row."""

    starts_early: Flag
    batch: int
    plain_length: int
    shifted_length: int
    item_pieces: Divisor
    splits: int
    finish_ways: int
    finish_width: Divisor
    x_batch_stride: Long
    x_pitch: Long  # between channels, or between positions if channels-last
    length: int  # of x, which is one of the two sides
    plain_height: int
    plain_width: int
    shifted_height: int
    shifted_width: int


def is_weight_grad(problem: Problem) -> bool:
    return problem.pass_ == "grad_weight"


def side_channels(layer: RowConv) -> tuple[int, int]:
    """The plain and the shifted side's channels in one group."""
    return layer.weight_shape[0] // layer.groups, layer.weight_shape[1]


def side_planes(layer: RowConv, shape: Shape) -> tuple[Plane, Plane]:
    """The plain and the shifted side's planes."""
    x, dy = planes(layer, shape)
    if layer.is_pointwise:
        return (Plane(1, x.length),) * 2
    return (x, dy) if layer.transposed else (dy, x)


def side_lengths(layer: RowConv, shape: Shape) -> tuple[int, int]:
    plain, shifted = side_planes(layer, shape)
    return plain.length, shifted.length


def interleaved_sides(problem: Problem) -> tuple[bool, bool]:
    """Whether the plain and the shifted side are channels-last."""
    x, dy = problem.channels_last, problem.output_layout == "channels_last"
    return (x, dy) if row_conv(problem).transposed else (dy, x)


def even_tiles(count: int, limits: tuple[int, ...], multiple: int = 1) -> tuple[int, ...]:
    """For each limit, the smallest tile that covers `count` in as few tiles as the limit does."""
    return tuple(sorted({round_up(even_size(count, limit), multiple) for limit in limits}))


class SplitStrategy(Strategy[Knobs]):
    """A kernel named `correlate`, then `finish` if there are several splits."""

    FINISH_THREADS = 256
    # Whether it may start during the launch before. Its blocks then pile up on the multiprocessors that finish first.
    OVERLAPS = True
    PREFETCHED_BYTES = 8 * 2**20  # if x and dy take no more, it first asks L2 for all of them
    sizes_type: ClassVar[type[SplitSizes]] = SplitSizes
    fuses = True

    def __init__(self, problem: Problem, target: Target, knobs: Any, mirror: int = 0, by_octets: bool = False) -> None:
        """`by_octets` is an order of the partial sums: see conv/weight_grad/splits.cuh."""
        super().__init__(problem, target, knobs)
        self.mirrored, self.posed = mirror > 0, both_ways(problem)[mirror]  # the problem as the kernel sees it
        self.layer = layer = row_conv(self.posed)
        self.io = weight_grad_io(problem)
        self.plain_channels, self.shifted_channels = side_channels(layer)
        self.taps = layer.kernel_area
        self.filter = self.shifted_channels * self.taps
        self.by_octets = by_octets
        columns = round_up(self.plain_channels, 8 if by_octets else 1)
        self.sums = layer.groups * columns * self.filter + layer.bias * layer.out_channels
        self.split_bytes = round_up(4 * self.sums, 128)
        self.max_splits = max(min(SCRATCH_BYTES // self.split_bytes, MAX_SPLITS), 1)
        self.plain_interleaved, self.shifted_interleaved = interleaved_sides(self.posed)
        self.weights_interleaved = problem.weight_layout == "channels_last"

    def split_schedule(self, call: Call, item_pieces: int, splits: int, correlate: Launch, **more: int) -> Schedule:
        """`item_pieces` are the steps of the kernel's `Cursor` in a batch item. `more` are a subclass's own sizes."""
        plain, shifted = side_planes(self.layer, call.shape)
        length = (plain if self.layer.transposed else shifted).length
        x_batch_stride, x_pitch = input_pitches(self.problem, self.layer.in_channels, length, call.x_strides)
        # More threads for each sum shorten each one's chain of loads, as long as the GPU has room for them.
        wanted = least(ceil_div(splits, 8), ceil_div(self.target.sms * 4096, self.sums), MAX_FINISH_WAYS)
        ways = 1 << (wanted - 1).bit_length()
        width = self.FINISH_THREADS // ways
        sizes = self.sizes_type(
            starts_early=int(call.starts_early is not None),
            batch=call.shape[0],
            plain_length=plain.length,
            shifted_length=shifted.length,
            item_pieces=item_pieces,
            splits=splits,
            finish_ways=ways,
            finish_width=width,
            x_batch_stride=x_batch_stride,
            x_pitch=x_pitch,
            length=length,
            plain_height=plain.height,
            plain_width=plain.width,
            shifted_height=shifted.height,
            shifted_width=shifted.width,
            **more,
        )
        finishes, overlaps, threads = self._finishes(splits), self.target.capability >= 90, self.FINISH_THREADS
        finish = Launch("finish", where(finishes, ceil_div(self.sums, 4 * width), 0), threads, 16 * threads, overlaps)
        launches = replace(correlate, overlaps=overlaps and self.OVERLAPS), finish
        return Schedule(sizes, launches, where(finishes, splits * self.split_bytes, 0))

    def splits_of_rounds(self, rounds: int, room: int) -> int:
        """For threads that wait for memory once in each of `rounds` rounds, where `room` splits fit on the GPU."""
        splits = most(least(room, self.max_splits, rounds), 1)
        saved = rounds - ceil_div(rounds, splits)
        return where(saved * RATES.round_trip_us > self.finish_us(splits), even_size(rounds, splits), 1)

    def _finishes(self, splits: int) -> bool:
        return self.mirrored or splits > 1

    def finish_us(self, splits: int) -> float:
        """The cost of having several splits: their sums are written and read back, more slowly if L2 overflows."""
        nbytes = splits * self.split_bytes
        return where(
            self._finishes(splits),
            RATES.finish_us + 2 * nbytes / RATES.l2_bytes_per_us * (1 + nbytes / SCRATCH_BYTES),
            0.0,
        )
