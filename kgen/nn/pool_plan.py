"""A pool's passes at one size.

The caller's tensors may lack the batch axis, and PyTorch hands a 1D pool over as a 2D pool of planes of height 1. The
kernels see neither: a plan's `shape` is that of the batched layer of the lowest rank.
"""

import math
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from kgen.nn import layouts
from kgen.nn.calls import Args
from kgen.nn.observers import Reason
from kgen.nn.passes import LayerPass, PreparedPass, Results, ShapeAndStrides
from kgen.nn.plans import CallPlan, LayerPlan, arguments_key, call_plans, layer_plans, remember
from kgen.nn.repeats import NO_SHORTCUT, Shortcut
from kgen.nn.resizing import ResizedPass
from kgen.nn.settings import settings_key
from kgen.ops import OPS, AdaptivePool, Layer, LayerError, Pool, PoolLayer, Shape, as_row
from kgen.problems import Call

_MEAN_NEEDS_NO_COPY = Reason("its input is not dense, and PyTorch's mean reads that without a copy")


def pool_plan(
    op: str, args: Args, shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device
) -> "PoolPlan":
    layer_key = (op, arguments_key(args), dtype, device, settings_key())
    key = (layer_key, shape, strides)
    return call_plans.get(key) or _new_plan(key, layer_key, op, args, tuple(shape), strides, dtype, device)


def _new_plan(
    key: Hashable, layer_key: Hashable, op: str, args: Args, shape: Shape, strides: Shape, *kind: Any
) -> "PoolPlan":
    if OPS[op].layer_type is AdaptivePool:
        args = (_with_kept_axes(args[0], shape, OPS[op].rank), *args[1:])
        layer_key = (op, arguments_key(args), *kind, settings_key())
    one_row = OPS[op].rank == 2 and shape[-2:-1] == (1,)
    layer_key = (layer_key, one_row)
    layer_plan = layer_plans.get(layer_key) or remember(layer_plans, layer_key, PoolLayerPlan(op, args, one_row, *kind))
    return remember(call_plans, key, PoolPlan(layer_plan, shape, strides))


def _with_kept_axes(output_size: Any, shape: Shape, rank: int) -> Any:
    """With None for each axis that keeps its size, unless all do.

    PyTorch replaces None by the input's size before the dispatcher, which would make a new layer of each input size.
    """
    sizes = tuple(output_size) if isinstance(output_size, list | tuple) else (output_size,) * rank
    is_valid = len(sizes) == rank < len(shape) and all(type(n) is int or n is None for n in sizes)
    if rank == 1 or output_size is None or not is_valid:
        return output_size
    resolved = tuple(size if n is None else n for n, size in zip(sizes, shape[-rank:], strict=True))
    if resolved == shape[-rank:]:
        return resolved
    return tuple(None if n == size > 1 else n for n, size in zip(resolved, shape[-rank:], strict=True))


