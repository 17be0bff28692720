"""Arithmetic that runs on numbers or on symbols, so that one `schedule` method both computes and prints itself.

On numbers, everything here is plain Python. A symbol records each operation instead, and printing.py turns the record
into source. A symbol has no truth value, so code that may meet one uses `where`, `least` and `most` in place of `if`,
`min` and `max`, and `&` and `|` in place of `and` and `or`. Such code is annotated as if it had only numbers.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from enum import IntEnum
from typing import Any, TypeVar

Number = TypeVar("Number", int, float)
Numbers = tuple[int, ...]

# While it is set, it answers `if formula:`. See `print_checked` in printing.py.
ORACLE: ContextVar[Callable[["Formula"], bool] | None] = ContextVar("oracle", default=None)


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
    """A Python expression: `text`, with a `{}` for each operand. A symbol is a name with no operands."""

    __slots__ = ("operands", "precedence", "text")

    def __init__(self, text: str, *operands: Any, precedence: Precedence = Precedence.ATOM) -> None:
        self.text, self.operands, self.precedence = text, operands, precedence

    def __bool__(self) -> bool:
        if oracle := ORACLE.get():
            return oracle(self)
        raise UnknownTruthError("a schedule cannot branch on a size: use where, least or most of generator/formula.py")

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        """As a field of an f-string, so that a message about symbols is the source of the real message."""
        return f"{{{expression(self)[0]}}}"

    def __neg__(self) -> Any:
        return self.operands[0] if self.text == "-{}" else Formula("-{}", self, precedence=Precedence.NEGATION)

    def bit_length(self) -> Any:
        return Formula("{}.bit_length()", self)

    def fill(self, operands: Sequence[tuple[str, Precedence]]) -> str:
        """Its source, given each operand's source and precedence."""
        own, texts = self.precedence, []
        needed: Precedence
        for position, (text, precedence) in enumerate(operands):
            if own == Precedence.ATOM:
                needed = own if position == 0 and self.text.startswith("{}") else Precedence.NONE
            elif own in (Precedence.OR, Precedence.AND, Precedence.SHIFT):  # few readers know how these bind
                needed = own if position == 0 and precedence == own else Precedence.NEGATION
            else:
                needed = own if position == 0 and own in (Precedence.SUM, Precedence.PRODUCT) else Precedence(own + 1)
            texts.append(text if precedence >= needed else f"({text})")
        return self.text.format(*texts)


class Function(Formula):
    """A local function, recorded by calling it on symbols. Its one operand is its result."""

    __slots__ = ("parameters",)

    def __init__(self, name: str, parameters: Sequence[Formula], result: Any) -> None:
        super().__init__(name, result)
        self.parameters = parameters


def as_formula(values: tuple[Any, ...]) -> Formula:
    return Formula(f"({', '.join(['{}'] * len(values))}{',' * (len(values) == 1)})", *values)


def expression(value: Any) -> tuple[str, Precedence]:
    """The source of a constant or a formula, on one line, and its precedence."""
    value = as_formula(value) if isinstance(value, tuple) else value
    if isinstance(value, Formula):
        return value.fill([expression(operand) for operand in value.operands]), value.precedence
    text = repr(int(value) if isinstance(value, IntEnum) else value)
    return text, Precedence.NEGATION if text.startswith("-") else Precedence.ATOM


def equals(value: Any, number: int) -> bool:
    """Whether it is that number at every size."""
    return isinstance(value, int) and value == number


def _binary(left: Any, operator: str, right: Any, precedence: Precedence) -> Any:
    """Leaves out operations that cannot change anything. Either operand may be a number."""
    if operator in ("+", "-") and isinstance(right, int):
        offset = right if operator == "+" else -right
        if left.text in ("{} + {}", "{} - {}") and isinstance(last := left.operands[1], int):
            left, offset = left.operands[0], offset + (last if "+" in left.text else -last)
        if offset == 0:
            return left
        operator, right = "+" if offset > 0 else "-", abs(offset)
    for known, other in ((left, right), (right, left)):
        if (operator in ("*", "&") and equals(known, 0)) or (operator == "|" and known is True):
            return known
        is_neutral = (operator in ("+", "|") and equals(known, 0)) or (operator == "*" and equals(known, 1))
        if is_neutral or (operator == "&" and known is True):
            return other
    if (operator == "//" and equals(right, 1)) or (operator in ("<<", ">>") and equals(right, 0)):
        return left
    if operator == "%" and equals(right, 1):
        return 0
    return Formula(f"{{}} {operator} {{}}", left, right, precedence=precedence)


