"""Lays tokens out anew: as a macro, or on few lines."""

import re
from itertools import pairwise

from kgen.generator.listing.tokens import Node, to_text, walk

WIDTH = 120


def as_macro(name: str, nodes: list[Node]) -> str:
    def as_block_comment(text: str) -> str:
        return re.sub(r"// ?(.*)", lambda match: f"/* {match[1].replace('*/', '* /')} */", text)

    _inline_pragmas(nodes)
    for node in walk(nodes):
        node.before, node.after = as_block_comment(node.before), as_block_comment(node.after)
    lines = [f"#define {name}", *to_text(nodes).split("\n")]
    width = min(max(map(len, lines)), WIDTH - 2)
    return "\n".join([*(f"{line:{width}} \\" for line in lines[:-1]), lines[-1]])


def squeeze(nodes: list[Node]) -> None:
    """Drops comments and blank lines, and puts whatever is in brackets on one line if it fits there."""
    _inline_pragmas(nodes)
    for node in walk(nodes):
        _, newline, indent = node.before.rpartition("\n")
        node.before, node.after = newline + indent if newline else node.before, ""
    _join_short(nodes, 0)


def _inline_pragmas(nodes: list[Node]) -> None:
    """Turns each #pragma line into an operator in front of its loop."""
    for node, loop in pairwise(walk(nodes)):
        if node.text.startswith("#pragma "):
            node.text = f'_Pragma("{node.text.removeprefix("#pragma ")}")'
            node.before = node.before.rpartition("\n")[0] + loop.before
            node.after, loop.before = "", " "


def _join_short(nodes: list[Node], column: int) -> int:
    """Gives the column that they end in."""
    for node in nodes:
        column = _column_after(node, column)
        if node.closer:
            inner = [*walk(node.items), node.closer]
            width = sum(len(each.text) + bool(each.before) for each in inner)
            if column + width < WIDTH and not any(each.is_directive for each in inner):
                for each in inner:
                    each.before = " " * bool(each.before)
            column = _column_after(node.closer, _join_short(node.items, column))
    return column


def _column_after(node: Node, column: int) -> int:
    return (len(node.before) - 1 if "\n" in node.before else column + len(node.before)) + len(node.text)
