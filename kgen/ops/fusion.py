"""Elementwise work that runs inside a layer's kernel: a prologue on its input, and an epilogue on its float32 sums."""

import math
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from kgen.ops.arguments import LayerError, one_of
from kgen.ops.elementwise import ELEMENTWISE
from kgen.ops.operand import DTYPES, LAYOUTS, Operand, Shape

# The axes that an operand varies along: n is the batch item, c the channel, and l all spatial axes.
AXES = ("", "n", "c", "l", "nc", "nl", "cl", "ncl")
FUSED_DTYPES = (*DTYPES, "bool")
MAX_STEPS, MAX_OPERANDS, MAX_RESULTS = 96, 12, 4  # of one expression

Item = TypeVar("Item")

_NUMBER = re.compile(r"-?(inf|[0-9]{1,17}(\.[0-9]{1,20})?(e[-+][0-9]{2})?)|nan")


def constant(value: float) -> str:
    """How an expression writes a number: rounded to float32, and as text, so that NaN equals itself and -0 is not 0."""
    try:
        return repr(struct.unpack("f", struct.pack("f", value))[0])
    except OverflowError:
        return repr(math.copysign(math.inf, value))


@dataclass(frozen=True)
class FusedOperand:
    """A further tensor that an expression reads: dense, and of size 1 on the axes that it does not vary along."""

    axes: str
    dtype: str
    # Only an epilogue's full-size operand has a choice. A prologue's full-size operand has the input's strides.
    layout: str = "contiguous"

    def __post_init__(self) -> None:
        one_of("axes", self.axes, AXES)
        one_of("dtype", self.dtype, FUSED_DTYPES)
        one_of("layout", self.layout, LAYOUTS if self.is_full else LAYOUTS[:1])

    @property
    def is_full(self) -> bool:
        return self.axes == "ncl"

    def shape(self, full: Shape) -> Shape:
        return tuple(size if "ncl"[min(axis, 2)] in self.axes else 1 for axis, size in enumerate(full))


@dataclass(frozen=True)
class Expression:
    """A straight-line program over one element.

    A step is an op's name and its arguments. An argument is "x" (the input element in a prologue, the sum with its bias
    in an epilogue), "a2" (operand 2), "v5" (the value of step 5), or a number as `constant` writes it.
    """

    operands: tuple[FusedOperand, ...]
    steps: tuple[tuple[str, ...], ...]
    results: tuple[tuple[str, str], ...]  # each one's value, and the dtype that it is rounded to

    def __post_init__(self) -> None:
        sizes = (len(self.steps), MAX_STEPS), (len(self.operands), MAX_OPERANDS), (len(self.results), MAX_RESULTS)
        if not self.results or any(size > most for size, most in sizes):
            limits = f"{MAX_STEPS} steps, {MAX_OPERANDS} operands and 1 to {MAX_RESULTS} results"
            raise LayerError("fusion", f"an expression has at most {limits}")
        known = {"x", *(f"a{index}" for index in range(len(self.operands)))}
        for index, (op, *args) in enumerate(self.steps):
            if len(args) != ELEMENTWISE[one_of("fusion", op, list(ELEMENTWISE))].arity:
                raise LayerError("fusion", f"{op} takes {ELEMENTWISE[op].arity} arguments, not {len(args)}")
            for arg in args:
                _check_value(arg, known)
            known.add(f"v{index}")
        for value, dtype in self.results:
            _check_value(value, known)
            one_of("fusion", dtype, FUSED_DTYPES)

    @cached_property
    def axes_of(self) -> dict[str, str]:
        """The axes that each named value varies along. A number is not listed."""
        axes = {"x": "ncl"} | {f"a{index}": operand.axes for index, operand in enumerate(self.operands)}
        for index, (_, *args) in enumerate(self.steps):
            axes[f"v{index}"] = "".join(axis for axis in "ncl" if any(axis in axes.get(arg, "") for arg in args))
        return axes

    @cached_property
    def instructions(self) -> int:
        """Roughly how many it takes for each element. What is the same along a row is computed once."""
        steps = enumerate(self.steps)
        return sum(ELEMENTWISE[step[0]].instructions for index, step in steps if "l" in self.axes_of[f"v{index}"])

    @property
    def summary(self) -> str:
        """Its distinct ops, in order."""
        return " ".join(dict.fromkeys(step[0] for step in self.steps))

    def pick(self, by_name: Mapping[str, Item], prefix: str) -> list[Item]:
        """Its operands among a kernel's, where they are named by `prefix` and their index."""
        return [by_name[f"{prefix}{index}"] for index in range(len(self.operands))]

    def to_json(self) -> dict[str, Any]:
        return {
            "operands": [[operand.axes, operand.dtype, operand.layout] for operand in self.operands],
            "steps": [" ".join(step) for step in self.steps],
            "results": [list(result) for result in self.results],
        }

    @classmethod
    def from_json(cls, data: Any) -> "Expression":
        try:
            if data.keys() != {"operands", "steps", "results"}:
                raise KeyError
            operands = tuple(FusedOperand(*operand) for operand in data["operands"])
            steps = tuple(tuple(step.split(" ")) for step in data["steps"])
            return cls(operands, steps, tuple((value, dtype) for value, dtype in data["results"]))
        except LayerError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError):
            raise LayerError("fusion", "an expression is an object of operands, steps and results") from None


