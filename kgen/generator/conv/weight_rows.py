"""What the kernels share that work on many layers' weights in one launch, with a block for each row."""

from abc import ABC, abstractmethod
from functools import cached_property
from itertools import accumulate
from typing import ClassVar

from kgen.generator.render import render
from kgen.generator.strategy import Geometry


class WeightRows(ABC):
    THREADS: ClassVar = 256

    @property
    @abstractmethod
    def row_counts(self) -> list[int]:
        """Of each weight."""

    @cached_property
    def first_blocks(self) -> list[int]:
        """Of each weight, and then the number of blocks."""
        return list(accumulate(self.row_counts, initial=0))

    @property
    def source(self) -> str:
        return render(self)

    @property
    def geometry(self) -> Geometry:
        """It has no run-time sizes, and its shared memory holds one float for each warp."""
        return bytes(8), ((self.first_blocks[-1], self.THREADS, 4 * self.THREADS // 32),), None
