"""Gathers the work on a graph's convolution weights into two launches: one for norms and casts, one for packing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from kgen.compile import inductor, sites
from kgen.compile.frames import weight_layout_of
from kgen.compile.launch_weights import DerivedWeights
from kgen.compile.nodes import CAST, arguments_of, aten, constant_size, dtype_name, example_shape, fake
from kgen.generator.conv.derived_weights import MOST_WEIGHTS
from kgen.nn.layouts import same_order
from kgen.ops import DTYPES, Shape, dense_strides


@dataclass(frozen=True)
class _Weight:
    node: Node
    parameter: Node
    gains: Node | None = None
    norms: Node | None = None


def derive_weights(graph: torch.fx.Graph, barrier: Node) -> None:
    """Also those of the layers that stay with cuDNN, each of which would otherwise take a kernel of Inductor's."""
    found = ((node, sites.site_of(node) or sites.declined_site(node)) for node in graph.nodes)
    convolutions = [node for node, site in found if site and _reads_weight(site) and node < barrier]
    groups: dict[Any, list[_Weight]] = defaultdict(list)
    for node in dict.fromkeys(node.args[1] for node in convolutions):
        if weight := _match(node):
            groups[fake(weight.parameter).device, dtype_name(weight.parameter), dtype_name(weight.node)].append(weight)
    for group in groups.values():
        for start in range(0, len(group), MOST_WEIGHTS):
            _replace(graph, group[start : start + MOST_WEIGHTS])


def share_packing(graph: torch.fx.Graph, barrier: Node) -> None:
    """Marks the tensor-core layers whose weights are there from the start, so that one launch can pack them."""
    if inductor.config.triton.cudagraphs:  # Inductor may cut the program into parts, which can pass on only tensors
        return
    convolutions = [(node, site) for node, site in sites.sites_in(graph) if _reads_weight(site) and node < barrier]
    # A 2D stem runs on tensor cores too. A layer that packs nothing still gains the group's quicker launch.
    chosen = [
        site
        for node, site in convolutions
        if (site.layer.family == "dense" or site.is_conv2d) and _is_ready(node.args[1])
    ]
    for site in chosen:
        site.shares_packing = len(chosen) > 1


@inductor.lowering
def kgen_weights(*parameters: inductor.Buffer | None) -> list[inductor.Buffer | None]:
    """The target of the node that derives them. It takes and gives what `DerivedWeights.run` does."""
    node = inductor.node_being_lowered()
    examples, first, described = fake(node), node.all_input_nodes[0], described_weights(node)
    layouts = [each for *_, layout in described for each in (layout, "contiguous")]  # of parameters and results alike
    dtype = str(examples[0].dtype).removeprefix("torch.")
    maker = inductor.Definition(DerivedWeights, (described, dtype_name(first), dtype, str(fake(first).device)))
    dense = [None if p is None else inductor.in_layout(p, each) for p, each in zip(parameters, layouts, strict=True)]
    call = inductor.PythonCall(maker, None, dense)
    pairs = enumerate(zip(examples, layouts, strict=True))
    return [None if each is None else call.result(index, *_kind(each, layout)) for index, (each, layout) in pairs]


def _kind(example: torch.Tensor, layout: str) -> tuple[torch.dtype, Shape, Shape]:
    """Its dtype, shape and strides. Strides of size-1 axes are the fake value's, so that saving it needs no view."""
    shape, strides = example_shape(example.shape), example_shape(example.stride())
    dense = dense_strides(shape, layout)
    return example.dtype, shape, strides if same_order(shape, strides, dense) else dense


def described_weights(node: Node) -> list[tuple[Shape, bool, str]]:
    """As `DerivedWeights` takes them."""
    pairs: Any = zip(node.args[0::2], node.args[1::2], strict=True)
    return [(example_shape(fake(each).shape), gains is not None, weight_layout_of(each)) for each, gains in pairs]


