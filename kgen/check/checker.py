"""Compares a kernel with float64, element by element."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.check.errors import WrongResult
from kgen.check.operands import Operands
from kgen.check.reference import Limits
from kgen.generator import Config, plan
from kgen.problems import Problem, Shape
from kgen.problems.files import input_text
from kgen.problems.pytorch import pytorch_call, tf32_allowed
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
                self._kept[fill] = list(self.operands.reference.limits(fill == "integers"))

    def check(self, kernel: Kernel, fills: Sequence[str] = USUAL_FILLS) -> None:
        """Raises WrongResult unless the kernel is right."""
        operands = self.operands
        for fill in fills:
            if self._keep:
                self.prepare([fill])
            operands.fill(fill)
            operands.poison()
            kernel(*operands.arguments)
            if name := operands.broken_fence():
                raise WrongResult(f"wrote just outside {name}")
            limits = self._kept[fill] if self._keep else operands.reference.limits(fill == "integers")
            _compare(operands.tensors, limits, fill)

    def check_pytorch(self) -> None:
        """Raises WrongResult unless PyTorch's op is right on normal inputs, by the wider bound that it needs."""
        operands = self.operands
        operands.fill("normal")
        with tf32_allowed(operands.problem.tf32):
            results = pytorch_call(operands.problem, operands.shape, operands.tensors)()
        limits = operands.reference.limits(integers=False, for_pytorch=True)
        _compare(results, (part for part in limits if part.output in results), "normal")


def _compare(results: Mapping[str, Tensor], limits: Iterable[Limits], fill: str) -> None:
    for part in limits:
        got = results[part.output][part.index]
        got = got.view(torch.uint8) if got.dtype == torch.bool else got  # so that a byte other than 0 or 1 is wrong
        right = part.admits(got)
        if not right.all():
            raise WrongResult(f"on {fill} inputs, {_describe(part, got, right)}")


def _describe(part: Limits, got: Tensor, right: Tensor) -> str:
    at = tuple(int(i) for i in torch.unravel_index(right.flatten().byte().argmin(), right.shape))
    starts = [span.start for span in part.index] + [0] * got.dim()
    low, high = part.low[at].item(), part.high[at].item()
    bound = f"within {(high - low) / 2:.3g}" if low < high else "exactly"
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
        raise WrongResult(f"{problem}, input {input_text(problem.layer, shape)}, {config}: {error}") from None
