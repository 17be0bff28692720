"""Follows a layer's axes (batch, channel, position) through broadcasts, transposes and squeezes.

A tensor's frame lists the layer's axis for each of the tensor's dimensions, leaving out those of size 1. So a
(batch, length, channels) tensor has the frame (0, 2, 1), and a (channels, 1) one has (1,).
"""

from torch.fx import Node

from kgen.compile.nodes import aten, emit, example_shape, fake, is_ordinary, same_size

Frame = tuple[int, ...]

_RESHAPES = {
    aten.alias.default,
    aten.reshape.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    aten.view.default,
}


def long_dims(node: Node) -> Frame:
    """The dimensions whose size is not 1. For the layer's own input or output, that is its frame."""
    return tuple(dim for dim, size in enumerate(example_shape(fake(node).shape)) if size != 1)


def is_rearrangement(node: Node) -> bool:
    """Whether it is a view that keeps each axis whole."""
    if node.target not in _RESHAPES and node.target not in (aten.permute.default, aten.expand.default):
        return False
    source = node.all_input_nodes[0]
    if not is_ordinary(node) or not is_ordinary(source):
        return False
    before, after = ([fake(each).shape[dim] for dim in long_dims(each)] for each in (source, node))
    return node.target not in _RESHAPES or (len(before) == len(after) and all(map(same_size, before, after)))


def frame_of_argument(node: Node, frame: Frame, argument: Node) -> Frame:
    """`node` is elementwise or a rearrangement."""
    return tuple(frame[index] for index in _links(node, argument))


def frame_of_user(node: Node, argument: Node, frame: Frame) -> Frame | None:
    """The frame of `node` from that of its argument, or None if the argument is broadcast."""
    links = _links(node, argument)
    if len(links) != len(long_dims(node)):
        return None
    return tuple(axis for _, axis in sorted(zip(links, frame, strict=True)))


def memory_order(node: Node, frame: Frame) -> Frame:
    """The layer's axes, from the outermost in memory to the innermost."""
    strides = example_shape(fake(node).stride())
    ranked = sorted(zip(long_dims(node), frame, strict=True), key=lambda pair: -strides[pair[0]])
    return tuple(axis for _, axis in ranked)


def layout_of(node: Node) -> str:
    """Of a tensor that has the layer's axes."""
    order = memory_order(node, long_dims(node))
    return "channels_last" if order[-1:] == (1,) and max(order) > 1 else "contiguous"


def weight_layout_of(node: Node) -> str:
    """Only a 2D layer's weight has a choice."""
    return layout_of(node) if fake(node).ndim == 4 else "contiguous"


def rearranged(before: Node, source: Node, frame: Frame, rank: int, dim_of_axis: dict[int, int]) -> Node:
    """A view of `source` with `rank` dimensions, which has each axis of its frame at `dim_of_axis`."""
    while fake(source).ndim < rank:
        source = emit(before, aten.unsqueeze.default, source, 0)
    while fake(source).ndim > rank:
        source = emit(before, aten.squeeze.dim, source, example_shape(fake(source).shape).index(1))
    placed = {dim_of_axis[axis]: dim for dim, axis in zip(long_dims(source), frame, strict=True)}
    spare = (dim for dim in range(rank) if dim not in placed.values())
    order = [placed[dim] if dim in placed else next(spare) for dim in range(rank)]
    return source if order == sorted(order) else emit(before, aten.permute.default, source, order)


def _links(node: Node, argument: Node) -> list[int]:
    """For each long dimension of the argument, which of the node's long dimensions it becomes."""
    dims, rank = long_dims(node), fake(node).ndim
    if node.target in _RESHAPES:
        return list(range(len(dims)))
    if node.target is aten.permute.default:
        order = [dim % rank for dim in fake(node.args[1])]
        return [dims.index(order.index(dim)) for dim in long_dims(argument)]
    return [dims.index(dim + rank - fake(argument).ndim) for dim in long_dims(argument)]
