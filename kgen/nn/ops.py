"""The passes as custom ops, for torch.compile, dispatch modes and double backward. Eager calls bypass them for speed.

Each takes `call`, the text of an op's name and arguments, and does what an eager call does, with the same table.
"""

import ast
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _has_storage, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from kgen.nn.calls import PLAIN_TYPES, Args, fall_back, layer_of
from kgen.nn.gradients import fold_padding, gather_winners
from kgen.nn.layouts import pool_layout
from kgen.nn.routes import ConvRoute, PoolRoute, Route, conv_route, pool_route
from kgen.ops.pytorch import pytorch_call
from kgen.problems import Layer, LayerError, Pool, Problem, Shape, dense_strides

_library = torch.library.Library("kgen", "DEF")
kernels = torch.ops.kgen


def call_text(op: str, args: Args) -> str:
    """`args` must be `plain`."""
    return repr((op, args))


def transforming() -> bool:
    """Under jit.trace, torch.func or forward-mode AD, which know PyTorch's ops alone."""
    return _is_tracing() or _are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_pytorch(gradient: Tensor) -> bool:
    """For a batched, dual or subclassed gradient. Under a dispatch mode, subclasses are the compiler's own."""
    if torch.compiler.is_dynamo_compiling():
        return False
    if type(gradient) in PLAIN_TYPES:
        return transforming() or not _has_storage(gradient)
    return transforming() or not _len_torch_dispatch_stack()


def conv_gradients(call: str, dy: Tensor, x: Tensor, w: Tensor, has_bias: bool, needs: Sequence[bool]) -> Args:
    """The gradients of x, w and the bias that are needed, differentiably."""
    if needs_pytorch(dy):
        grad_input, grad_weight = _pytorch_grad_input, _pytorch_grad_weight
    else:
        grad_input, grad_weight = kernels.conv_grad_input, kernels.conv_grad_weight
    dx = grad_input(call, dy, x, w, has_bias) if needs[0] else None
    dw, db = grad_weight(call, dy, x, w, has_bias) if needs[1] else (None, dy.sum((0, 2)) if needs[2] else None)
    return dx, dw, db if needs[2] else None


def pool_gradient(
    call: str, dy: Tensor, offsets: Tensor | None, shape: Sequence[int], strides: Sequence[int]
) -> Tensor:
    """The input's gradient, differentiably."""
    if not needs_pytorch(dy):
        return kernels.pool_grad_input(call, dy, offsets, shape, strides)
    problem = Problem(_layer(call), pass_="grad_input")
    return pytorch_call(problem, tuple(shape), {"dy": dy} | ({} if offsets is None else {"offsets": offsets}))()["dx"]


@lru_cache(maxsize=4096)
def _parse(call: str) -> tuple[str, Args]:
    return ast.literal_eval(call)


def _layer(call: str, w: Tensor | None = None, has_bias: bool = False) -> Layer:
    return layer_of(*_parse(call), None if w is None else tuple(map(int, w.shape)), has_bias)


def _output_shape(call: str, x: Tensor, w: Tensor | None = None, b: Tensor | None = None) -> Shape:
    """For symbolic sizes too. Some of PyTorch's ops would fix those, so they run only to raise."""
    try:
        return (x.shape[0], *_layer(call, w).output_shape((1, *x.shape[1:]))[1:])  # no guard on the batch
    except LayerError:
        fall_back(*_parse(call), x, w, b)
        raise


def _pytorch_grad_input(call: str, dy: Tensor, x: Tensor, w: Tensor, has_bias: bool) -> Tensor:
    layer = _layer(call, w)
    problem, shape = Problem(layer).for_pass("grad_input", tuple(x.shape))
    return fold_padding(layer, pytorch_call(problem, shape, {"dy": dy, "x": x.new_empty(shape), "w": w})()["dx"])


def _pytorch_grad_weight(call: str, dy: Tensor, x: Tensor, w: Tensor, has_bias: bool) -> Args:
    found = pytorch_call(Problem(_layer(call, w, has_bias), pass_="grad_weight"), x.shape, {"dy": dy, "x": x})()
    return found["dw"], found.get("dbias")


