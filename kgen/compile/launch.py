"""What a compiled program calls to run a layer. It goes through neither the dispatcher nor a custom op."""

import json
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from kgen.generator import Config
from kgen.generator.conv.tensor.packing import PackedWeights, packed_weights
from kgen.nn import layouts
from kgen.nn.passes import LayerPass, PreparedPass, Results
from kgen.nn.settings import Settings, allows_tf32, settings_key
from kgen.problems import Call, Operand, Problem, Shape, dense_strides
from kgen.runtime import backend_for
from kgen.selection import background, binaries
from kgen.selection.choice import selector

MAX_SIZES = 512  # for which a layer keeps its launch
LONG_EXACT_US = 50  # a winner that is built for its size and takes this long gains more from that than from packing

# The layer's input shape; x's strides if it is a slice; the stride of the weight's first axis if it is not dense.
Sizes = tuple[Shape, Shape | None, tuple[int] | None]
Run = Callable[..., Any]
T = TypeVar("T")


class SizeCache(dict[Hashable, T], Generic[T]):
    """Keeps a value once its sizes come a second time, or if they are the first.

    Sizes that never repeat would otherwise leave objects behind in each call. Those set off Python's full garbage
    collection, which takes a tenth of a second in a process that has compiled a model.
    """

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def offer(self, sizes: Hashable, value: T) -> T:
        if len(self) >= MAX_SIZES or len(self._seen) >= 16 * MAX_SIZES:
            self.clear()
            self._seen.clear()
        if not self or hash(sizes) in self._seen:
            self[sizes] = value
        self._seen.add(hash(sizes))
        return value


def compile_ahead(problem: Problem, shape: Shape, device: torch.device, dynamic: bool) -> None:
    """Starts to compile the problem's kernels in other threads, first the one for this shape."""
    if device.type == "cuda" and not Settings.current().fallback_reason(device, getattr(torch, problem.dtype)):
        target = backend_for(device).target
        # A winner that is built for this size runs its general variant on a slice, or on packed weights.
        may_be_exact = any(each.config.exact and each.shape == shape for each in selector(problem, target).winners)
        calls = [Call(shape, packed=1), Call(shape)] if may_be_exact else [Call(shape)]
        binaries.compile_ahead([(problem, call) for call in calls], target, other_sizes=dynamic)


