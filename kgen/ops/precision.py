"""Swaps some ops for the GPU's approximations, where a layer's own rounding is far larger than their error.

That holds in float16, bfloat16 and TF32, which round to 11 bits or fewer. The approximations keep about 20.
"""

from dataclasses import replace
from functools import lru_cache

from kgen.ops.fusion import Expression, Fusion

QUICK = {op: f"quick_{op}" for op in ("sigmoid", "silu", "sin_squared", "sin", "cos")}
_ACCURATE = {quick: op for op, quick in QUICK.items()}


@lru_cache(maxsize=4096)
def at_precision(fusion: Fusion, coarse: bool) -> Fusion:
    """With the approximations if `coarse`, and otherwise with none, whichever it had before."""
    prologue, epilogue = (side and _swapped(side, coarse) for side in (fusion.prologue, fusion.epilogue))
    return replace(fusion, prologue=prologue, epilogue=epilogue)


def _swapped(expression: Expression, coarse: bool) -> Expression:
    accurate = replace(expression, steps=tuple((_ACCURATE.get(op, op), *args) for op, *args in expression.steps))
    steps = (
        (QUICK[op] if coarse and op in QUICK and _may_be_quick(accurate, index) else op, *args)
        for index, (op, *args) in enumerate(accurate.steps)
    )
    return replace(expression, steps=tuple(steps))


def _may_be_quick(expression: Expression, index: int) -> bool:
    (op, argument), name = expression.steps[index], f"v{index}"
    if op in ("sin", "cos"):
        return _is_snakes_derivative(expression, name, argument)
    # Only a value that follows from x meets the layer's rounding.
    return name in _following(expression, "x") and (op != "sin_squared" or _is_snake(expression, name, argument))


def _following(expression: Expression, value: str) -> set[str]:
    """The value, and all that are computed from it."""
    found = {value}
    for index, (_, *args) in enumerate(expression.steps):
        if found.intersection(args):
            found.add(f"v{index}")
    return found


def _is_snakes_derivative(expression: Expression, wave: str, angle: str) -> bool:
    """Whether it is the sine or the cosine of a scaled, saved activation, both of which only go into x's results.

    The angle is then a rounded product, whose error is of the order of the approximation's.
    """
    steps = {f"v{index}": step for index, step in enumerate(expression.steps)}
    has_both = {("sin", angle), ("cos", angle)} <= set(expression.steps)
    op, *factors = steps.get(angle, ("",))
    follows_x = _following(expression, "x")
    is_saved = any(expression.axes_of.get(factor) == "ncl" and factor not in follows_x for factor in factors)
    results = _following(expression, wave).intersection(value for value, _ in expression.results)
    return has_both and op == "mul" and is_saved and results <= follows_x


def _is_snake(expression: Expression, square: str, angle: str) -> bool:
    """Whether its only use is p + b * sin(a * p)^2. The quick sine's absolute error is then small beside p."""
    steps = {f"v{index}": step for index, step in enumerate(expression.steps)}

    def only_use(value: str) -> str | None:
        uses = [name for name, step in steps.items() for arg in step[1:] if arg == value]
        return uses[0] if len(uses) == 1 and all(value != result for result, _ in expression.results) else None

    use = only_use(square)
    if use and steps[use][0] in ("mul", "div") and (steps[use][0] == "mul" or steps[use][1] == square):
        use = only_use(use)
    factors = {angle, *(steps[angle][1:] if angle in steps and steps[angle][0] == "mul" else ())}
    varying = {factor for factor in factors if expression.axes_of.get(factor) == "ncl"}
    return use is not None and steps[use][0] == "add" and bool(varying.intersection(steps[use][1:]))
