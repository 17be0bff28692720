"""Chooses the layouts between a graph's 2D layers, and holds Inductor to them.

The choice is made before fusion, whose costs depend on it. The nodes' fake values keep eager mode's strides, because
some ops, such as `as_strided`, take their meaning from those.
"""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from kgen.compile import costs, inductor
from kgen.compile.frames import layout_of
from kgen.compile.layout_groups import Group, PlanarPass, find_groups, is_saved_freely, planar_passes
from kgen.compile.nodes import aten, example_shape, fake
from kgen.compile.readers import is_inlined, is_view
from kgen.compile.sites import items, site_of, sites_in
from kgen.ops import LAYOUTS, Conv

Plan = Mapping[Group, str]
_SLICES = (aten.slice.Tensor, aten.select.int, aten.split.Tensor, aten.split_with_sizes.default)


def plan_layouts(graph: torch.fx.Graph) -> set[Node]:
    """Sets `layout` and `wanted_layout` of each 2D site, and gives the tensors that will be channels-last."""
    passes = planar_passes(graph)
    if not any(isinstance(each.site.layer, Conv) for each in passes):
        return set()
    groups = find_groups(passes)
    plans = _plans(list(dict.fromkeys(groups.values())))
    plan = min(plans, key=lambda each: _plan_us(each, passes, groups)) if len(plans) > 1 else plans[0]
    for each in passes:
        each.site.layout, each.site.wanted_layout = _layouts(each, plan, groups)
    output = graph.output_node()
    output.meta["kgen_saved_layouts"] = {
        index: plan[groups[node]]
        for index, node in enumerate(inductor.outputs_of(output))
        if node in groups and is_saved_freely(node)
    }
    return {node for node, group in groups.items() if plan[group] == "channels_last"}


def enforce_layouts(graph: torch.fx.Graph) -> None:
    """Runs after fusion. Without it, Inductor would go back to eager mode's layouts."""
    passes = [each for each in planar_passes(graph) if each.site.layout]
    for each in passes:
        if each.is_pytorchs:
            _steer_pytorchs_layer(each)
            continue
        read = each.ends if each.site.pass_ == "grad_weight" else each.ends[:1]
        for index, layout in enumerate((each.site.layout, each.site.wanted_layout)[: len(read)]):
            tensor: Any = each.node.args[index]
            if is_inlined(tensor) and layout_of(tensor) != layout:
                # For all its readers, since the first view of it would settle its strides.
                _pin_for_all(tensor, layout)
    output = graph.output_node()
    wanted = output.meta.pop("kgen_saved_layouts", {}) | _weight_gradient_layouts(graph)
    for index, node in enumerate(inductor.outputs_of(output)):
        if index in wanted and layout_of(node) != wanted[index]:
            inductor.set_output(output, index, pinned(node, wanted[index], _in_layout(node, wanted[index])))
        elif passes and isinstance(node, Node) and is_view(node):
            _keep_view_strides(node)


@inductor.lowering
def kgen_laid_out(tensor: inductor.Buffer) -> inductor.Buffer:
    """The target of a node that gives its argument in memory, in a layout that its fake value need not have."""
    layout = inductor.node_being_lowered().meta["kgen_layout"]
    return inductor.boxed(inductor.in_layout(tensor, layout))


def _plans(groups: list[Group]) -> list[Plan]:
    """Eager mode's layouts; channels-last where that needs no copy; and channels-last wherever layers meet."""

    def unless_fixed(group: Group, layout: str) -> str:
        return max(LAYOUTS, key=group.fixed.__getitem__) if any(group.fixed.values()) else layout

    plans = [
        {group: unless_fixed(group, group.eager_layout) for group in groups},
        {group: unless_fixed(group, "channels_last") for group in groups},
        {group: "channels_last" if group.end_count > 1 else unless_fixed(group, "channels_last") for group in groups},
    ]
    return [plan for index, plan in enumerate(plans) if plan not in plans[:index]]


def _plan_us(plan: Plan, passes: list[PlanarPass], groups: Mapping[Node, Group]) -> float:
    copies = sum(sum(group.fixed.values()) - group.fixed[layout] for group, layout in plan.items())
    return copies + sum(
        (costs.pytorch_us if each.is_pytorchs else costs.kernel_us)(each.site, *_layouts(each, plan, groups))
        for each in passes
    )


def _layouts(each: PlanarPass, plan: Plan, groups: Mapping[Node, Group]) -> tuple[str, str]:
    """An end that lies alike in both layouts follows the other."""
    first, second = (plan[groups[end]] if end in groups else "" for end in each.ends)
    return first or second or "channels_last", second or first or "channels_last"


def _steer_pytorchs_layer(each: PlanarPass) -> None:
    """Inductor gives a convolution the strides of its fake input."""
    x, y = each.ends
    if layout_of(x) != each.site.layout:
        _pin_for_all(y, each.site.layout)  # so that no later fake value changes
        y.update_arg(0, pinned(x, each.site.layout, _in_layout(x, each.site.layout)))


def _keep_view_strides(view: Node) -> None:
    """Inductor keeps only the order of a returned view's strides. A slice's gaps stay if its base's layout does."""
    is_sliced = view.target in _SLICES
    while is_view(base := view.all_input_nodes[0]):
        view, is_sliced = base, is_sliced or base.target in _SLICES
    writer = base.all_input_nodes[0] if base.target is operator.getitem else base
    if (site_of(writer) or writer.target is kgen_laid_out) and fake(base).ndim == 4 and is_sliced:
        view.replace_input_with(base, pinned(base, layout_of(base), fake(base)))


def _weight_gradient_layouts(graph: torch.fx.Graph) -> dict[int, str]:
    """By output. Autograd would copy a gradient whose strides are not its parameter's."""
    layouts = {
        items(node).get(0): site.weight_layout
        for node, site in sites_in(graph)
        if site.pass_ == "grad_weight" and site.weight_layout
    }
    outputs = enumerate(inductor.outputs_of(graph.output_node()))
    return {index: layouts[node] for index, node in outputs if isinstance(node, Node) and node in layouts}


def pinned(node: Node, layout: str, example: torch.Tensor) -> Node:
    """A new node after this one, which puts it in memory in that layout. `example` is its fake value."""
    is_input = node.op == "placeholder"
    with node.graph.inserting_after(node.graph.find_nodes(op="placeholder")[-1] if is_input else node):
        pin = node.graph.call_function(kgen_laid_out, (node,))
    pin.meta.update(val=example, kgen_layout=layout)
    return pin


def _pin_for_all(node: Node, layout: str) -> None:
    pin = pinned(node, layout, fake(node))
    node.replace_all_uses_with(pin, lambda user: user is not pin)


def _in_layout(node: Node, layout: str) -> torch.Tensor:
    """A fake value. It shares the node's storage where the real one may, so that Inductor does not overwrite that."""
    memory_format = torch.channels_last if layout == "channels_last" else torch.contiguous_format
    with inductor.fake_tensors():
        old, new = fake(node), torch.empty_like(fake(node), memory_format=memory_format)
        return new if 0 in example_shape(old.stride()) else old.as_strided(new.shape, new.stride())
