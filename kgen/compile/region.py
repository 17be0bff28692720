"""Finds the elementwise nodes after a layer that its epilogue could compute."""

import heapq
import operator

from torch.fx import Node

from kgen.compile.elementwise import is_elementwise
from kgen.compile.frames import Frame, frame_of_argument, frame_of_user, is_rearrangement, long_dims
from kgen.compile.nodes import depends_on
from kgen.compile.sites import site_of

MAX_NODES = 96


def region_after(site: Node, output: Node, barrier: Node) -> dict[Node, Frame]:
    """`output` and the full-size nodes that follow from it before `barrier`, in order, with their frames."""
    frames = {output: long_dims(output)}
    candidates, seen = sorted(output.users), set(output.users)
    while candidates and len(frames) < MAX_NODES:
        node = heapq.heappop(candidates)
        frame = _frame_within(node, frames, site) if node < barrier else None
        if frame is not None:
            frames[node] = frame
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(candidates, user)
    return frames


def _frame_within(node: Node, frames: dict[Node, Frame], site: Node) -> Frame | None:
    """The node's frame, if it can join the region."""
    if is_rearrangement(node):
        source = node.all_input_nodes[0]
        return frame_of_user(node, source, frames[source]) if source in frames else None
    if not is_elementwise(node):
        return None
    found = {frame_of_user(node, each, frames[each]) for each in node.all_input_nodes if each in frames}
    frame = found.pop()
    if frame is None or found:
        return None
    for operand in node.all_input_nodes:
        if operand in frames:
            continue
        if depends_on(operand, site):  # as a norm's mean does: the kernel would need its own result
            return None
        if len(frame_of_argument(node, frame, operand)) == len(frame) and follows_later_layer(operand, site):
            return None
    return frame


def follows_later_layer(operand: Node, site: Node) -> bool:
    """Where two layers' results meet, the later layer does the work, and reads what the earlier one wrote."""
    pending, seen, rank = [operand], set(), len(long_dims(operand))
    while pending:
        node = pending.pop()
        if node in seen or node < site:
            continue
        seen.add(node)
        if node.target is operator.getitem:
            other = site_of(node.all_input_nodes[0])
            if other and other.can_fuse and other.awaits_fusion:
                return True
        elif is_rearrangement(node):
            pending.append(node.all_input_nodes[0])
        elif is_elementwise(node):
            pending += [each for each in node.all_input_nodes if len(long_dims(each)) == rank]
    return False
