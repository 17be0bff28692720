"""What the strategies for adaptive pools share. No kernel has an input size or an output size built in."""

from dataclasses import dataclass

from kgen.generator.formula import gcd
from kgen.generator.pool.base import FusingStrategy, PlaneSizes
from kgen.generator.pool.extents import Extents
from kgen.generator.sizes import Long, ceil_div
from kgen.generator.strategy import Knobs
from kgen.generator.targets import Target
from kgen.ops import AdaptivePool, label, op_of
from kgen.problems import Problem, Shape

THREADS = (64, 128, 256, 512)
SECTOR_BYTES = 32


@dataclass(frozen=True)
class WindowSizes(PlaneSizes):
    """The sizes that pool/adaptive/windows.cuh expects: each axis's inputs for one output, from `ratios`."""

    whole_d: int
    whole_h: int
    whole_w: int
    fraction_d: Long
    fraction_h: Long
    fraction_w: Long


def ratios(sizes: Shape, others: Shape) -> Shape:
    """Each size over the other: first the whole parts, then what is left of each, in units of 2^-63 and rounded up."""
    axes = list(zip(sizes, others, strict=True))
    return (*(a // b for a, b in axes), *(ceil_div(a % b << 63, b) for a, b in axes))


def window_sizes(e: Extents) -> Shape:
    """The fields of `WindowSizes`."""
    return (*e.source, *e.result, *ratios(e.source, e.result))


def largest_window(e: Extents) -> Shape:
    return tuple(ceil_div(a + b - gcd(a, b), b) for a, b in zip(e.source, e.result, strict=True))


def bits_for(count: int) -> int:
    """The exponent of the least power of two that is at least `count`."""
    return (count - 1).bit_length()


def adaptive_layer(problem: Problem, gradient: bool) -> AdaptivePool | None:
    """The problem's layer, if this is the gradient, or else a forward pass, of an adaptive pool."""
    is_wanted = (problem.pass_ == "grad_input") == gradient
    return problem.layer if is_wanted and isinstance(problem.layer, AdaptivePool) else None


class AdaptiveStrategy(FusingStrategy[Knobs]):
    def __init__(self, problem: Problem, target: Target, knobs: Knobs) -> None:
        super().__init__(problem, target, knobs)
        assert isinstance(problem.layer, AdaptivePool)
        self.layer = problem.layer

    @property
    def label_at_any_size(self) -> str:
        return str(self.problem).replace(label(self.layer), f"{op_of(self.layer).module} to any size")
