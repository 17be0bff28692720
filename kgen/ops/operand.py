"""The tensors that kernels read and write."""

import math
from dataclasses import dataclass, replace

Shape = tuple[int, ...]

DTYPES = ("float32", "float16", "bfloat16")
ITEM_SIZE = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "bool": 1}
ITEM_SIZE |= {"uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8}
LAYOUTS = ("contiguous", "channels_last")


def dense_strides(shape: Shape, layout: str) -> Shape:
    order = [1, *range(len(shape) - 1, 1, -1), 0] if layout == "channels_last" else range(len(shape) - 1, -1, -1)
    strides, step = [0] * len(shape), 1
    for axis in order:
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


@dataclass(frozen=True)
class Operand:
    """A tensor that a pass reads or writes."""

    name: str
    shape: Shape
    dtype: str
    layout: str = "contiguous"
    written: bool = False

    @property
    def strides(self) -> Shape:
        return dense_strides(self.shape, self.layout)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZE[self.dtype]

    def as_result(self, name: str) -> "Operand":
        """A tensor like this one, which the pass writes."""
        return replace(self, name=name, written=True)
