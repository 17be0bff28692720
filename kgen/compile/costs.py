"""Rough times in µs, which decide whether elementwise work runs in a layer's kernel or in a pass of its own.

The rates are an H100's. Only their ratios matter, and those differ little between GPUs.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from torch.fx import Node

from kgen.compile.frames import layout_of
from kgen.compile.nodes import example_shape, fake
from kgen.compile.sites import Site
from kgen.generator import H100, predicted_us, pytorch_time, spaces
from kgen.generator.defaults import best_guess
from kgen.generator.sizes import round_up
from kgen.nn.settings import allows_tf32
from kgen.ops import Conv, Expression, Fusion, Shape
from kgen.ops.precision import at_precision
from kgen.problems import Problem

LAUNCH_US = 4.0  # of one more kernel
ALLOCATION_US = 1.0  # of one more result
BYTES_PER_US = 3e6
TILE_CHANNELS = 192  # a prologue is computed again for each such tile of output channels
# Few of a tensor-core kernel's warps run the prologue, so they soon hold up the others.
PROLOGUE_INSTRUCTIONS_PER_US = 2.1e7
CONVERTING_INSTRUCTIONS = 2  # to float32 and back
HIDDEN_INSTRUCTIONS = 3  # a prologue this short is mostly hidden, as is any under the long products of TF32
HIDING_TAPS, VISIBLE_SHARE = 7, 1 / 3
LOAD_INSTRUCTIONS = 2  # for an operand that changes along a row
INDUCTOR_INSTRUCTIONS_PER_US = 1.2e7  # its sine and cosine take twice as many as kgen counts
LEAST_PROLOGUE_US = 1e-3
HELD_ROW = 4096  # the longest row that a norm's kernel finds again in registers or in the L1 cache
FLOAT64_PRODUCTS_PER_US, FLOAT64_TILE = 1e7, 32  # cuBLAS computes whole tiles of a small matrix
QUICK_FULL_OPERANDS = 2  # more of them shrink an epilogue's tile


def elements(node: Node) -> int:
    return math.prod(example_shape(fake(node).shape))


def traffic_us(nodes: Iterable[Node]) -> float:
    """To read or to write these tensors once."""
    return sum(elements(node) * fake(node).dtype.itemsize for node in nodes) / BYTES_PER_US


def own_pass_us(node: Node) -> float:
    """For a kernel to write the tensor, and for its reader to read it back. What the kernel reads is not counted."""
    return LAUNCH_US + 2 * traffic_us([node])


def inductor_us(sources: list[Node], instructions: int) -> float:
    """For its kernels to read these full-size tensors, and to spend that many instructions on each element."""
    most = max(map(elements, sources), default=0)
    return max(traffic_us(sources), most * instructions / INDUCTOR_INSTRUCTIONS_PER_US)


def holds_its_input(reduction: Node) -> bool:
    """Whether its rows are short. Inductor reads a long row a second time to normalise it."""
    reduced = fake(reduction)[0] if isinstance(fake(reduction), tuple | list) else fake(reduction)
    return elements(reduction.all_input_nodes[0]) <= math.prod(example_shape(reduced.shape)) * HELD_ROW


def window_products_us(positions: int, window: int) -> float:
    """To write a layer's windows in float64, and multiply them by themselves. That takes about three more kernels."""
    products_us = round_up(window, FLOAT64_TILE) ** 2 / FLOAT64_PRODUCTS_PER_US
    return 3 * LAUNCH_US + positions * (2 * 8 * window / BYTES_PER_US + products_us)


def prologue_us(site: Site, input_: Node, prologue: Expression, x_dtype: str) -> float:
    """The time that its arithmetic adds to the layer's kernel. `x_dtype` is that of the tensor it starts from."""
    if not prologue.steps and x_dtype == site.dtype:
        return 0
    layer, layout = site.layer, site.layout or layout_of(input_)
    fusion = Fusion(prologue, input_dtype=x_dtype if x_dtype != site.dtype else None)
    if not isinstance(layer, Conv) or layer.family != "dense" or site.pass_ == "grad_weight":
        return _modelled_prologue_us(site, layout, fusion)
    prologue = at_precision(fusion, site.dtype != "float32" or allows_tf32()).prologue or prologue
    tiles = math.ceil((layer.group_out if site.pass_ == "forward" else layer.group_in) / TILE_CHANNELS)
    inner_axis = "c" if layout == "channels_last" else "l"
    loads = sum(inner_axis in operand.axes or "l" in operand.axes for operand in prologue.operands)
    instructions = prologue.instructions + LOAD_INSTRUCTIONS * loads
    us = tiles * elements(input_) * (instructions + CONVERTING_INSTRUCTIONS) / PROLOGUE_INSTRUCTIONS_PER_US
    has_long_products = site.dtype == "float32" and layer.row.kernel_size >= HIDING_TAPS
    us *= VISIBLE_SHARE if instructions <= HIDDEN_INSTRUCTIONS or has_long_products else 1
    # The quickest 2D kernels copy their input asynchronously, which a prologue rules out.
    return max(us, _modelled_prologue_us(site, layout, fusion)) if site.is_conv2d else us


def _modelled_prologue_us(site: Site, layout: str, fusion: Fusion) -> float:
    """Where the time depends on the tiling, the kernel's cost model knows it.

    Few of a weight gradient's warps run the prologue, and a pool repeats it where its threads' windows overlap. The
    quickest depthwise kernels take only some prologues.
    """
    layer, shape = site.layer, site.example_shape
    keeps_layout = isinstance(layer, Conv) and layer.group_in == 1 and site.pass_ == "forward"
    plain = site.problem(layout, site.wanted_layout if site.layout else layout if keeps_layout else "")

    def beyond_traffic_us(problem: Problem) -> float:
        return _best_guess_us(problem, shape) - problem.nbytes(shape) / BYTES_PER_US

    # Never nothing: where an earlier layer's epilogue can do the same work, it should.
    return max(beyond_traffic_us(replace(plain, fusion=fusion)) - beyond_traffic_us(plain), LEAST_PROLOGUE_US)


def kernel_us(site: Site, layout: str, output_layout: str) -> float:
    """Of its plain pass in those layouts."""
    return _best_guess_us(site.problem(layout, output_layout), site.example_shape)


def fused_kernel_us(site: Site, layout: str, output_layout: str) -> float:
    """With all that it fuses. The epilogue's full-size operands have the layout of its results."""
    fusion = site.fusion
    if epilogue := fusion.epilogue:
        operands = tuple(replace(each, layout=output_layout) if each.is_full else each for each in epilogue.operands)
        fusion = replace(fusion, epilogue=replace(epilogue, operands=operands))
    return _best_guess_us(site.problem(layout, output_layout, fusion), site.example_shape)


def pytorch_us(site: Site, layout: str, output_layout: str) -> float:
    """Of the same pass in PyTorch."""
    return pytorch_time.pytorch_us(site.problem(layout, output_layout), site.example_shape)


@lru_cache(maxsize=4096)
def _best_guess_us(problem: Problem, shape: Shape) -> float:
    return predicted_us(problem, best_guess(problem, H100, shape), H100, shape) if spaces(problem, H100) else math.inf


def epilogue_us(operands: list[Node], results: list[Node]) -> float:
    """For its full-size tensors."""
    return traffic_us([*operands, *results, *operands[QUICK_FULL_OPERANDS:]]) + ALLOCATION_US * (len(results) - 1)
