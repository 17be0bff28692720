"""Finds the template parameters that have the same value at every use."""

from collections.abc import Iterator, Mapping, Sequence

from kgen.generator.listing.branches import visible
from kgen.generator.listing.constants import Known, evaluate, is_signed
from kgen.generator.listing.declarations import Declaration, after_template
from kgen.generator.listing.tokens import Node, split, texts, words


def fixed_parameters(found: Sequence[Declaration], known: Known, so_far: Mapping[str, Known]) -> dict[str, Known]:
    """By the template's name. One that is given another's parameters is found once that one is in `so_far`."""
    names = [name for each in found for name in each.names]
    templates = {each.names[0]: each for each in found if each.nodes[0].text == "template" and each.body and each.names}
    uses: dict[str, list[list[int | None]]] = {name: [] for name in templates if names.count(name) == 1}
    for user in found:
        seen = visible(user.nodes, known) | so_far.get("".join(user.names), {})
        for name, arguments in _uses(user.nodes):
            if name in uses and not (user is templates[name] and arguments is None and _names_itself_plainly(user)):
                uses[name].append([evaluate(each, seen) for each in arguments or () if each])
    return {name: dict(_agreed(templates[name], calls, known)) for name, calls in uses.items()}


def _names_itself_plainly(template: Declaration) -> bool:
    """Whether a mention without arguments means the same instance. A function may call itself with deduced ones."""
    return template.is_struct or sum(name == template.names[0] for name, _ in _uses(template.nodes)) == 1


def _uses(nodes: Sequence[Node]) -> Iterator[tuple[str, list[list[Node]] | None]]:
    """Each name, with its template arguments up to the first that has angle brackets of its own."""
    for at, node in enumerate(nodes):
        yield from _uses(node.items)
        if node.is_directive:
            yield from ((word, []) for word in words([node]))
        elif node.is_name and texts(nodes[at + 1 : at + 2]) != ["<"]:
            yield node.text, None
        elif node.is_name:
            rest = nodes[at + 2 :]
            end = next((place for place, each in enumerate(rest) if each.text in ("<", ">", ">>", ";")), len(rest))
            arguments = split(rest[:end], ",")
            yield node.text, arguments if texts(rest[end : end + 1]) == [">"] else arguments[:-1]


def _agreed(template: Declaration, calls: list[list[int | None]], known: Known) -> Iterator[tuple[str, int]]:
    parameters = split(template.nodes[2 : after_template(template.nodes, 0) - 1], ",")
    for tokens, values in zip(map(texts, parameters), zip(*calls, strict=False), strict=False):
        if "<" in tokens or "." in tokens:  # the commas of a default or a pack no longer line up with the arguments
            return
        if len(tokens) > 1 and is_signed(tokens[0], known) and values[0] is not None and len(set(values)) == 1:
            yield tokens[1], bool(values[0]) if tokens[0] == "bool" else values[0]
