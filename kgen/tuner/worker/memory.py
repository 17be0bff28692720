"""How much memory checking and timing a layer takes."""

import math
import os

import torch

from kgen.problems import Problem, Shape
from kgen.tuner.errors import TuneError

SPARE_BYTES = 2**29  # copies of small operands, scratch, and the reference's pieces
BYTES_PER_WEIGHT = 48  # the reference's float64 copies
BYTES_PER_PROLOGUE_INPUT = 12  # the reference holds the prologue's result as three float32 tensors


def needed_bytes(problem: Problem, shape: Shape) -> int:
    """The operands, PyTorch's own results beside them, and what the reference holds."""
    operands = [operand for operand in problem.operands(shape) if operand]
    nbytes = sum(operand.nbytes * (2 if operand.written else 1) for operand in operands)
    nbytes += BYTES_PER_WEIGHT * sum(math.prod(each.shape) for each in operands if each.name in ("w", "dw"))
    nbytes += BYTES_PER_PROLOGUE_INPUT * math.prod(operands[0].shape) * bool(problem.fusion.prologue)
    return nbytes + SPARE_BYTES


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
