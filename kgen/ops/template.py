"""The layer of a user's own template, a `kgen.Kernel`.

The layer holds only names and numbers, so it can be stored and shared. The template and its Python functions are a
`Definition`, which the layer finds by its digest in a process that has made that `Kernel`.
"""

import json
import math
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from kgen.ops.arguments import LayerError, one_of
from kgen.ops.layer import Layer, Op
from kgen.ops.operand import DTYPES, ITEM_SIZE, Operand, Shape

MAX_INPUTS, MAX_RANK, MAX_CONSTANTS = 12, 8, 32
UNNAMED = "kernel"

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,39}")  # of a kernel, a knob or a constant
_NUMBER = r"-?(Infinity|[0-9]{1,20}(\.[0-9]{1,24})?(e[-+][0-9]{1,3})?)|NaN"
_SCALAR = rf'(true|false|null|{_NUMBER}|"[A-Za-z0-9_]{{0,40}}")'
_CONSTANT = re.compile(rf"{_SCALAR}|\[({_SCALAR}(, {_SCALAR}){{0,63}})?\]")
_DIGEST = re.compile(r"[0-9a-f]{24}")

DEFINITIONS: dict[str, Any] = {}  # each `kgen.kernel.definition.Definition` that this process knows, by its digest


class KernelError(ValueError):
    """A mistake in a `kgen.Kernel`, or in a call of it."""


@dataclass(frozen=True)
class TemplateLayer(Layer):
    """One kind of call: a template, its inputs' dtypes and ranks, and its keyword arguments.

    Its input shape is the sizes of all inputs, end to end. A tensor with no axes counts as one size of 1.
    """

    has_formulas: ClassVar[bool] = False
    has_known_arithmetic: ClassVar[bool] = False
    has_reduced_shape: ClassVar[bool] = False

    name: str
    digest: str  # of the template, its knobs and its functions
    dtypes: tuple[str, ...]
    ranks: tuple[int, ...]
    constants: tuple[tuple[str, str], ...]  # with values as JSON, so that 1, 1.0 and True differ, and NaN equals itself

    @classmethod
    def build(cls, op: Op, args: Mapping[str, Any]) -> Self:
        dtypes, ranks, constants = args["dtypes"], args["ranks"], args["constants"]
        if not (_is_list(dtypes) and _is_list(ranks) and 0 < len(dtypes) == len(ranks) <= MAX_INPUTS):
            raise LayerError("dtypes", f"a kernel takes 1 to {MAX_INPUTS} tensors, each with a dtype and a rank")
        if not all(type(rank) is int and 0 <= rank <= MAX_RANK for rank in ranks):
            raise LayerError("ranks", f"a kernel's tensors have at most {MAX_RANK} axes")
        if not isinstance(constants, Mapping) or len(constants) > MAX_CONSTANTS:
            raise LayerError("constants", f"a kernel takes at most {MAX_CONSTANTS} keyword arguments")
        for name, text in constants.items():
            _matching("constants", name, NAME, "a name of at most 40 letters, digits and underscores")
            _matching(name, text, _CONSTANT, "a number, a bool, None, a plain name, or a list of at most 64 of these")
        return cls(
            op.name,
            _matching("name", args["name"], NAME, "a name of at most 40 letters, digits and underscores"),
            _matching("digest", args["digest"], _DIGEST, "24 hexadecimal digits"),
            tuple(one_of("dtypes", dtype, list(ITEM_SIZE)) for dtype in dtypes),
            tuple(ranks),
            tuple(sorted(constants.items())),
        )

    def args(self) -> dict[str, Any]:
        tensors = {"dtypes": list(self.dtypes), "ranks": list(self.ranks)}
        return {"name": self.name, "digest": self.digest, **tensors, "constants": dict(self.constants)}

    def summary(self) -> str:
        """The dtypes are listed only where the problem's own does not tell them."""
        is_usual = len(set(self.dtypes)) == 1 and self.dtypes[0] in DTYPES
        keywords = (f"{name}={value!r}" for name, value in self.keywords.items())
        return ", ".join([f"{self.name}@{self.digest[:6]}", *(() if is_usual else self.dtypes), *keywords])

    @property
    def rank(self) -> int:
        """Other layers' shapes have a batch and channels beside their rank."""
        return sum(max(rank, 1) for rank in self.ranks) - 2

    @property
    def family(self) -> str:
        return "kernel"

    @property
    def is_defined(self) -> bool:
        return self.digest in DEFINITIONS

    @property
    def definition(self) -> Any:
        if not self.is_defined:
            raise KernelError(f"the kgen.Kernel {self.summary()} is not loaded: name it with --kernel FILE.py:NAME")
        return DEFINITIONS[self.digest]

    @property
    def keywords(self) -> dict[str, Any]:
        values = {name: json.loads(text) for name, text in self.constants}
        return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}

    def check_input(self, shape: Shape) -> None:
        if len(shape) != self.rank + 2 or not all(type(size) is int and size >= 1 for size in shape):
            raise LayerError("input", f"must be {self.rank + 2} sizes of at least 1: those of all inputs, end to end")
        if any(math.prod(each.shape) > 2**48 for each in self.inputs(shape)):
            raise LayerError("input", "has more than 2^48 elements")

    def inputs(self, shape: Shape) -> tuple[Operand, ...]:
        operands, start = [], 0
        for index, (dtype, rank) in enumerate(zip(self.dtypes, self.ranks, strict=True)):
            operands.append(Operand(f"input{index}", shape[start : start + rank], dtype))
            start += max(rank, 1)
        return tuple(operands)

    def output_shape(self, shape: Shape) -> Shape:
        """The input shape again, since only the reference knows the outputs'. They are in `operands`."""
        self.check_input(shape)
        return shape

    def operands(self, pass_: str, x: Operand, y: Operand) -> tuple[Operand | None, ...]:
        """Only the inputs, if the layer is not defined."""
        return self.inputs(x.shape) + (self.definition.outputs(self, x.shape) if self.is_defined else ())

    def reduced_shape(self, shape: Shape, channels_last: bool, work: float) -> Shape:
        return shape  # kgen cannot know which other sizes the template takes

    def typical_shapes(self) -> list[Shape]:
        return []

    def explain_error(self, message: str) -> str:
        return self.definition.template.explain_error(message)