class CompiledLayer:
    """One site of a graph. Settings, the TF32 flag and winners are read in each call, as in eager mode."""

    def __init__(
        self,
        problem: str,
        device: str,
        example_shape: Shape | None,
        dynamic: bool,
        name: str | None,
        is_given_result: bool = False,
    ) -> None:
        """With an example shape, it starts to compile its kernels.

        With `is_given_result`, its one result follows its inputs. Inductor can then reuse a tensor that it has.
        """
        self._is_given_result = is_given_result
        self._problem, self.device, self._name = Problem.from_json(json.loads(problem)), torch.device(device), name
        self._settings: Hashable = None
        self._runs = SizeCache[Run]()
        # Where PyTorch won the plain layer, it would still need a pass of its own for each fused op.
        self._allows_pytorch = not self._problem.fusion
        self._dynamic, self._awaits_kernels = dynamic, dynamic and example_shape is not None
        self._preloads = self._awaits_kernels and self.device.type == "cuda"
        if example_shape is not None:
            compile_ahead(self._problem, tuple(example_shape), self.device, dynamic)

    def run(self, sizes: Sizes, *inputs: Tensor | None) -> Results:
        if (settings := (settings_key(), allows_tf32())) != self._settings:
            self.follow(settings)
        return (self._runs.get(sizes) or self._runs.offer(sizes, self.new_run(sizes)))(*inputs)

    def follow(self, settings: Hashable) -> None:
        """Forgets whatever was decided under other settings."""
        if self._awaits_kernels:  # those for all sizes, so that no later call stalls
            background.finish()
            self._awaits_kernels = False
        if settings != self._settings:
            self._layer_pass = self.new_layer_pass(replace(self._problem, tf32=allows_tf32()), self._name)
            self._packed_layouts: dict[Config, PackedWeights | None] = {}
            self._runs, self._settings = SizeCache(), settings

    def new_layer_pass(self, problem: Problem, name: str | None) -> LayerPass:
        return LayerPass(problem, self.device, name, fixed_size=not self._dynamic)

    def new_run(self, sizes: Sizes) -> Run:
        call = self._call(sizes)
        return self.runner(self._prepare(call)) if call else self._copying_run(sizes[0])

    def runner(self, prepared: PreparedPass) -> Run:
        return prepared.run_into if self._is_given_result else prepared.run

    def quickest_runner(self, prepared: PreparedPass) -> Run:
        """For calls that no observer or profiler sees."""
        return (self._is_given_result and prepared.bare_kernel()) or self.runner(prepared)

    def planned(self, sizes: Sizes) -> tuple[PreparedPass | None, PackedWeights | None]:
        """Its pass at these sizes, unless it needs copies first. With a layout, that takes packed weights as `w`."""
        call = self._call(sizes)
        if call is None:
            return None, None
        prepared = self._prepare(call)
        if prepared.fallback_reason or not (choice := prepared.choice):
            return prepared, None
        packed_call = Call(call.shape, call.x_strides, call.weight_stride, packed=1)  # quicker than `replace`
        if choice.config.exact:
            if choice.winner and (choice.winner.time_us or 0) > LONG_EXACT_US:
                return prepared, None
            choice = choice.for_call(packed_call)
        layout = self._packed_layout(choice.config, packed_call)
        return PreparedPass(self._layer_pass, packed_call, None, choice, "") if layout else prepared, layout

    def _packed_layout(self, config: Config, call: Call) -> PackedWeights | None:
        """How the config takes packed weights, if it does. The first use loads its kernel for them."""
        try:
            return self._packed_layouts[config]
        except KeyError:
            layout = packed_weights(self._layer_pass.problem, config, backend_for(self.device).plan_target)
            # A kernel that fails to load leaves the work to PyTorch, which needs the real weights.
            has_failed = layout and isinstance(self._layer_pass.load(config, call), str)
            return self._packed_layouts.setdefault(config, None if has_failed else layout)

    def _prepare(self, call: Call) -> PreparedPass:
        prepared = self._layer_pass.prepare(call, allow_pytorch=self._allows_pytorch)
        if prepared.choice and prepared.choice.origin == "expected":  # which omits cuDNN's planning for a new size
            prepared = self._layer_pass.prepare(call, allow_pytorch=False)
        if self._preloads and not prepared.fallback_reason:
            self._preloads = False  # loading takes milliseconds, which would otherwise fall on some later size
            for config in self._layer_pass.general_configs():
                self._layer_pass.load(config, call)
                self._packed_layout(config, replace(call, packed=1))
        return prepared

    def _call(self, sizes: Sizes) -> Call | None:
        """None if no kernel can read such strides."""
        (shape, x_strides, first_stride), layout, weight_stride = sizes, self._problem.layout, None
        if x_strides and layouts.same_order(shape, x_strides, dense_strides(shape, layout)):
            x_strides = None
        if x_strides:
            found, x_strides = layouts.conv_input(shape, x_strides, layout) or ("", None)
            if found != layout:
                return None
        if first_stride:
            weight = next(each for each in self._problem.operands(shape) if each and each.name == "w")
            strides = (*first_stride, *weight.strides[1:])
            is_readable, weight_stride = layouts.conv_weight(weight.shape, strides, weight.layout)
            if not is_readable:
                return None
        return Call(shape, x_strides, weight_stride)

    def _copying_run(self, shape: Shape) -> Run:
        run, operands = self.runner(self._prepare(Call(shape))), self._problem.operands(shape)

        def copy_and_run(*inputs: Tensor | None) -> Results:
            pairs = zip(operands, inputs, strict=False)
            return run(*(_laid_out_as(like, x) if like and x is not None else x for like, x in pairs))

        return copy_and_run


def _laid_out_as(operand: Operand, tensor: Tensor) -> Tensor:
    """A linear layer's weight, and a vector of values for each channel, come without their axes of size 1."""
    shaped = tensor if tensor.dim() == len(operand.shape) else tensor.reshape(operand.shape)
    return layouts.with_strides(shaped, operand.strides)
