"""A convolution's passes at one size."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress
from typing import Any

from torch import Tensor

from kgen.nn import layouts
from kgen.nn.calls import Args
from kgen.nn.conv_layouts import gradient_layouts, output_layout
from kgen.nn.live import expect_running_model
from kgen.nn.observers import is_dry_run, observers
from kgen.nn.passes import LayerPass, PreparedPass
from kgen.nn.plans import CallPlan, LayerPlan, arguments_key, call_plans, layer_plans, remember
from kgen.nn.repeats import NO_SHORTCUT, Shortcut
from kgen.nn.resizing import ResizedPass
from kgen.nn.settings import allows_tf32, precision_key, settings_key
from kgen.ops import LAYOUTS, Conv, Layer, LayerError, Shape, dense_strides
from kgen.problems import Call
from kgen.selection import likely

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # of the input, the weight and the bias
# The strides to copy dy to, and those to give dx and dw. Each is None where kernels take or give the right ones.
_GradientStrides = tuple[Shape | None, Shape | None, Shape | None]

GRADIENT_PASSES = ("grad_input", "grad_weight")  # in the order of ATen's mask
LONG_WINDOW = 512  # taps; a weight this long is often a signal, as in a cross-correlation, and changes in each call


def conv_plan(op: str, args: Args, x: Tensor, w: Tensor, has_bias: bool) -> "ConvPlan":
    weight = (w.shape, w.stride(), w.dtype, w.device)
    layer_key = (op, arguments_key(args), weight, has_bias, x.dtype, x.device, precision_key(), settings_key())
    key = (layer_key, x.shape, x.stride())
    return call_plans.get(key) or _new_plan(key, layer_key, op, args, x, w, has_bias)


def _new_plan(
    key: Hashable, layer_key: Hashable, op: str, args: Args, x: Tensor, w: Tensor, has_bias: bool
) -> "ConvPlan":
    layer_plan = layer_plans.get(layer_key) or remember(layer_plans, layer_key, ConvLayerPlan(op, args, x, w, has_bias))
    return remember(call_plans, key, ConvPlan(layer_plan, args, x, w))


class ConvLayerPlan(LayerPlan):
    def __init__(self, op: str, args: Args, x: Tensor, w: Tensor, has_bias: bool) -> None:
        super().__init__(op, x.dtype, x.device, allows_tf32())
        if (w.dtype, w.device) != (x.dtype, x.device):
            self.error = "weight: differs from the input in dtype or device"
            return
        self.weight_shape = tuple(w.shape)
        self.describe(args, self.weight_shape, has_bias)
        if self.layer is not None:
            self._place_weight(w.stride())
            self.has_long_window = math.prod(self.weight_shape[2:]) >= LONG_WINDOW
            if not self.fallback_reason:
                expect_running_model()

    def _place_weight(self, strides: Shape) -> None:
        """Finds the layout in which kernels read the weight. If there is none, each call makes a contiguous copy."""
        shape, offered = self.weight_shape, LAYOUTS if len(self.weight_shape) == 4 else LAYOUTS[:1]
        for self.weight_layout in reversed(offered):
            in_place, self.weight_stride = layouts.conv_weight(shape, strides, self.weight_layout)
            if in_place:
                break
        self.copies_weight = not in_place


class ConvPlan(CallPlan):
    layer_plan: ConvLayerPlan

    def __init__(self, layer_plan: ConvLayerPlan, args: Args, x: Tensor, w: Tensor) -> None:
        super().__init__(layer_plan, tuple(x.shape))
        if self.has_passes:
            self._args, self.result_layout = args, output_layout(self.layer, args, x, w)
            # The layout of dy, and of an x that must be copied. 1D gradients take only a contiguous dy.
            self._dense_layout = self.result_layout if self.layer.rank == 2 else "contiguous"
            in_place = layouts.conv_input(self.shape, x.stride(), self._dense_layout)
            self.layout, self.x_strides = in_place or (self._dense_layout, None)
            self.x_copy = None if in_place else dense_strides(self.shape, self.layout)
            self.copies_w = layer_plan.copies_weight
            self._gradient_strides: dict[Shape, _GradientStrides] = {}  # by the strides of dy

    def takes_bias(self, b: Tensor) -> bool:
        return b.shape == self.bias_shape and b.dtype is self.layer_plan.dtype and b.device == self.layer_plan.device

    def takes_gradient(self, dy: Tensor) -> bool:
        """A hook or `.data` may have changed what the forward pass saved, and a kernel would misread it."""
        owner = self.layer_plan
        return dy.shape == self.output_shape and dy.dtype is owner.dtype and dy.device == owner.device

    def forward(self, x: Tensor, w: Tensor, b: Tensor | None, pytorch: Callable[[], Tensor] | None = None) -> Tensor:
        prepared = self.passes.get("forward") or self.prepared("forward")
        if not (pytorch and prepared.fallback_reason):
            x, w = layouts.with_strides(x, self.x_copy) if self.x_copy else x, w.contiguous() if self.copies_w else w
            b = None if b is None else b.contiguous()
        y = prepared.run(x, w, b, pytorch=pytorch and (lambda: (pytorch(),)))[0]
        if observers and is_dry_run():  # on meta or CPU tensors, later layers must still see the layout of a GPU
            return layouts.with_strides(y, dense_strides(self.output_shape, self.result_layout))
        return y

    def forward_shortcut(self, b: Tensor | None, pytorch: Callable[..., Tensor]) -> Shortcut:
        """What `forward` has come to. It takes x, w and b first, and so does `pytorch`."""
        prepared = self.passes.get("forward")
        if prepared is None or not (b is None or self.takes_bias(b)):
            return NO_SHORTCUT
        if prepared.fallback_reason:
            return Shortcut(prepared.counted(pytorch))
        if self.x_copy or self.copies_w or not (b is None or b.is_contiguous()):
            return Shortcut(lambda *args: self.forward(*args[:3]))
        return Shortcut(prepared.shortcut(3), partial(self._forward_at, ResizedPass(prepared, 3)))

    def _forward_at(self, resized: ResizedPass, shape: Shape) -> Callable[..., Tensor] | None:
        try:
            output_shape = self.layer_plan.output_shape(shape)
        except LayerError:
            return None
        return resized.shortcut(shape, (output_shape, layouts.strides_of(output_shape, self.result_layout)))

    def _leaves_gradients(self, wanted: Sequence[bool]) -> bool:
        """Whether PyTorch computes all of these, so that one call of its op will do."""
        return all(self.prepared(pass_).fallback_reason for pass_ in compress(GRADIENT_PASSES, wanted))

    def _counted(self, pytorch: Callable[..., Gradients], wanted: Sequence[bool]) -> Callable[..., Gradients]:
        for pass_ in compress(GRADIENT_PASSES, wanted):
            pytorch = self.prepared(pass_).counted(pytorch)
        return pytorch

    def gradients(
        self,
        dy: Tensor,
        x: Tensor,
        w: Tensor,
        wanted: Sequence[bool],
        pytorch: Callable[[list[bool]], Gradients] | None,
    ) -> Gradients:
        """`pytorch` takes a mask like `wanted`, and computes those that PyTorch should."""
        for_x = self.prepared("grad_input") if wanted[0] else None
        for_w = self.prepared("grad_weight") if wanted[1] else None
        if pytorch and not observers and self._leaves_gradients(wanted):  # an observer counts each pass
            return self._counted(pytorch, wanted)(list(wanted))
        dy_copy, dx_strides, dw_strides = self._gradient_strides.get(dy.stride()) or self._place_gradients(dy, x, w)
        dense, dx, dw, db = layouts.with_strides(dy, dy_copy) if dy_copy else dy, None, None, None
        dense_x = layouts.with_strides(x, self.x_copy) if for_w and self.x_copy else x
        if for_x:
            by_pytorch = (lambda: pytorch([True, False, False])[:1]) if pytorch else None
            (dx,) = for_x.run(dense, w.contiguous() if self.copies_w else w, None, pytorch=by_pytorch)
            dx = layouts.restrided(dx, dx_strides) if dx_strides else dx
        if for_w:
            both = (lambda: pytorch([False, True, wanted[2]])[1:]) if pytorch else None
            if for_x and not (for_x.fallback_reason or observers):
                for_w = self._early_grad_weight
            dw, db = for_w.run(dense_x, dense, pytorch=both)
            dw = layouts.restrided(dw, dw_strides) if dw_strides else dw
        elif wanted[2]:
            db = dy.sum((0, *range(2, dy.dim())))
        return dx, dw, db if wanted[2] else None

    def gradients_shortcut(
        self, dy: Tensor, wanted: Sequence[bool], pytorch: Callable[..., Gradients]
    ) -> Callable[..., Gradients] | None:
        """What `gradients` has come to, unless that copies. Both it and `pytorch` take the arguments of ATen's op."""
        if self._leaves_gradients(wanted):
            return self._counted(pytorch, wanted)
        strides, has_bias = self._gradient_strides.get(dy.stride()), wanted[2]
        if strides is None or any(strides) or self.x_copy or self.copies_w:
            return None
        if has_bias and not wanted[1]:
            return None
        for_x = self.prepared("grad_input").shortcut(3) if wanted[0] else None
        for_w = None
        if wanted[1] and not self.prepared("grad_weight").fallback_reason:
            for_w = (self._early_grad_weight if for_x else self.prepared("grad_weight")).run
        left = [wanted[0] and not for_x, wanted[1] and not for_w, has_bias and not for_w]
        by_pytorch = self._counted(pytorch, left) if any(left) else None

        def gradients(dy: Tensor, x: Tensor, w: Tensor, *rest: Any) -> Gradients:
            dx, dw, db = by_pytorch(dy, x, w, *rest[:-1], left) if by_pytorch else (None, None, None)
            if for_x:
                dx = for_x(dy, w, None)
            if for_w:
                dw, db = for_w(x, dy)
            return dx, dw, db if has_bias else None

        return gradients

    @cached_property
    def _early_grad_weight(self) -> PreparedPass:
        """For a launch right after kgen's input gradient. It reads nothing of that one's, so it may run beside it."""
        alone = self.prepared("grad_weight")
        call = replace(alone.call, starts_early=1)
        return PreparedPass(alone.layer_pass, call, None, alone.choice, alone.fallback_reason)

    def _place_gradients(self, dy: Tensor, x: Tensor, w: Tensor) -> _GradientStrides:
        dense = dense_strides(self.output_shape, self._dense_layout)
        dx, dw = gradient_layouts(self.layer, self._args, dy, x, w)
        written = self._layer_pass("grad_weight").problem.weight_layout
        found = self._gradient_strides[dy.stride()] = (
            None if layouts.same_order(self.output_shape, dy.stride(), dense) else dense,
            None if dx == self.result_layout else dense_strides(self.shape, dx),
            None if dw == written else dense_strides(self.layer_plan.weight_shape, dw),
        )
        return found

    def _describe(self, layer: Layer) -> None:
        assert isinstance(layer, Conv)
        self.layer, self.output_shape = layer, self.layer_plan.output_shape(self.shape)
        self.bias_shape = self.output_shape[1:2]
        if self.layer_plan.has_long_window:
            weight_shape = self.layer_plan.weight_shape
            self._limit_windows(weight_shape[:2], weight_shape[2:])

    def _layer_pass(self, pass_: str) -> LayerPass:
        """With the layouts that `Problem.for_pass` gives."""
        read = self.result_layout if pass_ == "grad_input" else self.layout
        weight = self.result_layout if pass_ == "grad_weight" else self.layer_plan.weight_layout
        return self.layer_plan.layer_pass(pass_, read, self.result_layout, weight)

    def _prepare(self, pass_: str) -> PreparedPass:
        x_strides = None if pass_ == "grad_input" else self.x_strides
        call = Call(self.shape, x_strides, None if pass_ == "grad_weight" else self.layer_plan.weight_stride)
        layer_pass = self._layer_pass(pass_)
        if pass_ == "forward" and not self.fallback_reason:
            likely.note_forward(layer_pass.problem, self.shape, layer_pass.device)
        return layer_pass.prepare(call, None, self.fallback_reason)
