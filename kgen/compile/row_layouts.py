"""Chooses the layout of the tensors that pass straight from one 1D convolution to others.

Nothing else sees them, so either layout will do. Kernels load contiguous rows slowly where those have an odd length, or
where a layer strides along them, as in wav2vec 2.0. Channels-last may then be quicker. This runs after fusion, and
prices the fused kernels. Other tensors are not priced, since that takes long and they gain nothing on average.
"""

import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from kgen.compile import costs
from kgen.compile.frames import layout_of
from kgen.compile.nodes import example_shape, fake
from kgen.compile.sites import Site, site_of, sites_in
from kgen.ops import Conv

LEAST_TRAFFIC_US = 2  # a smaller tensor gains too little to be worth the time that pricing takes
LEAST_GAIN = 0.03  # of the estimated time

Group = frozenset[Node]  # tensors that share a layout


@dataclass(frozen=True, eq=False)
class _Pass:
    """With the groups of its input and of its results."""

    node: Node
    site: Site
    ends: tuple[Group, Group]

    def us(self, channels_last: Collection[Group]) -> float:
        others = layout_of(self.node.all_input_nodes[0]), self.site.wanted_layout or "contiguous"
        pairs = zip(self.ends, others, strict=True)
        layouts = ("channels_last" if end in channels_last else other for end, other in pairs)
        return costs.fused_kernel_us(self.site, *layouts)


def plan_row_layouts(graph: torch.fx.Graph) -> None:
    """Sets `output_layout` of the sites that write those tensors, if any should be channels-last."""
    passes = _passes(graph)
    free = {end for each in passes for end in each.ends if all(map(_is_free, end)) and any(map(_has_slow_rows, end))}
    passes = [each for each in passes if free.intersection(each.ends)]
    chosen = _without_costly_borders(free, passes)
    if _total_us(passes, chosen) < (1 - LEAST_GAIN) * _total_us(passes, ()):
        for each in passes:
            if each.ends[1] in free:
                each.site.output_layout = "channels_last" if each.ends[1] in chosen else "contiguous"


def _without_costly_borders(channels_last: set[Group], passes: list[_Pass]) -> set[Group]:
    """Moves each change of layout inwards while that is quicker. A thin first layer may be slow at making it."""
    pending = list(passes)
    while pending:
        inner = [end for end in pending.pop().ends if end in channels_last]
        if len(inner) == 1:
            affected, fewer = [each for each in passes if inner[0] in each.ends], channels_last - {inner[0]}
            if _total_us(affected, fewer) <= _total_us(affected, channels_last):
                channels_last = fewer
                pending += affected
    return channels_last


def _total_us(passes: Iterable[_Pass], channels_last: Collection[Group]) -> float:
    return sum(each.us(channels_last) for each in passes)


def _passes(graph: torch.fx.Graph) -> list[_Pass]:
    """A kernel's input shares a layout with its prologue's full-size operands, and its results with its epilogue's."""
    groups, found = dict[Any, Group](), []
    for node, site in sites_in(graph):
        if _is_row_convolution(node):
            inputs: list[Any] = [node.args[index] for index in site.like_input]
            results: list[Any] = [*node.users, *(node.args[index] for index in site.like_result(len(node.args)))]
            for tied in (inputs, results):
                group: Group = frozenset().union(*(groups.get(each, [each]) for each in tied))
                groups |= dict.fromkeys(group, group)
            found.append((node, site, inputs[0], results[0]))
    return [_Pass(node, site, (groups[x], groups[y])) for node, site, x, y in found]


def _is_row_convolution(node: Node) -> bool:
    site = site_of(node)
    return site is not None and isinstance(site.layer, Conv) and site.layer.rank == 1 and site.pass_ == "forward"


def _is_free(tensor: Node) -> bool:
    if tensor.target is not operator.getitem or not _is_row_convolution(tensor.all_input_nodes[0]):
        return False
    is_large = costs.traffic_us([tensor]) >= LEAST_TRAFFIC_US
    return is_large and all(_takes_any_layout(each, tensor) for each in tensor.users)


def _has_slow_rows(tensor: Node) -> bool:
    """For a free tensor."""
    layers = (site.layer for reader in tensor.users if (site := site_of(reader)) and reader.args[0] is tensor)
    is_strided = any(isinstance(each, Conv) and not each.transposed and each.row.stride > 1 for each in layers)
    return is_strided or example_shape(fake(tensor).shape)[2] * fake(tensor).dtype.itemsize % 4 != 0


def _takes_any_layout(reader: Node, tensor: Node) -> bool:
    """Not if the tensor is its weight, or a smaller operand."""
    site = site_of(reader)
    if site is None or not _is_row_convolution(reader):
        return False
    places = {index for index, each in enumerate(reader.args) if each is tensor}
    return places <= {*site.like_input, *site.like_result(len(reader.args))}
