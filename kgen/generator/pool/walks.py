"""How a thread walks the taps of its patch of outputs: the arithmetic behind `slide` in pool/forward/patch.cuh."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from kgen.generator.pool.extents import PoolAxis
from kgen.generator.sizes import ceil_div
from kgen.ops import MAX_EXTENT
from kgen.problems import Shape

LOOP_READS = 8  # reads that one turn of a loop should keep in flight


@dataclass(frozen=True)
class Walk:
    """One thread's neighbouring windows along one axis."""

    axis: PoolAxis
    outputs: int
    unroll: int = 0  # of the loop over the taps that a chain's windows share; 0 for no loop

    @property
    def chains(self) -> int:
        """Windows share taps only with those a multiple of this many outputs away."""
        common = math.gcd(self.axis.stride, self.axis.dilation)
        if self.axis.stride // common >= self.axis.kernel:
            return self.outputs
        return min(self.axis.dilation // common, self.outputs)

    @property
    def step(self) -> int:
        """Taps from one window of a chain to the next."""
        return self.chains * self.axis.stride // self.axis.dilation

    @property
    def lead(self) -> int:
        """Taps of a chain before its last window."""
        return (ceil_div(self.outputs, self.chains) - 1) * self.step

    @property
    def span(self) -> int:
        return self.axis.span(self.outputs)

    @property
    def reads(self) -> int:
        return self.chains * self.axis.kernel + (self.outputs - self.chains) * self.step

    @property
    def merges(self) -> int:
        shared = self.reads - self.chains + (self.outputs - self.chains) * self.step
        return min(shared, self.outputs * (self.axis.kernel - 1))

    @property
    def written_reads(self) -> int:
        """Reads in the compiled code."""
        return self.chains * (2 * self.lead + self.unroll) if self.unroll else self.reads


@dataclass(frozen=True)
class Patch:
    """A thread's outputs: a walk along each of depth, height and width."""

    walks: tuple[Walk, ...]

    @property
    def shape(self) -> Shape:
        return tuple(walk.outputs for walk in self.walks)

    @property
    def outputs(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return self.walks[0].reads * self.walks[1].reads

    @property
    def reads(self) -> int:
        return self.rows * self.walks[2].reads

    @property
    def written_reads(self) -> int:
        return math.prod(walk.written_reads for walk in self.walks)

    @property
    def merges(self) -> int:
        d, h, w = self.walks
        return self.rows * w.merges + (d.reads * h.merges + d.merges * h.outputs) * w.outputs

    def counts(self, result: Shape) -> Shape:
        """How many patches cover an output of these sizes, along each axis."""
        return tuple(map(ceil_div, result, self.shape))


@lru_cache(maxsize=4096)
def make_patch(axes: tuple[PoolAxis, ...], shape: Shape, most_reads: int) -> Patch | None:
    """Unrolls from the innermost axis out, and loops beyond `most_reads`. None if even that gives too much code."""
    walks: list[Walk] = []
    written = 1
    for axis, outputs in reversed(list(zip(axes, shape, strict=True))):
        walk = Walk(axis, outputs)
        if written * walk.reads > most_reads and walk.lead < axis.kernel:
            walk = replace(walk, unroll=ceil_div(LOOP_READS, written))
        written *= walk.written_reads
        if written > most_reads or walk.span > MAX_EXTENT:
            return None
        walks.insert(0, walk)
    return Patch(tuple(walks))
