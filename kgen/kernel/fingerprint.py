"""Text that changes when a function is edited, so that a kernel's winners belong to the functions that were tuned."""

import ast
import inspect
from collections.abc import Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any


def fingerprint(value: Any, seen: tuple[object, ...] = ()) -> str:
    """For a function: its code, and the numbers, text and functions of its own module that it reads.

    Formatting, comments and the function's place in its file do not count. Any other object counts by its name or type.
    """
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if any(value is each for each in seen):
        return "..."
    inner = partial(fingerprint, seen=(*seen, value))
    if isinstance(value, tuple):
        return f"({', '.join(map(inner, value))})"
    if isinstance(value, partial):
        return inner((value.func, value.args, tuple(value.keywords.items())))
    outer = next((each for each in seen if isinstance(each, FunctionType)), value)
    if isinstance(value, FunctionType) and value.__module__ == outer.__module__ and not is_pytorchs(value):
        return _code_text(value.__code__) + inner(tuple(_values_read(value)))
    return getattr(value, "__name__", type(value).__name__)


def is_pytorchs(function: FunctionType) -> bool:
    return (function.__module__ or "").partition(".")[0] == "torch"


def _values_read(function: FunctionType) -> Iterator[Any]:
    yield from (function.__defaults__, tuple((function.__kwdefaults__ or {}).values()))
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # it is not assigned yet
            continue
    names = sorted({name for code in _nested(function.__code__) for name in code.co_names})
    readable = int | float | str | tuple | partial | FunctionType
    yield from (value for name in names if isinstance(value := function.__globals__.get(name), readable))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _code_text(code: CodeType) -> str:
    """Its source, which is the same in every version of Python. Without a source file, its bytecode."""
    try:
        lines = _functions("".join(inspect.findsource(code)[0])).get(code.co_firstlineno, [])
    except (OSError, SyntaxError):
        lines = []
    # Of several lambdas on one line, the innermost that holds this code's instructions.
    places = [(line, start) for line, _, start, end in code.co_positions() if line and start is not None and end]
    own = [node for node in lines if len(lines) == 1 or (places and all(_holds(node, *place) for place in places))]
    if own:
        return ast.unparse(own[-1])
    return repr([(each.co_code, each.co_names, list(map(fingerprint, each.co_consts))) for each in _nested(code)])


def _holds(node: ast.Lambda | ast.FunctionDef, line: int, column: int) -> bool:
    return (node.lineno, node.col_offset) < (line, column) <= (node.end_lineno or line, node.end_col_offset or column)


@lru_cache(maxsize=8)
def _functions(source: str) -> dict[int, list[ast.Lambda | ast.FunctionDef]]:
    """By their first line, outer ones first."""
    found: dict[int, list[ast.Lambda | ast.FunctionDef]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Lambda | ast.FunctionDef):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found
