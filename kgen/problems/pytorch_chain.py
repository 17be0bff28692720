"""A depthwise chain in PyTorch's own ops."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.ops.chain import DepthwiseChain, Stage
from kgen.ops.pytorch_elementwise import evaluate
from kgen.problems import Problem, Shape
from kgen.problems.pytorch import Results, Tensors, conv_call


def chain_call(problem: Problem, shape: Shape, operands: Tensors) -> Callable[[], Results]:
    assert isinstance(problem.layer, DepthwiseChain)
    return partial(_chain, problem.layer, problem.dtype, operands)


def _chain(layer: DepthwiseChain, dtype: str, operands: Tensors) -> Results:
    """As an eager model would: each stage reads and writes the problem's dtype."""

    def apply(index: int, value: Tensor) -> Tensor:
        expression = layer.expressions[index]
        return evaluate(expression, value, expression.pick(operands, f"e{index}_"))[0] if expression else value

    value = apply(0, operands["x"])
    for index, stage in enumerate(layer.stages):
        inputs = stage_operands(stage, index, padded(stage, value.to(getattr(torch, dtype))), operands)
        sums = conv_call(Problem(stage.as_conv(layer.channels), dtype), tuple(inputs["x"].shape), inputs)()["y"]
        value = apply(index + 1, cropped(stage, sums))
    return {"y": value.clone(memory_format=torch.contiguous_format) if value.storage_offset() else value}


def stage_operands(stage: Stage, index: int, x: Tensor, operands: Tensors, channels: slice = slice(None)) -> Results:
    """Those of `stage.as_conv`, for some of the channels."""
    w = operands[f"w{index}"]
    w = w.expand(x.shape[1], -1, -1) if stage.shared_filter else w[channels]
    return {"x": x, "w": w} | ({"bias": operands[f"bias{index}"][channels]} if stage.bias else {})


def padded(stage: Stage, rows: Tensor) -> Tensor:
    return F.pad(rows, stage.padding, stage.padding_mode.replace("zeros", "constant")) if any(stage.padding) else rows


def cropped(stage: Stage, rows: Tensor) -> Tensor:
    return rows[..., stage.crop[0] : rows.shape[2] - stage.crop[1]]
