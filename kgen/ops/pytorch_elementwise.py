"""Fused expressions in PyTorch's own ops, one op at a time."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.ops.elementwise import ELEMENTWISE
from kgen.ops.fusion import Expression
from kgen.ops.precision import QUICK

_NOT_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "sin_squared": lambda v: v.sin().square(),
    "silu": F.silu,
    # F.gelu makes NaN of an infinity on some processors.
    "gelu": lambda v: v * torch.special.ndtr(v),
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "to_float16": lambda v: v.to(torch.float16),
    "to_bfloat16": lambda v: v.to(torch.bfloat16),
    "where": lambda condition, chosen, otherwise: torch.where(condition != 0, chosen, otherwise),
}
_NOT_IN_TORCH |= {quick: _NOT_IN_TORCH.get(op) or getattr(torch, op) for op, quick in QUICK.items()}
FUNCTIONS = {name: _NOT_IN_TORCH.get(name) or getattr(torch, name) for name in ELEMENTWISE}


def evaluate(expression: Expression, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
    """The results, computed in float32. Each has its dtype, and the shape of `x`, of which it may be a view."""
    values = {"x": x.float()} | {f"a{index}": operand.float() for index, operand in enumerate(operands)}
    last_use = {arg: index for index, step in enumerate(expression.steps) for arg in step[1:]}
    last_use |= {value: len(expression.steps) for value, _ in expression.results}

    def value_of(name: str) -> Tensor:
        return values[name] if name in values else x.new_full((), float(name), dtype=torch.float32)

    for index, (op, *args) in enumerate(expression.steps):
        values[f"v{index}"] = FUNCTIONS[op](*map(value_of, args)).float()
        values = {name: value for name, value in values.items() if last_use.get(name, index) > index}
    return [value_of(value).to(getattr(torch, dtype)).expand(x.shape) for value, dtype in expression.results]
