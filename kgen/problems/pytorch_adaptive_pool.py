"""PyTorch's own call for each pass of an adaptive pool."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kgen.ops import AdaptivePool
from kgen.private import adaptive_average_gradients
from kgen.problems import Problem, Shape
from kgen.problems.pytorch import Results, Tensors, layer_input


def adaptive_pool_call(problem: Problem, shape: Shape, operands: Tensors) -> Callable[[], Results]:
    layer, x = problem.layer, layer_input(problem, shape, operands)
    assert isinstance(layer, AdaptivePool)
    if problem.pass_ == "grad_input":
        indices = operands.get("indices", operands.get("offsets"))
        return lambda: {"dx": _gradient(layer, operands["dy"], x, indices)}
    return partial(_forward, layer, x, layer.return_indices or problem.pass_ == "forward_train")


def _forward(layer: AdaptivePool, x: Tensor, with_indices: bool) -> Results:
    found = getattr(torch.ops.aten, layer.op)(x, layer.output_sizes(tuple(x.shape[2:])))
    if not layer.is_max:
        return {"y": found}
    return {"y": found[0], "indices": found[1]} if with_indices else {"y": found[0]}


def mean_gradient(dy: Tensor, shape: Shape, rank: int) -> Tensor:
    """PyTorch's formula for the mean over the last `rank` axes of an input of this shape."""
    return dy.expand(shape) / math.prod(shape[-rank:])


def _gradient(layer: AdaptivePool, dy: Tensor, x: Tensor, indices: Tensor | None) -> Tensor:
    if layer.is_mean:
        return mean_gradient(dy, tuple(x.shape), layer.rank)
    rank = max(layer.rank, 2)
    tensors = [dy, x] if indices is None else [dy, x, indices]
    if layer.rank == 1:  # PyTorch pools a row as a plane of height 1
        tensors = [tensor.unsqueeze(2) for tensor in tensors]
    of_maxima = getattr(torch.ops.aten, f"adaptive_max_pool{rank}d_backward")
    dx = (of_maxima if layer.is_max else adaptive_average_gradients[rank])(*tensors)
    return dx.squeeze(2) if layer.rank == 1 else dx
