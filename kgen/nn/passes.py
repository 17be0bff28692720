"""Runs one pass of any problem: it chooses the kernel, allocates the results and launches, or falls back to PyTorch.

Eager calls, compiled graphs and users' kernels all run through here, so this is where the profiler, KGEN_RECORD and
`explain` see them. `LayerPass` holds what no size changes, and `PreparedPass` the little that one size adds.
"""

import contextlib
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from kgen.generator import PYTORCH, Config
from kgen.generator.geometry import compiled_output_shape
from kgen.nn import record
from kgen.nn.layouts import strides_of, with_strides
from kgen.nn.names import running_module_name
from kgen.nn.observers import ObservedCall, Reason, current_observer, observers
from kgen.nn.scope import left_to_pytorch
from kgen.nn.settings import Settings
from kgen.ops import PoolLayer
from kgen.private import profiler_enabled, profiler_range
from kgen.problems import Call, Problem, Shape
from kgen.problems.pytorch import offsets_from_indices, pytorch_call
from kgen.runtime import Kernel, backend_for
from kgen.runtime.allocation import allocator, only_result
from kgen.selection.choice import Choice
from kgen.selection.kernels import KernelSet, kernel_set
from kgen.selection.progress import waiting

ShapeAndStrides = tuple[Shape, Shape]
Results = tuple[Any, ...]  # the operands that a pass writes, in order, with None for absent ones

_warned: set[str] = set()


class StrictError(RuntimeError):
    """PyTorch's op would have run, and KGEN_STRICT forbids it."""

    def __init__(self, what: object, reason: str) -> None:
        super().__init__(f"KGEN_STRICT is set, and no kernel ran {what}: {reason}")


class KernelWarning(RuntimeWarning):
    """A kernel could not be compiled or loaded, so PyTorch's op ran."""


