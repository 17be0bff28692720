"""Steers what a training step saves for its backward pass. It runs before the graph is cut into its two halves."""

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from kgen.compile.convolutions import weight_gradient_site
from kgen.compile.margins import padding_of
from kgen.compile.nodes import arguments_of, aten, fake, is_ordinary
from kgen.compile.padding import shrink_input
from kgen.compile.readers import base_of, is_exposed


def save_inputs_unpadded(graph: torch.fx.Graph) -> None:
    """A saved tensor must be written. If each half pads for itself, both can fold the padding into their layers."""
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        padded = arguments_of(node)["input"]
        margins = padding_of(padded)
        if margins is None or not is_ordinary(margins.source) or not _is_private(margins.source):
            continue
        if any(user.target not in (aten.convolution.default, node.target) for user in padded.users):
            continue
        site = weight_gradient_site(node)
        if site and shrink_input(site, margins, fake(margins.source).shape):
            for each in _computed_between(margins.source, padded):
                each.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)  # the user's own policy stands


def _is_private(node: Node) -> bool:
    """Whether the caller has no way to overwrite the tensor before the backward pass, as it may once that is copied."""
    node = base_of(node)
    return node.op == "call_function" and not is_exposed(node)


def _computed_between(source: Node, padded: Node) -> set[Node]:
    """The padded tensor, with the indices and the slices that it is made from."""
    found, pending = set(), [padded]
    while pending:
        node = pending.pop()
        is_computed_tensor = node.op == "call_function" and isinstance(fake(node), torch.Tensor)
        if is_computed_tensor and node is not source and node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found
