"""Everything that is decided once for a layer, an input size and the settings, and the table that remembers it."""

import marshal
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from kgen.nn import layouts
from kgen.nn.calls import Args, layer_of, plain
from kgen.nn.settings import DTYPE_NAMES, Settings, allows_tf32, settings_key
from kgen.nn.steps import Step
from kgen.problems import Call, LayerError, Pool, Problem, Shape, dense_strides
from kgen.selection.choice import winners_of

MAX_ROUTES = 2048  # about 4 KB each

_routes: OrderedDict[Hashable, Any] = OrderedDict()
_whole_windows: dict[Hashable, set[Shape]] = {}


class Route:
    """One kind of call. With a `reason`, PyTorch runs all of it. Without a `problem`, kgen cannot even describe it."""

    def __init__(self, op: str, args: Args, shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device):
        self.op, self.dtype, self.device, self.settings = op, dtype, device, Settings.current()
        self.unbatched = len(shape) == int(op[-2]) + 1
        self.shape = (1, *shape) if self.unbatched else tuple(shape)
        self.strides = (shape[0] * strides[0], *strides) if self.unbatched else strides
        self.reason = self.settings.fallback_reason(device, dtype)
        self.forbidden = False  # by KGEN_STRICT, if PyTorch finds the call valid
        self.problem: Problem | None = None
        self.training_pass = "forward_train" if op.startswith("max") else "forward"
        self.result_layout = "contiguous"
        self.steps: dict[str, Step] = {}
        if dtype not in DTYPE_NAMES:
            return
        if 0 in shape:
            self.reason = self.reason or "the input is empty"
            return
        try:
            self.args = plain(args)
            self.problem = self._describe()
        except (LayerError, TypeError) as error:
            self.forbidden = self.settings.strict and not self.reason
            self.reason = self.reason or str(error)

    def step(self, pass_: str) -> Step:
        return self.steps.get(pass_) or self.steps.setdefault(pass_, self._new_step(pass_))

    def describe_pass(self, pass_: str) -> tuple[Problem, Call]:
        assert self.problem is not None
        problem, shape = self.problem.for_pass(pass_, self.shape)
        return problem, self._call(pass_, shape)

    def _new_step(self, pass_: str, allow_pytorch: bool = True) -> Step:
        problem, call = self.describe_pass(pass_)
        return Step(problem, call, self.device, self.settings, self.result_layout, self.reason, allow_pytorch)

    def _describe(self) -> Problem:
        raise NotImplementedError

    def _call(self, pass_: str, shape: Shape) -> Call:
        return Call(shape)


