"""PyTorch's own op for any pass of a problem: the peer that kernels are timed against, and what runs where it wins."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.ops import PoolLayer, op_of, op_of_rank
from kgen.ops.pytorch_elementwise import evaluate
from kgen.private import fp32_precision, set_cudnn_allow_tf32, set_fp32_precision
from kgen.problems import Conv, Operand, Pool, Problem, Shape, dense_strides

Tensors = Mapping[str, Tensor]
Results = dict[str, Tensor]

_INDICES_AT_ONCE = 2**25  # converting offsets to indices takes several int64 temporaries


def pytorch_call(problem: Problem, shape: Shape, operands: Tensors, as_kernel: bool = False) -> Callable[[], Results]:
    """A function that runs this pass on the operands that it reads, and returns new results, both by operand name.

    The results are laid out as the problem says. Precision follows PyTorch's flags.

    PyTorch saves "indices" where kgen saves "offsets". So "forward_train" returns the former, and a max pool's
    "grad_input" takes either, converting them here and not in the call.

    A fused convolution rounds its output to the problem's dtype before the epilogue, as an eager model would. With
    `as_kernel` it does not, which is slower.
    """
    if problem.fusion:
        return partial(_run_fused, problem, shape, operands, as_kernel)
    run = resolve_name(op_of(problem.layer).pytorch)(problem, shape, operands)
    layout = problem.weight_layout if problem.pass_ == "grad_weight" else problem.output_layout
    return lambda: {name: _laid_out(result, layout) for name, result in run().items()}


def _run_fused(problem: Problem, shape: Shape, operands: Tensors, as_kernel: bool) -> Results:
    fusion, described = problem.fusion, [each for each in problem.operands(shape) if each]
    source, written = described[0].name, [each for each in described if each.written]
    inputs = {name: tensor for name, tensor in operands.items() if all(name != each.name for each in written)}
    if fusion.prologue:
        (inputs[source],) = evaluate(fusion.prologue, inputs[source], fusion.prologue.pick(operands, "p"))
    inputs[source] = inputs[source].to(getattr(torch, problem.dtype))
    late_bias = inputs.pop("bias", None) if fusion.bias_dtype else None
    if as_kernel and fusion.epilogue and isinstance(problem.layer, Conv) and problem.pass_ == "forward":
        inputs |= {name: inputs[name].float() for name in ("x", "w", "bias") if name in inputs}
    plain = resolve_name(op_of(problem.layer).pytorch)(problem.plain, shape, inputs)()
    sums = plain[written[0].name]
    if late_bias is not None:
        sums = sums + late_bias.float().view(-1, *[1] * problem.layer.rank)
    values = evaluate(fusion.epilogue, sums, fusion.epilogue.pick(operands, "e")) if fusion.epilogue else [sums]
    # The layer's other results are a bias gradient, or a max pool's indices, which also stand for its offsets.
    written = [replace(each, name="indices", dtype="int64") if each.name == "offsets" else each for each in written]
    values += [plain[each.name] for each in written[len(values) :]]
    return {
        each.name: value.new_empty_strided(each.shape, each.strides, dtype=getattr(torch, each.dtype)).copy_(value)
        for each, value in zip(written, values, strict=True)
    }


def _laid_out(tensor: Tensor, layout: str) -> Tensor:
    """The tensor itself, or a copy if it has another layout. A bias gradient has only one."""
    if layout == "contiguous" or tensor.dim() < 3:
        return tensor.contiguous()
    if tensor.movedim(1, -1).is_contiguous():
        return tensor
    return tensor.new_empty_strided(tensor.shape, dense_strides(tuple(tensor.shape), layout)).copy_(tensor)


@contextmanager
def tf32_allowed(allowed: bool) -> Iterator[None]:
    """Sets the precision of PyTorch's float32 convolutions, and so of kgen's."""
    before = [fp32_precision("cuda", op) for op in ("conv", "rnn")]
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
    set_cudnn_allow_tf32(conv == "tf32")
    set_fp32_precision("cuda", "conv", conv)
    set_fp32_precision("cuda", "rnn", rnn)


def conv_call(problem: Problem, shape: Shape, operands: Tensors) -> Callable[[], Results]:
    assert isinstance(problem.layer, Conv)
    if "w" not in operands:  # the weight gradient takes the weight too, for its shape and layout alone
        size = problem.layer.weight_shape
        operands = {**operands, "w": operands["dy"].new_empty_strided(size, dense_strides(size, problem.weight_layout))}
    return partial(_conv, problem.layer, problem.pass_, layer_input(problem, shape, operands), operands)


def pool_call(problem: Problem, shape: Shape, operands: Tensors) -> Callable[[], Results]:
    layer, x = problem.layer, layer_input(problem, shape, operands)
    assert isinstance(layer, Pool)
    if problem.pass_ != "grad_input":
        return partial(_pool, layer, x, layer.return_indices or problem.pass_ == "forward_train")
    indices = operands.get("indices")
    if layer.is_max and indices is None:
        offsets = operands["offsets"]
        indices = torch.empty_like(offsets, dtype=torch.int64)
        parts, axis = offsets.numel() // _INDICES_AT_ONCE + 1, int(shape[1] > shape[0])
        for part, source in zip(indices.chunk(parts, axis), offsets.chunk(parts, axis), strict=True):
            part.copy_(indices_from_offsets(layer, shape, source))
    return partial(_pool_gradient, layer, operands["dy"], x, indices)


def layer_input(problem: Problem, shape: Shape, operands: Tensors) -> Tensor:
    """PyTorch's input gradients take the input too, for its shape and layout alone."""
    if "x" in operands or "dx" in operands:
        return operands["x" if "x" in operands else "dx"]
    return operands["dy"].new_empty_strided(shape, Operand("x", shape, problem.dtype, problem.layout).strides)


