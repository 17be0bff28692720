"""The layouts that PyTorch gives a convolution's results on CUDA.

The rules are those of Convolution.cpp and cudnn/ConvShared.cpp in PyTorch's source. tests/nn/cuda_strides.json holds
what a GPU gave. Sizes may be symbolic, and `args` are a call's, as in `calls.py`.
"""

from torch import Tensor

from kgen.nn.calls import Args
from kgen.nn.layouts import same_order, suggests_channels_last
from kgen.ops import Conv, dense_strides
from kgen.private import cudnn_enabled


def output_layout(layer: Conv, args: Args, x: Tensor, w: Tensor) -> str:
    """Channels-last if the input or the weight is. PyTorch's copy for a padding mode is always contiguous."""
    if layer.rank == 1:
        return _name(_is_last(w) or _row_is_last(args, x, w))
    return _name(_runs_on_cudnn(layer) and (_is_last(w) or (args[-1] == "zeros" and _is_last(x))))


def gradient_layouts(layer: Conv, args: Args, dy: Tensor, x: Tensor, w: Tensor) -> tuple[str, str]:
    """Those of dx and dw. They differ from the output's only where x or dy is dense in both layouts.

    PyTorch converts x to the output's layout and then dy to that of x, but a conversion that would move no element
    keeps the old strides. Each gradient is then channels-last if one of the two tensors that it is computed from is.
    """
    if layer.rank == 1 or not _runs_on_cudnn(layer):
        return (output_layout(layer, args, x, w),) * 2
    x_is_last = _is_last(x) or (_is_last(w) and not _is_dense(x, "channels_last"))
    if layer.transposed and _is_dense(dy, _name(x_is_last)):
        dy_is_last = _is_last(dy)
    else:
        dy_is_last = x_is_last and any(size > 1 for size in dy.shape[1:])
    return _name(dy_is_last or _is_last(w)), _name(dy_is_last or x_is_last)


def _runs_on_cudnn(layer: Conv) -> bool:
    """PyTorch's other kernels give only contiguous results. Its depthwise one never gets a channels-last call."""
    return cudnn_enabled() and all(axis.output_padding < axis.stride for axis in layer.axes)


def _row_is_last(args: Args, x: Tensor, w: Tensor) -> bool:
    """PyTorch first makes a 1D input contiguous, which leaves the stride of an axis of size 1. Then cuDNN picks."""
    if x.shape[1] != 1 and x.shape[2] != 1:
        return False
    padded_first = args[-1] != "zeros" or (args[1] == "same" and w.shape[2] % 2 == 0)
    return not padded_first and x.is_contiguous() and _is_last(x)


def _is_last(tensor: Tensor) -> bool:
    return suggests_channels_last(tensor.shape, tensor.stride())


def _is_dense(tensor: Tensor, layout: str) -> bool:
    return same_order(tensor.shape, tensor.stride(), dense_strides(tensor.shape, layout))


def _name(is_last: bool) -> str:
    return "channels_last" if is_last else "contiguous"
