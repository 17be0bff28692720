"""Removes the statements that a config's constants rule out."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise

from kgen.generator.listing.constants import Known, evaluate, learn
from kgen.generator.listing.tokens import Node, has_call, texts, walk, words

_JUMPS = ("return", "continue", "break")
_KEYWORDS = (*_JUMPS, "do", "else")


def simplify(declaration: Sequence[Node], known: Known, empty_functions: Collection[str]) -> None:
    """Rewrites every body in a declaration, given what is `visible` in it. Calls of `empty_functions` go too."""
    _Simplifier(empty_functions).inside(declaration, known)


def visible(declaration: Sequence[Node], known: Known) -> Known:
    """The file's constants that no parameter or local of this declaration may hide."""
    tokens = list(walk(declaration))
    hidden = {
        node.text for before, node in pairwise(tokens) if before.is_name and before.text not in ("return", "else")
    }
    hidden |= {node.text for node, after in pairwise(tokens) if after.text == "="}
    return {name: value for name, value in known.items() if name.partition("::")[0] not in hidden or "::" in name}


class _Simplifier:
    def __init__(self, empty_functions: Collection[str]) -> None:
        self._empty_functions = empty_functions

    def inside(self, nodes: Sequence[Node], known: Known) -> None:
        for at, node in enumerate(nodes):
            if node.text == "{" and any(item.text in (";", "{") for item in node.items):
                self._block(node, dict(known))
                if not {"struct", "union"}.intersection(texts(nodes[:at])):  # members are used from outside
                    _drop_unused_constants(node)
            else:
                self.inside(node.items, known)

    def _block(self, block: Node, known: Known) -> None:
        statements, kept = _statements(block.items), list[list[Node]]()
        mentions = Counter(words(block.items))
        for statement in statements:
            result = self._statement(statement, known)
            was_branch = statement[0].text == "if"
            if was_branch and texts(result) == ["{"] and _can_unwrap(result[0], mentions - Counter(words(statement))):
                result = _unwrapped(result[0])
            kept += _statements(result)
            if statement[0].text == "constexpr":
                learn(statement, known)
            if was_branch and result and kept[-1][0].text in _JUMPS and "case" not in mentions:
                break
        block.items = [node for statement in kept for node in statement]

    def _statement(self, nodes: list[Node], known: Known) -> list[Node]:
        """What is left of it, perhaps nothing."""
        first = nodes[0].text
        if first == "if":
            return self._if(nodes, known)
        if first.startswith("#pragma") and len(nodes) > 1:
            return [nodes[0], *self._body(nodes[1:], known)]
        if first in ("for", "while"):
            self.inside(nodes[:2], known)
            return [*nodes[:2], *self._body(nodes[2:], known)]
        callee = re.sub(r"^[\w.]+\.", ".", "".join(texts(nodes[:-2])))  # of whatever object
        is_call = texts(nodes[-2:]) == ["(", ";"] and callee in self._empty_functions and first not in _KEYWORDS
        if is_call and not has_call(nodes[-2].items):
            return []
        self.inside(nodes, known)
        return nodes

    def _body(self, nodes: list[Node], known: Known) -> list[Node]:
        """A statement that must not vanish."""
        return self._statement(nodes, known) or [Node("{", " ", closer=Node("}"))]

    def _if(self, nodes: list[Node], known: Known) -> list[Node]:
        start = 3 if nodes[1].text == "constexpr" else 2
        end = _statement_end(nodes, start)
        truth = evaluate(nodes[start - 1].items, known)
        if truth is not None:
            taken = nodes[start:end] if truth else nodes[end + 1 :]
            return taken and _in_place_of(nodes[0], self._statement(taken, known))
        then = self._statement(nodes[start:end], known)
        otherwise = nodes[end + 1 :] and self._statement(nodes[end + 1 :], known)
        if not (then or otherwise or has_call(nodes[start - 1].items)):
            return []
        if not then or (otherwise and then[0].text in ("if", "for")):  # an `if` in there could take this `else`
            then = (
                then if texts(then) == texts(nodes[start:end]) else [Node("{", " ", items=then, closer=Node("}", " "))]
            )
        return [*nodes[:start], *then, *([nodes[end], *otherwise] if otherwise else [])]


def _statements(nodes: list[Node]) -> list[list[Node]]:
    statements, start = [], 0
    while start < len(nodes):
        end = _statement_end(nodes, start)
        statements.append(nodes[start:end])
        start = end
    return statements


def _statement_end(nodes: list[Node], start: int) -> int:
    first = nodes[start].text
    if first.startswith("#pragma") and start + 1 < len(nodes):
        return _statement_end(nodes, start + 1)
    if first == "{" or nodes[start].is_directive:
        return start + 1
    if first in ("for", "while", "switch"):
        return _statement_end(nodes, start + 2)
    if first == "if":
        end = _statement_end(nodes, start + 2 + (nodes[start + 1].text == "constexpr"))
        return _statement_end(nodes, end + 1) if texts(nodes[end : end + 1]) == ["else"] else end
    return next((at + 1 for at in range(start, len(nodes)) if nodes[at].text == ";"), len(nodes))


def _in_place_of(replaced: Node, nodes: list[Node]) -> list[Node]:
    """`nodes`, with the indentation of the token that they replace, and with the comments before it."""
    if not nodes:
        return nodes
    shift = next((node.indent for node in nodes if not node.is_directive), replaced.indent) - replaced.indent
    for node in walk(nodes) if shift > 0 else ():
        node.before, node.indent = re.sub(rf"\n {{{shift}}}", "\n", node.before), max(node.indent - shift, 0)
    first = nodes[0]
    if "//" in first.before or first.is_directive:  # it needs a line of its own
        first.before = replaced.before.rpartition("\n")[0] + first.before
    else:
        first.before = replaced.before
    return nodes


def _unwrapped(block: Node) -> list[Node]:
    if block.after and block.items:
        block.before += f"{block.after.lstrip()}\n{' ' * block.indent}"
    return _in_place_of(block, block.items)


def _can_unwrap(block: Node, outside: Collection[str]) -> bool:
    """Whether none of the names that a block declares is also used around it."""
    for statement in _statements(block.items):
        tokens = texts(statement)
        if tokens[0] in ("if", "for", "while", "return") or statement[0].is_directive:
            continue
        for before, node, after in zip(statement, statement[1:], tokens[2:], strict=False):
            follows_type = before.is_name or before.text in (">", ">>", "*", "&", ",")
            if follows_type and after in ("=", "[", ";", ",", "(", "{") and node.text in outside and node.is_name:
                return False
        if "auto" in tokens and tokens[tokens.index("auto") + 1] in ("[", "&"):  # perhaps a structured binding
            return False
    return True


def _drop_unused_constants(block: Node) -> None:
    mentions = Counter(words(block.items))
    kept = (statement for statement in _statements(block.items) if not _is_unused_constant(statement, mentions))
    block.items = [node for statement in kept for node in statement]


def _is_unused_constant(statement: list[Node], mentions: Counter[str]) -> bool:
    tokens = texts(statement)
    if tokens[0] not in ("const", "constexpr", "auto", "using") or tokens.count("=") != 1:
        return False
    equals = tokens.index("=")
    name = statement[equals - 1]
    return name.is_name and mentions[name.text] == 1 and not has_call(statement[equals + 1 :])
