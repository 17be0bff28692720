"""The PyTorch operator through which autograd and torch.compile see a call of any `Kernel`."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.ops.template import KernelError

KERNELS: dict[str, Any] = {}  # by their handle. A compiled graph may outlive every other reference to its kernel.


@torch.library.custom_op("kgen::kernel", mutates_args=())
def call_kernel(inputs: list[Tensor], handle: str, keywords: str) -> list[Tensor]:
    """`keywords` is JSON."""
    return list(_kernel(handle).run(inputs, _decoded(keywords)))


@call_kernel.register_fake
def _(inputs: list[Tensor], handle: str, keywords: str) -> list[Tensor]:
    with torch.autocast(inputs[0].device.type if not inputs[0].is_meta else "cpu", enabled=False):
        outputs = _kernel(handle).definition.run_reference(inputs, _decoded(keywords))
    return [output.new_empty(output.shape) for output in outputs]


def _kernel(handle: str) -> Any:
    if handle not in KERNELS:
        raise KernelError(f"this program calls the kgen.Kernel {handle}: import the module that defines it, unedited")
    return KERNELS[handle]


def _decoded(keywords: str) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in json.loads(keywords).items()}


def _save(ctx: Any, inputs: tuple[list[Tensor], str, str], output: list[Tensor]) -> None:
    tensors, handle, keywords = inputs
    ctx.kernel, ctx.keywords, ctx.count = _kernel(handle), _decoded(keywords), len(tensors)
    ctx.save_for_backward(*tensors, *(output if ctx.kernel.gradient else ()))


def _backward(ctx: Any, gradients: list[Tensor | None]) -> tuple[list[Tensor | None], None, None]:
    kernel, saved, wanted = ctx.kernel, ctx.saved_tensors, ctx.needs_input_grad[0]
    inputs = saved[: ctx.count]
    if kernel.gradient is None:
        return _from_reference(kernel.definition, inputs, ctx.keywords, gradients, wanted), None, None
    outputs = saved[ctx.count :]
    incoming = [gradient for gradient, output in zip(gradients, outputs, strict=True) if output.is_floating_point()]
    result = kernel.gradient(*inputs, *outputs, *incoming, **ctx.keywords)
    found = list(result) if isinstance(result, tuple | list) else [result]
    if len(found) != (count := sum(each.is_floating_point() for each in inputs)):
        raise KernelError(f"{kernel.name}: `gradient` must return {count} tensors, one for each floating-point input")
    return [found.pop(0) if each.is_floating_point() else None for each in inputs], None, None


def _from_reference(
    definition: Any,
    inputs: Sequence[Tensor],
    keywords: dict[str, Any],
    gradients: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Runs the reference again, and differentiates it."""
    twice = torch.is_grad_enabled()  # the gradient will be differentiated in turn
    with torch.enable_grad():
        # Aliases keep the gradients apart where one tensor was passed twice.
        aliases = [
            (each.view_as(each) if twice else each.detach().requires_grad_()) if needed else each.detach()
            for each, needed in zip(inputs, wanted, strict=True)
        ]
        outputs = definition.run_reference(aliases, keywords)
    pairs = [(y, dy) for y, dy in zip(outputs, gradients, strict=True) if y.requires_grad and dy is not None]
    if not pairs:
        return [None] * len(inputs)
    sources = [alias for alias, needed in zip(aliases, wanted, strict=True) if needed]
    ys, dys = zip(*pairs, strict=True)
    found = list(torch.autograd.grad(ys, sources, dys, create_graph=twice, allow_unused=True))
    return [found.pop(0) if needed else None for needed in wanted]


call_kernel.register_autograd(_backward, setup_context=_save)
