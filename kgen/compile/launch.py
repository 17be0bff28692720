"""What a compiled program calls to run a layer. It goes through neither the dispatcher nor a custom op."""

import json
from collections.abc import Callable, Hashable
from dataclasses import replace

import torch
from torch import Tensor

from kgen.nn import layouts
from kgen.nn.passes import LayerPass, Results
from kgen.nn.settings import Settings, allows_tf32, settings_key
from kgen.problems import Call, Problem, Shape, dense_strides
from kgen.runtime import backend_for
from kgen.selection import background, binaries

MAX_SIZES = 1024  # for which a layer keeps its launch

# The layer's input shape; x's strides if it is a slice; the stride of the weight's first axis if it is not dense.
Sizes = tuple[Shape, Shape | None, tuple[int] | None]


def compile_ahead(problem: Problem, shape: Shape, device: torch.device, dynamic: bool) -> None:
    """Starts to compile the problem's kernels in other threads, first the one for this shape."""
    if device.type == "cuda" and not Settings.current().fallback_reason(device, getattr(torch, problem.dtype)):
        binaries.compile_ahead([(problem, shape)], backend_for(device).target)


class CompiledLayer:
    """One site of a graph. Settings, the TF32 flag and winners are read in each call, as in eager mode."""

    def __init__(self, problem: str, device: str, example_shape: Shape, dynamic: bool, name: str | None) -> None:
        self._problem, self._device, self._name = Problem.from_json(json.loads(problem)), torch.device(device), name
        self._may_use_tf32 = replace(self._problem, tf32=True).tf32
        self._settings: Hashable = None
        self._runs: dict[Sizes, Callable[..., Results]] = {}
        compile_ahead(self._problem, example_shape, self._device, dynamic)
        self._awaits_kernels = dynamic

    def run(self, sizes: Sizes, *inputs: Tensor | None) -> Results:
        settings = (settings_key(), allows_tf32()) if self._may_use_tf32 else settings_key()
        if settings != self._settings:
            self._layer_pass = LayerPass(replace(self._problem, tf32=allows_tf32()), self._device, self._name)
            self._runs, self._settings = {}, settings
        return (self._runs.get(sizes) or self._prepare(sizes))(*inputs)

    def _prepare(self, sizes: Sizes) -> Callable[..., Results]:
        if self._awaits_kernels:  # for all sizes, so that no later call stalls
            background.finish()
            self._awaits_kernels = False
        shape, x_strides, weight_stride = sizes
        call, is_readable = Call(shape), True
        if x_strides or weight_stride:
            call, is_readable = self._strided_call(shape, x_strides, weight_stride)
        # Where PyTorch won the plain layer, it would still need a pass of its own for each fused op.
        run = self._layer_pass.prepare(call, allow_pytorch=not self._problem.fusion).run
        if len(self._runs) >= MAX_SIZES:
            self._runs = {}
        return self._runs.setdefault(sizes, run if is_readable else self._after_copying(run, shape))

    def _strided_call(self, shape: Shape, x_strides: Shape | None, stride: tuple[int] | None) -> tuple[Call, bool]:
        """Also says whether a kernel can read such strides. If not, the call is for dense copies."""
        layout, weight_stride = self._problem.layout, None
        if x_strides and layouts.same_order(shape, x_strides, dense_strides(shape, layout)):
            x_strides = None
        if x_strides:
            found, x_strides = layouts.conv_input(shape, x_strides) or ("", None)
            if found != layout:
                return Call(shape), False
        if stride:
            weight = next(each for each in self._problem.operands(shape) if each and each.name == "w")
            is_readable, weight_stride = layouts.conv_weight(weight.shape, (*stride, *weight.strides[1:]))
            if not is_readable:
                return Call(shape), False
        return Call(shape, x_strides, weight_stride), True

    def _after_copying(self, run: Callable[..., Results], shape: Shape) -> Callable[..., Results]:
        strides = [operand and operand.strides for operand in self._problem.operands(shape)]

        def copy_and_run(*inputs: Tensor | None) -> Results:
            pairs = zip(inputs, strides, strict=False)
            return run(
                *(None if each is None or not dense else layouts.with_strides(each, dense) for each, dense in pairs)
            )

        return copy_and_run
