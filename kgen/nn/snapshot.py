"""Lets a model run, and then puts back everything that it may have changed.

Tensors get their values back in place, so references to them stay good: an optimiser's, a CUDA graph's, and those that
autograd has saved. A copy of the model would not do: many cannot be copied, and a closure or a compiled graph would
still call the original.
"""

import collections
import contextlib
import functools
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from kgen import private

# How many objects other than modules and containers may lie between a module and a value that is restored. A cache of
# layers of tensors is within reach, and the optimiser of a trainer that the model refers to is not.
OBJECT_DEPTH = 2
_SEQUENCES = (list, collections.deque)


class Snapshot:
    """The state of everything that can be reached from the roots: modules, their inputs, and what they hold."""

    def __init__(self, model: Any, *inputs: Any) -> None:
        self.modules: list[nn.Module] = []  # parents before their children
        self.tensors: list[Tensor] = []
        self._undo: list[Callable[[], object]] = []
        self._seen: dict[int, object] = {}
        with private.no_torch_function(), torch.inference_mode(False):  # a lazy parameter refuses most calls
            for root in (*_called_by(model), *inputs):
                self._visit(root, OBJECT_DEPTH)
            self._keep_values()

    def restore(self) -> None:
        with private.no_torch_function(), torch.inference_mode(False), torch.no_grad():
            for undo in self._undo:
                undo()

    def _visit(self, root: Any, depth: int) -> None:
        pending = [(root, depth)]
        while pending:
            value, depth = pending.pop()
            if id(value) not in self._seen and not isinstance(value, int | float | str | None):
                self._seen[id(value)] = value
                children, depth = self._keep(value, depth)
                pending.extend((child, depth) for child in reversed(children))

    def _keep(self, value: Any, depth: int) -> tuple[list[Any], int]:
        """Notes how to restore one object. Returns what it holds, and how much deeper to look there."""
        if isinstance(value, nn.Module):
            self.modules.append(value)
            self._undo.append(functools.partial(_restore_class, value, type(value)))  # a lazy one changes it
            scripted = private.script_attributes(value)
            self._undo += [functools.partial(setattr, value, name, each) for name, each in scripted.items()]
            return [vars(value), *value.children(), *scripted.values()], OBJECT_DEPTH
        if isinstance(value, Tensor):
            self.tensors.append(value)
            self._undo.append(_tensor_restorer(value))
            return [vars(value)], depth  # where a wrapper keeps its own tensors
        if isinstance(value, (dict, set, *_SEQUENCES)):
            contents = _contents(value)
            self._undo.append(functools.partial(_refill, value, contents))
            return contents, depth
        if isinstance(value, tuple):
            return list(value), depth
        if undo := _leaf_restorer(value):
            self._undo.append(undo)
        elif depth and _holds_model_state(value):
            return [vars(value)], depth - 1
        return [], depth

    def _keep_values(self) -> None:
        """The copies of a GPU's tensors go to the host if they would take much of its free memory."""
        spans = {(span.device, span.data_ptr(), len(span)): span for span in map(_memory, self.tensors) if len(span)}
        nbytes: collections.Counter[torch.device] = collections.Counter()
        for device, _, size in spans:
            nbytes[device] += size
        crowded = {
            gpu for gpu, size in nbytes.items() if gpu.type == "cuda" and size > torch.cuda.mem_get_info(gpu)[0] / 8
        }
        for span in spans.values():
            copy = span.to("cpu" if span.device in crowded else span.device, copy=True)
            self._undo.append(functools.partial(_restore_memory, span, copy))


