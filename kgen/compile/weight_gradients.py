"""What follows weight gradients: casts go into their kernels, and the backward of weight norm into one launch."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from kgen.compile import inductor, sites
from kgen.compile.launch_weights import WeightNormBackward
from kgen.compile.nodes import CAST, constant_size, dtype_name, example_shape, fake, is_ordinary
from kgen.generator.conv.weight_grad.norm_gradients import MOST_NORMS
from kgen.ops import DTYPES, MAX_EXTENT, Expression, dense_strides
from kgen.private import weight_norm_backward

NORM_BACKWARD = weight_norm_backward.default


def fuse_result_casts(node: Node, site: sites.Site) -> None:
    """Where dw or dbias is only cast, the kernel rounds its float32 sums straight to that dtype."""
    for index, item in sites.items(node).items():
        cast = next(iter(item.users)) if len(item.users) == 1 else None
        if cast is None or cast.target is not CAST or (dtype := dtype_name(cast)) not in DTYPES:
            continue
        if index == 0:
            site.fusion = replace(site.fusion, epilogue=Expression((), (), (("x", dtype),)))
        else:
            site.fusion = replace(site.fusion, bias_dtype=dtype)
        item.meta["val"] = fake(node)[index] = fake(cast)
        sites.replace(cast, item)


def join_norm_gradients(graph: torch.fx.Graph, barrier: Node) -> None:
    groups: dict[Any, list[Node]] = defaultdict(list)
    later: set[Node] = set()  # what follows from a joined node cannot run in the same launch
    for node in graph.nodes:
        if node is barrier:
            break
        if not later.isdisjoint(node.all_input_nodes):
            later.add(node)
        elif node.target is NORM_BACKWARD and _fits_kernel(node):
            later.add(node)
            groups[fake(node.args[0]).device, fake(node.args[0]).dtype].append(node)
    for group in groups.values():
        for start in range(0, len(group), MOST_NORMS):
            _join(group[start : start + MOST_NORMS])
    if groups:
        inductor.stable_topological_sort(graph)


@inductor.lowering
def kgen_norm_gradients(*tensors: inductor.Buffer) -> list[inductor.Buffer]:
    """The target of the joined node. It takes and gives what `WeightNormBackward.run` does."""
    node = inductor.node_being_lowered()
    first, shapes = node.all_input_nodes[0], [example_shape(each.shape) for each in fake(node)]
    maker = inductor.Definition(WeightNormBackward, (shapes, dtype_name(first), str(fake(first).device)))
    call = inductor.PythonCall(maker, None, [inductor.in_layout(each) for each in tensors])
    dtype = fake(first).dtype
    return [call.result(index, dtype, shape, dense_strides(shape, "contiguous")) for index, shape in enumerate(shapes)]


def _fits_kernel(node: Node) -> bool:
    if node.kwargs or node.args[4] != 0 or any(user.target is not operator.getitem for user in node.users):
        return False
    tensors = [fake(each) for each in node.args[:4]]
    if not all(map(is_ordinary, node.args[:4])) or any(constant_size(n) is None for t in tensors for n in t.shape):
        return False
    dw, v, g, norms = tensors
    return (
        dw.dtype == v.dtype == g.dtype
        and dtype_name(node.all_input_nodes[0]) in DTYPES
        and norms.dtype == torch.float32
        and g.numel() == norms.numel() == v.shape[0] <= MAX_EXTENT // MOST_NORMS
        and v.numel() // v.shape[0] <= MAX_EXTENT
    )


def _join(group: Sequence[Node]) -> None:
    with group[-1].graph.inserting_after(group[-1]):
        joined = group[-1].graph.call_function(kgen_norm_gradients, tuple(t for node in group for t in node.args[:4]))
    joined.meta["val"] = [each for node in group for each in fake(node)]
    for position, node in enumerate(group):
        for index, item in sites.items(node).items():
            sites.replace(item, sites.result(joined, 2 * position + index))
