"""A pointwise convolution as a plain matrix product, which is often quicker than PyTorch's convolution."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.ops import op_of
from kgen.problems import Problem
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
    return problem.layer.is_pointwise and not problem.fusion


def weight_matrix(problem: Problem, weight: Tensor) -> Tensor:
    """The weight as output channels by input channels."""
    return weight.flatten(1).T if op_of(problem.layer).kind == "conv_transpose" else weight.flatten(1)


def mix_channels(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`matrix` times each position's channels. It copies nothing, so the result has the layout of `x`."""
    if x.movedim(1, -1).is_contiguous():
        return F.linear(x.movedim(1, -1), matrix, bias).movedim(-1, 1)
    rows, matrices = x.flatten(2), matrix.expand(len(x), -1, -1)
    product = torch.bmm(matrices, rows) if bias is None else torch.baddbmm(bias[:, None], matrices, rows)
    return product.unflatten(2, x.shape[2:])


def matmul_call(problem: Problem, operands: Mapping[str, Tensor]) -> Callable[[], dict[str, Tensor]]:
    """Like `pytorch_call`, for any pass of a problem that `has_matmul_peer`. "dw" is a `weight_matrix`."""

    def weight_gradient() -> dict[str, Tensor]:
        dy = operands["dy"].flatten(2)
        dw = torch.einsum("nol,nil->oi", dy, operands["x"].flatten(2))
        return {"dw": dw, "dbias": dy.sum((0, 2))} if "dbias" in operands else {"dw": dw}

    if problem.pass_ == "grad_weight":
        return weight_gradient
    matrix = weight_matrix(problem, operands["w"])
    if problem.pass_ == "grad_input":
        return lambda: {"dx": mix_channels(operands["dy"], matrix.T)}
    return lambda: {"y": mix_channels(operands["x"], matrix, operands.get("bias"))}
