"""The backward pass of weight norm, for all the layers of a graph in one launch."""

import math
from dataclasses import dataclass
from typing import ClassVar

from kgen.generator.conv.weight_rows import WeightRows
from kgen.generator.strategy import Launch
from kgen.problems import Shape

MOST_NORMS = 80  # weights of one launch, whose arguments may take 4 KiB


@dataclass(frozen=True)
class NormGradients(WeightRows):
    """For dense, non-empty weights that are normalised along their first axis.

    The kernel takes each weight's gradient, directions, gains and float32 norms. Then it takes what it writes for each
    weight: the gradients of the directions and of the gains.
    """

    shapes: tuple[Shape, ...]
    dtype: str

    template: ClassVar = "conv/weight_grad/norm_gradients.cu.jinja"
    launches: ClassVar = (Launch("norm_gradients", 1, WeightRows.THREADS),)

    def __post_init__(self) -> None:
        if not 0 < len(self.shapes) <= MOST_NORMS:
            raise ValueError(f"one launch takes 1 to {MOST_NORMS} weights, not {len(self.shapes)}")

    @property
    def row_lengths(self) -> list[int]:
        return [math.prod(shape[1:]) for shape in self.shapes]

    @property
    def row_counts(self) -> list[int]:
        return [shape[0] for shape in self.shapes]
