"""A pointwise or patch layer as a plain matrix product, which is often quicker than PyTorch's convolution."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.ops import op_of
from kgen.problems import Conv, Problem
from kgen.problems.pytorch import tf32_allowed


@contextmanager
def matmul_precision(tf32: bool) -> Iterator[None]:
    """Sets the precision of float32 matrix products."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if tf32 else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


@contextmanager
def peer_precision(problem: Problem) -> Iterator[None]:
    """Lets PyTorch's convolutions use TF32 where kgen may. Where kgen never would, they keep their default."""
    with tf32_allowed(problem.tf32 or not replace(problem, tf32=True).tf32):
        yield


def has_matmul_peer(problem: Problem) -> bool:
    """Whether it is a pointwise convolution, or a patch embedding: one whose windows lie side by side."""
    layer = problem.layer
    if problem.fusion or not isinstance(layer, Conv):
        return False
    side_by_side = all(axis.window == axis.kernel_size == axis.stride and not any(axis.padding) for axis in layer.axes)
    return layer.is_pointwise or (side_by_side and layer.groups == 1 and not layer.transposed)


def weight_matrix(problem: Problem, weight: Tensor) -> Tensor:
    """A view of the weight as output channels by the elements of a patch."""
    if op_of(problem.layer).kind == "conv_transpose":
        return weight.flatten(1).T
    return (weight.movedim(1, -1) if problem.weight_layout == "channels_last" else weight).flatten(1)


def as_matrix_product(problem: Problem, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The layer's output, in whichever layout the product gives."""
    return _mix_channels(_patches(problem, x), weight_matrix(problem, weight), bias)


def matmul_call(problem: Problem, operands: Mapping[str, Tensor]) -> Callable[[], dict[str, Tensor]]:
    """Like `pytorch_call`, for any pass of a problem that `has_matmul_peer`. "dw" is a `weight_matrix`."""

    def weight_gradient() -> dict[str, Tensor]:
        dy = operands["dy"].flatten(2)
        dw = torch.einsum("nol,nil->oi", dy, _patches(problem, operands["x"]).flatten(2))
        return {"dw": dw, "dbias": dy.sum((0, 2))} if "dbias" in operands else {"dw": dw}

    def input_gradient() -> dict[str, Tensor]:
        columns = _mix_channels(operands["dy"], weight_matrix(problem, operands["w"]).T)
        if problem.layer.is_pointwise:
            return {"dx": columns}
        dx = torch.empty_like(operands["dx"])
        windows = _windows(problem, dx)
        if windows.numel() < dx.numel():  # no window reaches the last rows or columns
            dx.zero_()
        windows.copy_(columns.movedim(1, -1).reshape(windows.shape))
        return {"dx": dx}

    def forward() -> dict[str, Tensor]:
        return {"y": as_matrix_product(problem, operands["x"], operands["w"], operands.get("bias"))}

    return {"grad_weight": weight_gradient, "grad_input": input_gradient}.get(problem.pass_, forward)


def _windows(problem: Problem, x: Tensor) -> Tensor:
    """A view of `x` by batch and output position, and then by a patch's axes in the order of the weight's memory."""
    assert isinstance(problem.layer, Conv)
    steps = [axis.stride for axis in problem.layer.axes]
    x = x[tuple(slice(size - size % step) for size, step in zip(x.shape, [1, 1, *steps], strict=True))]
    for dim, step in enumerate(steps, 2):
        x = x.unflatten(dim, (-1, step)).movedim(dim + 1, -1)  # `unfold` would do, but its gradient is slow
    return x.movedim(1, -1 if problem.weight_layout == "channels_last" else 1 + problem.layer.rank)


def _patches(problem: Problem, x: Tensor) -> Tensor:
    """The input of an equal pointwise layer, in which each patch is copied to the channels of one position."""
    return x if problem.layer.is_pointwise else _windows(problem, x).flatten(1 + problem.layer.rank).movedim(-1, 1)


def _mix_channels(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`matrix` times each position's channels. It copies nothing, so the result has the layout of `x`."""
    if x.movedim(1, -1).is_contiguous():
        return F.linear(x.movedim(1, -1), matrix, bias).movedim(-1, 1)
    rows, matrices = x.flatten(2), matrix.expand(len(x), -1, -1)
    product = torch.bmm(matrices, rows) if bias is None else torch.baddbmm(bias[:, None], matrices, rows)
    return product.unflatten(2, x.shape[2:])
