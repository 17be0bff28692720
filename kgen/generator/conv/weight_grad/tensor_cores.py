"""What the two tensor-core strategies share: their registers, and how many splits they take."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from kgen.generator.conv.weight_grad.base import SplitStrategy, clocks_to_us
from kgen.generator.formula import cheapest, least, most
from kgen.generator.sizes import ceil_div, even_size
from kgen.generator.strategy import Cost, overlapped
from kgen.problems import Problem

# Tensor cores truncate as they add. After this many steps, the drift nears the rounding of the operands or the result.
MAX_STEPS = {"float32": 4096, "float16": 4096, "bfloat16": 32768}
MAX_REGISTERS = 248
PREFETCHED_BYTES = 5 * 2**20  # more would only delay the first chunk, and the stages hide the later ones


def tf32_terms(problem: Problem) -> int:
    """How many tensor-core operands stand for one element: see lib/tf32.cuh."""
    return 2 if problem.dtype == "float32" and not problem.tf32 else 1


def channels_touched(rows: int, taps: int) -> int:
    """The most channels of `taps` rows each that a tile touches, if tiles of `rows` rows lie end to end."""
    return (rows + taps - math.gcd(rows, taps) - 1) // taps + 1


def launch_registers(threads: int) -> int:
    """The registers of each thread, if a multiprocessor holds this many."""
    return min(65536 // threads // 8 * 8, MAX_REGISTERS)


def registers_left(launch: int, threads: int, others: int, each: int) -> int:
    """What `threads` threads can have once `others` threads keep `each`, if all of them started with `launch`."""
    return min((launch * (threads + others) - each * others) // threads // 8 * 8, MAX_REGISTERS)


class Workload(NamedTuple):
    """The reduction of one tile. A step is one product."""

    chunks: int
    steps: int
    chunk_clocks: float  # from one chunk to the next
    tile_clocks: float  # to start a split of a tile, and to store it
    fill_clocks: float  # that the first chunk takes longer than the others


@dataclass(frozen=True)
class Splitter:
    """Splits the reductions of `tiles` tiles among `slots` blocks that run at once."""

    strategy: SplitStrategy[Any]
    tiles: int
    slots: int
    work: Workload

    def blocks_us(self, splits: int) -> float:
        work, waves = self.work, ceil_div(splits * self.tiles, self.slots)
        each = ceil_div(work.chunks, splits) * work.chunk_clocks + work.tile_clocks
        return clocks_to_us(waves * each + work.fill_clocks)

    def best(self) -> int:
        problem, chunks = self.strategy.problem, self.work.chunks
        limit = least(self.strategy.max_splits, chunks)
        steps = self.work.steps if tf32_terms(problem) == 1 else 1
        fewest = least(ceil_div(steps, MAX_STEPS[problem.dtype]), limit)
        first = ceil_div(fewest * self.tiles, self.slots)
        # The fewest that are accurate, and those that just fill a few more waves of blocks, in ascending order.
        counts = [fewest, *(least((first + more) * self.slots // self.tiles, limit) for more in range(4))]

        def total_us(count: int) -> float:
            return self.blocks_us(count) + self.strategy.finish_us(count)

        _, (splits,) = cheapest([(True, (most(even_size(chunks, count), fewest),)) for count in counts], total_us)
        return splits


def cost_of_blocks(memory_us: float, blocks_us: float, latency_us: float) -> Cost:
    """The memory's time passes inside the blocks', so only what sticks out counts as compute."""
    return Cost(memory_us, max(overlapped(memory_us, blocks_us) ** 2 - memory_us**2, 0) ** 0.5, latency_us)
