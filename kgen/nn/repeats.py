"""Shortcuts for calls that were made before. Small layers are bound by the host, and most calls are repeats.

A call's first run decides everything: its plan, its kernel or PyTorch's op, and whether it must copy. What is then
left to do is stored with one of Dynamo's guards, which checks the tensors' sizes, strides, dtypes, devices, dispatch
keys and `requires_grad` in a tenth of the time that reading them takes in Python.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, is_grad_enabled

from kgen import private
from kgen.nn.observers import observers
from kgen.nn.plans import arguments_key, remember
from kgen.nn.settings import precision_key, settings_key
from kgen.private import dispatch_mode_count, profiler_enabled, transforming

Function = Callable[..., Any]

MAX_ALIKE = 8  # calls with equal arguments and equally large inputs. Any further ones get no shortcut.

_repeats: OrderedDict[Hashable, list[tuple[Callable[..., bool], Function]]] = OrderedDict()


def with_shortcuts(run: Function, find_shortcut: Callable[..., Function | None], tensor_count: int) -> Function:
    """A quicker `run`, whose first arguments are that many tensors. The last of them may be None.

    `find_shortcut` is given the arguments of a call that `run` has just made. It returns a function that does the same
    for any call with such tensors, arguments and settings, or None. The tensors must have no `__torch_function__`.
    """

    def call(*args: Any) -> Any:
        if type(args[0]) is not Tensor or observers or profiler_enabled() or dispatch_mode_count() or transforming():
            return run(*args)
        tensors = args[: tensor_count - (args[tensor_count - 1] is None)]
        others = arguments_key(args[len(tensors) :])
        key = (run, others, args[0].numel(), is_grad_enabled(), settings_key(), precision_key())
        for matches, shortcut in _repeats.get(key, ()):
            if matches(*tensors):
                return shortcut(*args)
        result = run(*args)
        if all(isinstance(each, Tensor) and private.is_ordinary(each) for each in tensors):
            alike = _repeats.get(key) or remember(_repeats, key, [])
            if len(alike) < MAX_ALIKE:
                alike.append((private.tensor_guard(*tensors), find_shortcut(*args) or run))
        return result

    return private.never_compiled(call)
