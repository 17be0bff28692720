"""Subclasses of torch.nn's layers under the same names. They add no state, and read their attributes in each call."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F  # noqa: F401  (see `scripted_as`)
from torch import Tensor, nn
from torch.nn.modules.utils import _single  # noqa: F401

from kgen.nn.calls import Args, layer_of
from kgen.nn.dispatch import conv, pool
from kgen.problems import Layer, LayerError
from kgen.selection import binaries
from kgen.selection.choice import load_winners

Method = TypeVar("Method", bound=Callable[..., Any])


def scripted_as(pytorchs: Callable[..., Any]) -> Callable[[Method], Method]:
    """Makes torch.jit.script compile PyTorch's method instead. It looks that method's names up in this module."""

    def mark(method: Method) -> Method:
        method.__wrapped__ = pytorchs  # type: ignore[attr-defined]
        return method

    return mark


class Layered:
    """What the eight modules share. `_kgen_call` gives the op and its arguments, as the attributes now stand."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        introduce(self)


def layer_of_module(module: Any) -> Layer | None:
    """None if its attributes describe no layer: its call will raise, or is a subclass's own."""
    try:
        op, args = module._kgen_call()
        if not isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
            return layer_of(op, args)
        channels = (module.out_channels, module.in_channels)
        rows, columns = channels[::-1] if module.transposed else channels
        # A parametrised bias is computed when it is read.
        has_bias = module._parameters.get("bias", True) is not None
        return layer_of(op, args, (rows, columns // module.groups, *module.kernel_size), has_bias)
    except (LayerError, TypeError, AttributeError):
        return None


def introduce(module: Any) -> None:
    """Reads a new layer's winners, and lets its kernels be compiled beside those of the rest of its model."""
    if (layer := layer_of_module(module)) is not None:
        load_winners(layer)
        binaries.expect(module, layer)


def _introducing(init: Callable[..., None]) -> Callable[..., None]:
    @scripted_as(init)  # which also gives it PyTorch's signature
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            introduce(self)

    return __init__


class Conv1d(Layered, nn.Conv1d):
    """torch.nn.Conv1d on generated kernels."""

    __init__ = _introducing(nn.Conv1d.__init__)

    def _kgen_call(self) -> tuple[str, Args]:
        mode = self.padding_mode
        padding = self.padding if mode == "zeros" else self._reversed_padding_repeated_twice
        return "conv1d", (self.stride, padding, self.dilation, self.groups, mode)

    @scripted_as(nn.Conv1d._conv_forward)
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return conv(*self._kgen_call(), input, weight, bias)


class ConvTranspose1d(Layered, nn.ConvTranspose1d):
    """torch.nn.ConvTranspose1d on generated kernels."""

    __init__ = _introducing(nn.ConvTranspose1d.__init__)

    def _kgen_call(self, output_padding: Any = None) -> tuple[str, Args]:
        output_padding = self.output_padding if output_padding is None else output_padding
        return "conv_transpose1d", (self.stride, self.padding, output_padding, self.groups, self.dilation)

    @scripted_as(nn.ConvTranspose1d.forward)
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros" or not isinstance(self.padding, tuple):
            return super().forward(input, output_size)  # which raises
        output_padding = None
        if output_size is not None:
            geometry: Any = (self.stride, self.padding, self.kernel_size, 1, self.dilation)
            output_padding = self._output_padding(input, output_size, *geometry)
        return conv(*self._kgen_call(output_padding), input, self.weight, self.bias)


def _pooling(pytorchs: Callable[..., Any]) -> Callable[..., Any]:
    @scripted_as(pytorchs)
    def forward(self: Any, input: Tensor) -> Any:
        op, args = self._kgen_call()
        return pool(op, args, input)

    return forward


def _average_call(op: str) -> Callable[[Any], tuple[str, Args]]:
    def call(self: Any) -> tuple[str, Args]:
        args = (self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad)
        return op, args if op == "avg_pool1d" else (*args, self.divisor_override)

    return call


def _max_call(op: str) -> Callable[[Any], tuple[str, Args]]:
    def call(self: Any) -> tuple[str, Args]:
        indices = bool(self.return_indices)
        return op, (self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode, indices)

    return call


class AvgPool1d(Layered, nn.AvgPool1d):
    """torch.nn.AvgPool1d on generated kernels."""

    __init__ = _introducing(nn.AvgPool1d.__init__)
    _kgen_call = _average_call("avg_pool1d")
    forward = _pooling(nn.AvgPool1d.forward)


class AvgPool2d(Layered, nn.AvgPool2d):
    """torch.nn.AvgPool2d on generated kernels."""

    __init__ = _introducing(nn.AvgPool2d.__init__)
    _kgen_call = _average_call("avg_pool2d")
    forward = _pooling(nn.AvgPool2d.forward)


class AvgPool3d(Layered, nn.AvgPool3d):
    """torch.nn.AvgPool3d on generated kernels."""

    __init__ = _introducing(nn.AvgPool3d.__init__)
    _kgen_call = _average_call("avg_pool3d")
    forward = _pooling(nn.AvgPool3d.forward)


class MaxPool1d(Layered, nn.MaxPool1d):
    """torch.nn.MaxPool1d on generated kernels."""

    __init__ = _introducing(nn.MaxPool1d.__init__)
    _kgen_call = _max_call("max_pool1d")
    forward = _pooling(nn.MaxPool1d.forward)


class MaxPool2d(Layered, nn.MaxPool2d):
    """torch.nn.MaxPool2d on generated kernels."""

    __init__ = _introducing(nn.MaxPool2d.__init__)
    _kgen_call = _max_call("max_pool2d")
    forward = _pooling(nn.MaxPool2d.forward)


class MaxPool3d(Layered, nn.MaxPool3d):
    """torch.nn.MaxPool3d on generated kernels."""

    __init__ = _introducing(nn.MaxPool3d.__init__)
    _kgen_call = _max_call("max_pool3d")
    forward = _pooling(nn.MaxPool3d.forward)
