"""Guesses which tensors Inductor will write to memory. A wrong guess costs time, and never changes a result."""

import math
import operator
from collections.abc import Iterator
from typing import Literal

import torch
from torch.fx import Node

from kgen.compile.frames import is_rearrangement
from kgen.compile.nodes import CAST, aten, example_shape, fake, prims
from kgen.compile.sites import site_of
from kgen.private import OpOverload, unsafe_index, unsafe_masked_index

# "memory" reads a whole tensor. "inductor" and "prologue" can each compute their input from what it is made of.
Kind = Literal["memory", "inductor", "prologue"]

_REDUCTIONS = {aten.sum, aten.mean, aten.var, aten.var_mean, aten.amax, aten.amin, aten.max, aten.min, aten.any}
_GATHERS = {
    *(aten.constant_pad_nd, aten.cat, aten.flip, aten.repeat, aten.index, aten.embedding, aten.gather, aten.copy),
    *(unsafe_index, unsafe_masked_index, aten.slice_scatter, aten.select_scatter, aten.full, prims.iota),
}


def is_view(node: Node) -> bool:
    op = node.all_input_nodes[0].target if node.target is operator.getitem else node.target
    return isinstance(op, OpOverload) and op.is_view


def base_of(node: Node) -> Node:
    """The tensor that it is a view of, or else itself."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def has_gaps(node: Node) -> bool:
    """Whether it is a slice whose elements do not all lie together."""
    sizes, strides = example_shape(fake(node).shape), example_shape(fake(node).stride())
    last = sum((size - 1) * step for size, step in zip(sizes, strides, strict=True))
    return is_view(node) and last >= math.prod(sizes)


def is_reduction(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.overloadpacket in _REDUCTIONS


def is_inlined(node: Node) -> bool:
    """Whether Inductor computes it inside the kernels that read it."""
    op = node.target
    return isinstance(op, OpOverload) and (
        op is CAST or torch.Tag.pointwise in op.tags or op.overloadpacket in _GATHERS
    )


def readers(node: Node, views: tuple[Node, ...] = ()) -> Iterator[tuple[Node, Kind]]:
    """The nodes that read a tensor or a view of it. No expression looks through a slice or a reshape.

    Inductor looks through a reshape, as a group norm's reduction does. `views` are those on the way to `node`.
    """
    whole = all(map(is_rearrangement, views))
    is_unsliced = all(is_rearrangement(view) or view.target is aten.reshape.default for view in views)
    for user in node.users:
        site = site_of(user)
        if is_view(user):
            yield from readers(user, (*views, user))
        elif site:
            takes_prologue = site.awaits_fusion and site.takes_prologue and user.args[0] is node
            yield user, "prologue" if whole and takes_prologue else "memory"
        else:
            yield user, "inductor" if is_unsliced and (is_inlined(user) or is_reduction(user)) else "memory"


def is_in_memory(node: Node) -> bool:
    """Whether the tensor is written anyway, even if the prologues that read it compute it for themselves."""
    node = base_of(node)
    return not is_inlined(node) or any(kind == "memory" for _, kind in readers(node))


def is_exposed(node: Node) -> bool:
    """Whether someone sees the tensor's own memory and strides, and not just its values."""
    return any(
        user.op == "output" or user.target is aten.as_strided.default or (is_view(user) and is_exposed(user))
        for user in node.users
    )


def forms_of(output: Node) -> tuple[list[Node], list[Node]]:
    """The tensor with its casts and rearrangements, and the nodes that read any of those."""
    forms, users = [output], list[Node]()
    for form in forms:
        for user in form.users:
            is_form = user.target is CAST or is_rearrangement(user)
            (forms if is_form else users).append(user)
    return forms, list(dict.fromkeys(users))
