"""What is decided once for a layer and once for each size of its input, and the tables that remember both."""

import contextlib
import marshal
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import torch

from kgen.generator.geometry import compiled_output_shape
from kgen.nn.calls import Args, is_plain, layer_of
from kgen.nn.names import running_module_name
from kgen.nn.observers import ObservedCall, Reason, current_observer
from kgen.nn.passes import LayerPass, PreparedPass, StrictError
from kgen.nn.settings import DTYPE_NAMES, Settings
from kgen.ops import OPS, Layer, LayerError, Shape, label
from kgen.private import current_autograd_node
from kgen.problems import Problem
from kgen.selection.winners import winners_of

MAX_PLANS = 2048  # in each table, at about 4 KB each
MAX_WINDOWS = 3  # of one family, since each compiles kernels of its own

Plan = TypeVar("Plan")

_EMPTY = Reason("the input is empty")
_WINDOW_FOLLOWS_INPUT = Reason(
    "its window changes with the input's size, and each would compile a kernel",
    "run kgen.tune at the sizes that matter",
)

layer_plans: OrderedDict[Hashable, Any] = OrderedDict()
call_plans: OrderedDict[Hashable, Any] = OrderedDict()
_names: dict[Layer, str] = {}
_windows: dict[Hashable, set[Shape]] = {}


def remember(table: OrderedDict[Hashable, Any], key: Hashable, plan: Plan) -> Plan:
    table[key] = plan
    if len(table) > MAX_PLANS:
        table.popitem(last=False)
    return plan


def arguments_key(args: Any) -> Hashable:
    """A quick key that takes lists, and tells 1 from True and 1.0 as PyTorch does.

    NumPy values of different types may share a key, but never with `is_plain` ones, and only those get a layer.
    """
    try:
        return marshal.dumps(args, 2)
    except ValueError:  # torch.Size, for one
        return repr(args)


class LayerPlan:
    """One layer, at one dtype, device and state of the settings. Without a `layer`, kgen cannot describe it."""

    def __init__(self, op: str, dtype: torch.dtype, device: torch.device, tf32: bool = False) -> None:
        self.op, self.dtype, self.device, self.tf32 = op, dtype, device, tf32
        self.settings = Settings.current()
        self.fallback_reason = self.settings.fallback_reason(device, dtype)
        self.layer: Layer | None = None
        self.error = ""  # why there is no layer
        self._passes: dict[Hashable, LayerPass] = {}

    def describe(self, args: Args, weight_shape: Shape | None = None, has_bias: bool = False) -> None:
        try:
            if not is_plain(args):
                raise LayerError("arguments", "must be Python's own numbers")
            self.layer = layer_of(self.op, args, weight_shape, has_bias)
        except (LayerError, TypeError) as error:
            self.error = str(error)

    @cached_property
    def name(self) -> str:
        """Of the first module that ran it. No module is on a backward pass's stack, so a forward pass leaves word."""
        assert self.layer is not None
        key = self.layer.for_pass("grad_input", (1,) * (self.layer.rank + 2))[0]
        if current_autograd_node() is None:
            _names[key] = running_module_name()
        return _names.get(key, "")

    @cached_property
    def output_shape(self) -> Callable[[Shape], Shape]:
        """The layer's own method, but quicker."""
        assert self.layer is not None
        return compiled_output_shape(self.layer)

    def layer_pass(self, pass_: str, layout: str, output_layout: str, weight_layout: str = "") -> LayerPass:
        key = (pass_, layout, output_layout, weight_layout)
        if (found := self._passes.get(key)) is None:
            assert self.layer is not None
            dtype = DTYPE_NAMES[self.dtype]
            problem = Problem(self.layer, dtype, layout, self.tf32, pass_, output_layout, weight_layout=weight_layout)
            found = self._passes[key] = LayerPass(problem, self.device, lambda: self.name)
        return found


class CallPlan:
    """One layer at one input size and strides. With a `fallback_reason`, PyTorch runs all of its passes."""

    def __init__(self, layer_plan: LayerPlan, shape: Shape) -> None:
        self.layer_plan, self.shape = layer_plan, shape
        self.fallback_reason = layer_plan.fallback_reason
        self.has_passes = False  # whether kgen can describe it, whoever runs it
        self.forbidden = False  # by KGEN_STRICT, if PyTorch finds the call valid
        self.passes: dict[str, PreparedPass] = {}
        if layer_plan.dtype not in DTYPE_NAMES:
            return
        if 0 in shape:
            self.fallback_reason = self.fallback_reason or _EMPTY
            return
        try:
            if layer_plan.layer is None:
                self._refuse(layer_plan.error)
            else:
                self._describe(layer_plan.layer)
                self.has_passes = True
        except LayerError as error:
            self._refuse(str(error))

    def prepared(self, pass_: str) -> PreparedPass:
        return self.passes.get(pass_) or self.passes.setdefault(pass_, self._prepare(pass_))

    def leave(self, reason: str, passes: tuple[str, ...], pytorch: Callable[[], Any]) -> Any:
        """Runs a call that has no passes, or that is not kgen's for this `reason`. `explain` still lists it."""
        observer = current_observer()
        if observer is None and not self.forbidden:
            return pytorch()
        with contextlib.ExitStack() as stack:
            for pass_ in passes if observer else ():
                assert observer is not None
                stack.enter_context(observer.watch(self._observed(self.fallback_reason or reason, pass_)))
            result = pytorch()  # first, so that an invalid call fails as it does without kgen
        if self.forbidden and not reason and all(each is None or each.numel() for each in _tensors(result)):
            raise StrictError(self.layer_plan.op, self.fallback_reason)
        return result

    def _observed(self, reason: str, pass_: str) -> ObservedCall:
        if self.has_passes:
            return ObservedCall(self._layer_pass(pass_).label, self.shape, reason)
        owner = self.layer_plan
        parts = [label(owner.layer) if owner.layer else OPS[owner.op].module, str(owner.dtype).removeprefix("torch.")]
        return ObservedCall(", ".join(parts + [pass_] * (pass_ != "forward")), self.shape, reason)

    def _refuse(self, error: str) -> None:
        self.forbidden = self.layer_plan.settings.strict and not self.fallback_reason
        self.fallback_reason = self.fallback_reason or error

    def _limit_windows(self, family: Hashable, window: Shape) -> None:
        """For a window that may follow the input's size: once its family has met a few, PyTorch runs the others."""
        owner = self.layer_plan
        assert owner.layer is not None
        if self.fallback_reason or owner.settings.strict or owner.settings.deterministic or winners_of(owner.layer):
            return
        seen = _windows.setdefault((owner.op, owner.dtype, family), set())
        if len(seen) < MAX_WINDOWS:
            seen.add(window)
        if window not in seen:
            self.fallback_reason = _WINDOW_FOLLOWS_INPUT

    def _describe(self, layer: Layer) -> None:
        """Works out the sizes and layouts. Raises LayerError if the layer cannot take the input."""
        raise NotImplementedError

    def _layer_pass(self, pass_: str) -> LayerPass:
        raise NotImplementedError

    def _prepare(self, pass_: str) -> PreparedPass:
        raise NotImplementedError


def _tensors(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)
