"""Rough times in µs, which decide whether elementwise work runs in a layer's kernel or in a pass of its own.

The rates are an H100's. Only their ratios matter, and those differ little between GPUs.
"""

import math
from collections.abc import Iterable

from torch.fx import Node

from kgen.compile.frames import layout_of
from kgen.compile.nodes import example_shape, fake
from kgen.compile.sites import Site
from kgen.generator import H100, default_config, predicted_us
from kgen.nn.settings import allows_tf32
from kgen.ops import Conv, Expression, Fusion
from kgen.problems import Problem

LAUNCH_US = 4.0  # of one more kernel
BYTES_PER_US = 3e6
INSTRUCTIONS_PER_US = 3e7
TENSOR_FLOPS_PER_US = {"float32": 4e8, "float16": 8e8, "bfloat16": 8e8}
TILE_CHANNELS = 128  # a prologue is computed again for each such tile of output channels
HIDING_SHARE = 0.5  # of the tensor cores' time, during which a prologue runs for free
LEAST_VISIBLE_SHARE = 0.3  # of a prologue's own time
LOAD_INSTRUCTIONS = 2  # for an operand that changes along a row
HELD_ROW = 4096  # the longest row that a norm's kernel finds again in registers or in the L1 cache
QUICK_FULL_OPERANDS = 2  # more of them shrink an epilogue's tile


def elements(node: Node) -> int:
    return math.prod(example_shape(fake(node).shape))


def traffic_us(nodes: Iterable[Node]) -> float:
    """To read or to write these tensors once."""
    return sum(elements(node) * fake(node).dtype.itemsize for node in nodes) / BYTES_PER_US


def own_pass_us(node: Node) -> float:
    """For a kernel to write the tensor, and for its reader to read it back. What the kernel reads is not counted."""
    return LAUNCH_US + 2 * traffic_us([node])


def prologue_us(site: Site, input_: Node, prologue: Expression, x_dtype: str) -> float:
    """The time that its arithmetic adds to the layer's kernel. `x_dtype` is that of the tensor it starts from."""
    layer = site.layer
    if not isinstance(layer, Conv) or site.pass_ == "grad_weight":
        return _modelled_prologue_us(site, layout_of(input_), Fusion(prologue, input_dtype=x_dtype))
    tiles = math.ceil((layer.group_out if site.pass_ == "forward" else layer.group_in) / TILE_CHANNELS)
    inner_axis = "c" if layout_of(input_) == "channels_last" else "l"
    loads = sum(inner_axis in operand.axes or "l" in operand.axes for operand in prologue.operands)
    own = tiles * elements(input_) * (prologue.instructions + LOAD_INSTRUCTIONS * loads) / INSTRUCTIONS_PER_US
    multiplying = layer.flops(site.example_shape) / TENSOR_FLOPS_PER_US[site.dtype] if layer.family == "dense" else 0
    return max(own - HIDING_SHARE * multiplying, LEAST_VISIBLE_SHARE * own)


def _modelled_prologue_us(site: Site, layout: str, fusion: Fusion) -> float:
    """Where the time depends on the tiling, the kernel's cost model knows it.

    Few of a weight gradient's warps run the prologue, and a pool repeats it where its threads' windows overlap.
    """
    shape, fused = site.example_shape, Problem(site.layer, site.dtype, layout, allows_tf32(), site.pass_, fusion=fusion)

    def beyond_traffic_us(problem: Problem) -> float:
        total = predicted_us(problem, default_config(problem, H100, shape), H100, shape)
        return total - problem.nbytes(shape) / BYTES_PER_US

    return max(beyond_traffic_us(fused) - beyond_traffic_us(fused.plain), 0)


def epilogue_us(operands: list[Node], results: list[Node]) -> float:
    """The traffic of its full-size tensors."""
    return traffic_us([*operands, *results, *operands[QUICK_FULL_OPERANDS:]])
