"""Test data for one call: seeded inputs and poisoned outputs, each fenced with canaries."""

import itertools
import math
from collections.abc import Sequence
from pkgutil import resolve_name

import torch
from torch import Tensor

from kgen.check.reference import Reference
from kgen.ops import op_of
from kgen.problems import ITEM_SIZE, Call, Operand, Problem, Shape, dense_strides

FILLS = ("normal", "integers", "special", "negative", "-inf")
POISON = 0xFF  # as any float, a NaN: so a read past an input shows too
FENCE_BYTES = 512


class Operands:
    """`misalign` moves the operands, in turn, by that many elements. `sliced` and `expanded` apply to convolutions.

    With `sliced`, x is part of a larger tensor, as are the prologue's full-size operands, which share its strides.
    """

    def __init__(
        self,
        problem: Problem,
        shape: Shape,
        device: torch.device,
        *,
        misalign: int | Sequence[int] = 0,
        sliced: bool = False,
        expanded: bool = False,
        seed: int = 0,
    ) -> None:
        self.problem, self.shape, self.device, self.seed = problem, shape, device, seed
        self.described = problem.operands(shape)
        self.tensors: dict[str, Tensor] = {}
        self._memory: dict[str, tuple[Tensor, int]] = {}  # with the size of the fence in front
        x_strides = weight_stride = None
        shifts = itertools.cycle([misalign] if isinstance(misalign, int) else misalign)
        for operand, shift in zip(self.described, shifts, strict=False):
            if operand is None:
                continue
            strides = operand.strides
            if operand.name == "x" and sliced and problem.layer.takes_sliced_input:
                *outer, step = dense_strides((shape[0], shape[1] + 1, math.prod(shape[2:]) + 3), operand.layout)
                strides = x_strides = (*outer, *(step * each for each in dense_strides(shape[2:], "contiguous")))
            if x_strides and operand.name in problem.fusion.full_size_names("p"):
                strides = x_strides
            if operand.name == "w" and expanded:
                strides, weight_stride = (0, *strides[1:]), 0
            self._allocate(operand, strides, shift)
        self.call = Call(shape, x_strides, weight_stride)
        self.reference: Reference = resolve_name(op_of(problem.layer).reference)(problem, shape, self.tensors)
        self.arguments = tuple(operand and self.tensors[operand.name] for operand in self.described)

    def _allocate(self, operand: Operand, strides: Shape, shift: int) -> None:
        size = ITEM_SIZE[operand.dtype]
        extent = max(1 + sum((count - 1) * stride for count, stride in zip(operand.shape, strides, strict=True)), 0)
        front = FENCE_BYTES + shift * size
        memory = torch.full((front + extent * size + FENCE_BYTES,), POISON, dtype=torch.uint8, device=self.device)
        self._memory[operand.name] = memory, front
        self.tensors[operand.name] = (
            memory[front:].view(getattr(torch, operand.dtype)).as_strided(operand.shape, strides)
        )

    def fill(self, fill: str) -> None:
        """Gives the inputs their values, the same for each `fill` and seed.

        "special" plants NaNs, infinities and huge values. "negative" and "-inf" apply to the first input.
        """
        if fill not in FILLS:
            raise ValueError(f"fill must be one of {', '.join(FILLS)}, not {fill!r}")
        generator = torch.Generator(self.device).manual_seed(self.seed)
        inputs = [operand.name for operand in self.described if operand and not operand.written]
        for name in inputs:
            self.reference.fill_input(name, fill == "integers", generator)
        first = self.tensors[self.reference.special_input or inputs[0]]
        if fill == "negative":
            first.abs_().neg_().sub_(0.5)
        elif fill == "-inf":
            first.fill_(-math.inf)
        elif fill == "special":
            fusion = self.problem.fusion
            further = [self.tensors[name] for prefix in "pe" for name in fusion.full_size_names(prefix)]
            for tensor in filter(Tensor.is_floating_point, (first, *further)):
                self.reference.plant_special_values(tensor, generator)

    def poison(self) -> None:
        for operand in self.described:
            if operand and operand.written:
                self._memory[operand.name][0].fill_(POISON)

    def broken_fence(self) -> str | None:
        """The operand beside which something was written, if any. Mends the fence, for the next kernel."""
        fences = [
            (name, fence)
            for name, (memory, front) in self._memory.items()
            for fence in (memory[:front], memory[-FENCE_BYTES:])
        ]
        if torch.cat([fence for _, fence in fences]).min() == POISON:
            return None
        broken = next(name for name, fence in fences if fence.min() != POISON)
        for _, fence in fences:
            fence.fill_(POISON)
        return broken
