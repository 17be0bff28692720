"""The prologue on the weights: weight norm and autocast's cast, for all the layers of a graph in one launch."""

import math
from dataclasses import dataclass
from typing import ClassVar

from kgen.generator.conv.weight_rows import WeightRows
from kgen.generator.sizes import ceil_div
from kgen.generator.strategy import Launch
from kgen.problems import Shape

MOST_WEIGHTS = 120  # of one launch, whose arguments may take 4 KiB
CAST_ROW = 4096  # elements that one block casts


@dataclass(frozen=True)
class DerivedWeight:
    """A dense, non-empty parameter. If `normalised`, each slice of its first axis is scaled to a given norm."""

    shape: Shape
    normalised: bool

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def row_length(self) -> int:
        return self.elements // self.shape[0] if self.normalised else CAST_ROW


@dataclass(frozen=True)
class DeriveWeights(WeightRows):
    """The kernel takes, for each weight: the parameter, its gains, the result, and the float32 norms.

    The gains are null unless it is normalised. The norms, which weight norm's gradient needs, may be null.
    """

    weights: tuple[DerivedWeight, ...]
    parameter_dtype: str
    dtype: str

    template: ClassVar = "conv/derive_weights.cu.jinja"
    launches: ClassVar = (Launch("derive_weights", 1, WeightRows.THREADS),)

    def __post_init__(self) -> None:
        if not 0 < len(self.weights) <= MOST_WEIGHTS:
            raise ValueError(f"one launch derives 1 to {MOST_WEIGHTS} weights, not {len(self.weights)}")

    @property
    def row_counts(self) -> list[int]:
        return [ceil_div(each.elements, each.row_length) for each in self.weights]
