"""Rewrites an expression into one that takes fewer instructions, and is as accurate."""

from collections.abc import Iterator
from typing import Any

from kgen.ops.fusion import MAX_STEPS, Expression, constant

Term = Any  # a variable's name, a number, or a tuple of an op and its arguments
Step = tuple[str, ...]

_COMMUTATIVE = ("add", "mul")
_SQUARE = ("mul", "a", "a")
_HALF = ("mul", "a", 0.5)
_ONE_PLUS_EXP = ("add", ("exp", ("neg", "a")), 1.0)
_CUBIC = ("mul", ("add", "a", ("mul", ("mul", _SQUARE, "a"), 0.044715)), 0.7978845608028654)

# Each pattern, and what replaces it. The powers are those that ATen also computes this way.
_RULES: tuple[tuple[Term, Term], ...] = (
    (("mul", "a", 1.0), "a"),
    (("pow", "a", 1.0), "a"),
    (("pow", "a", 2.0), _SQUARE),
    (("pow", "a", 3.0), ("mul", _SQUARE, "a")),
    (("pow", "a", 0.5), ("sqrt", "a")),
    (("pow", "a", -0.5), ("rsqrt", "a")),
    (("pow", "a", -1.0), ("reciprocal", "a")),
    (("pow", "a", -2.0), ("reciprocal", _SQUARE)),
    (("div", 1.0, "a"), ("reciprocal", "a")),
    (("mul", ("sin", "a"), ("sin", "a")), ("sin_squared", "a")),
    (("reciprocal", _ONE_PLUS_EXP), ("sigmoid", "a")),
    (("div", "a", _ONE_PLUS_EXP), ("silu", "a")),
    (("mul", "a", ("sigmoid", "a")), ("silu", "a")),
    (("mul", _HALF, ("add", ("erf", ("mul", "a", 0.7071067811865476)), 1.0)), ("gelu", "a")),
    (("mul", _HALF, ("add", ("tanh", _CUBIC), 1.0)), ("gelu_tanh", "a")),
)


def simplify(expression: Expression) -> Expression:
    """Applies the rules above, merges equal steps, and drops those that no result needs. The operands stay."""
    program, renamed = _Program(), dict[str, str]()
    for index, (op, *args) in enumerate(expression.steps):
        renamed[f"v{index}"] = program.add((op, *(renamed.get(arg, arg) for arg in args)))
    results = [(renamed.get(value, value), dtype) for value, dtype in expression.results]

    needed = {value for value, _ in results}
    for name, step in reversed(program.steps.items()):
        if name in needed:
            needed.update(step[1:])
    sines = {step[1]: name for name, step in program.steps.items() if step[0] == "sin" and name in needed}
    earlier = set()
    for name, (op, angle, *_) in program.steps.items():
        if op == "sin_squared" and (sine := sines.get(angle, "")) in earlier:  # the sine is computed anyway
            program.steps[name] = ("mul", sine, sine)
        earlier.add(name)
    kept = {name: f"v{index}" for index, name in enumerate(name for name in program.steps if name in needed)}
    if len(kept) > MAX_STEPS:  # a power may become two steps
        return expression
    steps = tuple(tuple(kept.get(word, word) for word in program.steps[name]) for name in kept)
    return Expression(expression.operands, steps, tuple((kept.get(value, value), dtype) for value, dtype in results))


class _Program:
    """Steps by the name of their value, none of which matches a rule."""

    def __init__(self) -> None:
        self.steps: dict[str, Step] = {}

    def add(self, step: Step) -> str:
        """The name of this step's value, after adding whatever it still takes to compute it."""
        for pattern, replacement in _RULES:
            for bound in self._match_step(pattern, step, {}):
                return self._build(replacement, bound)
        name = next((name for name, known in self.steps.items() if known == step), f"v{len(self.steps)}")
        self.steps[name] = step
        return name

    def _build(self, term: Term, bound: dict[str, str]) -> str:
        if isinstance(term, str):
            return bound[term]
        return self.add((term[0], *(self._build(arg, bound) for arg in term[1:])))

    def _match(self, term: Term, value: str, bound: dict[str, str]) -> Iterator[dict[str, str]]:
        """Each way to extend `bound` so that `term` stands for `value`."""
        if isinstance(term, tuple):
            if value in self.steps:
                yield from self._match_step(term, self.steps[value], bound)
        elif isinstance(term, float):
            if constant(term) == value:
                yield bound
        elif bound.get(term, value) == value:
            yield bound | {term: value}

    def _match_step(self, term: Term, step: Step, bound: dict[str, str]) -> Iterator[dict[str, str]]:
        if term[0] != step[0]:
            return
        for args in (step[1:], step[:0:-1]) if step[0] in _COMMUTATIVE else (step[1:],):
            ways = [bound]
            for part, arg in zip(term[1:], args, strict=True):
                ways = [extended for way in ways for extended in self._match(part, arg, way)]
            yield from ways
