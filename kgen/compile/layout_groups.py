"""Finds the tensors around 2D layers that should all have one layout.

Inductor's kernels are quickest when they write the layout that they read, and so are pools, depthwise layers and cuDNN.
Their inputs and results therefore form a group. A dense layer of kgen's reads one layout and writes another at little
cost, so it separates two groups.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from kgen.compile import costs, inductor
from kgen.compile.frames import layout_of
from kgen.compile.nodes import example_shape, fake, is_ordinary
from kgen.compile.readers import is_exposed, is_inlined, is_reduction, is_view
from kgen.compile.sites import Site, declined_site, items, site_of
from kgen.ops import LAYOUTS


@dataclass(frozen=True)
class PlanarPass:
    """A pass of a 2D layer, with its tensors that follow `Problem.layout` and `Problem.output_layout`."""

    node: Node
    site: Site
    ends: tuple[Node, Node]

    @property
    def is_pytorchs(self) -> bool:
        return site_of(self.node) is None

    @property
    def tied(self) -> list[Node]:
        """Its tensors that must share a layout. A max pool's offsets and indices are among them."""
        if not self.site.has_weights:
            return [*self.node.all_input_nodes, *self.node.users]
        return list(self.ends) if self.is_pytorchs or self.site.keeps_layout else []


@dataclass(eq=False)
class Group:
    eager_layout: str
    # Each tensor, with the stride of the layer's channels in its fake value. That follows them through any view.
    channel_strides: dict[Node, int] = field(default_factory=dict)
    # For each layout, the µs that it would take to copy the tensors that must have it.
    fixed: dict[str, float] = field(default_factory=lambda: dict.fromkeys(LAYOUTS, 0.0))
    end_count: int = 0  # how many of the passes' ends lie in it


def planar_passes(graph: torch.fx.Graph) -> list[PlanarPass]:
    """kgen's, and the convolutions that it has left to PyTorch because that is quicker."""
    found = []
    for node in graph.nodes:
        site = site_of(node) or declined_site(node)
        if site and site.layer.rank == 2:
            other = node if not site_of(node) else node.args[1] if site.pass_ == "grad_weight" else items(node).get(0)
            if isinstance(other, Node):
                found.append(PlanarPass(node, site, (node.all_input_nodes[0], other)))
    return found


def find_groups(passes: list[PlanarPass]) -> dict[Node, Group]:
    """The group of each tensor that has one. A tensor that lies alike in both layouts has none."""
    partners: dict[Node, list[Node]] = {}
    for each in passes:
        tied = [node for node in each.tied if _has_two_layouts(node)]
        for node in tied:
            partners.setdefault(node, []).extend(tied)
    groups: dict[Node, Group] = {}
    ends = [end for each in passes for end in each.ends if _has_two_layouts(end)]
    layers = {each.node for each in passes}
    for end in ends:
        if end not in groups:
            group = _group_around(end, partners)
            groups |= dict.fromkeys(group.channel_strides, group)
            for node, stride in group.channel_strides.items():
                if _is_fixed(node, layers):
                    group.fixed["channels_last" if stride == 1 else "contiguous"] += costs.own_pass_us(node)
        groups[end].end_count += 1
    return groups


def is_saved_freely(node: Node) -> bool:
    """Whether only the backward graph sees this output. That graph is compiled for its real strides, if static."""
    output = next((user for user in node.users if user.op == "output"), None)
    if output is None or node.op == "placeholder" or is_view(node) or fake(node).ndim != 4:
        return False
    is_static = all(isinstance(size, int) for size in fake(node).shape)
    others = (user for user in node.users if user is not output and is_view(user))
    return is_static and not inductor.is_seen_by_caller(output, node) and not any(map(is_exposed, others))


def _has_two_layouts(node: Node) -> bool:
    _, channels, *plane = example_shape(fake(node).shape)
    return channels > 1 and max(plane) > 1


def _group_around(start: Node, partners: dict[Node, list[Node]]) -> Group:
    group = Group(layout_of(start), {start: _strides(start)[1]})
    pending = [start]
    while pending:
        node = pending.pop()
        linked = [(other, _channel_stride(other, node, group.channel_strides[node])) for other in _neighbours(node)]
        for other, stride in [*linked, *((each, _strides(each)[1]) for each in partners.get(node, ()))]:
            if other not in group.channel_strides:
                group.channel_strides[other] = stride
                pending.append(other)
    return group


def _neighbours(node: Node) -> Iterator[Node]:
    yield from (each for each in node.all_input_nodes if _is_linked(each, node))
    yield from (each for each in node.users if _is_linked(node, each))


def _is_linked(argument: Node, user: Node) -> bool:
    """Whether the user is a view of the argument, or computed from it by Inductor. A broadcast does not count."""
    if not (is_view(user) or is_inlined(user)):
        return False
    if isinstance(fake(user), list | tuple) or isinstance(fake(argument), list | tuple):  # a split and its parts
        return is_view(user)
    if not is_ordinary(argument) or not is_ordinary(user):
        return False
    sizes = [example_shape(fake(each).shape) for each in (argument, user)]
    if is_view(user):
        return 0 not in _strides(user)
    return sum(size > 1 for size in sizes[0]) == sum(size > 1 for size in sizes[1]) > 1


def _channel_stride(node: Node, known: Node, known_stride: int) -> int:
    """From that of a neighbour. A view shares it, and an op of Inductor's has the channels in the same dimension."""
    if is_view(max(node, known)):
        return known_stride
    dims = zip(example_shape(fake(known).shape)[::-1], _strides(known)[::-1], _strides(node)[::-1], strict=False)
    return next((stride for size, old, stride in dims if size > 1 and old == known_stride), known_stride)


def _is_fixed(node: Node, layers: set[Node]) -> bool:
    """Whether something other than a 2D layer or a generated kernel of Inductor's writes or reads its memory."""
    if not is_ordinary(node):
        return False
    has_free_writer = is_view(node) or is_inlined(node) or not layers.isdisjoint((node, *node.all_input_nodes[:1]))
    return not has_free_writer or not all(
        user in layers or is_view(user) or is_inlined(user) or is_reduction(user) or _saves_freely(user, node)
        for user in node.users
    )


def _saves_freely(user: Node, node: Node) -> bool:
    return user.op == "output" and is_saved_freely(node)


def _strides(node: Node) -> tuple[int, ...]:
    return example_shape(fake(node).stride())
