"""Recognises padding and cropping along the last two dimensions, in the forms that they have after decomposition."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from kgen.compile.elementwise import ZERO, filled_with
from kgen.compile.nodes import arguments_of, aten, constant_size, example_shape, fake, is_ordinary, prims, same_size
from kgen.private import unsafe_index


@dataclass(frozen=True)
class Margins:
    """How many positions are added to `source`, or taken from it. They are the same in every call."""

    source: Node
    sides: tuple[tuple[int, int], ...]  # before and after, for the last dimension or the last two
    mode: str = "zeros"

    def for_axes(self, rank: int) -> tuple[tuple[int, int], ...] | None:
        """A pair for each of a layer's spatial axes. None if they also change another dimension."""
        sides = ((0, 0),) * rank + self.sides
        return None if any(map(any, sides[:-rank])) else sides[-rank:]


def padding_of(node: Node) -> Margins | None:
    if node.target is aten.constant_pad_nd.default:
        return _constant_padding(node, 1) if fake(arguments_of(node)["value"]) in (0,) else None
    if node.target is unsafe_index.Tensor:
        return _gathered_padding(node)
    if node.target in (aten.slice_scatter.default, aten.cat.default) and is_ordinary(node):
        return _pasted_padding(node)
    return None


def cropping_of(node: Node) -> Margins | None:
    if node.target is aten.constant_pad_nd.default:
        return _constant_padding(node, -1)
    dim = next((dim for dim in (-1, -2) if node.target is aten.slice.Tensor and _is_along(node, dim)), None)
    if dim is None:
        return None
    source = node.all_input_nodes[0]
    start = _position(arguments_of(node)["start"], source, dim)
    return _margins(source, start, _length(source, dim) - _length(node, dim), dim=dim)


def _margins(source: Node, before: Any, total: Any, mode: str = "zeros", dim: int = -1) -> Margins | None:
    """Along one dimension."""
    first, both = constant_size(before), constant_size(total)
    if first is None or both is None or not 0 <= first <= both:
        return None
    return Margins(source, ((first, both - first), (0, 0))[:-dim], mode)


def _constant_padding(node: Node, sign: int) -> Margins | None:
    given = [constant_size(size) for size in arguments_of(node)["pad"]]
    sizes = [sign * size for size in given if size is not None]
    if len(sizes) < len(given) or min(sizes, default=-1) < 0:
        return None
    return Margins(node.all_input_nodes[0], tuple(zip(sizes[0::2], sizes[1::2], strict=True))[::-1])


def _gathered_padding(node: Node) -> Margins | None:
    """Replicate padding reads position clamp(i, 0, last), and reflect padding last - |last - |i||."""
    source: Any = node.args[0]
    indexed = [(dim - fake(source).ndim, index) for dim, index in enumerate(arguments_of(node)["indices"]) if index]
    if len(indexed) != 1 or indexed[0][0] < -2:
        return None
    ((dim, index),) = indexed
    last = _length(source, dim) - 1
    forms: dict[str, list[tuple[Any, ...]]] = {
        "replicate": [(aten.clamp_max.default, ..., last), (aten.clamp_min.default, ..., 0)],
        "reflect": [(aten.sub.Tensor, last, ...), (aten.abs.default, ...)] * 2,
    }
    for mode, form in forms.items():
        count = _innermost(index, form)
        if count and count.target is prims.iota.default and count.kwargs["step"] == 1:
            return _margins(source, -fake(count.kwargs["start"]), _length(node, dim) - _length(source, dim), mode, dim)
    return None


def _innermost(node: Any, form: list[tuple[Any, ...]]) -> Node | None:
    """Matches nested calls. Each is an op and its arguments, which are sizes, or `...` for the next call."""
    for target, *expected in form:
        if not isinstance(node, Node) or node.target is not target or node.kwargs or len(node.args) != len(expected):
            return None
        for argument, size in zip(node.args, expected, strict=True):
            if size is not ... and (is_ordinary(argument) or not same_size(fake(argument), size)):
                return None
        node = node.args[[size is ... for size in expected].index(True)]
    return node if isinstance(node, Node) else None


