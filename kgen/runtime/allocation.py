"""The one way in which kgen allocates results and scratch."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kgen import private
from kgen.ops import Shape
from kgen.runtime.backend import Kernel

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


def only_result(launch: Kernel, inputs: int, empty: Allocator, kinds: list[Any]) -> Callable[..., Tensor]:
    """A function that launches on its first arguments and a new result, which it gives. The other kinds are None."""
    kind, *absent = kinds

    def run(*args: Any) -> Tensor:
        launch(*args[:inputs], result := empty(*kind), *absent)
        return result

    return run
