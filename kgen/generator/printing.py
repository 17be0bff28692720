"""Prints formulas as Python functions, and compiles them."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from kgen.generator.formula import ORACLE, Formula, Function, Precedence, as_formula, expression
from kgen.ops import LayerError

GLOBALS = {"gcd": math.gcd, "inf": math.inf}  # that printed source may use, beside the builtins
LONGEST_INLINE = 50  # characters of an operand that is written in place

_RESERVED = (*GLOBALS, "min", "max", "map", "next", "range", "dict", "option", "allowed", "result", "done")


def compile_function(source: str) -> Callable[..., Any]:
    """The one function that printed source defines."""
    defined: dict[str, Any] = {}
    exec(compile(source, "<kgen formulas>", "exec"), dict(GLOBALS), defined)
    (function,) = defined.values()
    return function


def print_body(result: tuple[Any, ...], symbols: Sequence[Formula], names: Mapping[str, Any]) -> list[str]:
    """Statements that return `result`. Each value is computed once, under its name in `names` if it has one."""
    return _Printer(symbols, names).body(as_formula(result))


def print_checked(function: Callable[[], Any]) -> list[str]:
    """Statements that return what `function` does, for one that branches on its symbols only to raise LayerError.

    The statements raise ValueError there, with the same message.
    """
    with _answering(None) as conditions:
        result = function()
    refusals: dict[str, list[str]] = {}  # the conditions that give each message
    for condition in dict.fromkeys(conditions):
        message = "this size takes a branch that has no formula"
        try:
            with _answering(condition):
                function()
        except LayerError as error:
            message = str(error)
        refusals.setdefault(message, []).append(condition)
    lines = []
    for message, causes in refusals.items():
        lines += [f"if {' or '.join(causes)}:", f"    raise ValueError({'f' * ('{' in message)}{message!r})"]
    return [*lines, f"return {expression(result)[0]}"]


@contextmanager
def _answering(true_one: str | None) -> Iterator[list[str]]:
    """Lists the source of each formula whose truth is asked for. All but `true_one` count as false."""
    asked: list[str] = []

    def answer(condition: Formula) -> bool:
        asked.append(expression(condition)[0])
        return asked[-1] == true_one

    token = ORACLE.set(answer)
    try:
        yield asked
    finally:
        ORACLE.reset(token)


class _Printer:
    """Formulas are told apart by `id` here, since `==` on them makes another formula."""

    def __init__(self, symbols: Sequence[Formula], names: Mapping[str, Any]) -> None:
        self._merged: dict[int, tuple[Any, Formula]] = {}  # keeps the original alive, so that its id is not reused
        self._distinct: dict[tuple[Any, ...], Formula] = {}
        self._needs: dict[int, frozenset[int]] = {}  # the symbols that each formula depends on
        self._uses: Counter[int] = Counter()
        self._variables = {id(symbol): symbol.text for symbol in symbols}
        self._taken = {*_RESERVED, *self._variables.values()}
        self._names, self._wanted, self._unnamed = names, dict[int, str](), 0
        self._scopes: list[tuple[frozenset[int], list[str]]] = []  # the open functions' parameters and statements

    def body(self, result: Formula) -> list[str]:
        result = self._merge(result)
        for name, value in self._names.items():
            if id(value) in self._merged:
                self._wanted.setdefault(id(self._merge(value)), name)
        return self._function(frozenset(), result)

    def _merge(self, value: Any) -> Any:
        """The one formula that stands for all that are written alike. Counts how often each is used."""
        if not isinstance(value, Formula | tuple):
            return value
        if id(value) not in self._merged:
            formula = as_formula(value) if isinstance(value, tuple) else value
            self._merged[id(value)] = value, self._merge_operands(formula)
        return self._merged[id(value)][1]

    def _merge_operands(self, formula: Formula) -> Formula:
        if not formula.operands:
            self._needs[id(formula)] = frozenset([id(formula)])
            return formula
        operands = [self._merge(operand) for operand in formula.operands]
        key = (formula.text, *(id(each) if isinstance(each, Formula) else repr(each) for each in operands))
        if key not in self._distinct:
            used = [id(each) for each in operands if isinstance(each, Formula)]
            needs = frozenset[int]().union(*map(self._needs.__getitem__, used))
            merged = Formula(formula.text, *operands, precedence=formula.precedence)
            if isinstance(formula, Function):
                merged = Function(formula.text, formula.parameters, *operands)
                needs -= set(map(id, formula.parameters))
            self._uses.update(used)
            self._distinct[key], self._needs[id(merged)] = merged, needs
        return self._distinct[key]

    def _function(self, parameters: frozenset[int], result: Any) -> list[str]:
        self._scopes.append((parameters, []))
        text, _ = self._source(result, len(self._scopes) - 1, math.inf)
        return [*self._scopes.pop()[1], f"return {text}"]

    def _source(self, value: Any, user_depth: int, room: float = LONGEST_INLINE) -> tuple[str, Precedence]:
        """An expression for it, after any statements that it needs. Each goes in the outermost function that can."""
        if id(value) in self._variables:
            return self._variables[id(value)], Precedence.ATOM
        if not isinstance(value, Formula) or not value.operands:
            return expression(value)
        needs = self._needs[id(value)]
        depth = max((depth for depth, (parameters, _) in enumerate(self._scopes) if parameters & needs), default=0)
        if isinstance(value, Function):
            name = self._name(value, value.text)
            parameters = [self._name(parameter, parameter.text) for parameter in value.parameters]
            body = self._function(frozenset(map(id, value.parameters)), value.operands[0])
            statements = [f"def {name}({', '.join(parameters)}):", *(f"    {line}" for line in body)]
        else:
            text = value.fill([self._source(operand, depth) for operand in value.operands])
            is_needed_again = self._uses[id(value)] > 1 or depth < user_depth
            if not (is_needed_again or id(value) in self._wanted or len(text) > room):
                return text, value.precedence
            name = self._name(value, self._wanted.get(id(value)))
            statements = [f"{name} = {text}"]
        self._scopes[depth][1].extend(statements)
        return name, Precedence.ATOM

    def _name(self, value: Formula, name: str | None) -> str:
        if name is None:
            self._unnamed += 1
            name = f"v{self._unnamed}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        self._variables[id(value)] = name
        return name