@dataclass(frozen=True)
class _Piece:
    """A run of positions of a tensor."""

    source: Node
    start: Any
    length: Any


def _pasted_padding(node: Node) -> Margins | None:
    """Circular padding, and zero padding by `cat` or as a crop's gradient, paste pieces side by side."""
    pieces = _pieces(node, depth=12)
    for index, middle in enumerate(pieces):
        source, before, after = middle.source, pieces[:index], pieces[index + 1 :]
        is_whole = source is not node and same_size(middle.start, 0) and same_size(middle.length, _length(source))
        if not is_whole or len(before) > 1 or len(after) > 1 or not _differs_only_in_length(source, node):
            continue
        left, total = sum(piece.length for piece in before), _length(node) - _length(source)
        if all(filled_with(piece.source) == ZERO for piece in (*before, *after)):
            return _margins(source, left, total)
        starts = [(piece, _length(source) - left) for piece in before] + [(piece, 0) for piece in after]
        if all(piece.source is source and same_size(piece.start, start) for piece, start in starts):
            return _margins(source, left, total, "circular")
    return None


def _pieces(node: Node, depth: int) -> list[_Piece]:
    """What lies along the tensor's rows, in order."""
    whole = [_Piece(node, 0, _length(node))]
    if node.target is aten.copy.default and depth:
        source = node.all_input_nodes[-1]
        is_alike = _differs_only_in_length(source, node) and same_size(_length(source), _length(node))
        return _pieces(source, depth - 1) if is_alike else whole
    pastes = (aten.cat.default, aten.slice.Tensor, aten.slice_scatter.default)
    if not depth or node.target not in pastes or not _is_along(node, -1):
        return whole
    given = arguments_of(node)
    if node.target is aten.cat.default:
        if not all(_differs_only_in_length(each, node) for each in given["tensors"]):
            return whole
        return [piece for each in given["tensors"] for piece in _pieces(each, depth - 1)]
    base, start = _pieces(given["self"], depth - 1), _position(given["start"], given["self"])
    if node.target is aten.slice.Tensor:
        return _between(base, start, start + _length(node))
    if not _differs_only_in_length(given["src"], node):
        return whole
    stop = start + _length(given["src"])
    return [*_between(base, 0, start), *_pieces(given["src"], depth - 1), *_between(base, stop, _length(node))]


def _between(pieces: list[_Piece], start: Any, stop: Any) -> list[_Piece]:
    """Bounds are ordered as in the example. They keep that order while a row is no shorter than its padding."""
    found, offset = [], 0
    for piece in pieces:
        first, last = max(start, offset, key=_example), min(stop, offset + piece.length, key=_example)
        if _example(first) < _example(last):
            found.append(_Piece(piece.source, piece.start + first - offset, last - first))
        offset += piece.length
    return found


def _differs_only_in_length(a: Node, b: Node) -> bool:
    if not is_ordinary(a) or fake(a).ndim != fake(b).ndim or fake(a).dtype != fake(b).dtype:
        return False
    return all(map(same_size, fake(a).shape[:-1], fake(b).shape[:-1]))


def _is_along(node: Node, dim: int) -> bool:
    given, rank = arguments_of(node), fake(node).ndim
    return given["dim"] % rank == rank + dim and constant_size(given.get("step", 1)) == 1


def _position(index: Any, tensor: Node, dim: int = -1) -> Any:
    """A slice's start, counted from the beginning."""
    index = 0 if index is None else fake(index)
    return index + _length(tensor, dim) if _example(index) < 0 else index


def _length(node: Node, dim: int = -1) -> Any:
    return fake(node).shape[dim]


def _example(size: Any) -> int:
    return example_shape([size])[0]
