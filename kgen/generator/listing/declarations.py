"""Splits a source into declarations, and finds those that its kernels use. Names decide, so overloads stay together."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from kgen.generator.listing.tokens import Node, split, texts, walk, words

_MEMBER_ACCESS = (".", "->", "::", "template")
_NOT_CALLS = ("decltype", "alignas", "sizeof")
_CALLED_IMPLICITLY = ("begin", "end")


@dataclass(eq=False)
class Declaration:
    nodes: list[Node]
    names: list[str]  # none if it cannot be named: an operator, a constructor, an assertion or a data member
    parameters: Node | None = None  # of a function
    body: Node | None = None  # of a function or a struct
    members: list["Declaration"] = field(default_factory=list)  # of a struct

    @property
    def is_kernel(self) -> bool:
        return "__global__" in texts(self.nodes)

    @property
    def is_struct(self) -> bool:
        return self.body is not None and self.parameters is None


def declarations(nodes: list[Node], struct: str | None = None) -> list[Declaration]:
    """Those of a file, or of the body of the struct with this name."""
    found, start = [], 0
    while start < len(nodes):
        head = after_template(nodes, start)
        end = _declaration_end(nodes, head)
        found.append(_describe(nodes[start:end], nodes[head:end], struct))
        start = end
    return found


def after_template(nodes: list[Node], start: int) -> int:
    """Where the declaration at `start` goes on after its template's parameters, if it has any."""
    if nodes[start].text != "template":
        return start
    depth = 0
    for at in range(start + 1, len(nodes)):
        depth += {"<": 1, ">": -1, ">>": -2}.get(nodes[at].text, 0)
        if depth <= 0:
            break
    return at + 1


def _declaration_end(nodes: list[Node], start: int) -> int:
    if nodes[start].is_directive:
        return start + 1
    if nodes[start].text in ("private", "protected", "public"):
        return start + 2
    for at in range(start, len(nodes) - 1):
        if nodes[at].text == ";":
            return at + 1
        if nodes[at].text == "{" and nodes[at + 1].text not in (";", ",", "{") and "(" in texts(nodes[start:at]):
            return at + 1
    return len(nodes)


def _describe(nodes: list[Node], head: list[Node], struct: str | None) -> Declaration:
    """`head` is `nodes` without the template's parameters."""
    tokens = texts(head)
    if macro := re.match(r"#define (\w+)", tokens[0]):
        return Declaration(nodes, [macro[1]])
    if tokens[0] in ("struct", "union", "enum"):
        names = [node.text for node in head if node.is_name and node.text not in (tokens[0], "class", "alignas")][:1]
        body = next((node for node in head if node.text == "{"), None)
        if struct is not None or body is None or not names:
            return Declaration(nodes, names if struct is None else [])
        if tokens[0] == "enum":
            return Declaration(nodes, names + [part[0].text for part in split(body.items, ",") if part])
        return Declaration(nodes, names, None, body, declarations(body.items, names[0]))
    signature_end = next((at for at, text in enumerate(tokens) if text in ("=", ":", "->", "{")), len(tokens))
    groups = [at for at in range(1, signature_end) if tokens[at] == "(" and tokens[at - 1] not in _NOT_CALLS]
    if "operator" in tokens or tokens[0] == "static_assert":
        return Declaration(nodes, [])
    if groups:
        name, body = head[groups[-1] - 1], head[-1] if tokens[-1] == "{" else None
        is_named = name.is_name and name.text not in (struct, *_CALLED_IMPLICITLY)
        return Declaration(nodes, [name.text] * is_named, head[groups[-1]], body)
    if struct is not None and tokens[0] not in ("using", "static"):
        return Declaration(nodes, [])
    names = [node.text for node, after in pairwise(head) if node.is_name and after.text in ("=", "[")]
    if tokens[signature_end - 1] == ">":  # a specialised variable
        names = [tokens[tokens.index("<") - 1]]
    return Declaration(nodes, names)


def empty_functions(found: Sequence[Declaration]) -> set[str]:
    """As a call spells them, such as "Prologue::for_each_operand" or ".enter". No overload of one does anything."""
    scoped = [("", each) for each in found]
    scoped += [(scope, member) for each in found for member in each.members for scope in (f"{each.names[0]}::", ".")]
    functions = [(scope + each.names[0], each.body) for scope, each in scoped if each.parameters and each.names]
    members = {member.names[0] for each in found for member in each.members if member.names}
    return {name for name, _ in functions} - {name for name, body in functions if body is None or body.items} - members


def used_by(roots: Sequence[Declaration], found: Sequence[Declaration]) -> set[Declaration]:
    """The roots, and every declaration and member that they need."""
    overloads = Counter(name for each in found if each.parameters for name in each.names)
    structs = {each.names[0] for each in found if each.is_struct}
    used: set[Declaration] = set()
    plain: set[str] = set()  # names that the used code mentions by themselves
    accessed: set[str] = set()  # and as members

    def use(declaration: Declaration, is_member: bool = False) -> None:
        used.add(declaration)
        nodes = [node for node in declaration.nodes if not (declaration.is_struct and node is declaration.body)]
        for name, is_accessed in _mentions(nodes):
            if is_accessed or is_member:
                accessed.add(name)
            if not is_accessed:
                plain.add(name)

    def is_needed(declaration: Declaration) -> bool:
        if not declaration.names:  # an operator or an assertion stays if the types that it is about do
            return structs.intersection(words(declaration.nodes)) <= plain
        if plain.isdisjoint(declaration.names):
            return False
        if declaration.parameters is None or overloads[declaration.names[0]] == 1:
            return True
        first_parameter = split(declaration.parameters.items, ",")[0]
        return structs.intersection(texts(first_parameter)) <= plain  # else no call can pick this overload

    for root in roots:
        use(root)
    count = 0
    while count < (count := len(used)):
        for declaration in reversed(found):
            if declaration not in used and is_needed(declaration):
                use(declaration)
            for member in declaration.members if declaration in used else ():
                if member not in used and (not member.names or accessed.intersection(member.names)):
                    use(member, is_member=True)
    return used


def _mentions(nodes: Sequence[Node]) -> Iterator[tuple[str, bool]]:
    """Each name, and whether it is that of a member."""
    tokens = [Node(""), Node(""), *walk(nodes)]
    for scope, previous, node in zip(tokens, tokens[1:], tokens[2:], strict=False):
        is_scoped = scope.text in (">", ">>") or (scope.is_name and scope.text not in ("return", "else"))
        is_global = previous.text == "::" and not is_scoped
        for name in words([node]) if node.is_directive else [node.text] * node.is_name:
            yield name, previous.text in _MEMBER_ACCESS and not is_global
            if is_global and scope.text == ")":  # which may end a cast or a condition, but also a decltype
                yield name, True


def only(found: Sequence[Declaration], used: set[Declaration]) -> list[Node]:
    """The tokens of the used declarations. A heading or a blank line before an unused one moves to the next."""
    nodes, heading = [], ""
    for declaration in found:
        first = declaration.nodes[0]
        above, blank, _ = first.before.rpartition("\n\n")
        if declaration not in used:
            heading = above + "\n" if "//" in above else heading or blank[:1]
            continue
        if heading and "//" not in above:
            first.before = heading + (first.before[len(above) + 1 :] if blank else first.before)
        heading = ""
        if declaration.body and declaration.is_struct:
            declaration.body.items = only(declaration.members, used)
        nodes += declaration.nodes
    return nodes
