"""Test data for one call: seeded inputs and poisoned outputs, each fenced with canaries."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kgen.check.reference_pool import plane_blocks, taps_inside
from kgen.problems import ITEM_SIZE, Call, Conv, Operand, Pool, Problem, Shape, dense_strides

FILLS = ("normal", "integers", "special", "negative", "-inf")
POISON = 0xFF  # as any float, a NaN: so a read past an input shows too
FENCE_BYTES = 512
PLANTED = 4  # of each special value, at most


class Operands:
    """`misalign` moves the operands, in turn, by that many elements. `sliced` and `expanded` apply to convolutions."""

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
            if operand.name == "x" and sliced and isinstance(problem.layer, Conv):
                strides = x_strides = dense_strides((shape[0], shape[1] + 1, shape[2] + 3), operand.layout)
            if operand.name == "w" and expanded:
                strides, weight_stride = (0, *strides[1:]), 0
            self._allocate(operand, strides, shift)
        self.call = Call(shape, x_strides, weight_stride)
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
            tensor = self.tensors[name]
            tensor = tensor[:1] if tensor.stride(0) == 0 else tensor
            if name == "offsets":
                self._fill_offsets(tensor, generator)
            elif fill == "integers":
                tensor.random_(-3, 4, generator=generator)
            else:
                tensor.normal_(generator=generator)
        # In a weight gradient, only the padded side: an infinity times the other side's padding has no agreed value.
        both = self.problem.pass_ == "grad_weight" and self.problem.layer.op == "conv_transpose1d"
        first = self.tensors["dy" if both else inputs[0]]
        if fill == "negative":
            first.abs_().neg_().sub_(0.5)
        elif fill == "-inf":
            first.fill_(-math.inf)
        elif fill == "special":
            self._plant(first, generator)

    def _plant(self, tensor: Tensor, generator: torch.Generator) -> None:
        layer = self.problem.layer
        huge = min(torch.finfo(tensor.dtype).max, 1e30)
        if isinstance(layer, Pool) and layer.is_max:  # plenty, so that they meet in windows
            draw = torch.rand(tensor.shape, generator=generator, device=self.device) * (layer.taps + 2)
            tensor.masked_fill_(draw < 1, math.inf).masked_fill_(draw < 0.5, math.nan)
            tensor[:, -1].masked_fill_(draw[:, -1] > 0.2, -math.inf)
        count = min(tensor.numel() // 200 + 1, PLANTED)
        for value in (huge, math.inf, -math.inf, math.nan):
            at = [torch.randint(size, (count,), generator=generator, device=self.device) for size in tensor.shape]
            tensor[tuple(at)] = value

    def _fill_offsets(self, offsets: Tensor, generator: torch.Generator) -> None:
        """Any tap that lies inside the input may have won."""
        layer = self.problem.layer
        assert isinstance(layer, Pool)
        windows = taps_inside(layer, self.shape, self.device)
        for index in plane_blocks(layer, self.shape, 2**25):
            taps = torch.zeros(offsets[index].shape, dtype=torch.int32, device=self.device)
            for size, (first, count) in zip(layer.kernel_size, windows, strict=True):
                draw = torch.empty_like(taps).random_(generator=generator)
                taps.mul_(size).add_(draw.remainder_(count.clamp(min=1).int())).add_(first.clamp(max=size - 1).int())
            offsets[index] = taps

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
