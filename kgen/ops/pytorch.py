"""PyTorch's own op for any pass of a problem: the peer that kernels are timed against, and what runs where it wins."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.ops import RowConv
from kgen.problems import Conv, Operand, Pool, Problem, Shape

Results = dict[str, Tensor]


def pytorch_call(problem: Problem, shape: Shape, operands: Mapping[str, Tensor]) -> Callable[[], Results]:
    """A function that runs this pass on the operands that it reads, and returns new results, both by operand name.

    PyTorch saves "indices" where kgen saves "offsets". So "forward_train" returns the former, and a max pool's
    "grad_input" takes either, converting them here and not in the call. Precision follows PyTorch's flags.
    """
    layer = problem.layer
    if problem.pass_ == "grad_input" and "x" not in operands:
        # PyTorch's gradients take the input for its shape and layout alone.
        x = operands["dy"].new_empty_strided(shape, Operand("x", shape, problem.dtype, problem.layout).strides)
        operands = {**operands, "x": x}
    if isinstance(layer, Conv):
        return partial(_conv, layer.row, problem.pass_, operands)
    if problem.pass_ != "grad_input":
        return partial(_pool, layer, operands["x"], layer.return_indices or problem.pass_ == "forward_train")
    indices = operands.get("indices")
    if layer.is_max and indices is None:
        indices = indices_from_offsets(layer, shape, operands["offsets"])
    return partial(_pool_gradient, layer, operands["dy"], operands["x"], indices)


@contextmanager
def tf32_allowed(allowed: bool) -> Iterator[None]:
    """Sets the precision of PyTorch's float32 convolutions, and so of kgen's."""
    before = [torch._C._get_fp32_precision_getter("cuda", op) for op in ("conv", "rnn")]
    if (before[0] == "tf32") == allowed:
        yield
        return
    _set_precision(*["tf32" if allowed else "ieee"] * 2)
    try:
        yield
    finally:
        _set_precision(*before)


def _set_precision(conv: str, rnn: str) -> None:
    """The older flag too: reading it raises unless all three agree, and torch.export does read it."""
    torch._C._set_cudnn_allow_tf32(conv == "tf32")
    torch._C._set_fp32_precision_setter("cuda", "conv", conv)
    torch._C._set_fp32_precision_setter("cuda", "rnn", rnn)


def _conv(layer: RowConv, pass_: str, operands: Mapping[str, Tensor]) -> Results:
    x, (left, right) = operands["x"], layer.padding
    length = x.shape[2]
    if layer.padding_mode != "zeros":
        x, left = F.pad(x, layer.padding, layer.padding_mode), 0
    elif left != right:
        x = F.pad(x, (0, right - left))
    geometry = ([layer.stride], [left], [layer.dilation], layer.transposed, [layer.output_padding], layer.groups)
    if pass_ == "forward":
        return {"y": torch.convolution(x, operands["w"], operands.get("bias"), *geometry)}
    w = operands["w"] if "w" in operands else x.new_empty(layer.weight_shape)
    wanted = [pass_ == "grad_input", pass_ == "grad_weight", pass_ == "grad_weight" and layer.bias]
    dx, dw, dbias = torch.ops.aten.convolution_backward(operands["dy"], x, w, [layer.out_channels], *geometry, wanted)
    if pass_ == "grad_input":
        return {"dx": dx if x.shape[2] == length else dx[..., :length]}
    return {"dw": dw, "dbias": dbias} if layer.bias else {"dw": dw}


def _pool(layer: Pool, x: Tensor, with_indices: bool) -> Results:
    args = layer.args()
    args.pop("return_indices", None)
    if with_indices:
        y, indices = getattr(torch.ops.aten, f"{layer.op}_with_indices")(x, **args)
        return {"y": y, "indices": indices}
    return {"y": getattr(torch.ops.aten, layer.op)(x, **args)}


def _pool_gradient(layer: Pool, dy: Tensor, x: Tensor, indices: Tensor | None) -> Results:
    if layer.rank == 1:  # PyTorch pools a row as a plane of height 1
        plane = replace(
            layer,
            op=layer.op.replace("1d", "2d"),
            kernel_size=(1, *layer.kernel_size),
            stride=(1, *layer.stride),
            padding=(0, *layer.padding),
            dilation=(1, *layer.dilation),
        )
        indices = None if indices is None else indices.unsqueeze(2)
        return {"dx": _pool_gradient(plane, dy.unsqueeze(2), x.unsqueeze(2), indices)["dx"].squeeze(2)}
    window = (layer.kernel_size, layer.stride, layer.padding)
    if layer.is_max:
        backward = getattr(torch.ops.aten, f"{layer.op}_with_indices_backward")
        return {"dx": backward(dy, x, *window, layer.dilation, layer.ceil_mode, indices)}
    backward = getattr(torch.ops.aten, f"{layer.op}_backward")
    return {"dx": backward(dy, x, *window, layer.ceil_mode, layer.count_include_pad, layer.divisor_override)}


def indices_from_offsets(layer: Pool, shape: Shape, offsets: Tensor) -> Tensor:
    """Where in its input plane each window's winning tap lies, or -1 for a window that holds only padding."""
    indices, inside = torch.zeros_like(offsets, dtype=torch.int64), torch.ones_like(offsets, dtype=torch.bool)
    for axis, size in enumerate(shape[2:]):
        tap = offsets.long() // math.prod(layer.kernel_size[axis + 1 :]) % layer.kernel_size[axis]
        position = _window_starts(layer, axis, offsets) + tap * layer.dilation[axis]
        indices = indices * size + position
        inside = inside & (position >= 0) & (position < size)
    return indices.masked_fill(~inside, -1)


def offsets_from_indices(layer: Pool, shape: Shape, indices: Tensor) -> Tensor:
    """Which tap of its window each of PyTorch's indices names, as int64."""
    offsets = torch.zeros_like(indices)
    for axis, size in enumerate(shape[2:]):
        position = indices // math.prod(shape[axis + 3 :]) % size
        tap = (position - _window_starts(layer, axis, indices)) // layer.dilation[axis]
        offsets = offsets * layer.kernel_size[axis] + tap.clamp(0, layer.kernel_size[axis] - 1)
    return offsets


def _window_starts(layer: Pool, axis: int, output: Tensor) -> Tensor:
    """Each window's first input position along one axis, shaped to broadcast against the output."""
    starts = torch.arange(output.shape[2 + axis], device=output.device) * layer.stride[axis] - layer.padding[axis]
    return starts.view(-1, *[1] * (layer.rank - 1 - axis))
