"""Arithmetic that runs on numbers or on symbols, so that one `schedule` method both computes and prints itself.

On numbers, everything here is plain Python. A symbol records each operation instead, and printing.py turns the record
into source. A symbol has no truth value, so code that may meet one uses `where`, `least` and `most` in place of `if`,
`min` and `max`, and `&` and `|` in place of `and` and `or`. Such code is annotated as if it had only numbers.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import Any, TypeVar

Number = TypeVar("Number", int, float)
Option = TypeVar("Option", bound=tuple[int, ...])


class Precedence(IntEnum):
    """Of Python's operators, loosest first."""

    NONE = 0
    CONDITIONAL = 1
    COMPARISON = 2
    OR = 3
    AND = 4
    SHIFT = 5
    SUM = 6
    PRODUCT = 7
    NEGATION = 8
    ATOM = 9


class UnknownTruthError(TypeError):
    """Python asked whether a formula is true, which depends on the sizes."""


class Formula:
    """A Python expression: `text`, with a `{}` for each operand. Operands are formulas, numbers or tuples of them."""

    __slots__ = ("operands", "precedence", "text")

    def __init__(self, text: str, *operands: Any, precedence: Precedence = Precedence.ATOM) -> None:
        self.text, self.operands, self.precedence = text, operands, precedence

    def __bool__(self) -> bool:
        raise UnknownTruthError("a schedule cannot branch on a size: use where, least or most of generator/formula.py")

    def __hash__(self) -> int:
        return id(self)

    def __neg__(self) -> Any:
        return self.operands[0] if self.text == "-{}" else Formula("-{}", self, precedence=Precedence.NEGATION)

    def __getitem__(self, index: Any) -> Any:
        return Formula("{}[{}]", self, index)

    def bit_length(self) -> Any:
        return Formula("{}.bit_length()", self)

    __iter__ = None  # or Python would iterate by __getitem__, for ever


class Function(Formula):
    """A local function of numbers, recorded by calling it on symbols. Its one operand is its result."""

    __slots__ = ("name", "parameters")

    def __init__(self, function: Callable[..., Any], parameters: Iterable[str]) -> None:
        self.name, self.parameters = function.__name__, tuple(map(Formula, parameters))
        super().__init__("", function(*self.parameters))


def equals(value: Any, number: int) -> bool:
    """Whether it is that number at every size."""
    return isinstance(value, int) and value == number


def _simplify(left: Any, operator: str, right: Any) -> Any:
    """The result, if one operand decides it. Otherwise None."""
    if operator in ("*", "&") and (equals(left, 0) or equals(right, 0)):
        return 0
    if operator == "%" and equals(right, 1):
        return 0
    if equals(right, {"+": 0, "-": 0, "<<": 0, ">>": 0, "|": 0, "*": 1, "//": 1}.get(operator)):  # type: ignore[arg-type]
        return left
    if equals(left, {"+": 0, "|": 0, "*": 1}.get(operator)):  # type: ignore[arg-type]
        return right
    return None


def _binary(left: Any, operator: str, right: Any, precedence: Precedence) -> Any:
    simple = _simplify(left, operator, right)
    return Formula(f"{{}} {operator} {{}}", left, right, precedence=precedence) if simple is None else simple


def _overload(precedence: Precedence, **operators: str) -> None:
    for name, operator in operators.items():
        setattr(Formula, f"__{name}__", lambda self, other, op=operator: _binary(self, op, other, precedence))
        if precedence != Precedence.COMPARISON:  # Python mirrors comparisons by itself
            setattr(Formula, f"__r{name}__", lambda self, other, op=operator: _binary(other, op, self, precedence))


_overload(Precedence.COMPARISON, eq="==", ne="!=", lt="<", le="<=", gt=">", ge=">=")
_overload(Precedence.OR, **{"or": "|"})
_overload(Precedence.AND, **{"and": "&"})
_overload(Precedence.SHIFT, lshift="<<", rshift=">>")
_overload(Precedence.SUM, add="+", sub="-")
_overload(Precedence.PRODUCT, mul="*", floordiv="//", truediv="/", mod="%")


def is_symbolic(value: Any) -> bool:
    return isinstance(value, Formula) or (isinstance(value, tuple) and any(map(is_symbolic, value)))


def _extreme(function: Callable[..., Any], values: Sequence[Any]) -> Any:
    numbers = [value for value in values if not isinstance(value, Formula)]
    operands = [value for value in values if isinstance(value, Formula)] + ([function(numbers)] if numbers else [])
    return Formula(f"{function.__name__}({', '.join(['{}'] * len(operands))})", *operands)


def least(*values: Number) -> Number:
    try:
        return min(values)
    except UnknownTruthError:
        return _extreme(min, values)


def most(*values: Number) -> Number:
    try:
        return max(values)
    except UnknownTruthError:
        return _extreme(max, values)


def where(condition: Any, chosen: Number, otherwise: Number) -> Number:
    """Both values are computed, so neither may divide by zero."""
    if not isinstance(condition, Formula):
        return chosen if condition else otherwise
    if chosen is otherwise:
        return chosen
    formula: Any = Formula("{} if {} else {}", chosen, condition, otherwise, precedence=Precedence.CONDITIONAL)
    return formula


def gcd(a: int, b: int) -> int:
    formula: Any = Formula("gcd({}, {})", a, b)
    return formula if is_symbolic((a, b)) else math.gcd(a, b)