def was_edited(layer: Layer) -> bool:
    """Whether it is an earlier version of a named kernel that this process has defined."""
    if not isinstance(layer, TemplateLayer) or layer.is_defined or layer.name == UNNAMED:
        return False
    return any(definition.name == layer.name for definition in DEFINITIONS.values())


def pack_definition(layer: Layer) -> bytes | None:
    """What another process needs to run this layer, if it is a template's. It is a pickle, so it is never stored."""
    return layer.definition.pickled if isinstance(layer, TemplateLayer) else None


def unpack_definition(layer: Layer, packed: bytes | None) -> None:
    if isinstance(layer, TemplateLayer) and packed and not layer.is_defined:
        try:
            DEFINITIONS[layer.digest] = pickle.loads(packed)
        except Exception as error:
            raise KernelError(f"{layer.name}: the tuner's worker cannot load its functions: {error}") from None


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _matching(field: str, value: Any, pattern: re.Pattern[str], wanted: str) -> str:
    if not isinstance(value, str) or not pattern.fullmatch(value):
        raise LayerError(field, f"must be {wanted}, not {value!r:.40}")
    return value


_ARGUMENTS = ("name", "digest", "dtypes", "ranks", "constants")

# It has no module and no command-line flags, so it is not among the table's `OPS`.
TEMPLATE_OP = Op(
    name="kernel",
    module="Kernel",
    kind="kernel",
    rank=0,
    layer_type=TemplateLayer,
    arguments=_ARGUMENTS,
    required=_ARGUMENTS,
    call_arguments=(),
    training_passes=("forward",),
    pytorch="kgen.kernel.reference:reference_call",
    reference="kgen.kernel.reference:TemplateReference",
)
