"""One pass, prepared for one size: it allocates its results and launches."""

import warnings
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kgen.generator import PYTORCH, plan
from kgen.nn import record
from kgen.nn.layouts import same_order, with_strides
from kgen.nn.settings import Settings, allows_tf32, settings_key
from kgen.ops.pytorch import offsets_from_indices, pytorch_call
from kgen.problems import Call, Operand, Pool, Problem, Shape, dense_strides
from kgen.runtime import backend_for
from kgen.selection import binaries
from kgen.selection.choice import Choice, choose

# Takes the operands that the pass reads and returns those that it writes, in order, with None for absent ones.
Runner = Callable[..., tuple[Any, ...]]

_failures: dict[Hashable, str] = {}  # so that a kernel that does not compile is not tried again for each length
_warned: set[str] = set()


class StrictError(RuntimeError):
    """PyTorch's op would have run, and KGEN_STRICT forbids it."""

    def __init__(self, what: object, reason: str) -> None:
        super().__init__(f"KGEN_STRICT is set, and no kernel ran {what}: {reason}")


class KernelWarning(RuntimeWarning):
    """A kernel could not be compiled or loaded, so PyTorch's op ran."""


class Step:
    """`run` compiles and loads the kernel when it is first called. If there is a `reason`, it runs PyTorch's op."""

    def __init__(
        self,
        problem: Problem,
        call: Call,
        device: torch.device,
        settings: Settings,
        result_layout: str,
        reason: str = "",
        allow_pytorch: bool = True,
    ) -> None:
        self.problem, self.call, self.device, self.settings = problem, call, device, settings
        self.result_layout, self.reason = result_layout, reason
        self.operands = problem.operands(call.shape)
        self.choice: Choice | None = None
        self.run: Runner = self._first_run
        if not reason:
            self._choose(allow_pytorch and not settings.strict and not settings.deterministic)

    def prepare(self) -> None:
        run = self._run_pytorch if self.reason else self._load()
        self.run = _then(run, self.note) if self.settings.record else run

    def note(self, *_: object) -> None:
        record.note(self.settings.record, self.problem, self.call.shape)

    def _first_run(self, *inputs: Tensor | None) -> tuple[Any, ...]:
        self.prepare()
        return self.run(*inputs)

    def _choose(self, allow_pytorch: bool) -> None:
        try:
            choice = choose(self.problem, self.call.shape, backend_for(self.device).target, allow_pytorch)
        except Exception as error:
            self._fail(_cause(error))
            return
        self.choice = choice.for_call(self.call)
        if choice.config == PYTORCH:
            self.reason = choice.provenance
            if self.settings.strict:
                raise StrictError(self.problem, self.reason)

    def _load(self) -> Runner:
        assert self.choice is not None
        key = (self.problem, self.choice.config, self.device, settings_key())
        if key not in _failures:
            try:
                backend = backend_for(self.device)
                planned = plan(self.problem, self.choice.config, backend.plan_target, self.call)
                cubin = binaries.supplier(
                    planned.source, self.problem, self.call.shape, backend.target, self.device, allows_tf32()
                )
                return self._allocating(backend.bind(planned, cubin=cubin))
            except Exception as error:
                _failures[key] = _cause(error)
        self._fail(_failures[key])
        return self._run_pytorch

    def _fail(self, cause: str) -> None:
        if self.settings.strict:
            raise StrictError(self.problem, cause)
        self.reason = f"its kernel failed: {cause}"
        if cause not in _warned:
            _warned.add(cause)
            message = f"kgen: PyTorch runs {self.problem}, and any layer that fails alike, because {self.reason}"
            warnings.warn(message, KernelWarning, stacklevel=2)

    def _results(self) -> tuple[Operand | None, ...]:
        first = next(index for index, operand in enumerate(self.operands) if operand and operand.written)
        return self.operands[first:]

    def _allocating(self, launch: Callable[..., object]) -> Runner:
        """The hot path. Most passes write one tensor, and get the shortest code."""
        first, *others = results = self._results()
        assert first is not None
        strides, empty = dense_strides(first.shape, self.result_layout), _allocator(self.device)
        in_place = same_order(first.shape, strides, first.strides)
        kinds: list[Any] = [
            each
            and (each.shape, dense_strides(each.shape, self.result_layout if in_place else each.layout), _dtype(each))
            for each in results
        ]
        (shape, _, dtype), absent = kinds[0], (None,) * len(others)

        def run_one(*inputs: Tensor | None) -> tuple[Any, ...]:
            written = (empty(shape, strides, dtype), *absent)
            launch(*inputs, *written)
            return written

        def run_many(*inputs: Tensor | None) -> tuple[Any, ...]:
            written = [kind and empty(*kind) for kind in kinds]
            launch(*inputs, *written)
            return tuple(each if in_place or each is None else with_strides(each, strides) for each in written)

        return run_one if in_place and not any(others) else run_many

    def _run_pytorch(self, *inputs: Tensor | None) -> tuple[Any, ...]:
        layer, shape = self.problem.layer, self.call.shape
        given = zip(self.operands, inputs, strict=False)
        named = {operand.name: tensor for operand, tensor in given if operand and tensor is not None}
        found = pytorch_call(self.problem, shape, named)()
        if self.problem.pass_ == "forward_train":
            assert isinstance(layer, Pool)
            found["offsets"] = offsets_from_indices(layer, shape, found["indices"])
        return tuple(operand and self._as_kernel_gives(operand, found[operand.name]) for operand in self._results())

    def _as_kernel_gives(self, operand: Operand, result: Tensor) -> Tensor:
        """With the same dtype and strides, and not a view, which autograd would not let the caller modify."""
        strides = dense_strides(operand.shape, self.result_layout)
        result = with_strides(result.to(_dtype(operand)), strides)
        return result.as_strided(operand.shape, strides).detach()


def _dtype(operand: Operand) -> torch.dtype:
    return getattr(torch, operand.dtype)


@cache
def _allocator(device: torch.device) -> Callable[[Shape, Shape, torch.dtype], Tensor]:
    """What Inductor's programs allocate with. It skips the dispatcher, but knows only the current GPU."""
    empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")

    def on_one_of_many(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
        if torch._C._cuda_getDevice() == device.index:
            return empty(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return on_one_of_many if device.type == "cuda" and torch.cuda.device_count() > 1 else empty


def _then(run: Runner, after: Callable[[], None]) -> Runner:
    def both(*inputs: Tensor | None) -> tuple[Any, ...]:
        results = run(*inputs)
        after()
        return results

    return both


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:1000]}"