def _overload(precedence: Precedence, operators: dict[str, str]) -> None:
    for name, operator in operators.items():
        setattr(Formula, f"__{name}__", lambda self, other, op=operator: _binary(self, op, other, precedence))
        if precedence != Precedence.COMPARISON:  # Python mirrors comparisons by itself
            setattr(Formula, f"__r{name}__", lambda self, other, op=operator: _binary(other, op, self, precedence))


_overload(Precedence.COMPARISON, {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="})
_overload(Precedence.OR, {"or": "|"})
_overload(Precedence.AND, {"and": "&"})
_overload(Precedence.SHIFT, {"lshift": "<<", "rshift": ">>"})
_overload(Precedence.SUM, {"add": "+", "sub": "-"})
_overload(Precedence.PRODUCT, {"mul": "*", "floordiv": "//", "truediv": "/", "mod": "%"})


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, Formula) or (isinstance(value, tuple) and any(map(_is_symbolic, value)))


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
    return formula if _is_symbolic((a, b)) else math.gcd(a, b)


def by_cases(function: Callable[..., tuple[Number, ...]], *conditions: Any) -> tuple[Number, ...]:
    """`function(*conditions)`, for one that branches on them. It is called with each truth that they may have."""
    for position, condition in enumerate(conditions):
        if isinstance(condition, Formula):
            before, after = conditions[:position], conditions[position + 1 :]
            cases = (by_cases(function, *before, truth, *after) for truth in (True, False))
            return tuple(where(condition, *pair) for pair in zip(*cases, strict=True))
    return function(*conditions)


def cheapest(options: Sequence[tuple[Any, Numbers]], cost: Callable[..., float]) -> tuple[float, Numbers]:
    """The lowest `cost(*option)` and the first option that has it. Each option comes with whether it is allowed."""
    if not _is_symbolic(tuple(options)):
        costs = {option: cost(*option) for option in dict.fromkeys(option for allowed, option in options if allowed)}
        best = min(costs, key=costs.__getitem__)
        return costs[best], best
    # What all options have in common is not a parameter, so that a constant still simplifies the cost.
    columns = zip(inspect.signature(cost).parameters, zip(*(option for _, option in options), strict=True), strict=True)
    varies, arguments = list[bool](), list[Any]()
    for name, column in columns:
        varies.append(any(value is not column[0] for value in column))
        arguments.append(Formula(name) if varies[-1] else column[0])

    def varying(values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(value for value, keep in zip(values, varies, strict=True) if keep)

    function = Function(cost.__name__, varying(arguments), cost(*arguments))
    listed = tuple((allowed, varying(option)) for allowed, option in options)
    table = Formula("{{option: {}(*option) for option in {}}}", function, _allowed(listed))
    found = Formula("min({}, key={}.get)", table, table)
    items = _items(found)
    lowest: Any = Formula("{}[{}]", table, found)
    return lowest, tuple(next(items) if keep else value for value, keep in zip(arguments, varies, strict=True))


def _allowed(options: tuple[tuple[Any, Numbers], ...]) -> Formula:
    return Formula("dict.fromkeys([option for allowed, option in {} if allowed])", options)


def first_success(attempt: Callable[[int], tuple[Any, Numbers]], attempts: int, *inputs: int) -> Numbers:
    """`attempt(number)` gives whether it succeeded, and a result. One must succeed. `inputs` are what it depends on."""
    if not _is_symbolic(inputs):
        return next(result for succeeded, result in map(attempt, range(attempts)) if succeeded)
    number: Any = Formula(next(iter(inspect.signature(attempt).parameters)))
    succeeded, result = attempt(number)
    function = Function(attempt.__name__, [number], (succeeded, tuple(filter(_is_symbolic, result))))
    items = _items(Formula("next(result for done, result in map({}, range({})) if done)", function, attempts))
    return tuple(next(items) if _is_symbolic(value) else value for value in result)


def _items(values: Formula) -> Iterator[Any]:
    return (Formula("{}[{}]", values, index) for index in itertools.count())
