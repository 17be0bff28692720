"""What the strategies for dense layers share: their search, their registers, and how many splits they take."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kgen.generator.conv.forward import row_conv
from kgen.generator.conv.weight_grad.base import SplitStrategy, clocks_to_us, is_weight_grad, side_channels
from kgen.generator.conv.weight_grad.mirror import both_ways
from kgen.generator.formula import cheapest, least, most
from kgen.generator.sizes import ceil_div, even_size
from kgen.generator.strategy import AddedKnob, Cost, Knobs, Space, overlapped
from kgen.generator.targets import Target
from kgen.problems import Problem, Shape

# Tensor cores truncate as they add. After this many steps, the drift nears the rounding of the operands or the result.
MAX_STEPS = {"float32": 4096, "float16": 4096, "bfloat16": 32768}
MAX_REGISTERS = 248
LEAST_WEIGHTS = 64  # in a group


def product_sides(problem: Problem) -> tuple[int, int] | None:
    """The rows and the columns of a group's dw, if that suits tensor cores."""
    if not is_weight_grad(problem):
        return None
    layer = row_conv(problem)
    columns, channels = side_channels(layer)
    rows = channels * layer.kernel_area
    return (rows, columns) if rows * columns >= LEAST_WEIGHTS and rows < 2**30 else None


class StagedStrategy(SplitStrategy[Knobs]):
    """It multiplies chunks in shared memory. Its knobs include `mirror`: see mirror.py."""

    PREFETCHED_BYTES = 2 * 2**20  # more would only delay the first chunk, and the stages hide the later ones
    planar = True
    knob_changes = (AddedKnob("mirror", 0),)

    @classmethod
    @abstractmethod
    def posed_space(cls, problem: Problem, target: Target) -> Space:
        """`space` for the problem as the kernel sees it, without `mirror`."""

    @classmethod
    @abstractmethod
    def posed_guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[Any]:
        """`guesses`, likewise."""

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        """Each knob takes the values that it has either way."""
        if not is_weight_grad(problem):
            return {}
        first, *others = (cls.posed_space(posed, target) for posed in both_ways(problem))
        spaces = [first, *filter(None, others)]
        merged = {name: tuple(sorted({value for space in spaces for value in space[name]})) for name in first}
        return merged and merged | {"mirror": tuple(range(len(spaces)))}

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[Knobs]:
        for mirror in cls.space(problem, target)["mirror"]:
            for knobs in cls.posed_guesses(both_ways(problem)[mirror], target, shape):
                yield replace(knobs, mirror=mirror)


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
