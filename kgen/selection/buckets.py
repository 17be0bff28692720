"""Groups similar input shapes, so that the cost model runs once for each group and not at every new length."""

import math
from collections.abc import Iterator

from kgen.problems import Shape

EXACT_RANGE = 32  # sizes less than this far above the smallest valid one are not rounded


def bucket(shape: Shape, least_sizes: Shape) -> Shape:
    """The shape that stands for this one. `least_sizes` are the layer's smallest valid spatial sizes.

    There are four buckets for each doubling of the batch, and of a size's excess over the smallest. Alignment matters
    to kernels, so a size also keeps the largest of 1, 2, 4 and 8 that divides it.
    """
    batch, channels, *sizes = shape
    if batch > 8:
        batch = _round(batch, batch)
    for axis, least in enumerate(least_sizes):
        size = sizes[axis]
        if size - least >= EXACT_RANGE:
            sizes[axis] = _round(size, size - least) + (size & -size & 7)
    return (batch, channels, *sizes)


def _round(size: int, scale: int) -> int:
    """To the nearest multiple of a power of two that is between an eighth and a quarter of `scale`."""
    step = 1 << (scale.bit_length() - 3)
    return (size + step // 2) // step * step


def neighbours(shape: Shape, doublings: int) -> Iterator[Shape]:
    """A shape of each bucket whose last size is up to this many doublings shorter or longer."""
    *others, last = shape
    for step in range(-8 * doublings, 8 * doublings + 1):
        for remainder in (0, 1, 2, 4):
            yield (*others, int(last * 2 ** (step / 8)) // 8 * 8 + remainder)


def size_distance(a: Shape, b: Shape) -> float:
    """In doublings, summed over the axes."""
    return sum([abs(math.log2((m or 1) / (n or 1))) for m, n in zip(a, b, strict=True)])
