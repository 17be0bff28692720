"""How much memory checking and timing a layer takes, and the reduced size that every candidate is checked at."""

import math
import os

import torch

from kgen.problems import Conv, Problem, Shape
from kgen.tuner.errors import TuneError

SPARE_BYTES = 2**29  # copies of a small input, scratch, and the reference's pieces
# Outputs along each axis: odd, and more than a few of any tile.
REDUCED_OUTPUTS = {1: (4501,), 2: (67, 139), 3: (11, 19, 37)}
REDUCED_POSITIONS = 1101  # of a convolution


def needed_bytes(problem: Problem, shape: Shape) -> int:
    """The operands, PyTorch's own results beside them, and the reference's float64 copies of the weights."""
    operands = [operand for operand in problem.operands(shape) if operand]
    results = sum(operand.nbytes for operand in operands if operand.written)
    weights = math.prod(problem.layer.weight_shape) if isinstance(problem.layer, Conv) else 0
    return sum(operand.nbytes for operand in operands) + results + 48 * weights + SPARE_BYTES


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def require_memory(nbytes: int, device: torch.device) -> None:
    free = free_bytes(device)
    if nbytes > free:
        raise TuneError(
            f"too large for this GPU: it needs {nbytes / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB are free; "
            "use a smaller input"
        )


def reduced_shape(problem: Problem, shape: Shape, work: float = 2e10) -> Shape:
    """An odd size that takes about `work` operations at most, unless the smallest valid input takes more."""
    layer = problem.layer
    if isinstance(layer, Conv):
        layer = layer.row
        each = math.prod(layer.weight_shape) + 500 * (layer.in_channels + layer.out_channels) * layer.stride
        batch = 3 if 30 * each < work else 1
        positions = int(min(REDUCED_POSITIONS, work / each / batch)) | 1
        reach = layer.window - sum(layer.padding)
        if layer.transposed:
            return (batch, shape[1], positions + max(-reach, 0) // layer.stride + 1 | 1)
        least = max(layer.padding) + 1 if layer.padding_mode != "zeros" else 1
        return (batch, shape[1], max(positions * layer.stride + max(reach, 0), least) | 1)
    # Channels-last kernels take whole vectors of channels where they can, so the real count matters.
    channels = (shape[1] if shape[1] <= 64 else 64 + shape[1] % 8) if problem.channels_last else 5
    outputs, each = REDUCED_OUTPUTS[layer.rank], 2 * channels * (layer.taps + 1000 * math.prod(layer.stride))
    scale = min(work / each / math.prod(outputs), 1) ** (1 / layer.rank)
    axes = zip(outputs, layer.stride, layer.window, strict=True)
    return (2, channels, *(int(count * scale) * stride + window | 1 for count, stride, window in axes))
