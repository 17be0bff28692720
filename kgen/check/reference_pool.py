"""Pools and their gradients in float64, through PyTorch's ops on contiguous planes."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.check.intervals import FLOAT32_MAX, FLOAT32_TINY, Interval, exactly
from kgen.check.pieces import Index, blocks
from kgen.check.reference import ADDITION, SPARE_ADDITIONS, Limits, Reference, within
from kgen.ops import PoolLayer
from kgen.problems import Pool, Shape
from kgen.problems.pytorch import indices_from_offsets, offsets_from_indices

AnyPool = TypeVar("AnyPool", bound=PoolLayer)


class BasePoolReference(Reference, Generic[AnyPool]):
    """The error bounds of any pool. A subclass says where its windows lie."""

    @property
    def layer(self) -> AnyPool:
        layer: Any = self.problem.layer
        return layer

    @property
    @abstractmethod
    def taps(self) -> int:
        """Of the largest window."""

    @property
    @abstractmethod
    def overlap(self) -> int:
        """The most windows that hold one input."""

    @property
    def additions(self) -> int:
        """The most that one result takes."""
        return self.taps

    @property
    def largest_divisor(self) -> int:
        return self.taps

    @abstractmethod
    def averages(self, planes: Tensor) -> Tensor:
        """Of a tensor from `as_planes`."""

    @abstractmethod
    def spread(self, dy: Tensor, x: Tensor) -> Tensor:
        """The gradient of `averages`."""

    @abstractmethod
    def max_pool(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The maxima and their indices. The first of equal values wins, and the last NaN."""

    @abstractmethod
    def windows(self, x: Tensor, padding: float) -> Tensor:
        """The elements of `x`, by output and then by tap."""

    @abstractmethod
    def random_offsets(self, index: Index, generator: torch.Generator) -> Tensor:
        """For this part of the offsets. Any tap that lies inside the input may have won."""

    def offset_limits(self, index: Index, first: Tensor, last: Tensor) -> Limits:
        """From the indices of the first and the last element that may win each window."""
        return Limits("offsets", index, first, last)

    def limits(self, integers: bool, for_pytorch: bool = False) -> Iterator[Limits]:
        layer, fusion, dtype = self.layer, self.problem.fusion, getattr(torch, self.problem.dtype)
        share = self._round_off(integers and not fusion.prologue, for_pytorch)
        # An uncertain maximum is found from each tap of each window.
        repeats = self.overlap + 1 if layer.is_max and fusion.prologue else 1
        for index in plane_blocks(layer, self.shape, self.piece_elements // repeats):
            source = self.after_prologue(index)
            if layer.is_max and self.problem.pass_ != "grad_input":
                value, first, last = self._maxima(source)
                if "indices" in self.tensors:
                    yield Limits("indices", index, first, last)
                if "offsets" in self.tensors:
                    yield self.offset_limits(index, first, last)
            else:
                value = self._sum_range(source, index, share)
            # PyTorch rounds the pool's result before an epilogue reads it.
            yield from self.after_epilogue(index, value.hull(value.rounded(dtype)) if for_pytorch else value)

    def _sum_range(self, source: Interval, index: Index, share: float) -> Interval:
        """`share` is from `_round_off`."""
        if not self.problem.fusion.prologue:
            planes = source.low.double().contiguous()
            error = self._sums(planes.abs(), index).abs_().mul_(share) if share else None
            return within(self._sums(planes, index), error)
        centre, radius = (part.double().contiguous() for part in source.centre_and_radius())
        # An infinity or a NaN that is certain shows in the value. One that is not leaves the sum open.
        size = centre.abs().nan_to_num_(0, 0).add_(radius).add_(radius, alpha=1 / share)
        magnitude = self._sums(size, index).abs_()
        may_overflow = ~(magnitude * self.largest_divisor < FLOAT32_MAX / 2)
        return within(self._sums(centre, index), magnitude * share + FLOAT32_TINY).open_where(may_overflow)

    def _sums(self, source: Tensor, index: Index) -> Tensor:
        if self.problem.pass_ != "grad_input":
            return restored(self.averages(as_planes(source)), source)
        if self.layer.is_max:
            return _route(self.layer, self.shape, source, self.tensors["offsets"][index])
        x = source.new_empty((*source.shape[:2], *self.shape[2:]))
        return restored(self.spread(as_planes(source), as_planes(x)), source)

    def _round_off(self, integers: bool, for_pytorch: bool) -> float:
        """The error of a result before its last rounding, as a share of the same pass on absolute values."""
        backward = self.problem.pass_ == "grad_input"
        if self.layer.is_max and integers:
            return 0.0
        additions = (0 if integers and not backward else self.additions) + SPARE_ADDITIONS
        if for_pytorch and backward:  # some of its gradients add in the tensors' own dtype, window by window
            return additions * ADDITION + (self.overlap + 1) * self.last_place
        return additions * ADDITION

    def _maxima(self, x: Interval) -> tuple[Interval, Tensor, Tensor]:
        """The range of each window's maximum, and the indices of the first and the last element that may win it."""
        low, winner = self.max_pool(x.low)
        if x.high is x.low:
            return exactly(low), winner, winner
        high, may_be_nan = self.max_pool(x.high)[0], self.max_pool(x.may_be_nan)[0] > 0
        is_open = self.max_pool(x.may_be_nan & ~x.low.isnan())[0] > 0
        # An element before the least values' winner wins if it reaches that value, and a later one if it passes it.
        volume, tap_axes = math.prod(x.low.shape[2:]), tuple(range(-self.layer.rank, 0))
        numbers = torch.arange(volume, dtype=torch.int32, device=low.device).view(1, 1, *x.low.shape[2:])
        indices, highs = self.windows(numbers, -1), self.windows(x.high, -math.inf)
        least, anything = (each[(..., *[None] * self.layer.rank)] for each in (low.to(highs.dtype), is_open))
        first = torch.where((anything | (highs >= least)) & (indices >= 0), indices, volume).amin(tap_axes)
        last = torch.where(anything | (highs > least), indices, -1).amax(tap_axes)
        first, last = torch.where(first < volume, winner.minimum(first), winner), winner.maximum(last)
        return Interval(low, high, may_be_nan), first, last

    def fill_input(self, name: str, integers: bool, generator: torch.Generator) -> None:
        if name != "offsets":
            return super().fill_input(name, integers, generator)
        for index in plane_blocks(self.layer, self.shape, 2**25):
            self.tensors[name][index] = self.random_offsets(index, generator)

    def plant_special_values(self, tensor: Tensor, generator: torch.Generator) -> None:
        if self.layer.is_max:  # plenty, so that they meet in windows
            draw = torch.rand(tensor.shape, generator=generator, device=tensor.device) * (self.taps + 2)
            tensor.masked_fill_(draw < 1, math.inf).masked_fill_(draw < 0.5, math.nan)
            tensor[:, -1].masked_fill_(draw[:, -1] > 0.2, -math.inf)
        super().plant_special_values(tensor, generator)


class PoolReference(BasePoolReference[Pool]):
    @property
    def taps(self) -> int:
        return self.layer.taps

    @property
    def overlap(self) -> int:
        axes = zip(self.layer.window, self.layer.stride, strict=True)
        return min(math.prod(-(-size // step) for size, step in axes), self.taps)

    @property
    def largest_divisor(self) -> int:
        return abs(self.layer.divisor_override or self.taps)

    def averages(self, planes: Tensor) -> Tensor:
        op = getattr(torch.ops.aten, f"avg_pool{max(self.layer.rank, 2)}d")
        return op(planes, *_average_arguments(self.layer))

    def spread(self, dy: Tensor, x: Tensor) -> Tensor:
        op = getattr(torch.ops.aten, f"avg_pool{max(self.layer.rank, 2)}d_backward")
        return op(dy, x, *_average_arguments(self.layer))

    def max_pool(self, x: Tensor) -> tuple[Tensor, Tensor]:
        layer, planes = self.layer, as_planes(x.double().contiguous())
        op = getattr(torch.ops.aten, f"max_pool{max(layer.rank, 2)}d_with_indices")
        y, indices = op(planes, *_window_arguments(layer), lifted(layer.dilation, 1), layer.ceil_mode)
        return restored(y, x), restored(indices, x)

    def windows(self, x: Tensor, padding: float) -> Tensor:
        """A view of a padded copy."""
        layer = self.layer
        outputs = layer.output_sizes(tuple(x.shape[2:]))
        for axis, (count, size) in enumerate(zip(outputs, x.shape[2:], strict=True)):
            before, window, stride = layer.padding[axis], layer.window[axis], layer.stride[axis]
            after = (count - 1) * stride + window - before - size
            x = F.pad(x, [0, 0] * (layer.rank - 1 - axis) + [before, max(after, 0)], value=padding)
        for axis, count in enumerate(outputs):
            x = x.unfold(2 + axis, layer.window[axis], layer.stride[axis]).narrow(2 + axis, 0, count)
            x = x[..., :: layer.dilation[axis]]
        return x

    def fill_input(self, name: str, integers: bool, generator: torch.Generator) -> None:
        """Kernels are timed on winners as a forward pass saves them. With integers, any tap may win each window."""
        if name != "offsets" or integers:
            return super().fill_input(name, integers, generator)
        for index in plane_blocks(self.layer, self.shape, 2**24):
            offsets = self.tensors[name][index]
            x = torch.rand((*offsets.shape[:2], *self.shape[2:]), generator=generator, device=offsets.device)
            offsets.copy_(offsets_from_indices(self.layer, self.shape, self.max_pool(x)[1]))

    def random_offsets(self, index: Index, generator: torch.Generator) -> Tensor:
        offsets = self.tensors["offsets"]
        windows = taps_inside(self.layer, self.shape, offsets.device)
        taps = torch.zeros(offsets[index].shape, dtype=torch.int32, device=offsets.device)
        for size, (first, count) in zip(self.layer.kernel_size, windows, strict=True):
            draw = torch.empty_like(taps).random_(generator=generator)
            taps.mul_(size).add_(draw.remainder_(count.clamp(min=1).int())).add_(first.clamp(max=size - 1).int())
        return taps

    def offset_limits(self, index: Index, first: Tensor, last: Tensor) -> Limits:
        layer, dtype = self.layer, self.tensors["offsets"].dtype
        empty = torch.zeros((), dtype=torch.bool, device=first.device)  # any tap may win a window of only padding
        for _, count in taps_inside(layer, self.shape, first.device):
            empty = empty | (count == 0)
        low, high = (offsets_from_indices(layer, self.shape, each).to(dtype) for each in (first, last))
        return Limits("offsets", index, low.masked_fill(empty, 0), high.masked_fill(empty, layer.taps - 1))


def plane_blocks(layer: PoolLayer, shape: Shape, elements: int) -> Iterator[Index]:
    plane = max(math.prod(shape[2:]), math.prod(layer.output_shape(shape)[2:]))
    return blocks(shape[0], shape[1], elements // plane)


def taps_inside(layer: Pool, shape: Shape, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """For each axis and each window along it: its first tap inside the input, and how many are inside.

    There may be none: a dilated window can step over the whole input.
    """
    result = []
    for axis, count in enumerate(layer.output_shape(shape)[2:]):
        step = layer.dilation[axis]
        start = torch.arange(count, device=device) * layer.stride[axis] - layer.padding[axis]
        start = start.view(-1, *[1] * (layer.rank - 1 - axis))
        first = ((step - 1 - start) // step).clamp(min=0)
        stop = ((shape[2 + axis] - 1 - start) // step + 1).clamp(max=layer.kernel_size[axis])
        result.append((first, (stop - first).clamp(min=0)))
    return result


def as_planes(tensor: Tensor) -> Tensor:
    """Unbatched, so that PyTorch cannot take it for channels-last, and with at least two axes."""
    planes = tensor.flatten(0, 1)
    return planes[:, None] if tensor.dim() == 3 else planes


def restored(planes: Tensor, like: Tensor) -> Tensor:
    """Undoes `as_planes`."""
    return planes.reshape(*like.shape[:2], *planes.shape[2 - like.dim() :])


def lifted(values: Shape, fill: int) -> Shape:
    """A row's sizes as those of a plane."""
    return (fill, *values) if len(values) == 1 else values


def _window_arguments(layer: Pool) -> tuple[Shape, Shape, Shape]:
    return lifted(layer.kernel_size, 1), lifted(layer.stride, 1), lifted(layer.padding, 0)


def _average_arguments(layer: Pool) -> tuple[object, ...]:
    return (*_window_arguments(layer), layer.ceil_mode, layer.count_include_pad, layer.divisor_override)


def _route(layer: PoolLayer, shape: Shape, dy: Tensor, offsets: Tensor) -> Tensor:
    """Adds each output's gradient to the input that won its window. A spare first place takes those with no winner."""
    dx = dy.new_zeros((*dy.shape[:2], 1 + math.prod(shape[2:])))
    dx.scatter_add_(2, indices_from_offsets(layer, shape, offsets).flatten(2) + 1, dy.flatten(2))
    return dx[:, :, 1:].unflatten(2, shape[2:])