def _problem(route: Route) -> Problem:
    if route.problem is None:
        raise RuntimeError(f"kgen cannot run this {route.op} in a compiled graph: {route.reason}")
    return route.problem


def _conv_route(call: str, x: Tensor, w: Tensor, has_bias: bool) -> ConvRoute:
    route = conv_route(*_parse(call), x, w, has_bias)
    _problem(route)
    return route


def _pool_route(call: str, shape: Sequence[int], strides: Sequence[int], like: Tensor) -> PoolRoute:
    route = pool_route(*_parse(call), tuple(shape), tuple(strides), like.dtype, like.device)
    _problem(route)
    return route


class _Op:
    """A subclass with a schema is registered under its name. It gives `run`, `fake`, `save` and `backward`."""

    def __init_subclass__(cls, schema: str) -> None:
        op: Any = cls
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        _library.impl(name, op.run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"kgen::{name}", op.fake, lib=_library)
        torch.library.register_autograd(f"kgen::{name}", op.backward, setup_context=op.save, lib=_library)


class _Conv(_Op, schema="conv(str call, Tensor x, Tensor w, Tensor? b) -> Tensor"):
    @staticmethod
    def run(call: str, x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
        route = _conv_route(call, x, w, b is not None)
        if b is not None and not route.takes_bias(b):
            return fall_back(*_parse(call), x, w, b)  # which raises
        return route.forward(x, w, b)

    @staticmethod
    def fake(call: str, x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
        return x.new_empty(_output_shape(call, x, w, b))

    @staticmethod
    def save(ctx: Any, inputs: Args, output: Tensor) -> None:
        ctx.call, ctx.has_bias = inputs[0], inputs[3] is not None
        ctx.save_for_backward(*inputs[1:3])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Args:
        x, w = ctx.saved_tensors
        return None, *conv_gradients(ctx.call, dy, x, w, ctx.has_bias, ctx.needs_input_grad[1:])


def _convolve(call: str, x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
    exotic = needs_pytorch(x) or needs_pytorch(w)
    return fall_back(*_parse(call), x, w, b) if exotic else kernels.conv(call, x, w, b)


def _save_gradient_inputs(ctx: Any, inputs: Args, output: Any) -> None:
    ctx.call, ctx.has_bias = inputs[0], inputs[4]
    ctx.save_for_backward(*inputs[1:4])


# A convolution is linear in each of x, w and dy, so the gradients of a gradient are its other two passes.
_GRADIENT_ARGUMENTS = "(str call, Tensor dy, Tensor x, Tensor w, bool has_bias)"


class _ConvGradInput(_Op, schema=f"conv_grad_input{_GRADIENT_ARGUMENTS} -> Tensor"):
    @staticmethod
    def run(call: str, dy: Tensor, x: Tensor, w: Tensor, has_bias: bool) -> Tensor:
        route = _conv_route(call, x, w, has_bias)
        route.check_gradient(dy)
        return fold_padding(_problem(route).layer, route.grad_input(dy, w))

    @staticmethod
    def fake(call: str, dy: Tensor, x: Tensor, w: Tensor, has_bias: bool) -> Tensor:
        return x.new_empty(x.shape)

    save = staticmethod(_save_gradient_inputs)

    @staticmethod
    def backward(ctx: Any, ddx: Tensor) -> Args:
        (dy, _, w), needs = ctx.saved_tensors, ctx.needs_input_grad
        ddy = _convolve(ctx.call, ddx, w, None) if needs[1] else None
        _, dw, _ = conv_gradients(ctx.call, dy, ddx, w, False, (False, needs[3], False))
        return None, ddy, None, dw, None


class _ConvGradWeight(_Op, schema=f"conv_grad_weight{_GRADIENT_ARGUMENTS} -> (Tensor, Tensor)"):
    """Without a bias, the second result is empty."""

    @staticmethod
    def run(call: str, dy: Tensor, x: Tensor, w: Tensor, has_bias: bool) -> Args:
        route = _conv_route(call, x, w, has_bias)
        route.check_gradient(dy)
        dw, db = route.grad_weight(dy, x)
        return dw, db if has_bias else dy.new_empty(0)

    @staticmethod
    def fake(call: str, dy: Tensor, x: Tensor, w: Tensor, has_bias: bool) -> Args:
        return w.new_empty(w.shape), dy.new_empty(dy.shape[1] if has_bias else 0)

    save = staticmethod(_save_gradient_inputs)

    @staticmethod
    def backward(ctx: Any, ddw: Tensor, ddb: Tensor) -> Args:
        (dy, x, _), needs = ctx.saved_tensors, ctx.needs_input_grad
        ddy = _convolve(ctx.call, x, ddw, None) if needs[1] else None
        if ddy is not None and ctx.has_bias:
            ddy = ddy + ddb.unsqueeze(1)
        dx, _, _ = conv_gradients(ctx.call, dy, x, ddw, False, (needs[2], False, False))
        return None, ddy, dx, None, None


class _Pool(_Op, schema="pool(str call, Tensor x, bool training) -> Tensor[]"):
    """Gives the output, then the indices if they were asked for, then the offsets if a max pool is training."""

    @staticmethod
    def run(call: str, x: Tensor, training: bool) -> list[Tensor]:
        route = _pool_route(call, x.shape, x.stride(), x)
        results = route.forward(x, route.training_pass if training else "forward")
        return [result for result in results if result is not None]

    @staticmethod
    def fake(call: str, x: Tensor, training: bool) -> list[Tensor]:
        layer, shape = _layer(call), _output_shape(call, x)
        assert isinstance(layer, Pool)
        strides = dense_strides(shape, pool_layout(layer.op, x.shape, x.stride()))
        problem = Problem(layer, pass_="forward_train" if training and layer.is_max else "forward")
        extras = problem.operands((1, 1, *layer.window))[2:]
        dtypes = [x.dtype, *(getattr(torch, operand.dtype) for operand in extras if operand)]
        return [x.new_empty_strided(shape, strides, dtype=dtype) for dtype in dtypes]

    @staticmethod
    def save(ctx: Any, inputs: Args, output: list[Tensor]) -> None:
        ctx.call, x, ctx.training = inputs
        ctx.shape, ctx.strides, ctx.is_max = x.shape, x.stride(), _parse(ctx.call)[0].startswith("max")
        ctx.save_for_backward(output[-1] if ctx.is_max and ctx.training else None)

    @staticmethod
    def backward(ctx: Any, gradients: list[Tensor]) -> Args:
        if ctx.is_max and not ctx.training:
            raise RuntimeError("kgen::pool saves what a max pool's gradient needs only if `training` is true")
        return None, pool_gradient(ctx.call, gradients[0], ctx.saved_tensors[0], ctx.shape, ctx.strides), None


class _PoolGradInput(
    _Op, schema="pool_grad_input(str call, Tensor dy, Tensor? offsets, SymInt[] shape, SymInt[] strides) -> Tensor"
):
    @staticmethod
    def run(call: str, dy: Tensor, offsets: Tensor | None, shape: list[int], strides: list[int]) -> Tensor:
        return _pool_route(call, shape, strides, dy).grad_input(dy, offsets)

    @staticmethod
    def fake(call: str, dy: Tensor, offsets: Tensor | None, shape: list[int], strides: list[int]) -> Tensor:
        layout = pool_layout(_parse(call)[0], tuple(shape), tuple(strides))
        return dy.new_empty_strided(shape, dense_strides(tuple(shape), layout))

    @staticmethod
    def save(ctx: Any, inputs: Args, output: Tensor) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(ctx: Any, ddx: Tensor) -> Args:
        (offsets,), layer = ctx.saved_tensors, _layer(ctx.call)
        assert isinstance(layer, Pool)
        if layer.is_max:
            ddy = gather_winners(layer, ddx, offsets)
        else:
            ddy = fall_back(*_parse(ctx.call), ddx) if needs_pytorch(ddx) else kernels.pool(ctx.call, ddx, True)[0]
        return None, ddy, None, None, None
