"""Makes a model's float attributes, such as a leaky ReLU's slope, constants of its graph.

torch.compile does that by default, until it sees one change. With `dynamic=True` it passes each as a CPU tensor
instead, which would cost a kernel for each use.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch.fx.experimental.symbolic_shapes import guard_float

from kgen.compile import dynamo

_first_values: dict[Hashable, float] = {}
_fixed_symbols: set[str] = set()


@contextmanager
def float_attributes_fixed(graph: torch.fx.Graph) -> Iterator[None]:
    """Around the compilation of Dynamo's graph. One that has changed stays variable, so it recompiles only once.

    The guard makes Dynamo trace the frame again, with that symbol as a constant. It would then do so in every later
    compilation, so the symbol is released once this one has succeeded.
    """
    for attribute, number, value in dynamo.float_attributes(graph):
        if _first_values.setdefault(attribute, value) == value:
            _fixed_symbols.add(str(number))
            guard_float(number)
    yield
    dynamo.release_float_symbols(_fixed_symbols)
    _fixed_symbols.clear()


def forget_values() -> None:
    _first_values.clear()
