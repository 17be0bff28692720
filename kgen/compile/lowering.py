"""Settles each site's layouts, and writes its launch into Inductor's program."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node

from kgen.compile import inductor
from kgen.compile.custom_op import lower_to_custom_op
from kgen.compile.frames import layout_of
from kgen.compile.inductor import Buffer, Definition, Item, PythonCall
from kgen.compile.launch import CompiledLayer, compile_ahead
from kgen.compile.launch_weights import PackedLayers
from kgen.compile.nodes import fake
from kgen.compile.sites import Site, site_of
from kgen.ops import LAYOUTS, Conv, Expression, Operand

Sizes = Sequence[Any]  # SymPy expressions


def lower(node: Node, given: Sequence[Buffer | None]) -> list[Buffer | None]:
    site, tensors = site_of(node), list(given)
    assert site is not None
    layout, x_strides = _arrange_input(node, site, tensors)
    fusion = replace(site.fusion, epilogue=site.fusion.epilogue and _arrange_epilogue(node, site, tensors))
    output_layout = site.wanted_layout if site.is_conv2d else _output_layout(site, layout, fusion.epilogue)
    if site.is_conv2d and site.pass_ == "grad_weight":
        tensors[1], output_layout = _in_a_layout(tensors[1], site.wanted_layout)
    problem = site.problem(layout, output_layout, fusion)
    operands, weight_stride = problem.operands(site.example_shape), None
    for index, (operand, tensor) in enumerate(zip(operands, tensors, strict=False)):
        if operand is None or tensor is None or index in site.like_input:
            continue
        if operand.name == "w":
            tensors[index], weight_stride = _arrange_weight(tensor, operand.layout)
        else:
            tensors[index] = inductor.as_vector(inductor.in_layout(tensor, operand.layout))
    device = fake(node.all_input_nodes[0]).device
    compile_ahead(problem, site.example_shape, device, site.is_dynamic)
    shape = [inductor.as_expression(size) for size in site.shape]
    arguments: dict[str, Any] = {"problem": json.dumps(problem.to_json()), "device": str(device)}
    arguments |= {"example_shape": site.example_shape, "dynamic": site.is_dynamic, "name": site.name}
    results = [
        each and _kind(each, example) for each, example in zip(operands[len(tensors) :], fake(node), strict=True)
    ]
    if not inductor.writes_python():
        return lower_to_custom_op(arguments, (shape, x_strides, weight_stride), tensors, results)
    only_result = results[0] if len(results) == 1 else None
    layer = Definition(CompiledLayer, [*arguments.values(), only_result is not None])
    call = _call(site, layer, (shape, x_strides, weight_stride), tensors, only_result)
    if only_result:
        return [call.own_result()]
    return [kind and call.result(index, *kind) for index, kind in enumerate(results)]


def _kind(result: Operand, example: Any) -> tuple[Any, Sizes, Sizes]:
    """A result's dtype, sizes and strides."""
    sizes = [inductor.as_expression(size) for size in example.shape]
    return example.dtype, sizes, inductor.dense_strides(sizes, result.layout)


def _call(site: Site, layer: Definition, sizes: Any, tensors: list[Buffer], only_result: Any) -> PythonCall:
    """A layer whose weights can be packed with others' gets its function and its weight from that packing."""
    if not site.shares_packing or sizes[2] is not None or inductor.is_computed(tensors[1]):
        return PythonCall(layer, sizes, tensors, only_result)
    groups, device = inductor.graph_state(), str(tensors[0].get_device())
    if device in groups:
        groups[device].add_arguments(sizes, tensors[1:2])
        groups[device].callee.arguments.append(layer)
        groups[device].sizes.append(sizes)
    else:
        groups[device] = PythonCall(Definition(PackedLayers, [layer]), [sizes], tensors[1:2])
    function, weight = (Item(groups[device], part, len(groups[device].sizes) - 1) for part in range(2))
    # The packing's results hold the real weight where they need it, but Inductor must know not to overwrite it yet.
    return PythonCall(function, None, [tensors[0], weight, *tensors[2:]], only_result, also_reads=tensors[1:2])


