"""Pools and their gradients in float64, through PyTorch's ops on contiguous planes."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from kgen.check.pieces import Index, blocks
from kgen.check.reference import ADDITION, SPARE_ADDITIONS, Limits, Reference, limits_of, within
from kgen.ops.pytorch import indices_from_offsets, offsets_from_indices
from kgen.problems import Pool, Shape


class PoolReference(Reference):
    @property
    def layer(self) -> Pool:
        assert isinstance(self.problem.layer, Pool)
        return self.problem.layer

    def limits(self, integers: bool, for_pytorch: bool = False) -> Iterator[Limits]:
        layer, tensors = self.layer, self.tensors
        source, output = ("dy", "dx") if self.problem.pass_ == "grad_input" else ("x", "y")
        share, dtype = self._round_off(integers, for_pytorch), tensors[output].dtype
        for index in plane_blocks(layer, self.shape, self.piece_elements):
            planes = tensors[source][index].double().contiguous()
            if layer.is_max and output == "y":
                yield from _maxima(layer, planes, index, tensors)
                continue
            error = self._sums(planes.abs(), index).abs_().mul_(share) if share else None
            yield limits_of(output, index, within(self._sums(planes, index), error), dtype)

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


def _maxima(layer: Pool, x: Tensor, index: Index, tensors: Mapping[str, Tensor]) -> Iterator[Limits]:
    """The first of equal values wins, and the last NaN."""
    op = getattr(torch.ops.aten, f"max_pool{max(layer.rank, 2)}d_with_indices")
    results = op(_planes(x), *_window_arguments(layer), _lifted(layer.dilation, 1), layer.ceil_mode)
    y, indices = (_restore(result, x) for result in results)
    y = y.to(tensors["y"].dtype)
    yield Limits("y", index, y, y)
    if "indices" in tensors:
        yield Limits("indices", index, indices, indices)
    if "offsets" in tensors:
        empty = torch.zeros((), dtype=torch.bool, device=x.device)  # any tap may win a window of only padding
        for _, count in taps_inside(layer, tuple(x.shape), x.device):
            empty = empty | (count == 0)
        offsets = offsets_from_indices(layer, tuple(x.shape), indices).to(tensors["offsets"].dtype)
        yield Limits("offsets", index, offsets.masked_fill(empty, 0), offsets.masked_fill(empty, layer.taps - 1))


def _route(layer: Pool, shape: Shape, dy: Tensor, offsets: Tensor) -> Tensor:
    """Adds each output's gradient to the input that won its window. A spare first place takes those with no winner."""
    dx = dy.new_zeros((*dy.shape[:2], 1 + math.prod(shape[2:])))
    dx.scatter_add_(2, indices_from_offsets(layer, shape, offsets).flatten(2) + 1, dy.flatten(2))
    return dx[:, :, 1:].unflatten(2, shape[2:])
