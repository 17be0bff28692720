"""The custom ops that stand for a converted layer in a graph of torch.compile's, whatever its backend.

Each takes `call`, the text of an op's name and arguments, and runs the same plan as an eager call. So it chooses its
kernel when it runs, and tuning later needs no recompilation.
"""

import ast
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.nn.calls import FUNCTIONS, Args, layer_of, pytorch_function
from kgen.nn.conv_layouts import gradient_layouts, output_layout
from kgen.nn.conv_plan import ConvPlan, conv_plan
from kgen.nn.layouts import pool_layout
from kgen.nn.plans import CallPlan
from kgen.nn.pool_plan import PoolPlan, pool_plan
from kgen.nn.scope import left_to_pytorch
from kgen.ops import OPS, Conv, Layer, LayerError, PoolLayer, Shape, dense_strides
from kgen.problems import Problem
from kgen.problems.pytorch import indices_from_offsets

_library = torch.library.Library("kgen", "FRAGMENT")
kernels = torch.ops.kgen


def call_text(op: str, args: Args) -> str:
    """`args` must be `plain`."""
    return repr((op, args))


def restore_pytorch_calls(graph_module: torch.fx.GraphModule) -> None:
    """Turns these ops back into torch.nn.functional's calls, in a graph from Dynamo that a backend wants to fuse."""
    for module in graph_module.modules():  # a checkpoint's body is a graph of its own
        if isinstance(module, torch.fx.GraphModule):
            for node in list(module.graph.nodes):
                if node.target is kernels.conv:
                    _restore_conv(node)
                elif node.target is kernels.pool:
                    _restore_pool(node)
            module.recompile()


def _restore_conv(node: Any) -> None:
    call, x, w, b = node.args
    op, (stride, padding, *rest, mode) = _parse(call)
    if mode != "zeros":
        with node.graph.inserting_before(node):
            x, padding = node.graph.call_function(F.pad, (x, padding, mode)), 0
    node.target, node.args = FUNCTIONS[op], (x, w, b, stride, padding, *rest)


def _restore_pool(node: Any) -> None:
    """Its users pick results from its list."""
    op, args = _parse(node.args[0])
    layer, x = _layer(node.args[0]), node.args[1]
    assert isinstance(layer, PoolLayer)
    node.target, node.args = FUNCTIONS[op], (x, *args)
    for user in list(node.users):
        if not layer.return_indices and user.args[1] == 0:
            node.meta.update(user.meta)
            user.replace_all_uses_with(node)
        if not user.users:
            node.graph.erase_node(user)


@lru_cache(maxsize=4096)
def _parse(call: str) -> tuple[str, Args]:
    return ast.literal_eval(call)


def _layer(call: str, w: Tensor | None = None) -> Layer:
    return layer_of(*_parse(call), None if w is None else tuple(map(int, w.shape)))


def _conv(call: str, w: Tensor) -> Conv:
    layer = _layer(call, w)
    assert isinstance(layer, Conv)
    return layer


def _output_shape(call: str, x: Tensor, w: Tensor | None = None, b: Tensor | None = None) -> Shape:
    """For symbolic sizes too. Some of PyTorch's ops would fix those, so they run only to raise."""
    try:
        return (x.shape[0], *_layer(call, w).output_shape((1, *x.shape[1:]))[1:])  # no guard on the batch
    except LayerError:
        pytorch_function(*_parse(call), x, w, b)
        raise


def _require_passes(plan: CallPlan) -> None:
    if not plan.has_passes:
        raise RuntimeError(f"kgen cannot run this {plan.layer_plan.op} in a compiled graph: {plan.fallback_reason}")


def _conv_plan(call: str, x: Tensor, w: Tensor, has_bias: bool, dy: Tensor | None = None) -> ConvPlan:
    plan = conv_plan(*_parse(call), x, w, has_bias)
    _require_passes(plan)
    if dy is not None and not plan.takes_gradient(dy):
        raise RuntimeError(f"{plan.layer_plan.op}: the saved input or weight has changed in size, dtype or device")
    return plan


def _pool_plan(call: str, shape: Sequence[int], strides: Sequence[int], like: Tensor) -> PoolPlan:
    plan = pool_plan(*_parse(call), tuple(shape), tuple(strides), like.dtype, like.device)
    _require_passes(plan)
    return plan


