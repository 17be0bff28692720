"""The one way in which kgen allocates results and scratch."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from kgen import private
from kgen.ops import Shape

Allocator = Callable[[Shape, Shape, torch.dtype], Tensor]


@cache
def allocator(device: torch.device) -> Allocator:
    """A quicker `torch.empty_strided(shape, strides, dtype)` for one device."""

    def through_dispatcher(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def on_one_of_many(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
        if private.current_gpu() == device.index:
            return private.empty_strided_cuda(shape, strides, dtype)
        return through_dispatcher(shape, strides, dtype)

    if device.type == "cuda":
        return on_one_of_many if torch.cuda.device_count() > 1 else private.empty_strided_cuda
    return private.empty_strided_cpu if device.type == "cpu" else through_dispatcher
