"""Each block writes an aligned chunk of dx, and gathers once for each run of it that lies in the same windows.

It serves every contiguous pool, and is the fast one for windows that cover whole rows or planes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.generator.formula import where
from kgen.generator.pool.backward.base import THREADS, GradientStrategy, is_pool_gradient
from kgen.generator.pool.base import PlaneSizes, overlap_space
from kgen.generator.pool.cost import BlockWork, launch_cost
from kgen.generator.pool.extents import Extents, extents
from kgen.generator.sizes import Divisor, Long, ceil_div, round_up
from kgen.generator.strategy import Cost, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

SECTOR = 32  # bytes


@dataclass(frozen=True)
class SpansKnobs:
    threads: int
    stores: int  # of 16 bytes, by each thread
    overlap: int


@dataclass(frozen=True)
class SpansSizes(PlaneSizes):
    spans_d: Divisor
    spans_h: Divisor
    spans_w: Divisor
    item_spans: Divisor
    span: Divisor  # elements
    winners_region: int  # bytes into shared memory
    elements: Long


class Spans(GradientStrategy[SpansKnobs]):
    name = "pool_grad_spans"
    template = "pool/backward/spans.cu.jinja"
    knobs_type = SpansKnobs
    sizes_type = SpansSizes

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_pool_gradient(problem) or problem.channels_last:
            return {}
        return {"threads": THREADS, "stores": (1, 2, 4, 8), "overlap": overlap_space(target)}

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[SpansKnobs]:
        for threads, stores in ((128, 1), (128, 4), (256, 2), (256, 4), (256, 8)):
            yield SpansKnobs(threads, stores, overlap_space(target)[-1])

    @property
    def chunk(self) -> int:
        """Elements of dx that one block writes."""
        return self.knobs.threads * self.knobs.stores * 16 // self.problem.item_size

    def legal(self) -> bool:
        """The spans of a chunk must fit, however short."""
        return self._regions(2)[1] <= self.target.shared_bytes

    def _regions(self, span: int) -> tuple[int, int]:
        """Where the winners start in shared memory, and where they end."""
        held = where(span > 1, self.chunk // span + 2, 0)
        winners = round_up(held * (4 if self.io.has_epilogue else self.problem.item_size), 4)
        return winners, winners + 4 * held * self.layer.is_max

    def _spans(self, e: Extents) -> Shape:
        """Along each axis: one where a single window covers it and all inner axes, or else one for each element."""
        spans, is_covered = list(e.source), True
        if self.layer.is_max:  # all axes or none
            for axis, size in zip(self.axes, e.source, strict=True):
                is_covered &= axis.kernel == axis.span() and not axis.padding and size == axis.kernel
            return tuple(where(is_covered, 1, size) for size in spans)
        for i in (2, 1, 0):
            is_covered &= (e.result[i] == 1) & (e.source[i] <= self.axes[i].kernel - self.axes[i].padding)
            spans[i] = where(is_covered, 1, spans[i])
        return tuple(spans)

    def schedule(self, call: Call) -> Schedule:
        e, size = extents(self.problem, call.shape), self.problem.item_size
        spans, elements = self._spans(e), math.prod(call.shape)
        span = math.prod(e.source) // math.prod(spans)
        winners, shared_bytes = self._regions(span)
        sizes = SpansSizes(*(*e.source, *e.result, *spans, math.prod(spans), span, winners, elements))
        blocks = ceil_div(elements + SECTOR // size - 1, self.chunk)  # chunks start at the sector that dx starts in
        return self.schedule_of(sizes, call.shape, self.launch(blocks, self.knobs.threads, shared_bytes))

    def cost(self, call: Call) -> Cost:
        k, e, launch = self.knobs, extents(self.problem, call.shape), self.schedule(call).launches[0]
        span = math.prod(e.source) // math.prod(self._spans(e))
        visits, vector = self.visits(e.result), 16 // self.problem.item_size
        moved = self.problem.nbytes(call.shape) / launch.blocks
        if span > 1:
            gathers = self.chunk / span / k.threads
            per_store = 20 + vector * (2 * self.layer.is_max + 4 * min(1, 32 * vector / span))
            instructions, trips = gathers * (40 + 15 * visits), max(1, gathers * (1 + visits / 8))
        else:
            # A warp that meets the end of a row gathers that vector one element at a time.
            split = vector * min(1, 32 * vector / e.source[2]) if e.source[2] % vector else 0
            visits *= vector if self.axes[2].dilation > 1 else 1 + vector / self.axes[2].kernel
            per_store = (50 + visits * (12 + 3 * vector)) * (1 + split / 2)
            instructions, trips = 0, k.stores * (1 + split) * (1 + visits / 8)
        if self.io.reads_place and math.prod(e.source) % vector:  # then each element is stored by itself
            per_store += vector * (30 + self.fused_instructions(0, 1))
        else:
            per_store += self.fused_instructions(0, vector)
        work = BlockWork(
            instructions=50 + instructions + k.stores * per_store,
            accesses=k.stores * (4 + per_store / 16) * k.threads / 32,
            cached_bytes=moved,
            in_flight=4 * moved / trips,
            trips=trips,
            registers=32,
            scatter=self.traffic(call.shape) * (0.96 + k.stores / 60),  # short chunks are written a little faster
        )
        return launch_cost(self.problem, self.target, call.shape, launch, work)
