"""Converts a model in place. Each module gets one attribute, which makes its call a scope; nothing else changes.

Hooks would do the same, but torch.jit.script compiles them and other tools list them. An instance's own `forward`
would clash with accelerate's, and with the tools that read its signature.
"""

import sys
import weakref
from typing import Any, TypeVar

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from kgen import private
from kgen.nn.aten import in_scope
from kgen.nn.dispatch import dispatch
from kgen.nn.live import OP_OF_CLASS, call_arguments, op_of, preload_winners
from kgen.nn.mode import CustomOpsMode
from kgen.nn.modules import KgenModule
from kgen.nn.scope import ScopedCall
from kgen.ops import OPS
from kgen.private import CALL_METHOD

Model = TypeVar("Model", bound=nn.Module)

_MODULE_GLOBALS = vars(nn.modules.module)
_CLASSES: dict[str, Any] = {op.name: base for base, op in OP_OF_CLASS.items()}


def convert(model: Model) -> Model:
    """Runs this model's convolutions and pools on kgen, the functional calls in its modules too. Returns `model`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"kgen.convert takes a torch.nn.Module, not {type(model).__name__}")
    if private.usable():
        for module in model.modules():
            if module is model or _may_call_layers(module):
                convert_module(module)
                preload_winners(module)
    return model


def convert_module(module: nn.Module) -> None:
    op = op_of(module)
    vars(module)[CALL_METHOD] = ConvertedCall(module, op.name if op else "")


def _may_call_layers(module: nn.Module) -> bool:
    """torch.nn's activations, norms and the like make no such call, so they are spared the scope's microsecond."""
    home = type(module).__module__
    if home == KgenModule.__module__:
        return False
    if op_of(module) or not home.startswith("torch.nn.") or home.endswith(".pooling"):
        return True
    return any(map(_may_call_layers, module.children()))


class ConvertedCall(ScopedCall):
    """Stands in for the method that `module(...)` calls. It refers to the module weakly, so `del model` frees it."""

    __slots__ = ("module", "op")

    def __init__(self, module: nn.Module, op: str) -> None:
        self.module, self.op = weakref.ref(module), op  # "" unless it is a convolution or a pool
        ScopedCall.in_use = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._traced(args, kwargs)
        # A shallow copy of a module, such as DataParallel's replica, shares this object. The caller knows which it is.
        caller = sys._getframe(1)
        module: Any = caller.f_locals["self"] if caller.f_globals is _MODULE_GLOBALS else self.module()
        if module is not self.module():
            convert_module(module)
        is_stock = self.op and len(args) == 1 and not kwargs and _is_stock_layer(self.op, module)
        if is_stock and not (has_torch_function(args) or private.jit_tracing()):  # which see how the call is made
            return _call_layer(self.op, module, args[0])
        return in_scope(getattr(type(module), CALL_METHOD), module, *args, **kwargs)

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module: Any = self.module()
        if not self.op:
            return getattr(type(module), CALL_METHOD)(module, *args, **kwargs)
        if len(args) == 1 and not kwargs and _is_stock_layer(self.op, module):
            return _call_layer(self.op, module, args[0])
        with CustomOpsMode():
            return getattr(type(module), CALL_METHOD)(module, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ConvertedCall":
        """If it is a shallow copy's, the original is not being copied, and the first call finds the right module."""
        module = memo.get(id(self.module()))
        return self if module is None else ConvertedCall(module, self.op)

    def __reduce__(self) -> tuple[Any, ...]:
        return ConvertedCall, (self.module() or nn.Identity(), self.op)


private.never_compiled(ConvertedCall.__call__, nor_its_calls=False)


def _is_stock_layer(op: str, module: Any) -> bool:
    """Whether its call is nothing but the op, so that kgen may make it as its own layer would."""
    kind, stock, own = type(module), _CLASSES[op], module.__dict__
    if private.has_hooks(module) or kind.forward is not stock.forward or "forward" in own:
        return False
    if OPS[op].kind == "conv":
        return private.has_conv_method_of(module, stock)
    return OPS[op].kind != "conv_transpose" or module.padding_mode == "zeros"


def _call_layer(name: str, module: Any, x: Any) -> Any:
    op = OPS[name]
    if op.has_weights:
        return dispatch(name, call_arguments(op, module), x, module.weight, module.bias)
    return dispatch(name, call_arguments(op, module), x)
