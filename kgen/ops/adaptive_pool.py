"""Adaptive average and max pools.

Along an axis with `size` inputs and `outputs` outputs, window `o` runs from floor(o * size / outputs) up to
ceil((o + 1) * size / outputs). So windows may overlap, and may differ in length by one.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from kgen.ops.arguments import LayerError, check_extent, flag, integer
from kgen.ops.layer import Op
from kgen.ops.operand import Shape
from kgen.ops.pool import PoolLayer

# Batch, channels, the size of each axis by rank, and the least ratio of that size to the output's.
TYPICAL_INPUTS = (
    (64, 1024, (49, 7, 3), 1.4),
    (16, 256, (3000, 56, 14), 4),
    (1, 512, (200, 14, 7), 2),
    (2, 32, (100000, 300, 48), 9),
)


@dataclass(frozen=True)
class AdaptivePool(PoolLayer):
    """An adaptive pool of rank 1 to 3. A max pool's saved offsets are PyTorch's indices."""

    output_size: tuple[int | None, ...]  # None keeps the input's size

    @classmethod
    def build(cls, op: Op, args: Mapping[str, Any]) -> Self:
        given = args["output_size"]
        given = tuple(given) if isinstance(given, list | tuple) else (given,) * op.rank
        if len(given) != op.rank:
            raise LayerError("output_size", f"takes one number or a list of {op.rank}, not a list of {len(given)}")
        sizes = tuple(None if size is None and op.rank > 1 else integer("output_size", size, 1) for size in given)
        check_extent("output_size", math.prod(size or 1 for size in sizes))
        return_indices = flag("return_indices", args.get("return_indices", False))
        return cls(op.name, op.kind == "adaptive_max_pool", return_indices, op.arguments, sizes)

    @property
    def rank(self) -> int:
        return len(self.output_size)

    @property
    def family(self) -> str:
        return "adaptive"

    @property
    def offset_dtype(self) -> str:
        return "int64"

    @property
    def is_mean(self) -> bool:
        """Whether it averages whole planes, which PyTorch does with `mean`."""
        return not self.is_max and set(self.output_size) == {1}

    @property
    def pools_rows(self) -> bool:
        return self.output_size[0] in (1, None) and self.output_size[1] is not None

    def output_sizes(self, sizes: Shape) -> Shape:
        return tuple(size if fixed is None else fixed for size, fixed in zip(sizes, self.output_size, strict=True))

    def output_shape(self, shape: Shape) -> Shape:
        self.check_input(shape)
        sizes = self.output_sizes(shape[2:])
        check_extent("output_size", math.prod(sizes))
        return (*shape[:2], *sizes)

    def typical_shapes(self) -> list[Shape]:
        return [
            (batch, channels, *(max(sizes[self.rank - 1], int((fixed or 1) * ratio)) for fixed in self.output_size))
            for batch, channels, sizes, ratio in TYPICAL_INPUTS
        ]

    def reduced_shape(self, shape: Shape, channels_last: bool, work: float) -> Shape:
        """The planes stay as they are where `work` allows, since their size decides how kernels share them out."""
        channels = self.reduced_channels(shape, channels_last)
        scale = min(work / (200 * channels * math.prod(shape[2:])), 1) ** (1 / self.rank)
        return (2, channels, *(size if scale == 1 else int(size * scale) | 1 for size in shape[2:]))

    def layouts(self, pass_: str, layout: str, output_layout: str | None) -> tuple[str, str]:
        """As PyTorch has them on CUDA. Its 3D kernels write contiguous results, and so does the gradient of `mean`."""
        if pass_ == "grad_input":
            written = "contiguous" if self.rank == 3 or self.is_mean else layout
            return written, written
        return layout, "contiguous" if self.rank == 3 and not self.is_mean else layout

    def for_pass(self, pass_: str, shape: Shape) -> tuple[Self, Shape]:
        """In training, the saved offsets serve as the indices too."""
        return self if pass_ == "forward" else replace(self, return_indices=False), shape