class LayerPass:
    """One problem on one device, at any size. It is valid while `settings_key()` stays the same.

    `name` is the module's, or a function that finds it; None looks on the stack. With `raises`, a kernel that does not
    compile or load raises its own error.
    """

    def __init__(
        self,
        problem: Problem,
        device: torch.device,
        name: str | Callable[[], str] | None = None,
        raises: bool = False,
        fixed_size: bool = False,
    ) -> None:
        self.problem, self.device, self.raises = problem, device, raises
        self._fixed_size = fixed_size  # no call will have another size
        self.name = name if isinstance(name, str) else None
        self._find_name = name if callable(name) else running_module_name
        self.settings = settings = Settings.current()
        self.fallback_reason = settings.fallback_reason(device, getattr(torch, problem.dtype))
        self.allows_pytorch = not (settings.strict or settings.deterministic)  # where it was faster
        self.empty = allocator(device)
        self._has_chosen = False
        self._results: list[Any] = []  # the written operands at the first size
        self._dtypes: list[Any] = []  # theirs
        self._failures: dict[Config, str] = {}  # so that a kernel that does not compile is not tried at each length

    @cached_property
    def label(self) -> str:
        return str(self.problem)

    @cached_property
    def recorded_name(self) -> str:
        """Modules that are alike share a pass, and it is recorded under the name of the first."""
        return self._find_name() if self.name is None else self.name

    @cached_property
    def kernels(self) -> KernelSet:
        return kernel_set(self.problem, backend_for(self.device))

    def prepare(
        self, call: Call, geometry: ShapeAndStrides | None = None, fallback_reason: str = "", allow_pytorch: bool = True
    ) -> "PreparedPass":
        """Compiles nothing. `geometry` is given to every result, and may differ from theirs only in axes of size 1."""
        reason, choice = self.fallback_reason or fallback_reason, None
        if not reason:
            try:
                choice = self._choose(call.shape, allow_pytorch and self.allows_pytorch)
                choice = choice.for_call(call) if choice.config.exact else choice
            except Exception as error:
                reason = self._failed(error)
            if choice is not None and choice.config.strategy == PYTORCH.strategy:
                reason = Reason(choice.provenance, "run kgen.tune at this size" * (choice.origin == "expected"))
                if self.settings.strict:
                    raise StrictError(self.problem, reason)
        return PreparedPass(self, call, geometry, choice, reason)

    def _choose(self, shape: Shape, allow_pytorch: bool) -> Choice:
        chooser = self.kernels.chooser
        choose = chooser.choose_for_fixed_size if self._fixed_size else chooser.choose
        if self._has_chosen:
            return choose(shape, allow_pytorch)
        self._has_chosen = True
        with waiting(lambda: "choosing kernels"):  # the first choice ranks hundreds of guesses
            return choose(shape, allow_pytorch)

    def general_configs(self) -> list[Config]:
        """Those that a call of some size may run."""
        return [config for config in self.kernels.chooser.configs() if not config.exact]

    def load(self, config: Config, call: Call) -> Kernel | str:
        """The kernel, or why it failed."""
        if self._failures and config in self._failures:
            return self._failures[config]
        try:
            return self.kernels.bind(config, call)
        except Exception as error:
            return self._failures.setdefault(config, self._failed(error))

    def result_kinds(self, shape: Shape, geometry: ShapeAndStrides | None) -> list[Any]:
        """The shape, strides and dtype of each result, or None for an absent one."""
        if not (results := self._results):
            results = self._written(shape)
            self._dtypes, self._results = [each and getattr(torch, each.dtype) for each in results], results
        if geometry is None and results[0].name in ("y", "dx"):  # then all have the one shape
            common = shape if results[0].name == "dx" else self._output_shape(shape)
            geometry = common, strides_of(common, results[0].layout)
        if geometry is not None:
            return [dtype and (*geometry, dtype) for dtype in self._dtypes]
        if results[0].name != "dw":  # which no size changes
            results = self._written(shape)
        return [each and (each.shape, each.strides, getattr(torch, each.dtype)) for each in results]

    @cached_property
    def _output_shape(self) -> Callable[[Shape], Shape]:
        return compiled_output_shape(self.problem.layer)

    def _written(self, shape: Shape) -> list[Any]:
        operands = self.problem.operands(shape)
        return list(operands[next(index for index, each in enumerate(operands) if each and each.written) :])

    def _failed(self, error: Exception) -> str:
        if self.raises:
            raise error
        cause = f"{type(error).__name__}: {str(error).strip()[:1000]}"
        if self.settings.strict:
            raise StrictError(self.problem, cause) from error
        reason = Reason(f"its kernel failed: {cause}", "set KGEN_STRICT=1 to see the whole error")
        if cause not in _warned:
            _warned.add(cause)
            message = f"kgen: PyTorch runs {self.problem}, and any layer that fails alike, because {reason}"
            warnings.warn(message, KernelWarning, stacklevel=2)
        return reason