class _Op:
    """A subclass with a schema is registered under its name. It gives `run`, `fake`, `save` and `backward`."""

    def __init_subclass__(cls, schema: str) -> None:
        op: Any = cls
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        _library.impl(name, op.run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"kgen::{name}", op.fake, lib=_library)
        torch.library.register_autograd(f"kgen::{name}", op.backward, setup_context=op.save, lib=_library)


def _conv_gradients(call: str, dy: Tensor, x: Tensor, w: Tensor, has_bias: bool, needs: Sequence[bool]) -> Args:
    """Those of x, w and the bias that are needed."""
    dx = kernels.conv_grad_input(call, dy, x, w, has_bias) if needs[0] else None
    if needs[1]:
        dw, db = kernels.conv_grad_weight(call, dy, x, w, has_bias)
        return dx, dw, db if needs[2] else None
    return dx, None, dy.sum((0, *range(2, dy.dim()))) if needs[2] else None


class _Conv(_Op, schema="conv(str call, Tensor x, Tensor w, Tensor? b) -> Tensor"):
    @staticmethod
    def run(call: str, x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
        plan = _conv_plan(call, x, w, b is not None)
        if b is not None and not plan.takes_bias(b):
            return left_to_pytorch(pytorch_function, *_parse(call), x, w, b)  # which raises
        return plan.forward(x, w, b)

    @staticmethod
    def fake(call: str, x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
        shape = _output_shape(call, x, w, b)
        return x.new_empty_strided(shape, dense_strides(shape, output_layout(_conv(call, w), _parse(call)[1], x, w)))

    @staticmethod
    def save(ctx: Any, inputs: Args, output: Tensor) -> None:
        ctx.call, ctx.has_bias = inputs[0], inputs[3] is not None
        ctx.save_for_backward(*inputs[1:3])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Args:
        x, w = ctx.saved_tensors
        return None, *_conv_gradients(ctx.call, dy, x, w, ctx.has_bias, ctx.needs_input_grad[1:])


def _save_gradient_inputs(ctx: Any, inputs: Args, output: Any) -> None:
    ctx.call, ctx.has_bias = inputs[0], inputs[4]
    ctx.save_for_backward(*inputs[1:4])


# A convolution is linear in each of x, w and dy, so the gradients of a gradient are its other two passes.
_GRADIENT_ARGUMENTS = "(str call, Tensor dy, Tensor x, Tensor w, bool has_bias)"


class _ConvGradInput(_Op, schema=f"conv_grad_input{_GRADIENT_ARGUMENTS} -> Tensor"):
    @staticmethod
    def run(call: str, dy: Tensor, x: Tensor, w: Tensor, has_bias: bool) -> Tensor | None:
        return _conv_plan(call, x, w, has_bias, dy).gradients(dy, x, w, (True, False, False), None)[0]

    @staticmethod
    def fake(call: str, dy: Tensor, x: Tensor, w: Tensor, has_bias: bool) -> Tensor:
        layout, _ = gradient_layouts(_conv(call, w), _parse(call)[1], dy, x, w)
        return x.new_empty_strided(x.shape, dense_strides(x.shape, layout))

    save = staticmethod(_save_gradient_inputs)

    @staticmethod
    def backward(ctx: Any, ddx: Tensor) -> Args:
        (dy, _, w), needs = ctx.saved_tensors, ctx.needs_input_grad
        ddy = kernels.conv(ctx.call, ddx, w, None) if needs[1] else None
        _, dw, _ = _conv_gradients(ctx.call, dy, ddx, w, False, (False, needs[3], False))
        return None, ddy, None, dw, None


class _ConvGradWeight(_Op, schema=f"conv_grad_weight{_GRADIENT_ARGUMENTS} -> (Tensor, Tensor)"):
    """Without a bias, the second result is empty."""

    @staticmethod
    def run(call: str, dy: Tensor, x: Tensor, w: Tensor, has_bias: bool) -> Args:
        _, dw, db = _conv_plan(call, x, w, has_bias, dy).gradients(dy, x, w, (False, True, has_bias), None)
        assert dw is not None
        return dw, db if has_bias else dy.new_empty(0)

    @staticmethod
    def fake(call: str, dy: Tensor, x: Tensor, w: Tensor, has_bias: bool) -> Args:
        _, layout = gradient_layouts(_conv(call, w), _parse(call)[1], dy, x, w)
        dw = w.new_empty_strided(w.shape, dense_strides(w.shape, layout))
        return dw, dy.new_empty(dy.shape[1] if has_bias else 0)

    save = staticmethod(_save_gradient_inputs)

    @staticmethod
    def backward(ctx: Any, ddw: Tensor, ddb: Tensor) -> Args:
        (dy, x, _), needs = ctx.saved_tensors, ctx.needs_input_grad
        ddy = kernels.conv(ctx.call, x, ddw, None) if needs[1] else None
        if ddy is not None and ctx.has_bias:
            ddy = ddy + ddb.view(-1, *[1] * (dy.dim() - 2))
        dx, _, _ = _conv_gradients(ctx.call, dy, x, ddw, False, (needs[2], False, False))
        return None, ddy, dx, None, None


class _Pool(_Op, schema="pool(str call, Tensor x, bool training) -> Tensor[]"):
    """Gives the output, then the indices if they were asked for, then the offsets if a max pool is training.

    An adaptive pool's offsets are its indices, so it gives them once.
    """

    @staticmethod
    def run(call: str, x: Tensor, training: bool) -> list[Tensor]:
        plan = _pool_plan(call, x.shape, x.stride(), x)
        results = plan.forward(x, plan.layer_plan.training_pass if training else "forward")
        return [result for result in results if result is not None]

    @staticmethod
    def fake(call: str, x: Tensor, training: bool) -> list[Tensor]:
        layer, shape = _layer(call), _output_shape(call, x)
        assert isinstance(layer, PoolLayer)
        strides = dense_strides(shape, pool_layout(layer, "forward", x.shape, x.stride()))
        problem = Problem(layer, pass_=OPS[layer.op].training_passes[0] if training else "forward")
        extras = problem.operands((1, 1, *layer.least_sizes))[2:]
        dtypes = [x.dtype, *(getattr(torch, operand.dtype) for operand in extras if operand)]
        return [x.new_empty_strided(shape, strides, dtype=dtype) for dtype in dtypes]

    @staticmethod
    def save(ctx: Any, inputs: Args, output: list[Tensor]) -> None:
        ctx.call, x, ctx.training = inputs
        ctx.shape, ctx.strides, ctx.is_max = x.shape, x.stride(), OPS[_parse(ctx.call)[0]].kind.endswith("max_pool")
        ctx.save_for_backward(output[-1] if ctx.is_max and ctx.training else None)

    @staticmethod
    def backward(ctx: Any, gradients: list[Tensor]) -> Args:
        if ctx.is_max and not ctx.training:
            raise RuntimeError("kgen::pool saves what a max pool's gradient needs only if `training` is true")
        return None, kernels.pool_grad_input(ctx.call, gradients[0], ctx.saved_tensors[0], ctx.shape, ctx.strides), None


class _PoolGradInput(
    _Op, schema="pool_grad_input(str call, Tensor dy, Tensor? offsets, SymInt[] shape, SymInt[] strides) -> Tensor"
):
    @staticmethod
    def run(call: str, dy: Tensor, offsets: Tensor | None, shape: list[int], strides: list[int]) -> Tensor:
        plan = _pool_plan(call, shape, strides, dy)
        if not plan.takes_gradient(dy) or not plan.takes_offsets(offsets):
            raise RuntimeError(f"{plan.layer_plan.op}: the saved offsets have changed in size, dtype or device")
        return plan.grad_input(dy, offsets)

    @staticmethod
    def fake(call: str, dy: Tensor, offsets: Tensor | None, shape: list[int], strides: list[int]) -> Tensor:
        layout = pool_layout(_layer(call), "grad_input", tuple(shape), tuple(strides))
        return dy.new_empty_strided(shape, dense_strides(tuple(shape), layout))

    @staticmethod
    def save(ctx: Any, inputs: Args, output: Tensor) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(ctx: Any, ddx: Tensor) -> Args:
        (offsets,), layer = ctx.saved_tensors, _layer(ctx.call)
        assert isinstance(layer, PoolLayer)
        if not layer.is_max:
            return None, kernels.pool(ctx.call, ddx, True)[0], None, None, None
        indices, rows = indices_from_offsets(layer, ddx.shape, offsets), (*ddx.shape[:2], -1)
        winners = ddx.reshape(rows).gather(2, indices.clamp(min=0).reshape(rows)).view(indices.shape)
        return None, winners.masked_fill(indices < 0, 0), None, None, None
