"""Makes a model's float attributes, such as a leaky ReLU's slope, constants of its graph.

torch.compile does that by default, until it sees one change. With `dynamic=True` it passes each as a CPU tensor
instead, which would cost a kernel for each use.
"""

from collections.abc import Hashable

import torch
from torch.fx.experimental.symbolic_shapes import guard_float

from kgen.compile import inductor

_first_values: dict[Hashable, float] = {}


def fix_float_attributes(graph: torch.fx.Graph) -> None:
    """Of Dynamo's graph. One that has changed stays variable, so it causes only one more compilation."""
    for attribute, number, value in inductor.float_attributes(graph):
        if _first_values.setdefault(attribute, value) == value:
            guard_float(number)


def forget_values() -> None:
    _first_values.clear()