class PreparedPass:
    """One pass at one size. The kernel is compiled and loaded by the first `run`."""

    __slots__ = ("_geometry", "_kinds", "_launch", "_recorded", "call", "choice", "fallback_reason", "layer_pass")

    def __init__(
        self,
        layer_pass: LayerPass,
        call: Call,
        geometry: ShapeAndStrides | None,
        choice: Choice | None,
        fallback_reason: str,
    ) -> None:
        self.layer_pass, self.call, self._geometry = layer_pass, call, geometry
        self.choice, self.fallback_reason = choice, fallback_reason
        self._kinds: list[Any] = []
        self._launch: Any = None
        self._recorded: record.RecordedPass | None = None

    def run(self, *inputs: Tensor | None, pytorch: Callable[[], Any] | None = None) -> Any:
        """Takes the operands that the pass reads, laid out as the problem and the call say, and returns its `Results`.

        Where PyTorch must run, `pytorch()` is returned if it is given, and otherwise the same results by PyTorch's ops.
        """
        if not observers:
            if (self._launch or self.bare_kernel()) and not profiler_enabled():
                return self._run_kernel(inputs)
            if pytorch and self.fallback_reason:
                return self.counted(pytorch)()
        return self._run_with_care(inputs, pytorch)

    def run_into(self, *operands: Any) -> None:
        """`run` for a pass with one result, which the caller has allocated and gives last."""
        if self._launch and not observers and not profiler_enabled():
            self._launch(*operands)
        elif (result := self._run_with_care(operands[:-1], None, operands[-1])[0]) is not operands[-1]:
            operands[-1].copy_(result)

    def bare_kernel(self) -> Kernel | None:
        """What `run_into` comes to while no observer or profiler runs, unless it must fall back."""
        if self._launch is None and not self.fallback_reason:
            self._load()
        return self._launch

    def shortcut(self, inputs: int) -> Callable[..., Tensor] | None:
        """A function that gives the result of `run` from its first arguments, if that launches a kernel.

        It is for a pass with one result, and for use while no observer or profiler runs.
        """
        launch = self.bare_kernel()
        return only_result(launch, inputs, self.layer_pass.empty, self.result_kinds()) if launch else None

    def counted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """With KGEN_RECORD, each of its calls that no observer sees also counts as a run of this pass."""
        owner = self.layer_pass
        if not (file := owner.settings.record):
            return function
        if self._recorded is None:
            self._recorded = record.RecordedPass(file, owner.problem, self.call.shape, owner.recorded_name)
        recorded = self._recorded

        def counting(*args: Any) -> Any:
            result = function(*args)
            if not (observers and current_observer()):
                record.note(recorded)
            return result

        return counting

    def result_kinds(self) -> list[Any]:
        """The shape, strides and dtype of each result, or None for an absent one."""
        if not self._kinds:
            self._kinds = self.layer_pass.result_kinds(self.call.shape, self._geometry)
        return self._kinds

    def _run_kernel(self, inputs: tuple[Tensor | None, ...], result: Tensor | None = None) -> Results:
        if result is None:
            empty = self.layer_pass.empty
            results = tuple([kind and empty(*kind) for kind in self._kinds or self.result_kinds()])
        else:
            results = (result,)
        self._launch(*inputs, *results)
        return results

    def _run_with_care(
        self, inputs: tuple[Tensor | None, ...], pytorch: Callable[[], Any] | None, result: Tensor | None = None
    ) -> Any:
        owner, observer = self.layer_pass, current_observer()
        dry_run = observer is not None and observer.dry_run
        launches = not dry_run and self.bare_kernel() is not None
        with observer.watch(self.observed()) if observer else contextlib.nullcontext():
            if not launches:
                return self.counted(pytorch or partial(self._run_pytorch, inputs))()
            with profiler_range(f"kgen::{owner.label}") if profiler_enabled() else contextlib.nullcontext():
                return self._run_kernel(inputs, result)

    def observed(self) -> ObservedCall:
        owner, call = self.layer_pass, self.call
        return ObservedCall(owner.label, call.shape, self.fallback_reason, owner.problem, call, self.choice, owner.name)

    def _load(self) -> None:
        assert self.choice is not None
        kernel = self.layer_pass.load(self.choice.config, self.call)
        if isinstance(kernel, str):
            self.fallback_reason = kernel
        else:
            self._launch = self.counted(kernel)

    def _run_pytorch(self, inputs: tuple[Tensor | None, ...]) -> Results:
        problem, shape = self.layer_pass.problem, self.call.shape
        operands = problem.operands(shape)
        named = {
            operand.name: tensor if tensor.dim() == len(operand.shape) else tensor.reshape(operand.shape)
            for operand, tensor in zip(operands, inputs, strict=False)
            if operand and tensor is not None
        }
        found = left_to_pytorch(pytorch_call(problem, shape, named, as_kernel=True))
        if problem.pass_ == "forward_train":
            assert isinstance(problem.layer, PoolLayer)
            found["offsets"] = offsets_from_indices(problem.layer, shape, found["indices"])
        kinds = self.result_kinds()
        written = zip(operands[-len(kinds) :], kinds, strict=True)
        return tuple(operand and _as_kernel_gives(found[operand.name], *kind) for operand, kind in written)


def _as_kernel_gives(result: Tensor, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    """With the same dtype and strides, and not a view, which autograd would not let the caller modify."""
    return with_strides(result.to(dtype).reshape(shape), strides).as_strided(shape, strides).detach()