def _reads_weight(site: sites.Site) -> bool:
    return site.has_weights and site.pass_ != "grad_weight"


def _is_ready(weight: Any) -> bool:
    return weight.op == "placeholder" or any(each.target is kgen_weights for each in weight.all_input_nodes)


def _replace(graph: torch.fx.Graph, group: Sequence[_Weight]) -> None:
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        node = graph.call_function(kgen_weights, tuple(each for w in group for each in (w.parameter, w.gains)))
    node.meta["val"] = []
    for weight in group:
        example = fake(weight.node)
        with inductor.fake_tensors():
            norms = example.new_empty((example.shape[0], *[1] * (example.ndim - 1)), dtype=torch.float32)
        node.meta["val"] += [example, norms if weight.gains else None]
    replaced = set()
    for index, weight in enumerate(group):
        sites.replace(weight.node, sites.result(node, 2 * index))
        # The backward pass reads the norms.
        if weight.norms and weight.norms.users and weight.norms not in replaced:
            old, new = fake(weight.norms), fake(node)[2 * index + 1]
            if (old.dtype, example_shape(old.shape)) == (new.dtype, example_shape(new.shape)):
                replaced.add(weight.norms)
                sites.replace(weight.norms, sites.result(node, 2 * index + 1))


def _match(node: Any) -> _Weight | None:
    """A cast of a parameter, or v * (g / sum(v ** 2) ** 0.5) with casts anywhere."""
    source = _uncast(node)
    if source is not node and _is_parameter(source):
        return _Weight(node, source)
    if source.target is not aten.mul.Tensor or (scale := _argument(source, 1)).target is not aten.div.Tensor:
        return None
    parameter, gains, norms = _argument(source, 0), _argument(scale, 0), _argument(scale, 1)
    if not _is_parameter(parameter) or not _is_parameter(gains) or fake(gains).dtype != fake(parameter).dtype:
        return None
    shape = example_shape(fake(parameter).shape)
    rows = (shape[0], *[1] * (len(shape) - 1))
    if any(example_shape(fake(each).shape) != rows for each in (gains, norms)):
        return None
    return _Weight(node, parameter, gains, norms) if _is_norm_of_rows(norms, parameter) else None


def _is_norm_of_rows(node: Node, parameter: Node) -> bool:
    """It has one value for each row. For float16, PyTorch flattens the rows first."""
    root = _unreshaped(node)
    if root.target is not aten.pow.Tensor_Scalar or root.args[1] != 0.5:
        return False
    total = _argument(root, 0)
    if (
        total.target is not aten.sum.dim_IntList
        or (squares := _argument(total, 0)).target is not aten.pow.Tensor_Scalar
    ):
        return False
    shape = example_shape(fake(squares).shape)
    summed = sorted(dim % len(shape) for dim in arguments_of(total)["dim"] or ())
    is_by_row = summed == list(range(1, len(shape))) and shape[0] == fake(parameter).shape[0]
    return is_by_row and bool(squares.args[1] == 2) and _unreshaped(_argument(squares, 0)) is parameter


def _is_parameter(node: Node) -> bool:
    """Any dense input of the graph that has a fixed size will do."""
    if node.op != "placeholder" or not isinstance(tensor := fake(node), torch.Tensor):
        return False
    is_fixed = all(constant_size(size) for size in tensor.shape)
    is_dense = is_fixed and (tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last))
    return dtype_name(node) in DTYPES and is_dense


def _argument(node: Node, index: int) -> Node:
    """Without its casts. For a number it gives the node itself, which then matches nothing."""
    argument = node.args[index]
    return _uncast(argument) if isinstance(argument, Node) else node


def _unreshaped(node: Node) -> Node:
    while node.target is aten.reshape.default:
        node = _argument(node, 0)
    return node


def _uncast(node: Node) -> Node:
    while node.target is CAST and dtype_name(node) in DTYPES:
        node = node.all_input_nodes[0]
    return node