def _called_by(model: Any, depth: int = 3) -> Iterator[Any]:
    """The model itself or, for a function, the modules and tensors that it refers to."""
    if isinstance(model, types.MethodType):
        yield model.__self__
    elif isinstance(model, functools.partial):
        yield from (*_called_by(model.func, depth), model.args, *model.keywords.values())
    elif not isinstance(model, types.FunctionType):
        yield model
    elif depth:
        referred = [model.__globals__.get(name) for name in model.__code__.co_names] + [*(model.__defaults__ or ())]
        for cell in model.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                referred.append(cell.cell_contents)
        referred += [each for value in referred if isinstance(value, dict | list | tuple) for each in _contents(value)]
        for value in referred:
            if isinstance(value, nn.Module | Tensor | types.FunctionType | types.MethodType | functools.partial):
                yield from _called_by(value, depth - 1)


def _holds_model_state(value: Any) -> bool:
    """Not so for code, nor for the standard library's locks, queues and files, which other threads may be using."""
    home = type(value).__module__ or ""
    is_machinery = home.partition(".")[0] in sys.stdlib_module_names or home.startswith(
        ("torch._", "torch.distributed.", "kgen.")
    )
    has_attributes = isinstance(getattr(value, "__dict__", None), dict)
    return isinstance(value, types.SimpleNamespace) or (has_attributes and not is_machinery)


def _restore_class(value: object, kind: type) -> None:
    if type(value) is not kind:
        value.__class__ = kind


def _contents(container: Any) -> list[Any]:
    return [each for item in container.items() for each in item] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    now = _contents(container)
    if len(now) == len(contents) and all(a is b for a, b in zip(now, contents, strict=True)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _leaf_restorer(value: Any) -> Callable[[], object] | None:
    """For arrays and random generators."""
    if isinstance(value, numpy.ndarray) and value.flags.writeable and not isinstance(value, numpy.memmap):
        return functools.partial(numpy.copyto, value, value.copy())
    if isinstance(value, torch.Generator | numpy.random.RandomState):
        generator: Any = value
        return functools.partial(generator.set_state, generator.get_state())
    if isinstance(value, numpy.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    return None


def _tensor_restorer(tensor: Tensor) -> Callable[[], None]:
    """For all but its values."""
    kind, is_leaf, requires_grad = type(tensor), tensor.is_leaf, tensor.requires_grad
    grad = tensor.grad if is_leaf else None
    data = tensor.data if private.is_ordinary(tensor) else None
    version = None if tensor.is_inference() else private.version(tensor)

    def restore() -> None:
        _restore_class(tensor, kind)
        if is_leaf and not tensor.is_leaf:  # it was updated in place from a tensor that requires a gradient
            tensor.detach_()
        if data is not None and _placement(tensor) != _placement(data):
            tensor.data = data
        if is_leaf and tensor.grad is not grad:
            tensor.grad = grad
        if tensor.requires_grad != requires_grad and is_leaf:
            tensor.requires_grad = requires_grad
        if version is not None:
            private.set_versions((tensor,), (version,))

    return restore


def _placement(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.size(), tensor.stride(), tensor.dtype


def _memory(tensor: Tensor) -> Tensor:
    """The bytes from its first element to its last."""
    if not private.is_ordinary(tensor) or tensor.is_meta or not tensor.numel() or not tensor.untyped_storage().nbytes():
        return torch.empty(0, device="cpu")
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    item, span = tensor.element_size(), torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return span.set_(tensor.untyped_storage(), int(tensor.storage_offset()) * item, ((last + 1) * item,), (1,))


def _restore_memory(span: Tensor, copy: Tensor) -> None:
    """Only if it has changed: it may be mapped from a file, read-only."""
    if span.untyped_storage().nbytes() and not torch.equal(span, copy := copy.to(span.device)):
        span.copy_(copy)


@contextlib.contextmanager
def restored(snapshot: Snapshot) -> Iterator[None]:
    """Afterwards the snapshot and the global random generators are as before, and autocast has forgotten its casts."""
    pythons, numpys = random.getstate(), numpy.random.get_state()
    current = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    gpus = sorted({*current, *(tensor.get_device() for tensor in snapshot.tensors if tensor.is_cuda)})
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        snapshot.restore()
        random.setstate(pythons)
        numpy.random.set_state(numpys)
        torch.clear_autocast_cache()
