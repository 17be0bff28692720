"""For each op, a subclass of torch.nn's layer under the same name. It adds no state."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F  # noqa: F401  (see `_scripted_as`)
from torch import Tensor, nn

from kgen import private
from kgen.nn.calls import FUNCTIONS, Args, layer_of
from kgen.nn.dispatch import dispatch
from kgen.ops import OPS, Layer, LayerError, Op
from kgen.private import single as _single  # noqa: F401  (see `_scripted_as`)
from kgen.selection import binaries
from kgen.selection.winners import load_winners

Method = Callable[..., Any]

# torch.nn's class for each op. The modules' attributes have the names of the functions' arguments.
OP_OF_CLASS: dict[type, Op] = {getattr(nn, OPS[name].module): OPS[name] for name in FUNCTIONS}


def op_of(module: nn.Module) -> Op | None:
    return next((OP_OF_CLASS[base] for base in type(module).__mro__ if base in OP_OF_CLASS), None)


def call_arguments(op: Op, module: Any) -> Args:
    """As its attributes now stand."""
    args = tuple([getattr(module, name) for name in op.call_arguments])
    if not op.has_weights:
        return args
    if module.padding_mode == "zeros":
        return (*args, "zeros")
    return (args[0], private.pad_argument(module), *args[2:], module.padding_mode)


def preload_winners(module: nn.Module) -> None:
    """Reads a new layer's winners, and lets its kernels be compiled beside those of the rest of its model."""
    if (layer := _layer_of_module(module)) is not None:
        load_winners(layer)
        binaries.expect(module, layer)


def _layer_of_module(module: Any) -> Layer | None:
    """None if its attributes describe no layer: its call will raise, or is a subclass's own."""
    if (op := op_of(module)) is None:
        return None
    try:
        if not op.has_weights:
            return layer_of(op.name, call_arguments(op, module))
        channels = (module.out_channels, module.in_channels)
        rows, columns = channels[::-1] if module.transposed else channels
        weight_shape = (rows, columns // module.groups, *module.kernel_size)
        return layer_of(op.name, call_arguments(op, module), weight_shape, private.has_bias(module))
    except (LayerError, TypeError, AttributeError):
        return None


class KgenModule:
    """The base class of kgen's layers."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        preload_winners(self)  # type: ignore[arg-type]


def _conv_methods(op: Op, base: Any) -> dict[str, Method]:
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return dispatch(op.name, call_arguments(op, self), input, weight, bias)

    return {"_conv_forward": _conv_forward}


def _conv_transpose_methods(op: Op, base: Any) -> dict[str, Method]:
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros" or not isinstance(self.padding, tuple) or private.missing:
            return base.forward(self, input, output_size)  # which raises for the first two
        args = call_arguments(op, self)
        if output_size is not None:
            args = (*args[:2], private.output_padding(self, input, output_size), *args[3:])
        return dispatch(op.name, args, input, self.weight, self.bias)

    return {"forward": forward}


def _pool_methods(op: Op, base: Any) -> dict[str, Method]:
    def forward(self: Any, input: Tensor) -> Any:
        return dispatch(op.name, call_arguments(op, self), input)

    return {"forward": forward}


def _scripted_as(pytorchs: Method, method: Method) -> Method:
    """Gives it PyTorch's signature, and makes torch.jit.script compile PyTorch's method with this module's names."""
    method.__wrapped__ = pytorchs  # type: ignore[attr-defined]
    return method


def _subclass(base: Any, op: Op) -> type:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        base.__init__(self, *args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            preload_winners(self)

    own = {"conv": _conv_methods, "conv_transpose": _conv_transpose_methods}.get(op.kind, _pool_methods)(op, base)
    methods = {name: _scripted_as(getattr(base, name), each) for name, each in {"__init__": __init__, **own}.items()}
    about = {"__module__": __name__, "__doc__": f"torch.nn.{op.module} on generated kernels."}
    return type(op.module, (KgenModule, base), methods | about)


globals().update({op.module: _subclass(base, op) for base, op in OP_OF_CLASS.items()})
