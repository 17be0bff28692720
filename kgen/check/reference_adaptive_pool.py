"""Adaptive pools and their gradients in float64, through PyTorch's ops on contiguous planes."""

import math

import torch
from torch import Tensor

from kgen.check.pieces import Index
from kgen.check.reference_pool import BasePoolReference, as_planes, lifted, restored
from kgen.ops import AdaptivePool
from kgen.private import adaptive_average_gradients
from kgen.problems import Shape


class AdaptivePoolReference(BasePoolReference[AdaptivePool]):
    @property
    def _outputs(self) -> Shape:
        return self.layer.output_sizes(self.shape[2:])

    @property
    def taps(self) -> int:
        return math.prod(map(_longest_window, self.shape[2:], self._outputs))

    @property
    def overlap(self) -> int:
        return math.prod(map(_longest_window, self._outputs, self.shape[2:]))

    @property
    def additions(self) -> int:
        # An average's gradient also multiplies by a rounded weight for each axis.
        return self.overlap + 2 * self.layer.rank if self.problem.pass_ == "grad_input" else self.taps

    def averages(self, planes: Tensor) -> Tensor:
        op = getattr(torch.ops.aten, f"adaptive_avg_pool{max(self.layer.rank, 2)}d")
        return op(planes, lifted(self._outputs, 1))

    def spread(self, dy: Tensor, x: Tensor) -> Tensor:
        return adaptive_average_gradients[max(self.layer.rank, 2)](dy, x)

    def max_pool(self, x: Tensor) -> tuple[Tensor, Tensor]:
        op = getattr(torch.ops.aten, f"adaptive_max_pool{max(self.layer.rank, 2)}d")
        y, indices = op(as_planes(x.double().contiguous()), lifted(self._outputs, 1))
        return restored(y, x), restored(indices, x)

    def windows(self, x: Tensor, padding: float) -> Tensor:
        """A short window repeats its last element, so none needs padding."""
        rank = self.layer.rank
        positions = []
        for axis, (size, outputs) in enumerate(zip(self.shape[2:], self._outputs, strict=True)):
            first, count = _bounds(size, outputs, x.device)
            taps = torch.arange(_longest_window(size, outputs), device=x.device).minimum(count[:, None] - 1)
            view = [1] * 2 * rank
            view[axis], view[rank + axis] = taps.shape
            positions.append((first[:, None] + taps).view(view))
        index: list[slice | Tensor] = [slice(None), slice(None), *positions]
        return x[tuple(index)]

    def random_offsets(self, index: Index, generator: torch.Generator) -> Tensor:
        indices = torch.zeros_like(self.tensors["offsets"][index])
        for axis, (size, outputs) in enumerate(zip(self.shape[2:], self._outputs, strict=True)):
            view = (-1, *[1] * (self.layer.rank - 1 - axis))
            first, count = (each.view(view) for each in _bounds(size, outputs, indices.device))
            draw = torch.empty_like(indices).random_(generator=generator)
            indices.mul_(size).add_(draw.remainder_(count)).add_(first)
        return indices


def _longest_window(size: int, outputs: int) -> int:
    """With its arguments exchanged, it gives the most windows that hold one position."""
    return -(-(size + outputs - math.gcd(size, outputs)) // outputs)


def _bounds(size: int, outputs: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The first position of each window along an axis, and its length."""
    numbers = torch.arange(outputs, device=device)
    first = numbers * size // outputs
    return first, ((numbers + 1) * size + outputs - 1) // outputs - first
