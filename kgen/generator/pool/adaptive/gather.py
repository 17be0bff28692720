"""Each thread loops over the windows that reach its points of dx. It serves the gradient of every adaptive pool."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.generator.formula import where
from kgen.generator.pool.adaptive.base import (
    THREADS,
    AdaptiveStrategy,
    WindowSizes,
    adaptive_layer,
    ratios,
    window_sizes,
)
from kgen.generator.pool.base import MOST_FUSED_INSTRUCTIONS, overlap_space, vector_widths
from kgen.generator.pool.cost import BlockWork, launch_cost
from kgen.generator.pool.extents import extents
from kgen.generator.pool.io import operand_words
from kgen.generator.sizes import Divisor, Long, ceil_div
from kgen.generator.strategy import Cost, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

MOST_SUMS = 64
MOST_REGISTERS = 100  # for the sums, one window's gradients and the epilogue's operands


@dataclass(frozen=True)
class GatherKnobs:
    threads: int
    width: int  # a thread's channels if they are innermost, and otherwise its planes
    run: int  # its neighbouring points in a row
    overlap: int


@dataclass(frozen=True)
class GatherSizes(WindowSizes):
    """A place is one thread's run of points, in one group of channels or planes."""

    back_whole_d: int  # each axis's outputs for one input, from `ratios`
    back_whole_h: int
    back_whole_w: int
    back_fraction_d: Long
    back_fraction_h: Long
    back_fraction_w: Long
    patches_d: Divisor
    patches_h: Divisor
    patches_w: Divisor
    channels: int
    groups: Divisor  # as many as there are channels, where those do not make whole vectors
    places: Long
    plane_groups: Long  # of contiguous input


class Gather(AdaptiveStrategy[GatherKnobs]):
    name = "adaptive_grad_gather"
    template = "pool/adaptive/gather.cu.jinja"
    knobs_type = GatherKnobs
    sizes_type = GatherSizes

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not adaptive_layer(problem, gradient=True):
            return {}
        vectors = vector_widths(problem)
        widths, runs = (vectors, (1, 2, 4, 7, 8)) if problem.channels_last else ((1, 2, 4, 8, 16), vectors)
        return {"threads": THREADS, "width": widths, "run": runs, "overlap": overlap_space(target)}

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[GatherKnobs]:
        space = cls.space(problem, target)
        for width, run in itertools.product(space["width"], space["run"]):
            yield GatherKnobs(128, width, run, space["overlap"][-1])

    @property
    def _registers(self) -> int:
        k, epilogue = self.knobs, self.io.epilogue
        if self.problem.channels_last:
            fused = k.run * operand_words(epilogue, k.width) + self.row_registers(k.width)
        else:
            fused = operand_words(epilogue, k.run) + self.row_registers()
        return k.width * (k.run + 1 + self.layer.is_max) + fused

    def legal(self) -> bool:
        sums = self.knobs.width * self.knobs.run
        is_short = 2 * sums * self.io.output_instructions <= MOST_FUSED_INSTRUCTIONS
        return sums == 1 or (sums <= MOST_SUMS and is_short and self._registers <= MOST_REGISTERS)

    def _sizes(self, shape: Shape) -> GatherSizes:
        k, e = self.knobs, extents(self.problem, shape)
        patches, groups, plane_groups = (*e.source[:2], ceil_div(e.source[2], k.run)), 1, 0
        if self.problem.channels_last:
            groups = where(e.channels % k.width, e.channels, e.channels // k.width)
        else:
            plane_groups = e.items // k.width
        places = (e.items - plane_groups * (k.width - 1)) * math.prod(patches) * groups
        own = (*patches, e.channels, groups, places, plane_groups)
        return GatherSizes(*(*window_sizes(e), *ratios(e.result, e.source), *own))

    def _schedule(self, shape: Shape, n: GatherSizes) -> Schedule:
        return self.schedule_of(n, shape, self.launch(ceil_div(n.places, self.knobs.threads), self.knobs.threads))

    def schedule(self, call: Call) -> Schedule:
        return self._schedule(call.shape, self._sizes(call.shape))

    def cost(self, call: Call) -> Cost:
        k, e, n = self.knobs, extents(self.problem, call.shape), self._sizes(call.shape)
        channels_last, is_max, size = self.problem.channels_last, self.layer.is_max, self.io.result_sizes[0]
        width = n.channels // n.groups if channels_last else k.width if n.plane_groups else 1
        visits = math.prod(map(_windows_visited, e.source, e.result, (1, 1, k.run)))
        in_runs = channels_last or n.width % k.run == 0
        stores = k.run if channels_last else width if in_runs else width * k.run
        loads = (1 + is_max * width / 2) if channels_last else width * (1 + is_max)
        each_visit = 25 + 4 * loads + width * (size == 2) + width * k.run * (3 if is_max else 1) + 2 * k.run
        written = width * k.run * size * k.threads
        work = BlockWork(
            instructions=90 + visits * each_visit + 6 * stores + self.fused_instructions(0, k.run, width),
            accesses=(visits * loads * 2 + stores) * k.threads / 32 + written / 32 * (1 if in_runs else k.run),
            cached_bytes=written * (1 if in_runs else 4 * k.run),  # each store fills only parts of sectors
            in_flight=self.problem.nbytes(call.shape) / n.places * k.threads,
            trips=1 + visits / 4,
            registers=24 + self._registers,
        )
        return launch_cost(self.problem, self.target, call.shape, self._schedule(call.shape, n).launches[0], work)


def _windows_visited(size: int, outputs: int, run: int) -> float:
    """By a warp along one axis. It waits for the thread whose run reaches the most."""
    if size % outputs == 0 and size // outputs % run == 0:
        return 1
    return min(math.ceil(run * outputs / size) + min(4 * outputs / size, 1), outputs)
