"""Runs a linear layer over the channels of an image as a 1x1 convolution, where that saves the pass after it.

ConvNeXt's blocks are written that way. cuBLAS cannot apply their GELU, or their scale and residual sum.
"""

from typing import Any

import torch
from torch.fx import Node

from kgen.compile import costs, inductor
from kgen.compile.eligibility import kgen_should_run
from kgen.compile.nodes import CAST, aten, constant_size, dtype_name, emit, fake, has_shape, is_ordinary, only_user
from kgen.compile.rivals import fusion_saves_us
from kgen.compile.sites import Site, add_site, replace, result, sites_in
from kgen.ops import make_layer

# Float32 is left out, because matrix products have a TF32 flag of their own.
DTYPES = ("float16", "bfloat16")
EPILOGUE_SLOWDOWN = 1.1  # of a kernel with as little else to do as a 1x1 layer has


def find_linear_layers(graph: torch.fx.Graph) -> None:
    """Only in a graph that has 2D convolutions of kgen's."""
    if any(site.is_conv2d for _, site in sites_in(graph)):
        for target in (aten.addmm.default, aten.mm.default):
            for node in graph.find_nodes(op="call_function", target=target):
                _take(node)


def _take(product: Node) -> None:
    arguments: Any = product.args
    rows, transposed = arguments[-2:]
    bias = arguments[0] if len(arguments) == 3 else None
    last = product
    if bias is None and (added := only_user(product, aten.add.Tensor)):  # on a GPU, Inductor splits the bias off
        bias, last = added.args[added.args[0] is product], added
    y = only_user(last, aten.reshape.default)
    if not y or product.kwargs or last.kwargs or rows.target is not aten.reshape.default:
        return
    x, weight = rows.args[0], _weight_of(transposed)
    if not weight or not (site := _site(x, weight, bias, y)):
        return
    channels_second = emit(y, aten.permute.default, x, [0, 3, 1, 2])
    with inductor.fake_tensors():
        example = fake(y).permute(0, 3, 1, 2)
    node = add_site(y, site, (channels_second, weight, bias), [example])
    replace(y, emit(y, aten.permute.default, result(node, 0), [0, 2, 3, 1]))


def _site(x: Node, weight: Node, bias: Any, y: Node) -> Site | None:
    """None unless `x` and `y` are images with their channels last, and kgen is the quicker."""
    tensors = [x, weight, y, *([] if bias is None else [bias])]
    if not all(is_ordinary(each) and dtype_name(each) == dtype_name(y) for each in tensors):
        return None
    out_channels, in_channels = map(constant_size, fake(weight).shape)
    if dtype_name(y) not in DTYPES or not in_channels or not out_channels or (fake(x).ndim, fake(y).ndim) != (4, 4):
        return None
    batch, height, width, _ = fake(x).shape
    expected = {x: (batch, height, width, in_channels), y: (batch, height, width, out_channels), bias: (out_channels,)}
    if not all(each is None or has_shape(each, shape) for each, shape in expected.items()):
        return None
    args = {"in_channels": in_channels, "out_channels": out_channels, "kernel_size": 1}
    site, unbiased = (
        Site(
            make_layer("conv2d", args | {"bias": has_bias}),
            "forward",
            dtype_name(y),
            (batch, in_channels, height, width),
        )
        for has_bias in (bias is not None, False)
    )
    saved_us, layouts = fusion_saves_us(y), ("channels_last", "channels_last")
    if not saved_us or not kgen_should_run(site, x):
        return None
    return (
        site
        if EPILOGUE_SLOWDOWN * costs.kernel_us(site, *layouts) < costs.pytorch_us(unbiased, *layouts) + saved_us
        else None
    )


def _weight_of(transposed: Node) -> Node | None:
    """A parameter or its cast, whose rows are the output channels. A site takes it with these two dimensions."""
    if transposed.target is not aten.permute.default or list(fake(transposed.args[1])) != [1, 0]:
        return None
    weight = transposed.all_input_nodes[0]
    parameter = weight.all_input_nodes[0] if weight.target is CAST else weight
    return weight if parameter.op in ("placeholder", "get_attr") else None