class ConvRoute(Route):
    def __init__(self, op: str, args: Args, x: Tensor, w: Tensor, has_bias: bool) -> None:
        self.weight_shape, self.weight_strides, self.has_bias = tuple(w.shape), w.stride(), has_bias
        self.weight_matches = (w.dtype, w.device) == (x.dtype, x.device)
        super().__init__(op, args, x.shape, x.stride(), x.dtype, x.device)
        self.gives_channels_last = self.problem is not None and layouts.conv_gives_channels_last(self.args, x, w)

    def _describe(self) -> Problem:
        if not self.weight_matches:
            raise LayerError("weight", "differs from the input in dtype or device")
        layer = layer_of(self.op, self.args, self.weight_shape, self.has_bias)
        self.output_shape = layer.output_shape(self.shape)
        self.bias_shape = self.output_shape[1:2]
        readable = layouts.conv_input(self.shape, self.strides)
        layout, self.x_strides = readable or ("contiguous", None)
        weight_readable, self.weight_stride = layouts.conv_weight(self.weight_shape, self.weight_strides)
        self.copies_x, self.copies_w = readable is None, not weight_readable
        return Problem(layer, DTYPE_NAMES[self.dtype], layout, allows_tf32())

    def _call(self, pass_: str, shape: Shape) -> Call:
        x_strides = None if pass_ == "grad_input" else self.x_strides
        return Call(shape, x_strides, None if pass_ == "grad_weight" else self.weight_stride)

    def takes_bias(self, b: Tensor) -> bool:
        return b.shape == self.bias_shape and b.dtype is self.dtype and b.device == self.device

    def check_gradient(self, dy: Tensor) -> None:
        """A hook or `.data` may have changed what the forward pass saved, and a kernel would misread it."""
        if self.problem is None or (dy.shape, dy.dtype, dy.device) != (self.output_shape, self.dtype, self.device):
            raise RuntimeError(f"{self.op}: the saved input or weight has changed in size, dtype or device")

    def forward(self, x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
        x, w = x.contiguous() if self.copies_x else x, w.contiguous() if self.copies_w else w
        return self.step("forward").run(x, w, None if b is None else b.contiguous())[0]

    def grad_input(self, dy: Tensor, w: Tensor) -> Tensor:
        """Of the padded input, unless the padding is zeros."""
        return self.step("grad_input").run(dy.contiguous(), w.contiguous() if self.copies_w else w, None)[0]

    def grad_weight(self, dy: Tensor, x: Tensor) -> tuple[Any, ...]:
        """The weight's gradient, and the bias's or None."""
        return self.step("grad_weight").run(x.contiguous() if self.copies_x else x, dy.contiguous())


class PoolRoute(Route):
    def _describe(self) -> Problem:
        layer = layer_of(self.op, self.args)
        assert isinstance(layer, Pool)
        layer.output_shape(self.shape)
        self.layer = layer
        self.result_layout = layouts.pool_layout(self.op, self.shape, self.strides)
        dense = [layout for layout in ("contiguous", "channels_last") if self._lies_as(layout)]
        layout = dense[0] if dense else self.result_layout if self.shape[1] > 1 else "contiguous"
        self.copy_strides = None if dense else dense_strides(self.shape, layout)
        if not self.reason and self._window_follows_input():
            self.reason = "its window changes with the input's size, and each would compile a kernel"
        return Problem(layer, DTYPE_NAMES[self.dtype], layout)

    def _window_follows_input(self) -> bool:
        """As in max_pool1d(x, x.shape[2]), once it has met more sizes than a layer may have default kernels."""
        window = self.layer.kernel_size
        if window != self.shape[2:] or self.settings.strict or self.settings.deterministic or winners_of(self.layer):
            return False
        seen = _whole_windows.setdefault((self.op, self.shape[1], self.dtype), set())
        if len(seen) < 3:
            seen.add(window)
        return window not in seen

    def _lies_as(self, layout: str) -> bool:
        return layouts.same_order(self.shape, self.strides, dense_strides(self.shape, layout))

    def _new_step(self, pass_: str, allow_pytorch: bool = True) -> Step:
        """A max pool's training passes go together, since PyTorch saves indices and kgen offsets."""
        step = super()._new_step(pass_)
        if self.layer.is_max and pass_ != "forward" and step.reason and not self.reason:
            other = "grad_input" if pass_ == "forward_train" else "forward_train"
            if not super()._new_step(other).reason:
                return super()._new_step(pass_, allow_pytorch=False)
        return step

    def forward(self, x: Tensor, pass_: str) -> tuple[Any, ...]:
        """The output, the indices or None, and the offsets or None."""
        return self.step(pass_).run(layouts.with_strides(x, self.copy_strides) if self.copy_strides else x)

    def grad_input(self, dy: Tensor, offsets: Tensor | None) -> Tensor:
        step = self.step("grad_input")
        assert step.operands[0] is not None
        strides, saved = step.operands[0].strides, step.operands[1]
        if saved is not None:
            expected = (saved.shape, getattr(torch, saved.dtype), self.device)
            if offsets is None or (offsets.shape, offsets.dtype, offsets.device) != expected:
                raise RuntimeError(f"{self.op}: the saved offsets have changed in size, dtype or device")
            offsets = layouts.with_strides(offsets, strides)
        return step.run(layouts.with_strides(dy, strides), offsets)[0]


def conv_route(op: str, args: Args, x: Tensor, w: Tensor, has_bias: bool) -> ConvRoute:
    tensors = (x.shape, x.stride(), x.dtype, x.device, w.shape, w.stride(), w.dtype, w.device, has_bias)
    key = (op, _typed(args), tensors, allows_tf32(), settings_key())
    return _routes.get(key) or _remember(key, ConvRoute(op, args, x, w, has_bias))


def pool_route(
    op: str, args: Args, shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device
) -> PoolRoute:
    key = (op, _typed(args), shape, strides, dtype, device, settings_key())
    return _routes.get(key) or _remember(key, PoolRoute(op, args, shape, strides, dtype, device))


def _typed(args: Args) -> Hashable:
    """A key that takes lists, and that tells 1 from True and 1.0 as PyTorch does."""
    try:
        return marshal.dumps(args, 2)
    except ValueError:  # torch.Size, for one
        return repr(args)


def _remember(key: Hashable, route: Any) -> Any:
    _routes[key] = route
    if len(_routes) > MAX_ROUTES:
        _routes.popitem(last=False)
    return route
