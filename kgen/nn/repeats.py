"""Shortcuts for calls like earlier ones. Small layers are bound by the host, and most calls are repeats.

A call's first run decides everything: its plan, its kernel or PyTorch's op, and whether it must copy. What is then
left to do is stored with one of Dynamo's guards, which checks the tensors' sizes, strides, dtypes, devices, dispatch
keys and `requires_grad` in a fraction of the time that reading them takes in Python.

A call that differs from an earlier one only in the sizes of its dense input makes most of those decisions alike. So it
skips the plan too, and only chooses its kernel and works out the launch.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled

from kgen import private
from kgen.nn.layouts import strides_of
from kgen.nn.observers import observers
from kgen.nn.plans import arguments_key, remember
from kgen.nn.settings import precision_key, settings_key
from kgen.ops import LAYOUTS, Shape
from kgen.private import (
    cudnn_benchmark,
    cudnn_deterministic,
    dispatch_mode_count,
    profiler_enabled,
    tensor_guard,
    transforming,
)

Function = Callable[..., Any]
Tensors = tuple[Tensor, ...]

MAX_ALIKE = 16  # shortcuts under one key. A further one replaces the oldest.
MAX_SEEN = 1024  # sizes that a layer remembers having met once


class Shortcut(NamedTuple):
    run: Function | None  # for any call with such tensors, arguments and settings. None if nothing can be skipped.
    # Gives `run` for another shape of the first tensor, or None. That tensor has the same dense layout and channels,
    # and the same spatial axes of size 1.
    at_shape: Callable[[Shape], Function | None] | None = None


NO_SHORTCUT = Shortcut(None)


def with_shortcuts(
    run: Function, find_shortcut: Callable[..., Shortcut], weight_at: int = 0, above_autograd: bool = False
) -> Callable[[Tensors, object, tuple[Any, ...]], Any]:
    """A quicker `run(*args)`. It is called with the tensors among `args`, the other arguments, and `args` itself.

    The tensors must have no `__torch_function__`, and `weight_at` is the weight's place among them if there is one.
    Calls whose other arguments compare equal must mean the same, and have equally many tensors. `find_shortcut` is
    given the arguments of a call that `run` has just made. Modes and transforms matter only `above_autograd`.
    """
    repeats: OrderedDict[Hashable, Any] = OrderedDict()
    layers: OrderedDict[Hashable, Any] = OrderedDict()

    def call(tensors: Tensors, others: object, args: tuple[Any, ...]) -> Any:
        if observers or profiler_enabled() or (above_autograd and (dispatch_mode_count() or transforming())):
            return run(*args)
        try:
            sizes = tensors[0].numel(), tensors[weight_at].numel()
            alike = repeats.get(sizes, ())
        except (AttributeError, IndexError, TypeError):  # there is no tensor, or its size is symbolic
            alike = None
        if alike is None:
            return run(*args)
        settings = settings_key(), precision_key(), is_grad_enabled(), cudnn_benchmark(), cudnn_deterministic()
        for known_others, known_settings, matches, shortcut in alike:
            if others == known_others and settings == known_settings and matches(*tensors):
                return shortcut(*args)

        layer_key = sizes[1] if weight_at else arguments_key(others)
        for layer in layers.get(layer_key, ()):
            if others == layer.others and settings == layer.settings and (shortcut := layer.shortcut(tensors)):
                result = shortcut(*args)
                if layer.is_first(sizes[0]):  # a size that never comes again should leave nothing behind
                    return result
                break
        else:
            result = run(*args)
            if transforming() or not all(isinstance(each, Tensor) and private.is_ordinary(each) for each in tensors):
                return result
            shortcut, at_shape = find_shortcut(*args)
            if shortcut and at_shape and (layout := _dense_layout(tensors[0])):
                _add(layers, layer_key, _AnySize(tensors, layout, others, settings, at_shape))
        _add(repeats, sizes, (others, settings, tensor_guard(*tensors), shortcut or run))
        return result

    return private.never_compiled(call)


class _AnySize:
    """Recognises the calls that `Shortcut.at_shape` serves."""

    def __init__(
        self,
        tensors: Tensors,
        layout: str,
        others: object,
        settings: object,
        at_shape: Callable[[Shape], Function | None],
    ) -> None:
        channels, *plane = tensors[0].shape[1:]
        self._matches = private.resized_tensor_guard(
            (None, channels, *(1 if size == 1 else None for size in plane)), *tensors
        )
        self.others, self.settings = others, settings
        self._layout, self._ones, self._at_shape = layout, plane.count(1), at_shape
        self._seen: set[int] = set()

    def is_first(self, elements: int) -> bool:
        """Whether no recent call has had an input of so many elements."""
        if elements in self._seen:
            return False
        if len(self._seen) >= MAX_SEEN:
            self._seen.clear()
        self._seen.add(elements)
        return True

    def shortcut(self, tensors: Tensors) -> Function | None:
        if not self._matches(*tensors):
            return None
        shape = tuple(tensors[0].shape)
        if 0 in shape or shape[2:].count(1) != self._ones or tensors[0].stride() != strides_of(shape, self._layout):
            return None
        return self._at_shape(shape)


def _dense_layout(x: Tensor) -> str | None:
    return next((layout for layout in LAYOUTS if x.stride() == strides_of(tuple(x.shape), layout)), None)


def _add(table: OrderedDict[Hashable, Any], key: Hashable, entry: object) -> None:
    """Makes a new tuple, since another thread may be reading the old one."""
    remember(table, key, (entry, *table.get(key, ())[: MAX_ALIKE - 1]))
