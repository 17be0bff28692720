"""A template's reference: in float64 for the check, and as it stands for the time to beat."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kgen.check.reference import Limits, Reference, limits_of, within
from kgen.ops.template import KernelError
from kgen.problems import Problem, Shape

# By the output's dtype. The 16-bit ones allow a few roundings to that dtype, and the others a long sum in it.
DEFAULT_RTOL = {torch.float64: 2.0**-40, torch.float32: 2.0**-15, torch.float16: 2.0**-10, torch.bfloat16: 2.0**-7}
SAMPLE = 2**20  # elements, from which an output's typical magnitude is taken


def reference_outputs(definition: Any, inputs: Sequence[Tensor], keywords: Mapping[str, Any]) -> list[Tensor]:
    """The reference's outputs as the kernel gives them: new, contiguous, and unchanged by autocast."""
    device = inputs[0].device.type
    with torch.autocast(device if device != "meta" else "cpu", enabled=False):
        outputs = definition.run_reference(inputs, keywords)
    taken = {each.untyped_storage().data_ptr() for each in inputs}
    for index, output in enumerate(outputs):
        if output.untyped_storage().data_ptr() in taken or not output.is_contiguous():
            outputs[index] = output.clone(memory_format=torch.contiguous_format)
        taken.add(outputs[index].untyped_storage().data_ptr())
    return outputs


def reference_call(problem: Problem, shape: Shape, operands: Mapping[str, Tensor]) -> Callable[[], dict[str, Tensor]]:
    layer: Any = problem.layer
    definition, keywords = layer.definition, layer.keywords
    inputs = [operands[each.name] for each in layer.inputs(shape)]
    names = [each.name for each in definition.outputs(layer, shape)]
    return lambda: dict(zip(names, definition.run_reference(inputs, keywords), strict=True))


class TemplateReference(Reference):
    """The arithmetic is unknown, so the bound is a tolerance. It scales with the output, which may be large or tiny."""

    @property
    def _layer(self) -> Any:
        return self.problem.layer

    @cached_property
    def _inputs(self) -> dict[str, Tensor]:
        return {each.name: self.tensors[each.name] for each in self._layer.inputs(self.shape)}

    def fill_input(self, name: str, integers: bool, generator: torch.Generator) -> None:
        if self._layer.definition.inputs:
            self.tensors[name].copy_(self._authors_inputs[name])
        else:
            self._fill_random(self.tensors[name], generator)

    def _fill_random(self, tensor: Tensor, generator: torch.Generator) -> Tensor:
        """Integers are often indices, so each is valid along every axis of every input."""
        if tensor.is_floating_point():
            return tensor.normal_(generator=generator)
        sizes = [size for each in self._inputs.values() for size in each.shape if size > 1]
        end = 2 if tensor.dtype == torch.bool else min([*sizes, torch.iinfo(tensor.dtype).max, 2**10])
        return tensor.random_(0, end, generator=generator)

    @cached_property
    def _authors_inputs(self) -> dict[str, Tensor]:
        """Made once, since the author's function may draw other values each time."""
        layer, given = self._layer, list(self._inputs.values())
        generator = torch.Generator(given[0].device).manual_seed(0)
        try:
            made = layer.definition.inputs(
                *(self._fill_random(each.clone(), generator) for each in given), **layer.keywords
            )
        except Exception as error:
            raise KernelError(f"{layer.name}: `inputs` raised {type(error).__name__}: {error}") from error
        made = list(made) if isinstance(made, tuple | list) else [made]
        if [getattr(each, "shape", None) for each in made] != [each.shape for each in given]:
            raise KernelError(f"{layer.name}: `inputs` must return tensors of the same shapes as those that it gets")
        return dict(zip(self._inputs, made, strict=True))

    def limits(self, integers: bool, for_pytorch: bool = False) -> Iterator[Limits]:
        layer = self._layer
        wide = [
            each.to(torch.float64 if each.is_floating_point() else each.dtype, copy=True)
            for each in self._inputs.values()
        ]
        try:
            values = layer.definition.run_reference(wide, layer.keywords)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise KernelError(f"{layer.name}: `reference` failed on random float64 inputs: {error}") from error
        del wide
        for operand, value in zip(layer.definition.outputs(layer, self.shape), values, strict=True):
            dtype = getattr(torch, operand.dtype)
            if value.numel() and dtype.is_floating_point:
                yield limits_of(operand.name, (), within(value.double(), self._error(value.double(), dtype)), dtype)
            elif value.numel():
                exact = value.to(torch.uint8 if dtype == torch.bool else dtype)
                yield Limits(operand.name, (), exact, exact)

    def _error(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        definition, magnitude = self._layer.definition, value.abs()
        if not value.isfinite().any():
            advice = "so nothing could be checked. Give it other values with `inputs`"
            raise KernelError(
                f"{self._layer.name}: on random inputs, an output of `reference` is never finite, {advice}"
            )
        rtol = DEFAULT_RTOL[dtype] if definition.rtol is None else definition.rtol
        atol = rtol * _typical(magnitude) if definition.atol is None else definition.atol
        return magnitude.mul_(rtol).add_(atol)


def _typical(magnitude: Tensor) -> float:
    """The median of the finite values other than 0. A sum that cancels is off by a share of that, not of itself."""
    sample = magnitude.flatten()[:: magnitude.numel() // SAMPLE | 1]
    sample = sample[sample.isfinite() & (sample > 0)]
    return sample.median().item() if sample.numel() else 0.0