class PoolLayerPlan(LayerPlan):
    def __init__(self, op: str, args: Args, one_row: bool, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(op, dtype, device)
        self.describe(args)
        self.rank = OPS[op].rank  # as it was called
        self.training_pass = OPS[op].training_passes[0]
        row = as_row(self.layer) if one_row and self.layer else None
        self.drops_height = row is not None
        self.layer = row or self.layer

    def kernel_shape(self, batched: Shape) -> Shape:
        return (*batched[:-2], batched[-1]) if self.drops_height else batched


class PoolPlan(CallPlan):
    layer_plan: PoolLayerPlan

    def __init__(self, layer_plan: PoolLayerPlan, shape: Shape, strides: Shape) -> None:
        self._given, self._unbatched = (shape, strides), len(shape) == layer_plan.rank + 1
        self._batched = (1, *shape) if self._unbatched else shape
        super().__init__(layer_plan, layer_plan.kernel_shape(self._batched))

    def forward(self, x: Tensor, pass_: str, pytorch: Callable[[], Results] | None = None) -> Results:
        """The output, the indices or None, and the offsets or None."""
        prepared = self.passes.get(pass_) or self.prepared(pass_)
        if self.copy_strides and not (pytorch and prepared.fallback_reason):
            x = layouts.with_strides(x, self.copy_strides)
        return prepared.run(x, pytorch=pytorch)

    def forward_shortcut(self, pytorch: Callable[..., Tensor], pass_: str = "forward") -> Shortcut:
        """What the pass has come to, if that is `pytorch` or one launch. Both take x first, and give y alone."""
        prepared = self.passes.get(pass_)
        if prepared and prepared.fallback_reason:
            return Shortcut(prepared.counted(pytorch))
        if prepared is None or self.copy_strides or pass_ != "forward":
            return NO_SHORTCUT
        if self._unbatched or self._is_special_size(self.shape, self.layer_plan.output_shape(self.shape)):
            return Shortcut(prepared.shortcut(1))
        return Shortcut(prepared.shortcut(1), partial(self._forward_at, ResizedPass(prepared, 1)))

    def _forward_at(self, resized: ResizedPass, shape: Shape) -> Callable[..., Tensor] | None:
        shape = self.layer_plan.kernel_shape(shape)
        try:
            output_shape = self.layer_plan.output_shape(shape)
        except LayerError:
            return None
        if self._is_special_size(shape, output_shape):
            return None
        return resized.shortcut(shape, self._output_geometry(output_shape))

    def _is_special_size(self, shape: Shape, output_shape: Shape) -> bool:
        """Whether `_limit_windows` or `_with_kept_axes` may treat it unlike the other sizes of these arguments."""
        if isinstance(self.layer, Pool):
            return self.layer.kernel_size == shape[2:]
        return any(before == after > 1 for before, after in zip(shape[2:], output_shape[2:], strict=True))

    def takes_gradient(self, dy: Tensor) -> bool:
        """A hook or `.data` may have changed what the forward pass saved, and a kernel would misread it."""
        owner = self.layer_plan
        return dy.shape == self.output[0] and dy.dtype is owner.dtype and dy.device == owner.device

    def takes_offsets(self, offsets: Tensor | None) -> bool:
        if offsets is None:
            return not self.layer.is_max
        return (offsets.shape, offsets.dtype, offsets.device) == (
            self.output[0],
            self.offset_dtype,
            self.layer_plan.device,
        )

    @cached_property
    def offset_dtype(self) -> torch.dtype | None:
        saved = self._layer_pass("grad_input").problem.operands(self.shape)[1]
        return getattr(torch, saved.dtype) if saved else None

    def grad_input(self, dy: Tensor, offsets: Tensor | None, pytorch: Callable[[], Tensor] | None = None) -> Tensor:
        prepared = self.passes.get("grad_input") or self.prepared("grad_input")
        if not (pytorch and prepared.fallback_reason):
            dy = layouts.with_strides(dy, self.output[1])
            offsets = None if offsets is None else layouts.with_strides(offsets, self.output[1])
        return prepared.run(dy, offsets, pytorch=pytorch and (lambda: (pytorch(),)))[0]

    def grad_input_shortcut(self, dy: Tensor, pytorch: Callable[..., Tensor]) -> Shortcut:
        """The same for an average's `grad_input`. Both take dy first."""
        prepared = self.passes.get("grad_input")
        if prepared is None or not self.takes_gradient(dy):
            return NO_SHORTCUT
        if prepared.fallback_reason:
            return Shortcut(prepared.counted(pytorch))
        if not layouts.same_order(*self.output, dy.stride()):
            return NO_SHORTCUT
        launch = prepared.shortcut(2)
        return Shortcut(launch and (lambda *args: launch(args[0], None)))

    def trains_on_kernels(self) -> bool:
        return self.has_passes and not self.prepared(self.layer_plan.training_pass).fallback_reason

    def _describe(self, layer: Layer) -> None:
        assert isinstance(layer, PoolLayer)
        self.layer, (shape, strides) = layer, self._given
        output_shape = self.layer_plan.output_shape(self.shape)
        if self._unbatched:
            result_layout = self._dx_layout = layouts.unbatched_pool_layout(layer.op, shape, strides)
        else:
            result_layout = layouts.pool_layout(layer, "forward", shape, strides)
            self._dx_layout = layer.layouts("grad_input", result_layout, None)[1]
        if isinstance(layer, AdaptivePool) and not layer.is_max and 1 in (self.shape[1], math.prod(self.shape[2:])):
            self._dx_layout = "contiguous"  # PyTorch keeps these strides where both layouts lie alike
        self._result_layout = result_layout
        self.output = self._output_geometry(output_shape)
        self._layout = result_layout if self.shape[1] > 1 else "contiguous"  # with one channel the two are the same
        dense = self._geometry(self._batched, self._layout)[1]
        is_mean = isinstance(layer, AdaptivePool) and layer.is_mean
        if not layouts.same_order(shape, strides, dense):
            # Some pools read one layout and write the other. A mean's result lies alike in both.
            last = self._geometry(self._batched, "channels_last")[1]
            may_turn = is_mean or layer.layouts("forward", "channels_last", None)[1] == "contiguous"
            if may_turn and layouts.same_order(shape, strides, last):
                self._layout, dense = "channels_last", last
        self.copy_strides = None if layouts.same_order(shape, strides, dense) else dense
        settings = self.layer_plan.settings
        if is_mean and self.copy_strides and not (settings.strict or settings.deterministic):
            self.fallback_reason = self.fallback_reason or _MEAN_NEEDS_NO_COPY
        if isinstance(layer, Pool) and layer.kernel_size == self.shape[2:]:  # as in max_pool1d(x, x.shape[2])
            self._limit_windows(self.shape[1], layer.kernel_size)

    def _output_geometry(self, output_shape: Shape) -> ShapeAndStrides:
        if self.layer_plan.drops_height:
            output_shape = (*output_shape[:2], 1, output_shape[2])
        return self._geometry(output_shape, self._result_layout)

    def _geometry(self, batched: Shape, layout: str) -> ShapeAndStrides:
        """Of a dense tensor, with the axes that the caller's have."""
        strides = layouts.strides_of(batched, layout)
        return (batched[1:], strides[1:]) if self._unbatched else (batched, strides)

    def _layer_pass(self, pass_: str) -> LayerPass:
        return self.layer_plan.layer_pass(pass_, self._layout, "")

    def _prepare(self, pass_: str) -> PreparedPass:
        """A max pool's training passes go together where PyTorch saves indices and kgen offsets."""
        prepared, saves_taps = self._prepare_alone(pass_), self.layer.is_max and isinstance(self.layer, Pool)
        if prepared.fallback_reason and saves_taps and pass_ != "forward" and not self.fallback_reason:
            other = "grad_input" if pass_ == "forward_train" else "forward_train"
            if not self._prepare_alone(other).fallback_reason:
                return self._prepare_alone(pass_, allow_pytorch=False)
        return prepared

    def _prepare_alone(self, pass_: str, allow_pytorch: bool = True) -> PreparedPass:
        geometry = self._geometry(self._batched, self._dx_layout) if pass_ == "grad_input" else self.output
        return self._layer_pass(pass_).prepare(Call(self.shape), geometry, self.fallback_reason, allow_pytorch)
