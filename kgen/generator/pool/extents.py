"""Every pool as a 3D one over a dense tensor of [item][depth][height][width][channel].

Contiguous input has an item for each plane, and one channel. The axes that a lower rank lacks come first, with size 1.
"""

from dataclasses import dataclass
from functools import lru_cache

from kgen.ops import PoolLayer
from kgen.problems import Pool, Problem, Shape


@dataclass(frozen=True)
class PoolAxis:
    """The window along one axis."""

    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    def span(self, outputs: int = 1) -> int:
        """How many input positions lie under this many neighbouring windows."""
        return (outputs - 1) * self.stride + (self.kernel - 1) * self.dilation + 1


@dataclass(frozen=True)
class Extents:
    items: int
    channels: int
    source: Shape  # depth, height and width of the layer's input
    result: Shape  # and of its output


def pool_layer(problem: Problem) -> Pool:
    assert isinstance(problem.layer, Pool)
    return problem.layer


@lru_cache(maxsize=1024)
def axes(layer: Pool) -> tuple[PoolAxis, ...]:
    """Depth, height and width."""
    given = map(PoolAxis, layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    return (*[PoolAxis()] * (3 - layer.rank), *given)


def extents(problem: Problem, shape: Shape) -> Extents:
    assert isinstance(problem.layer, PoolLayer)
    batch, channels = shape[:2]
    ones = (1,) * (5 - len(shape))
    source, result = ones + shape[2:], ones + problem.layer.output_sizes(shape[2:])
    if problem.channels_last:
        return Extents(batch, channels, source, result)
    return Extents(batch * channels, 1, source, result)
