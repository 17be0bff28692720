"""torch.nn.functional's convolutions and pools, with the same signatures, on generated kernels."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from kgen.nn.calls import FUNCTIONS
from kgen.nn.dispatch import dispatch
from kgen.ops import OPS

if TYPE_CHECKING:  # they are made below, from the op table
    from torch.nn.functional import (  # noqa: F401
        adaptive_avg_pool1d,
        adaptive_avg_pool2d,
        adaptive_avg_pool3d,
        adaptive_max_pool1d,
        adaptive_max_pool2d,
        adaptive_max_pool3d,
        avg_pool1d,
        avg_pool2d,
        avg_pool3d,
        conv1d,
        conv2d,
        conv_transpose1d,
        conv_transpose2d,
        max_pool1d,
        max_pool2d,
        max_pool3d,
    )

__all__ = sorted(FUNCTIONS)

Size = int | Sequence[int]
Function = Callable[..., Any]


def _conv(op: str) -> Function:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
    ) -> Tensor:
        return dispatch(op, (stride, padding, dilation, groups, "zeros"), input, weight, bias)

    return conv


def _conv_transpose(op: str) -> Function:
    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        dilation: Size = 1,
    ) -> Tensor:
        return dispatch(op, (stride, padding, output_padding, groups, dilation, "zeros"), input, weight, bias)

    return conv_transpose


def _avg_pool(op: str) -> Function:
    def avg_pool_rows(
        input: Tensor,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Tensor:
        return dispatch(op, (kernel_size, stride, padding, ceil_mode, count_include_pad), input)

    def avg_pool(
        input: Tensor,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        return dispatch(op, (kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override), input)

    return avg_pool if "divisor_override" in OPS[op].call_arguments else avg_pool_rows


def _max_pool(op: str) -> Function:
    def max_pool(
        input: Tensor,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        return dispatch(op, (kernel_size, stride, padding, dilation, ceil_mode, bool(return_indices)), input)

    return max_pool


def _adaptive_avg_pool(op: str) -> Function:
    def adaptive_avg_pool(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
        return dispatch(op, (output_size,), input)

    return adaptive_avg_pool


def _adaptive_max_pool(op: str) -> Function:
    def adaptive_max_pool(input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False) -> Any:
        return dispatch(op, (output_size, bool(return_indices)), input)

    return adaptive_max_pool


_BY_KIND = {"conv": _conv, "conv_transpose": _conv_transpose, "avg_pool": _avg_pool, "max_pool": _max_pool}
_BY_KIND |= {"adaptive_avg_pool": _adaptive_avg_pool, "adaptive_max_pool": _adaptive_max_pool}

for _op in FUNCTIONS:
    globals()[_op] = _function = _BY_KIND[OPS[_op].kind](_op)
    _function.__name__ = _function.__qualname__ = _op
    _function.__doc__ = f"See torch.nn.functional.{_op}."