def _arrange_input(node: Node, site: Site, tensors: list[Buffer]) -> tuple[str, Sizes | None]:
    """The first input's layout, and its strides if it is a slice. It is copied only if no kernel can read it."""
    alike, sizes = site.like_input, tensors[0].get_size()
    if site.is_conv2d:
        tensors[0], layout = _in_a_layout(tensors[0], site.layout)
        layout = site.layout if site.keeps_layout else layout
    elif site.pass_ == "grad_input" and site.has_weights:
        layout = "contiguous"
    else:
        # A max pool's gradient follows its saved offsets, since Inductor can often compute dy in either layout.
        leader = int(site.pass_ == "grad_input" and tensors[1] is not None)
        tensors[leader], layout = _in_a_layout(tensors[leader], site.layout or _eager_layout(node, leader))
        layout, _ = site.layer.layouts(site.pass_, layout, None)
    if site.pass_ != "grad_input" and site.layer.takes_sliced_input:
        found = [inductor.realize(tensors[index])[1] for index in alike]
        strides = found[0]
        is_shared = strides and all(each and _same_strides(sizes, each, strides) for each in found)
        if strides and is_shared and _is_readable_slice(sizes, strides, layout):
            for index in alike:
                tensors[index] = inductor.realize(tensors[index])[0]
            return layout, strides
    for index in alike:
        tensors[index] = inductor.in_layout(tensors[index], layout)
    return layout, None


def _arrange_epilogue(node: Node, site: Site, tensors: list[Buffer]) -> Expression:
    """The epilogue with the layouts that its full-size operands have."""
    assert site.fusion.epilogue is not None
    operands, planned = list(site.fusion.epilogue.operands), site.layout and site.wanted_layout
    for index, operand in enumerate(operands):
        if operand.is_full:
            position = len(tensors) - len(operands) + index
            tensors[position], layout = _in_a_layout(tensors[position], planned or _eager_layout(node, position))
            operands[index] = replace(operand, layout=layout)
    return replace(site.fusion.epilogue, operands=tuple(operands))


def _arrange_weight(weight: Buffer, layout: str) -> tuple[Buffer, Sizes | None]:
    """Also gives the stride of its first axis, if it is expanded or a slice."""
    (weight, strides), sizes = inductor.realize(weight), weight.get_size()
    dense = inductor.dense_strides(sizes, layout)
    if strides and _same_strides(sizes[1:], strides[1:], dense[1:]):
        return weight, None if _same_strides(sizes, strides, dense) else strides[:1]
    return inductor.in_layout(weight, layout), None


def _output_layout(site: Site, layout: str, epilogue: Expression | None) -> str:
    """Unless it is planned, what its readers or its operands prefer, where the kernel can write that quickly."""
    layer = site.layer
    if site.output_layout:
        return site.output_layout
    if not isinstance(layer, Conv) or not site.can_fuse or 1 in (layer.out_channels, layer.in_channels):
        return ""
    is_transposed = layer.transposed != (site.pass_ == "grad_input") and layer.row.stride > 1
    follows_input = layer.group_in == 1 and layout == "channels_last"
    if not follows_input and (layer.family != "dense" or is_transposed or layer.transposed):
        return ""
    operands = [operand.layout for operand in (epilogue.operands if epilogue else ()) if operand.is_full]
    return site.wanted_layout or next(iter(operands), layout if follows_input else "")


def _in_a_layout(tensor: Buffer, preferred: str) -> tuple[Buffer, str]:
    """The tensor in memory, and its layout. That is the preferred one if it has both, or none yet."""
    (tensor, strides), sizes = inductor.realize(tensor), tensor.get_size()
    for layout in (preferred, *LAYOUTS):
        if strides and _same_strides(sizes, strides, inductor.dense_strides(sizes, layout)):
            return tensor, layout
    if strides:
        return tensor, "channels_last" if strides[1] == 1 and strides[-1] != 1 else "contiguous"
    return tensor, preferred


def _eager_layout(node: Node, position: int) -> str:
    argument = node.args[position]
    assert isinstance(argument, Node)
    return layout_of(argument)


def _is_readable_slice(sizes: Sizes, strides: Sizes, layout: str) -> bool:
    """Whether it has gaps, but none along its innermost axis or between the rows of a plane."""
    if _same_strides(sizes, strides, inductor.dense_strides(sizes, layout)) or 0 in strides:
        return False
    has_whole_planes = len(sizes) == 3 or 1 in sizes[2:] or inductor.always_equal(strides[2], sizes[3] * strides[3])
    return has_whole_planes and inductor.always_equal(strides[1 if layout == "channels_last" else -1], 1)


def _same_strides(sizes: Sizes, a: Sizes, b: Sizes) -> bool:
    return all(size == 1 or inductor.always_equal(m, n) for size, m, n in zip(sizes, a, b, strict=True))
