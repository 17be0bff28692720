"""Reads torch.nn's live layers, so that their winners and kernels can be ready before their first call."""

from typing import Any
from weakref import WeakValueDictionary

from torch import nn

from kgen import private
from kgen.nn.calls import FUNCTIONS, Args, layer_of
from kgen.nn.names import running_modules
from kgen.ops import OPS, Layer, LayerError, Op
from kgen.selection import likely
from kgen.selection.winners import load_winners

# torch.nn's class for each op. The modules' attributes have the names of the functions' arguments.
OP_OF_CLASS: dict[type, Op] = {getattr(nn, OPS[name].module): OPS[name] for name in FUNCTIONS}

_expected: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()  # models, by id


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
        likely.expect(module, layer)


def expect_running_model() -> None:
    """Lets the kernels of the model that is being called compile side by side. `kgen.enable()` is given no model."""
    for model in running_modules()[-1:]:
        if id(model) not in _expected:
            _expected[id(model)] = model
            for module in model.modules():
                if (layer := _layer_of_module(module)) is not None:
                    likely.expect(module, layer)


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
