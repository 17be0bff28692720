"""Lays tokens out anew: as a macro, or on few lines."""

import re
from itertools import pairwise

from kgen.generator.listing.tokens import Node, to_text, walk

MACRO_WIDTH = 120
WIDTH = 136  # of squeezed code: the templates' own lines run about this long

_SIMPLE_STATEMENT = re.compile(r"( *+)(?!(?:if|else|for|while|template|_Pragma)\b|[#}]).*;")


def as_macro(name: str, nodes: list[Node]) -> str:
    def as_block_comment(text: str) -> str:
        return re.sub(r"// ?(.*)", lambda match: f"/* {match[1].replace('*/', '* /')} */", text)

    _inline_pragmas(nodes)
    for node in walk(nodes):
        node.before, node.after = as_block_comment(node.before), as_block_comment(node.after)
    lines = [f"#define {name}", *to_text(nodes).split("\n")]
    width = min(max(map(len, lines)), MACRO_WIDTH - 2)
    return "\n".join([*(f"{line:{width}} \\" for line in lines[:-1]), lines[-1]])


def squeezed(nodes: list[Node]) -> str:
    """With no comments or blank lines. Brackets, statements and runs of simple ones go on one line if they fit."""
    _inline_pragmas(nodes)
    for node in walk(nodes):
        _, newline, indent = node.before.rpartition("\n")
        node.before, node.after = newline + indent if newline else node.before, ""
    _join_short(nodes, 0)
    lines, open_indent = list[str](), None  # the last line's indentation, if it is simple statements
    for line in re.split(r"(?<!\\)\n", to_text(nodes).strip()):  # a directive's continued lines count as one
        simple = _SIMPLE_STATEMENT.fullmatch(line)
        continues = bool(lines) and lines[-1][-1] not in ";{}:" and "#" not in lines[-1] + line
        if (continues or (simple and simple[1] == open_indent)) and len(lines[-1]) + len(line.lstrip()) < WIDTH:
            lines[-1] += f" {line.lstrip()}"
        else:
            lines.append(line)
        open_indent = simple[1] if simple and not continues else None
    return "\n".join(lines)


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
