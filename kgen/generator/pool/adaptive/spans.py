"""Fills a contiguous dx in wide stores, where the windows are whole planes or whole rows."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.generator.pool.adaptive.base import (
    SECTOR_BYTES,
    THREADS,
    AdaptiveStrategy,
    WindowSizes,
    adaptive_layer,
    window_sizes,
)
from kgen.generator.pool.base import MOST_FUSED_INSTRUCTIONS, overlap_space
from kgen.generator.pool.cost import BlockWork, launch_cost
from kgen.generator.pool.extents import extents
from kgen.generator.sizes import Divisor, Long, ceil_div
from kgen.generator.strategy import Cost, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape


@dataclass(frozen=True)
class SpansKnobs:
    threads: int
    stores: int  # of 16 bytes, by each thread
    overlap: int


@dataclass(frozen=True)
class SpansSizes(WindowSizes):
    span: Divisor  # the elements of one window
    elements: Long


class Spans(AdaptiveStrategy[SpansKnobs]):
    name = "adaptive_grad_spans"
    template = "pool/adaptive/spans.cu.jinja"
    knobs_type = SpansKnobs
    sizes_type = SpansSizes

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        layer = adaptive_layer(problem, gradient=True)
        if not layer or problem.channels_last:
            return {}
        if set(itertools.dropwhile(lambda size: size is None, layer.output_size)) != {1}:
            return {}
        return {"threads": THREADS, "stores": (1, 2, 4, 8), "overlap": overlap_space(target)}

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[SpansKnobs]:
        return (SpansKnobs(128, stores, overlap_space(target)[-1]) for stores in (4, 2, 1))

    @property
    def _vector(self) -> int:
        return 16 // self.problem.item_size

    def legal(self) -> bool:
        return (self.knobs.stores * self._vector + 4) * self.io.output_instructions <= MOST_FUSED_INSTRUCTIONS

    def _sizes(self, shape: Shape) -> SpansSizes:
        e = extents(self.problem, shape)
        return SpansSizes(*(*window_sizes(e), math.prod(e.source) // math.prod(e.result), math.prod(shape)))

    def schedule(self, call: Call) -> Schedule:
        k, n = self.knobs, self._sizes(call.shape)
        most_skipped = SECTOR_BYTES // self.problem.item_size - 1  # where dx does not start on a sector
        blocks = ceil_div(n.elements + most_skipped, k.threads * k.stores * self._vector)
        return self.schedule_of(n, call.shape, self.launch(blocks, k.threads))

    def cost(self, call: Call) -> Cost:
        k, n, vector = self.knobs, self._sizes(call.shape), self._vector
        in_vectors = n.span >= vector and (not self.io.reads_place or math.prod(call.shape[2:]) % vector == 0)
        each_store = 24 + vector * (6 if self.layer.is_max else 3) if in_vectors else 20 * vector
        written = 16 * k.stores * k.threads
        work = BlockWork(
            instructions=50 + k.stores * (each_store + self.fused_instructions(0, vector)),
            accesses=written / 32 * (1 if in_vectors else 2),
            cached_bytes=written,
            in_flight=written,
            trips=1,
            registers=32,
        )
        return launch_cost(self.problem, self.target, call.shape, self.schedule(call).launches[0], work)
