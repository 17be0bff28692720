"""Guesses which calls a model will make next, so that their kernels can compile side by side. No torch here.

A wrong guess only wastes a compilation.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from kgen.problems import OPS, Conv, Layer, LayerError, Problem, Shape

MAX_GUESSES = 256  # for each kernel that a call waits for

Guess = tuple[Problem, Shape]

_modules: WeakValueDictionary[tuple[int, Layer], Any] = WeakValueDictionary()  # in the order of their models
_forward_calls: OrderedDict[tuple[Problem, Shape, object], None] = OrderedDict()  # the latest, with their devices


def expect(module: Any, layer: Layer) -> None:
    """Notes a live layer, which may be called soon."""
    _modules[id(module), layer] = module


def note_forward(problem: Problem, shape: Shape, device: object) -> None:
    """Notes a convolution's call, whose gradients may follow."""
    _forward_calls[problem, shape, device] = None
    if len(_forward_calls) > MAX_GUESSES:
        _forward_calls.popitem(last=False)


def likely_calls(problem: Problem, shape: Shape, device: object) -> list[Guess]:
    """Calls that may follow this one on its device, in their likely order."""
    if not isinstance(problem.layer, Conv) or problem.fusion:
        return []
    guesses = _later_layers(problem, shape, device) if problem.pass_ == "forward" else _gradients(device)
    return list(dict.fromkeys(guesses))[:MAX_GUESSES]


def _later_layers(problem: Problem, shape: Shape, device: object) -> Iterator[Guess]:
    """Follows the sizes through the layers that come after this one, since a model mostly calls them in order.

    Each layer is taken to read the latest result that had its number of channels. That also suits a residual branch,
    and a vocoder that lists all its upsampling layers before the blocks between them.
    """
    rank, live = problem.layer.rank, _live(problem.layer.rank, device)
    first = next((index + 1 for index, (layer, _) in enumerate(live) if layer == problem.layer), 0)
    latest, layout, point = problem.layer.output_shape(shape), problem.output_layout, (1,) * rank
    by_channels, gated = {shape[1]: shape, latest[1]: latest}, 0
    for layer, module in live[first:]:
        with suppress(LayerError):  # the guess was wrong
            if not isinstance(layer, Conv):
                if (pooled := layer.output_shape(latest))[2:] == point:
                    gated = latest[1]  # a squeeze-and-excitation branch, until it is back at these channels
                else:
                    latest = by_channels[latest[1]] = pooled
                continue
            guess = (shape[0], layer.in_channels, *(point if gated else by_channels.get(layer.in_channels, latest)[2:]))
            output, weight_layout = layer.output_shape(guess), _weight_layout(module)
            if gated:
                gated *= output[1] != gated
            else:
                latest = by_channels[output[1]] = output
            read, layout = layout, weight_layout if weight_layout == "channels_last" else layout
            tf32 = _allows_tf32(problem)
            yield Problem(layer, problem.dtype, read, tf32, "forward", layout, weight_layout=weight_layout), guess


def _gradients(device: object) -> Iterator[Guess]:
    """Those of the latest forward calls, in the order of a backward pass."""
    for forward, shape, where in reversed(list(_forward_calls)):
        if where == device:
            yield from forward.training_passes(shape)[1:]


def _live(rank: int, device: object) -> list[tuple[Layer, Any]]:
    """The layers of that rank, with their modules. Only a convolution's weight tells its device."""
    live = ((layer, _modules.get((number, layer))) for number, layer in list(_modules.keys()) if layer.rank == rank)
    return [
        (layer, module)
        for layer, module in live
        if module is not None and (not OPS[layer.op].has_weights or _device(module) == device)
    ]


def _device(module: Any) -> object:
    return next((parameter.device for parameter in module.parameters()), None)


def _weight_layout(module: Any) -> str:
    return "contiguous" if all(parameter.is_contiguous() for parameter in module.parameters()) else "channels_last"


def _allows_tf32(problem: Problem) -> bool:
    """PyTorch's default, where this problem does not tell."""
    return problem.tf32 or not problem.layer.can_use_tf32