@dataclass(frozen=True)
class Fusion:
    """The prologue has one result, of the problem's dtype. Zero padding stays zero, whatever it makes of a zero.

    A max pool's padding stays minus infinity, and it compares the prologue's rounded results.

    In a weight gradient, the prologue runs on the layer's input. The epilogue runs on the sums of dw, with the weight's
    three axes as n, c and l, and has one result. `bias_dtype` is then the dtype of dbias.
    """

    prologue: Expression | None = None
    epilogue: Expression | None = None
    # Where these two are not of the problem's dtype, as under autocast. The bias is added without rounding it.
    input_dtype: str | None = None
    bias_dtype: str | None = None

    def __post_init__(self) -> None:
        for dtype in (self.input_dtype, self.bias_dtype):
            if dtype is not None:
                one_of("fusion", dtype, DTYPES)
        if self.prologue and (
            len(self.prologue.results) > 1 or any(each.layout != "contiguous" for each in self.prologue.operands)
        ):
            raise LayerError("fusion", "a prologue has one result, and its operands have no layout of their own")

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def full_size_names(self, prefix: str) -> list[str]:
        """The names of the prologue's ("p") or the epilogue's ("e") operands that vary along every axis."""
        side = self.prologue if prefix == "p" else self.epilogue
        return [f"{prefix}{index}" for index, each in enumerate(side.operands if side else ()) if each.is_full]

    def extend(self, operands: tuple[Operand | None, ...]) -> tuple[Operand | None, ...]:
        """The fused kernel's pointer arguments, from the plain one's.

        The plain inputs come first, then the prologue's operands "p0", ..., the epilogue's "e0", ..., and the results.
        The first result keeps its name, and the others are "y1", .... A bias gradient stays last.
        """
        typed = [
            replace(each, dtype=self.bias_dtype or each.dtype) if each and each.name in ("bias", "dbias") else each
            for each in operands
        ]
        first = next(index for index, each in enumerate(typed) if each and each.written)
        (source, *inputs), (result, *others) = typed[:first], typed[first:]
        assert source is not None and result is not None
        for index, each in enumerate(self.prologue.operands if self.prologue else ()):
            layout = source.layout if each.is_full else "contiguous"
            inputs.append(Operand(f"p{index}", each.shape(source.shape), each.dtype, layout))
        for index, each in enumerate(self.epilogue.operands if self.epilogue else ()):
            inputs.append(Operand(f"e{index}", each.shape(result.shape), each.dtype, each.layout))
        dtypes = [dtype for _, dtype in self.epilogue.results] if self.epilogue else [result.dtype]
        results = [replace(result, name=f"y{i}" if i else result.name, dtype=dtype) for i, dtype in enumerate(dtypes)]
        return (replace(source, dtype=self.input_dtype or source.dtype), *inputs, *results, *others)

    def to_json(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        return {name: value.to_json() if isinstance(value, Expression) else value for name, value in given.items()}

    @classmethod
    def from_json(cls, data: Any) -> "Fusion":
        if not isinstance(data, Mapping) or not data.keys() <= vars(cls()).keys():
            raise LayerError("fusion", "must be an object of prologue, epilogue, input_dtype and bias_dtype")
        sides = {name: Expression.from_json(data[name]) for name in ("prologue", "epilogue") if name in data}
        return cls(**{**data, **sides})

    def __str__(self) -> str:
        """Brief: each side's distinct ops, as in "gt mul where > layer > add"."""
        before, after = (side.summary if side else "" for side in (self.prologue, self.epilogue))
        return " > ".join(filter(None, (before or "cast" * bool(self.input_dtype), "layer", after)))


def _check_value(value: Any, known: set[str]) -> None:
    is_text = isinstance(value, str)
    if not is_text or not (value in known or (_NUMBER.fullmatch(value) and constant(float(value)) == value)):
        raise LayerError("fusion", f"{value!r:.40} is neither an earlier value nor a float32 number")
