"""Pools and their gradients in float64, through PyTorch's ops on contiguous planes."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.check.intervals import FLOAT32_MAX, FLOAT32_TINY, Interval, exactly
from kgen.check.pieces import Index, blocks
from kgen.check.reference import ADDITION, SPARE_ADDITIONS, Limits, Reference, within
from kgen.problems import Pool, Shape
from kgen.problems.pytorch import indices_from_offsets, offsets_from_indices


class PoolReference(Reference):
    @property
    def layer(self) -> Pool:
        assert isinstance(self.problem.layer, Pool)
        return self.problem.layer

    def limits(self, integers: bool, for_pytorch: bool = False) -> Iterator[Limits]:
        layer, fusion, dtype = self.layer, self.problem.fusion, getattr(torch, self.problem.dtype)
        share = self._round_off(integers and not fusion.prologue, for_pytorch)
        # An uncertain maximum is found from each tap of each window.
        repeats = layer.taps // math.prod(layer.stride) + 1 if layer.is_max and fusion.prologue else 1
        for index in plane_blocks(layer, self.shape, self.piece_elements // repeats):
            source = self.after_prologue(index)
            if layer.is_max and self.problem.pass_ != "grad_input":
                value, *winners = _maxima(layer, source)
                yield from self._winners(index, *winners)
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
        may_overflow = ~(magnitude * abs(self.layer.divisor_override or self.layer.taps) < FLOAT32_MAX / 2)
        return within(self._sums(centre, index), magnitude * share + FLOAT32_TINY).open_where(may_overflow)

    def _winners(self, index: Index, first: Tensor, last: Tensor) -> Iterator[Limits]:
        """From the indices of the first and the last element that may win each window."""
        layer, tensors = self.layer, self.tensors
        if "indices" in tensors:
            yield Limits("indices", index, first, last)
        if "offsets" in tensors:
            empty = torch.zeros((), dtype=torch.bool, device=first.device)  # any tap may win a window of only padding
            for _, count in taps_inside(layer, self.shape, first.device):
                empty = empty | (count == 0)
            low, high = (offsets_from_indices(layer, self.shape, e).to(tensors["offsets"].dtype) for e in (first, last))
            yield Limits("offsets", index, low.masked_fill(empty, 0), high.masked_fill(empty, layer.taps - 1))

    def _sums(self, planes: Tensor, index: Index) -> Tensor:
        layer = self.layer
        if self.problem.pass_ != "grad_input":
            op = getattr(torch.ops.aten, f"avg_pool{max(layer.rank, 2)}d")
            return _restore(op(_planes(planes), *_average_arguments(layer)), planes)
        if layer.is_max:
            return _route(layer, self.shape, planes, self.tensors["offsets"][index])
        return _spread(layer, self.shape, planes)

    def _round_off(self, integers: bool, for_pytorch: bool) -> float:
        """The error of a result before its last rounding, as a share of the same pass on absolute values."""
        backward = self.problem.pass_ == "grad_input"
        if self.layer.is_max and integers:
            return 0.0
        additions = (0 if integers and not backward else self.layer.taps) + SPARE_ADDITIONS
        if for_pytorch and backward:  # some of its gradients add in the tensors' own dtype, window by window
            windows = math.prod(
                -(-size // step) for size, step in zip(self.layer.window, self.layer.stride, strict=True)
            )
            return additions * ADDITION + (min(windows, self.layer.taps) + 1) * self.last_place
        return additions * ADDITION

    def fill_input(self, name: str, integers: bool, generator: torch.Generator) -> None:
        """For the offsets, any tap that lies inside the input may have won."""
        if name != "offsets":
            return super().fill_input(name, integers, generator)
        offsets = self.tensors[name]
        windows = taps_inside(self.layer, self.shape, offsets.device)
        for index in plane_blocks(self.layer, self.shape, 2**25):
            taps = torch.zeros(offsets[index].shape, dtype=torch.int32, device=offsets.device)
            for size, (first, count) in zip(self.layer.kernel_size, windows, strict=True):
                draw = torch.empty_like(taps).random_(generator=generator)
                taps.mul_(size).add_(draw.remainder_(count.clamp(min=1).int())).add_(first.clamp(max=size - 1).int())
            offsets[index] = taps

    def plant_special_values(self, tensor: Tensor, generator: torch.Generator) -> None:
        if self.layer.is_max:  # plenty, so that they meet in windows
            draw = torch.rand(tensor.shape, generator=generator, device=tensor.device) * (self.layer.taps + 2)
            tensor.masked_fill_(draw < 1, math.inf).masked_fill_(draw < 0.5, math.nan)
            tensor[:, -1].masked_fill_(draw[:, -1] > 0.2, -math.inf)
        super().plant_special_values(tensor, generator)


def plane_blocks(layer: Pool, shape: Shape, elements: int) -> Iterator[Index]:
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


def _planes(tensor: Tensor) -> Tensor:
    """Unbatched, so that PyTorch cannot take it for channels-last, and with at least two axes."""
    planes = tensor.flatten(0, 1)
    return planes[:, None] if tensor.dim() == 3 else planes


def _restore(planes: Tensor, like: Tensor) -> Tensor:
    return planes.reshape(*like.shape[:2], *planes.shape[2 - like.dim() :])


def _lifted(values: Shape, fill: int) -> Shape:
    return (fill, *values) if len(values) == 1 else values


def _window_arguments(layer: Pool) -> tuple[Shape, Shape, Shape]:
    return _lifted(layer.kernel_size, 1), _lifted(layer.stride, 1), _lifted(layer.padding, 0)


def _average_arguments(layer: Pool) -> tuple[object, ...]:
    return (*_window_arguments(layer), layer.ceil_mode, layer.count_include_pad, layer.divisor_override)


def _spread(layer: Pool, shape: Shape, dy: Tensor) -> Tensor:
    op = getattr(torch.ops.aten, f"avg_pool{max(layer.rank, 2)}d_backward")
    x = dy.new_empty((*dy.shape[:2], *shape[2:]))
    return _restore(op(_planes(dy), _planes(x), *_average_arguments(layer)), dy)


def _max_pool(layer: Pool, x: Tensor) -> tuple[Tensor, Tensor]:
    """The first of equal values wins, and the last NaN."""
    op, planes = getattr(torch.ops.aten, f"max_pool{max(layer.rank, 2)}d_with_indices"), x.double().contiguous()
    y, indices = op(_planes(planes), *_window_arguments(layer), _lifted(layer.dilation, 1), layer.ceil_mode)
    return _restore(y, x), _restore(indices, x)


def _maxima(layer: Pool, x: Interval) -> tuple[Interval, Tensor, Tensor]:
    """The range of each window's maximum, and the indices of the first and the last element that may win it."""
    low, winner = _max_pool(layer, x.low)
    if x.high is x.low:
        return exactly(low), winner, winner
    high, may_be_nan = _max_pool(layer, x.high)[0], _max_pool(layer, x.may_be_nan)[0] > 0
    is_open = _max_pool(layer, x.may_be_nan & ~x.low.isnan())[0] > 0
    # An element before the winner of the least values wins if it reaches that value, and a later one if it passes it.
    volume, tap_axes = math.prod(x.low.shape[2:]), tuple(range(-layer.rank, 0))
    numbers = torch.arange(volume, dtype=torch.int32, device=low.device).view(1, 1, *x.low.shape[2:])
    indices, highs = _windows(layer, numbers, -1), _windows(layer, x.high, -math.inf)
    least, anything = (each[(..., *[None] * layer.rank)] for each in (low.to(highs.dtype), is_open))
    first = torch.where((anything | (highs >= least)) & (indices >= 0), indices, volume).amin(tap_axes)
    last = torch.where(anything | (highs > least), indices, -1).amax(tap_axes)
    first, last = torch.where(first < volume, winner.minimum(first), winner), winner.maximum(last)
    return Interval(low, high, may_be_nan), first, last


def _windows(layer: Pool, x: Tensor, padding: float) -> Tensor:
    """A view of a padded copy, by output and then by tap."""
    outputs = layer.output_sizes(tuple(x.shape[2:]))
    for axis, (count, size) in enumerate(zip(outputs, x.shape[2:], strict=True)):
        before, window, stride = layer.padding[axis], layer.window[axis], layer.stride[axis]
        after = (count - 1) * stride + window - before - size
        x = F.pad(x, [0, 0] * (layer.rank - 1 - axis) + [before, max(after, 0)], value=padding)
    for axis, count in enumerate(outputs):
        x = x.unfold(2 + axis, layer.window[axis], layer.stride[axis]).narrow(2 + axis, 0, count)
        x = x[..., :: layer.dilation[axis]]
    return x


def _route(layer: Pool, shape: Shape, dy: Tensor, offsets: Tensor) -> Tensor:
    """Adds each output's gradient to the input that won its window. A spare first place takes those with no winner."""
    dx = dy.new_zeros((*dy.shape[:2], 1 + math.prod(shape[2:])))
    dx.scatter_add_(2, indices_from_offsets(layer, shape, offsets).flatten(2) + 1, dy.flatten(2))
    return dx[:, :, 1:].unflatten(2, shape[2:])
