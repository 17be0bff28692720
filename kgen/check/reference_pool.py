"""Pools and their gradients in float64, through PyTorch's ops on contiguous planes."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from kgen.check.pieces import Index, Piece, Widen, blocks
from kgen.ops.pytorch import indices_from_offsets, offsets_from_indices
from kgen.problems import Pool, Problem, Shape


def pieces(
    problem: Problem, shape: Shape, tensors: Mapping[str, Tensor], elements: int, widen: Widen
) -> Iterator[Piece]:
    layer = problem.layer
    assert isinstance(layer, Pool)
    backward = problem.pass_ == "grad_input"
    for index in plane_blocks(layer, shape, elements):
        source = widen(tensors["dy" if backward else "x"][index]).contiguous()
        if layer.is_max and backward:
            yield Piece("dx", index, _route(layer, shape, source, tensors["offsets"][index]))
        elif backward:
            yield Piece("dx", index, _spread(layer, shape, source))
        elif layer.is_max:
            yield from (
                piece for piece in _maxima(layer, source, index, "offsets" in tensors) if piece.output in tensors
            )
        else:
            op = getattr(torch.ops.aten, f"avg_pool{max(layer.rank, 2)}d")
            yield Piece("y", index, _restore(op(_planes(source), *_average_arguments(layer)), source))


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


def _maxima(layer: Pool, x: Tensor, index: Index, with_offsets: bool) -> Iterator[Piece]:
    """The first of equal values wins, and the last NaN."""
    op = getattr(torch.ops.aten, f"max_pool{max(layer.rank, 2)}d_with_indices")
    results = op(_planes(x), *_window_arguments(layer), _lifted(layer.dilation, 1), layer.ceil_mode)
    y, indices = (_restore(result, x) for result in results)
    yield Piece("y", index, y)
    yield Piece("indices", index, indices)
    if with_offsets:
        empty = torch.zeros((), dtype=torch.bool, device=x.device)
        for _, count in taps_inside(layer, tuple(x.shape), x.device):
            empty = empty | (count == 0)
        yield Piece("offsets", index, offsets_from_indices(layer, tuple(x.shape), indices), (empty, layer.taps))


def _route(layer: Pool, shape: Shape, dy: Tensor, offsets: Tensor) -> Tensor:
    """Adds each output's gradient to the input that won its window. A spare first place takes those with no winner."""
    dx = dy.new_zeros((*dy.shape[:2], 1 + math.prod(shape[2:])))
    dx.scatter_add_(2, indices_from_offsets(layer, shape, offsets).flatten(2) + 1, dy.flatten(2))
    return dx[:, :, 1:].unflatten(2, shape[2:])
