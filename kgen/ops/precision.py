"""Swaps some ops for the GPU's approximations, where a layer's own rounding is far larger than their error.

That holds in float16, bfloat16 and TF32, which round to 11 bits or fewer. The approximations keep about 20.
"""

from dataclasses import replace
from functools import lru_cache

from kgen.ops.fusion import Expression, Fusion

QUICK = {"sigmoid": "quick_sigmoid", "silu": "quick_silu", "sin_squared": "quick_sin_squared"}
_ACCURATE = {quick: op for op, quick in QUICK.items()}


@lru_cache(maxsize=4096)
def at_precision(fusion: Fusion, coarse: bool) -> Fusion:
    """With the approximations if `coarse`, and otherwise with none, whichever it had before."""
    prologue, epilogue = (side and _swapped(side, coarse) for side in (fusion.prologue, fusion.epilogue))
    return replace(fusion, prologue=prologue, epilogue=epilogue)


def _swapped(expression: Expression, coarse: bool) -> Expression:
    steps, follows_x = [], {"x"}
    for index, (given, *args) in enumerate(expression.steps):
        op, name = _ACCURATE.get(given, given), f"v{index}"
        if follows_x.intersection(args):  # only such a value meets the layer's rounding
            follows_x.add(name)
            if coarse and op in QUICK and (op != "sin_squared" or _is_snake(expression, name, args[0])):
                op = QUICK[op]
        steps.append((op, *args))
    return replace(expression, steps=tuple(steps))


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
