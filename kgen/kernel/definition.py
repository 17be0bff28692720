"""What the author of a `Kernel` wrote, in the form that the generator, the checker and the workers ask of it."""

import hashlib
import inspect
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import FunctionType
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from kgen.generator import Schedule, Target
from kgen.generator.template import USER_PRELUDE
from kgen.kernel.fingerprint import fingerprint, is_pytorchs
from kgen.kernel.knobs import Knobs
from kgen.kernel.launch import Scalars, to_schedule
from kgen.kernel.signature import C_TYPES, TOOLKIT_TYPES, signature_checks
from kgen.kernel.template import SourceTemplate
from kgen.ops import Operand, Shape
from kgen.ops.template import KernelError, TemplateLayer

MAX_OUTPUTS = 8
MAX_REMEMBERED = 4096  # calls whose outputs are known

Function = Callable[..., Any]

_pickling = threading.Lock()  # cloudpickle has one registry for all threads


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


@dataclass(frozen=True, eq=False)
class Definition:
    name: str
    template: SourceTemplate
    knobs: Knobs
    reference: Function
    launch: Function
    legal: Function | None
    inputs: Function | None
    rtol: float | None
    atol: float | None
    # These go to the tuner's worker too. Finding them takes meta tensors, for which it would have to import sympy.
    _known_outputs: dict[tuple[TemplateLayer, Shape], tuple[Operand, ...]] = field(default_factory=dict, init=False)

    @cached_property
    def digest(self) -> str:
        """Part of every winner's key, so an edit to any of this leaves the old winners unused."""
        parts = (self.template.text, tuple(self.knobs.values.items()), self.rtol, self.atol)
        text = "\0".join([self.name, repr(parts), *map(fingerprint, self._functions)])
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    @property
    def _functions(self) -> tuple[Function | None, ...]:
        return self.reference, self.launch, self.legal, self.inputs

    @cached_property
    def pickled(self) -> bytes:
        """For a worker. The functions go by value, since importing their module would run the user's program again."""
        names = {
            each.__module__ for each in self._functions if isinstance(each, FunctionType) and not is_pytorchs(each)
        }
        with _pickling:
            unregistered = names - cloudpickle.list_registry_pickle_by_value()
            modules = [sys.modules[name] for name in unregistered if name in sys.modules]
            for module in modules:
                cloudpickle.register_pickle_by_value(module)
            try:
                return cloudpickle.dumps(self)
            except Exception as error:
                raise KernelError(f"{self.name}: its functions cannot be sent to the tuner's worker: {error}") from None
            finally:
                for module in modules:
                    cloudpickle.unregister_pickle_by_value(module)

    def run_reference(self, inputs: Sequence[Tensor], keywords: Mapping[str, Any]) -> list[Tensor]:
        result = self.reference(*inputs, **keywords)
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        if not 1 <= len(outputs) <= MAX_OUTPUTS or not all(isinstance(each, Tensor) for each in outputs):
            raise KernelError(f"{self.name}: `reference` must return a tensor, or a tuple of 1 to {MAX_OUTPUTS}")
        return outputs

    def outputs(self, layer: TemplateLayer, shape: Shape) -> tuple[Operand, ...]:
        if (outputs := self._known_outputs.get((layer, shape))) is None:
            if len(self._known_outputs) >= MAX_REMEMBERED:
                self._known_outputs.clear()
            outputs = self._known_outputs[layer, shape] = _outputs(layer, shape)
        return outputs

    def is_legal(self, layer: TemplateLayer, numbers: Mapping[str, int]) -> bool:
        return self.legal is None or bool(self._call("legal", self.legal, (), layer, numbers))

    def schedule(self, layer: TemplateLayer, numbers: Mapping[str, int], shape: Shape, target: Target) -> Schedule:
        launch = self._call("launch", self.launch, _meta_inputs(layer, shape), layer, numbers)
        try:
            return to_schedule(launch, target)
        except KernelError as error:
            knobs = "".join(f", {name}={value!r}" for name, value in self.knobs.decode(numbers).items())
            raise KernelError(f"{self.name}{knobs}: {error}") from None

    def source(self, layer: TemplateLayer, numbers: Mapping[str, int], shape: Shape, target: Target) -> str:
        schedule = self.schedule(layer, numbers, shape, target)
        assert isinstance(schedule.sizes, Scalars)
        inputs, outputs = layer.inputs(shape), self.outputs(layer, shape)
        toolkit = {dtype: pair for dtype, pair in TOOLKIT_TYPES.items() if self.template.includes(pair[0])}
        c_types = C_TYPES | {dtype: c_type for dtype, (_, c_type) in toolkit.items()}
        first = c_types[layer.dtypes[0]]
        types = {
            "T": first,
            "input_types": [c_types[each.dtype] for each in inputs],
            "output_types": [c_types[each.dtype] for each in outputs],
        }
        body = self.template.render(self._variables(layer, numbers) | types, "f" * (first != "double"))
        checks = signature_checks((*inputs, *outputs), schedule.scratch_bytes is not None, schedule.sizes.values)
        head = "".join(f"#include <{header}>\n" for header, _ in toolkit.values())
        return f"{head}{USER_PRELUDE}using T = {first};\n{body}\n{checks}"

    def _variables(self, layer: TemplateLayer, numbers: Mapping[str, int]) -> dict[str, Any]:
        return self.knobs.decode(numbers) | layer.keywords

    def _call(
        self, role: str, function: Function, tensors: Sequence[Tensor], layer: TemplateLayer, numbers: Mapping[str, int]
    ) -> Any:
        """The function gets the knobs and the keyword arguments that it names."""
        variables, named = self._variables(layer, numbers), _keyword_names(function)
        try:
            return function(*tensors, **{name: variables[name] for name in variables if named is None or name in named})
        except Exception as error:
            raise KernelError(f"{self.name}: `{role}` raised {type(error).__name__}: {error}") from error


@lru_cache(maxsize=1024)
def _keyword_names(function: Function) -> frozenset[str] | None:
    """None if it takes any."""
    parameters = inspect.signature(function).parameters
    return None if any(each.kind == each.VAR_KEYWORD for each in parameters.values()) else frozenset(parameters)


def _meta_inputs(layer: TemplateLayer, shape: Shape) -> list[Tensor]:
    return [torch.empty(each.shape, dtype=getattr(torch, each.dtype), device="meta") for each in layer.inputs(shape)]


def _outputs(layer: TemplateLayer, shape: Shape) -> tuple[Operand, ...]:
    """The outputs of the reference on meta tensors, which have sizes and no data."""
    try:
        outputs = layer.definition.run_reference(_meta_inputs(layer, shape), layer.keywords)
    except KernelError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise KernelError(f"{layer.name}: `reference` failed on meta tensors of the inputs' sizes: {cause}") from error
    if unknown := {dtype_name(each) for each in outputs} - C_TYPES.keys():
        raise KernelError(f"{layer.name}: a kernel cannot write {unknown.pop()}")
    described = (
        Operand(f"output{index}", tuple(each.shape), dtype_name(each), written=True)
        for index, each in enumerate(outputs)
    )
    return tuple(described)
