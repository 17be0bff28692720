"""Compares a kernel with float64, element by element."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.check.errors import WrongResult
from kgen.check.operands import Operands
from kgen.check.reference import Limits, first_false, limits
from kgen.generator import Config, plan
from kgen.problems import Problem, Shape
from kgen.runtime import Backend, backend_for

Kernel = Callable[..., object]  # takes the tensors of `Problem.operands`, in order

USUAL_FILLS = ("normal", "integers")


class Checker:
    """Checks any number of kernels on one call.

    With `keep`, the reference is computed once and held, in up to four times the memory of the outputs.
    """

    def __init__(self, operands: Operands, keep: bool = True) -> None:
        self.operands, self._keep = operands, keep
        self._kept: dict[str, list[Limits]] = {}

    def prepare(self, fills: Sequence[str]) -> None:
        """Computes the references now, and keeps them."""
        for fill in fills:
            if fill not in self._kept:
                self.operands.fill(fill)
                self._kept[fill] = list(self._limits(fill))

    def check(self, kernel: Kernel, fills: Sequence[str] = USUAL_FILLS) -> None:
        operands = self.operands
        for fill in fills:
            if self._keep:
                self.prepare([fill])
            operands.fill(fill)
            operands.poison()
            kernel(*operands.arguments)
            if name := operands.broken_fence():
                raise WrongResult(f"wrote just outside {name}")
            for part in self._kept[fill] if self._keep else self._limits(fill):
                got = operands.tensors[part.output][part.index]
                right = part.admits(got)
                if not right.all():
                    raise WrongResult(f"on {fill} inputs, {_describe(part, got, right)}")

    def _limits(self, fill: str) -> Iterable[Limits]:
        operands = self.operands
        return limits(operands.problem, operands.shape, operands.tensors, integers=fill == "integers")


def _describe(part: Limits, got: Tensor, right: Tensor) -> str:
    at = first_false(right)
    starts = [span.start for span in part.index] + [0] * got.dim()
    low, high = part.low[at].item(), part.high[at].item()
    bound = "exactly" if low == high or part.low is part.high else f"within {(high - low) / 2:.3g}"
    return (
        f"{part.output}{[start + i for start, i in zip(starts, at, strict=False)]} is {got[at].item():.9g}, "
        f"but should be {(low + high) / 2:.9g} {bound}; {int((~right).sum())} of {right.numel()} elements are wrong"
        f"{' (unwritten outputs read as NaN)' if got[at].isnan() else ''}"
    )


def default_backend() -> Backend:
    return backend_for(
        torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    )


def check(
    problem: Problem,
    config: Config,
    shape: Shape,
    backend: Backend | None = None,
    *,
    fills: Sequence[str] = USUAL_FILLS,
    **options: Any,
) -> None:
    """Runs `config` on the GPU, or on the emulator where there is none, and raises WrongResult unless it is right.

    `fills` are from `operands.FILLS`, and `options` are those of `Operands`.
    """
    backend = backend or default_backend()
    operands = Operands(problem, shape, backend.device, **options)
    kernel = backend.bind(plan(problem, config, backend.plan_target, operands.call))
    try:
        Checker(operands, keep=False).check(kernel, fills)
    except WrongResult as error:
        raise WrongResult(f"{problem}, input {shape}, {config}: {error}") from None
