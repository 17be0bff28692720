"""What the weight gradient's strategies share: the two sides of the product, and the split of its reduction.

conv/weight_grad/sides.cuh says what the plain and the shifted side are.
"""

from dataclasses import dataclass
from typing import Any

from kgen.generator.sizes import Divisor, Long, Sizes, ceil_div, round_up
from kgen.generator.strategy import SCRATCH_BYTES, Knobs, Launch, Schedule, Strategy
from kgen.generator.targets import Target
from kgen.ops import RowConv
from kgen.problems import Call, Conv, Problem, dense_strides

CLOCKS_PER_US = 1700
ROUND_TRIP_US = 0.7  # of a load that misses the caches
L2_BYTES_PER_US = 5e6
MAX_SPLITS = 4096


@dataclass(frozen=True)
class SplitSizes(Sizes):
    batch: int
    plain_length: int
    shifted_length: int
    item_pieces: Divisor
    splits: int
    finish_ways: int
    finish_width: Divisor
    x_batch_stride: Long
    x_pitch: Long  # between channels, or between positions if channels-last


def is_weight_grad(problem: Problem) -> bool:
    return problem.pass_ == "grad_weight"


def conv_of(problem: Problem) -> RowConv:
    assert isinstance(problem.layer, Conv)
    return problem.layer.row


def side_channels(layer: RowConv) -> tuple[int, int]:
    """The plain and the shifted side's channels in one group."""
    return layer.weight_shape[0] // layer.groups, layer.weight_shape[1]


def side_lengths(layer: RowConv, shape: tuple[int, ...]) -> tuple[int, int]:
    """The plain and the shifted side's lengths."""
    lengths = layer.output_length(shape[2]), shape[2]
    return lengths[::-1] if layer.transposed else lengths


def even_tiles(count: int, limits: tuple[int, ...], multiple: int = 1) -> tuple[int, ...]:
    """For each limit, the smallest tile that covers `count` in as few tiles as the limit does."""
    return tuple(sorted({round_up(ceil_div(count, ceil_div(count, limit)), multiple) for limit in limits}))


class SplitStrategy(Strategy[Knobs]):
    """A kernel named `correlate`, then `finish` if there are several splits."""

    FINISH_THREADS = 256
    sizes_type = SplitSizes

    def __init__(self, problem: Problem, target: Target, knobs: Any) -> None:
        super().__init__(problem, target, knobs)
        self.layer = layer = conv_of(problem)
        self.plain_channels, self.shifted_channels = side_channels(layer)
        self.filter = self.shifted_channels * layer.kernel_size
        self.sums = layer.weight_shape[0] * self.filter + layer.bias * layer.out_channels
        self.split_bytes = round_up(self.sums, 4) * 4
        self.max_splits = max(min(SCRATCH_BYTES // self.split_bytes, MAX_SPLITS), 1)
        self.plain_interleaved = problem.channels_last and layer.transposed
        self.shifted_interleaved = problem.channels_last and not layer.transposed

    def split_schedule(self, call: Call, piece: int, splits: int, correlate: Launch) -> Schedule:
        """`piece` is how many plain positions a step of the kernel's `Cursor` stands for."""
        plain_length, shifted_length = side_lengths(self.layer, call.shape)
        strides = call.x_strides or dense_strides(call.shape, self.problem.layout)
        ways = 1  # more of them shorten each thread's chain of loads, while there is room for the threads
        while ways < 64 and ways * 8 < splits and ways * self.sums < self.target.sms * 4096:
            ways *= 2
        width = self.FINISH_THREADS // ways
        sizes = SplitSizes(
            batch=call.shape[0],
            plain_length=plain_length,
            shifted_length=shifted_length,
            item_pieces=ceil_div(plain_length, piece),
            splits=splits,
            finish_ways=ways,
            finish_width=width,
            x_batch_stride=strides[0],
            x_pitch=strides[2 if self.problem.channels_last else 1],
        )
        if splits == 1:
            return Schedule(sizes, (correlate,), 0)
        threads = self.FINISH_THREADS
        finish = Launch("finish", ceil_div(self.sums, 4 * width), threads, 16 * threads, self.target.capability >= 90)
        return Schedule(sizes, (correlate, finish), splits * self.split_bytes)

    def finish_us(self, splits: int) -> float:
        """What it costs to have several splits: their sums go out and come back, the more slowly if L2 overflows."""
        nbytes = splits * self.split_bytes
        return 0.0 if splits == 1 else 1.8 + 2 * nbytes / L2_BYTES_PER_US * (1 + nbytes / SCRATCH_BYTES)