def _conv(layer: Conv, pass_: str, x: Tensor, operands: Tensors) -> Results:
    """PyTorch pads with zeros, and by the same amount on both sides. The rest is padded or cropped separately."""
    axes = layer.axes
    even = [min(axis.padding) if layer.padding_mode == "zeros" else 0 for axis in axes]
    rest = [side - shared for axis, shared in zip(axes[::-1], even[::-1], strict=True) for side in axis.padding]

    def pad(tensor: Tensor) -> Tensor:
        return F.pad(tensor, rest, layer.padding_mode.replace("zeros", "constant")) if any(rest) else tensor

    def crop(tensor: Tensor) -> Tensor:
        return F.pad(tensor, [-side for side in rest]) if any(rest) else tensor

    stride, dilation = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    geometry = (stride, even, dilation, layer.transposed, [axis.output_padding for axis in axes], layer.groups)
    x = x if layer.transposed else pad(x)
    if pass_ == "forward":
        y = torch.convolution(x, operands["w"], operands.get("bias"), *geometry)
        return {"y": crop(y) if layer.transposed else y}
    dy = pad(operands["dy"]) if layer.transposed else operands["dy"]
    w = operands["w"]
    wanted = [pass_ == "grad_input", pass_ == "grad_weight", pass_ == "grad_weight" and layer.bias]
    dx, dw, dbias = torch.ops.aten.convolution_backward(dy, x, w, [layer.out_channels], *geometry, wanted)
    if pass_ == "grad_input":
        return {"dx": dx if layer.transposed else crop(dx)}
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
            op=op_of_rank(layer, 2).name,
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


def indices_from_offsets(layer: PoolLayer, shape: Shape, offsets: Tensor) -> Tensor:
    """Where in its input plane each window's winning tap lies, or -1 for a window that holds only padding."""
    if not isinstance(layer, Pool):  # an adaptive pool saves the indices themselves
        return offsets
    indices, inside = torch.zeros_like(offsets, dtype=torch.int64), torch.ones_like(offsets, dtype=torch.bool)
    for axis, size in enumerate(shape[2:]):
        tap = offsets.long() // math.prod(layer.kernel_size[axis + 1 :]) % layer.kernel_size[axis]
        position = _window_starts(layer, axis, offsets) + tap * layer.dilation[axis]
        indices = indices * size + position
        inside = inside & (position >= 0) & (position < size)
    return indices.masked_fill(~inside, -1)


def offsets_from_indices(layer: PoolLayer, shape: Shape, indices: Tensor) -> Tensor:
    """Which tap of its window each of PyTorch's indices names, as int64."""
    if not isinstance(layer, Pool):
        return indices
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
