"""For each op, a subclass of torch.nn's layer under the same name. It adds no state."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F  # noqa: F401  (see `_scripted_as`)
from torch import Tensor

from kgen import private
from kgen.nn.dispatch import dispatch
from kgen.nn.live import OP_OF_CLASS, call_arguments, preload_winners
from kgen.ops import Op
from kgen.private import pair as _pair  # noqa: F401  (see `_scripted_as`)
from kgen.private import single as _single  # noqa: F401  (see `_scripted_as`)

Method = Callable[..., Any]


class KgenModule:
    """The base class of kgen's layers."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        preload_winners(self)  # type: ignore[arg-type]


def _conv_methods(op: Op, base: Any) -> dict[str, Method]:
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return dispatch(op.name, call_arguments(op, self), input, weight, bias)

    return {private.CONV_METHOD: _conv_forward}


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
