"""Runs one step of a model to see the passes that it makes, and leaves the model as it was."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kgen import private
from kgen.nn import aten
from kgen.nn.conversion import convert_module
from kgen.nn.live import op_of
from kgen.nn.names import running_module_name, running_modules, short_name
from kgen.nn.observers import ObservedCall, observed_by
from kgen.nn.scope import everywhere
from kgen.nn.snapshot import Snapshot, restored

CALL_RANGE = "kgen.call#"  # in a profile, followed by the call's index


class Probe:
    """One call of a model, which can be made again and again from the same state."""

    def __init__(self, model: Any, inputs: Sequence[Any], keywords: Mapping[str, Any], backward: bool) -> None:
        if not callable(model):
            raise TypeError(f"the model must be a torch.nn.Module or another callable, not {type(model).__name__}")
        if not private.usable():
            raise RuntimeError(f"kgen cannot look into a model: this PyTorch has no {', '.join(private.missing)}")
        self._model, self._inputs, self._keywords, self._backward = model, inputs, keywords, backward
        self._snapshot = Snapshot(model, inputs, keywords)
        self.devices = {tensor.device for tensor in self._snapshot.tensors}
        self.names: dict[int, str] = {}  # by each module's id
        for root in self._snapshot.modules:
            for name, module in root.named_modules() if id(root) not in self.names else ():
                self.names.setdefault(id(module), short_name(name))

    def eager_modules(self) -> list[nn.Module]:
        """Those that may be given a hook or an attribute without a recompilation."""
        modules = self._snapshot.modules
        compiled = {id(each) for module in modules if private.is_compiled(module) for each in module.modules()}
        return [each for each in modules if id(each) not in compiled and not isinstance(each, torch.jit.ScriptModule)]

    def run(self, dry_run: bool, around: contextlib.AbstractContextManager[object] | None = None) -> list[ObservedCall]:
        """Each pass in turn, with its module's name. In a dry run all count as kgen's, but PyTorch computes them."""
        watcher = _Watcher(self.names, dry_run)
        aten.install(cpu=torch.device("cpu") in self.devices or not self.devices)
        with contextlib.ExitStack() as stack:
            stack.enter_context(restored(self._snapshot))
            if torch.device("meta") in self.devices:
                stack.enter_context(aten.installed_for_meta())
            if dry_run and not everywhere:
                self._convert_padding_layers()
            stack.enter_context(torch.inference_mode(torch.is_inference_mode_enabled() and not self._backward))
            stack.enter_context(torch.set_grad_enabled(self._backward))
            stack.enter_context(observed_by(watcher))
            stack.enter_context(around or contextlib.nullcontext())
            output = self._model(*_cut_off(self._inputs), **_cut_off(self._keywords))
            if self._backward:
                watcher.in_backward = True
                _differentiate(output, self._snapshot.tensors)
        return watcher.calls

    def _convert_padding_layers(self) -> None:
        """Only these run another problem once converted: their kernel then does the padding."""
        for module in self.eager_modules():
            pads = getattr(module, "padding_mode", "zeros") != "zeros" or getattr(module, "padding", 0) == "same"
            if op_of(module) and pads:
                convert_module(module)


class _Watcher:
    def __init__(self, names: Mapping[int, str], dry_run: bool) -> None:
        self.dry_run, self.in_backward = dry_run, False
        self.calls: list[ObservedCall] = []
        self._names, self._thread = names, threading.get_ident()
        self._node_names: dict[object, str] = {}

    def sees_this_thread(self) -> bool:
        in_autograd = self.in_backward and private.current_autograd_node() is not None
        return in_autograd or threading.get_ident() == self._thread

    @contextlib.contextmanager
    def watch(self, call: ObservedCall) -> Iterator[None]:
        name = self._name(call) if call.name is None else call.name
        self.calls.append(dataclasses.replace(call, name=name))
        first = private.next_sequence_number()
        with private.profiler_range(f"{CALL_RANGE}{len(self.calls) - 1}"):
            yield
        if torch.is_grad_enabled():
            # Its node was made just now or, if it runs below autograd, just before. Each thread counts its own nodes.
            for number in range(first, private.next_sequence_number()) or [first - 1]:
                self._node_names[number, call.shape] = name
        elif not self.in_backward:  # a pool's autograd.Function turns gradients off, just after it makes its node
            self._node_names.setdefault((first - 1, call.shape), name)

    def _name(self, call: ObservedCall) -> str:
        node = private.current_autograd_node()
        for module in running_modules():
            if id(module) in self._names:
                return self._names[id(module)]
        if node is None:
            return running_module_name()
        return self._node_names.get((private.sequence_number(node), call.shape), "")


def _cut_off(value: Any) -> Any:
    """The inputs without their history, which a backward pass would run and free."""
    if isinstance(value, Tensor) and not value.is_leaf:
        leaf = value.detach().requires_grad_()
        copy = leaf.clone()  # which the model may change in place
        return copy if copy.stride() == leaf.stride() else leaf
    if type(value) is dict:
        return {key: _cut_off(each) for key, each in value.items()}
    return type(value)(map(_cut_off, value)) if type(value) in (list, tuple) else value


def _differentiate(output: Any, tensors: list[Tensor]) -> None:
    """The backward pass of a loss that depends on every output."""
    outputs = [tensor for tensor in _tensors_in(output) if tensor.grad_fn is not None]
    nodes, pending = set(), [tensor.grad_fn for tensor in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [each for each, _ in node.next_functions]
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    gradients = [torch.ones_like(tensor) for tensor in outputs]
    if not any("Checkpoint" in node.name() for node in nodes):
        if leaves:  # this accumulates nothing, so no optimiser's or DistributedDataParallel's hook runs
            torch.autograd.grad(outputs, leaves, gradients, allow_unused=True)
        return
    before = [(leaf, leaf.grad) for leaf in (*leaves, *tensors) if leaf.is_leaf and leaf.requires_grad]
    try:  # a reentrant checkpoint allows only this kind
        for leaf, _ in before:
            leaf.grad = None
        torch.autograd.backward(outputs, gradients)
    finally:
        for leaf, grad in before:
            leaf.grad = grad


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(each)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])
