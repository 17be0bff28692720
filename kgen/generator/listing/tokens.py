"""CUDA source as a tree of tokens and brackets, which prints back with its comments and its layout."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

_TOKEN = re.compile(
    r"""(?P<before>(?:\s|//[^\n]*|/\*.*?\*/)*+)
    (?P<text>\#(?:\\\n|(?![ ]*//)[^\n])* | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*'
      | \.?\d(?:[eE][-+]|[\w.])* | \w+ | :: | -> | \+\+ | -- | && | \|\| | << | >> | [-+*/%&|^<>=!]= | \S)
    (?P<after>[ ]*//[^\n]*)?""",
    re.VERBOSE | re.DOTALL,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


@dataclass(eq=False)
class Node:
    """A token, a whole preprocessor line, or an opening bracket with all up to its closing one."""

    text: str
    before: str = ""  # the white space and comments since the last token
    after: str = ""  # a comment that ends its line
    indent: int = 0  # of its line
    items: list["Node"] = field(default_factory=list)
    closer: "Node | None" = None

    @property
    def is_name(self) -> bool:
        return self.text.isidentifier()

    @property
    def is_directive(self) -> bool:
        return self.text.startswith("#")


def parse(source: str) -> list[Node]:
    """The brackets must balance, so conditional compilation has to be resolved first."""
    open_groups, indent = [Node("")], 0
    for match in _TOKEN.finditer(source):
        before = match["before"]
        if "\n" in before:
            indent = len(before.rpartition("\n")[2])
        node = Node(match["text"], before, match["after"] or "", indent)
        if node.text == _CLOSERS.get(open_groups[-1].text):
            open_groups.pop().closer = node
        else:
            open_groups[-1].items.append(node)
            if node.text in _CLOSERS:
                open_groups.append(node)
    if len(open_groups) > 1:
        raise ValueError(f"a {open_groups[-1].text} is never closed")
    return open_groups[0].items


def walk(nodes: Sequence[Node]) -> Iterator[Node]:
    """Every token, in order."""
    for node in nodes:
        yield node
        if node.closer:
            yield from walk(node.items)
            yield node.closer


def texts(nodes: Sequence[Node]) -> list[str]:
    return [node.text for node in nodes]


def words(nodes: Sequence[Node]) -> Iterator[str]:
    """The text of every token, and every name in a preprocessor line."""
    for node in walk(nodes):
        if node.is_directive:
            yield from re.findall(r"\w+", node.text)
        else:
            yield node.text


def split(nodes: Sequence[Node], separator: str) -> list[list[Node]]:
    parts: list[list[Node]] = [[]]
    for node in nodes:
        if node.text == separator:
            parts.append([])
        else:
            parts[-1].append(node)
    return parts


def has_call(nodes: Sequence[Node]) -> bool:
    """Whether evaluating it might change anything. Defining a lambda does not."""
    for previous, node in zip([Node(""), *nodes], nodes, strict=False):
        is_call = node.text == "(" and previous.text != "sizeof" and (previous.is_name or previous.text in (">", "{"))
        is_assignment = node.text in ("++", "--") or (
            node.text[-1] == "=" and node.text not in ("==", "!=", "<=", ">=")
        )
        is_body = node.text == "{" and previous.text in ("(", "[")
        if is_call or is_assignment or (not is_body and has_call(node.items)):
            return True
    return False


def to_text(nodes: Sequence[Node]) -> str:
    pieces, needs_new_line = [], False
    for node in walk(nodes):
        starts_line = node.before.lstrip(" ").startswith("\n")
        before = f"\n{' ' * node.indent}" if needs_new_line and not starts_line else node.before
        pieces += [before, node.text, node.after]
        needs_new_line = bool(node.after) or node.is_directive
    return "".join(pieces)
