"""Evaluates C++ constant expressions and preprocessor conditions, as far as plain arithmetic goes."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence

from kgen.generator.listing.tokens import Node, has_call, parse, split, texts

# What is known of names: a constant's value, an alias's type, and False for a type that nothing has.
Known = dict[str, int | str]

_SIZES = {"bool": 1, "u8": 1, "f16": 2, "bf16": 2, "u16": 2, "short": 2, "float": 4, "int": 4, "u32": 4}
_SIGNED_TYPES = ("int", "bool", "long", "i64")


def _divide(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_OPERATORS: list[dict[str, Callable[[int, int], int]]] = [  # loosest first
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": operator.lshift, ">>": operator.rshift},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda a, b: a - _divide(a, b) * b},
]


def evaluate(nodes: Sequence[Node], known: Known) -> int | None:
    """None if it depends on anything that is not known."""
    try:
        return _conditional(_fold_types(list(nodes), known), known)
    except (LookupError, ValueError, ZeroDivisionError):
        return None


def _fold_types(nodes: list[Node], known: Known) -> list[Node]:
    """Replaces `is_same<A, B>` and `sizeof(A)` by their values where it can, and joins `A::B` into one name."""
    folded: list[Node] = []
    while nodes:
        ahead = texts(nodes[:6])
        if len(ahead) == 6 and ahead[:2] == ["is_same", "<"] and ahead[3::2] == [",", ">"]:
            a, b = (known.get(name, name) for name in ahead[2::2])
            is_known = a is False or b is False or (a in _SIZES and b in _SIZES)
            text, used = str(int(a is not False and a == b)) if is_known else "unknown", 6
        elif ahead[:2] == ["sizeof", "("] and len(inner := texts(nodes[1].items)) == 1:
            text, used = str(_SIZES.get(str(known.get(inner[0], inner[0])), "unknown")), 2
        elif ahead[1:2] == ["::"] and nodes[0].is_name:
            text, used = "".join(ahead[:3]), 3
        else:
            folded.append(nodes.pop(0))
            continue
        folded.append(Node(text))
        del nodes[:used]
    return folded


def _conditional(nodes: list[Node], known: Known) -> int:
    if "?" not in (tokens := texts(nodes)):
        return _logical(nodes, known, "||")
    question, depth = tokens.index("?"), 0
    for colon in range(question, len(tokens)):
        depth += (tokens[colon] == "?") - (tokens[colon] == ":")
        if depth == 0:
            break
    is_true = _logical(nodes[:question], known, "||")
    return _conditional(nodes[question + 1 : colon] if is_true else nodes[colon + 1 :], known)


def _logical(nodes: list[Node], known: Known, joiner: str) -> int:
    """One operand can decide it, if the unknown ones before it have no effect, and open no template's arguments."""

    def value(part: list[Node]) -> int:
        return _logical(part, known, "&&") if joiner == "||" else _arithmetic(part, known, 0)

    parts, decisive, is_unknown = split(nodes, joiner), joiner == "||", False
    if len(parts) == 1:
        return value(nodes)
    for part in parts:
        try:
            if bool(value(part)) == decisive:
                return decisive
        except (LookupError, ValueError):
            if has_call(part) or (texts(part).count("<") > texts(part).count(">") and ">" in texts(nodes)):
                raise
            is_unknown = True
    if is_unknown:
        raise LookupError
    return not decisive


def _arithmetic(nodes: list[Node], known: Known, level: int) -> int:
    if level == len(_OPERATORS):
        return _unary(nodes, known)
    for at in range(len(nodes) - 1, 0, -1):
        follows_operand = nodes[at - 1].closer is not None or re.match(r"\w", nodes[at - 1].text)
        if follows_operand and (apply := _OPERATORS[level].get(nodes[at].text)):
            return apply(_arithmetic(nodes[:at], known, level), _arithmetic(nodes[at + 1 :], known, level + 1))
    return _arithmetic(nodes, known, level + 1)


def _unary(nodes: list[Node], known: Known) -> int:
    first = nodes[0].text
    if first in ("!", "-"):
        operand = _unary(nodes[1:], known)
        return not operand if first == "!" else -operand
    (node,) = nodes
    if first == "(":
        return _conditional(_fold_types(list(node.items), known), known)
    value = int(first, 0) if first[0].isdigit() else {"true": 1, "false": 0, **known}[first]
    if isinstance(value, str):
        raise LookupError
    return value


def learn(declaration: Sequence[Node], known: Known, scope: str = "") -> None:
    """Adds what a constant, an alias, an enumeration or a macro defines. `scope` is like "Struct::"."""
    nodes = list(declaration)
    while nodes and nodes[0].text in ("static", "["):  # a bracket here is an attribute
        del nodes[0]
    tokens = texts(nodes)
    if macro := re.fullmatch(r"#define (\w+) (\d+)", tokens[0] if tokens else ""):
        known[macro[1]] = int(macro[2])
    elif tokens[:1] == ["using"] and len(tokens) == 5 and (aliased := known.get(tokens[3], tokens[3])) in _SIZES:
        known[scope + tokens[1]] = aliased
    elif tokens[:2] == ["enum", "class"] and tokens[3:4] == ["{"] and "=" not in texts(nodes[3].items):
        known |= {f"{tokens[2]}::{name}": value for value, name in enumerate(texts(nodes[3].items)[::2])}
    elif tokens[:1] == ["constexpr"] and tokens[-1] == ";":
        for declarator in _declarators(nodes[:-1]) if is_signed(tokens[1], known) else ():
            if (value := evaluate(declarator[2:], known)) is not None:
                known[scope + declarator[0].text] = bool(value) if tokens[1] == "bool" else value


def is_signed(type_name: str, known: Known) -> bool:
    """Whether Python's arithmetic holds for its values, as it also does for an enumeration's."""
    return type_name in _SIGNED_TYPES or any(name.startswith(f"{type_name}::") for name in known)


def _declarators(nodes: list[Node]) -> list[list[Node]]:
    """Each `NAME = value` of a declaration. A comma alone may lie between a template's arguments."""
    starts = [at - 1 for at, node in enumerate(nodes) if node.text == "=" and nodes[at - 1].is_name]
    return [nodes[start : end - 1] for start, end in zip(starts, [*starts[1:], len(nodes) + 1], strict=False)]


def preprocess(source: str, macros: Mapping[str, int]) -> str:
    """Resolves every #if, #ifdef, #ifndef, #elif and #else, given the compiler's own macros."""
    known: Known = dict(macros)
    kept, open_blocks = [], list[tuple[bool, bool]]()  # whether each one's branch is taken, and whether any has been
    for line in source.splitlines(keepends=True):
        match = re.match(r"#(ifdef|ifndef|if|elif|else|endif)\b(.*)", line)
        if match is None:
            if all(is_taken for is_taken, _ in open_blocks):
                kept.append(line)
                if line.startswith("#define"):
                    learn(parse(line), known)
            continue
        directive, was_taken = match[1], not match[1].startswith("if") and open_blocks.pop()[1]
        if directive != "endif":
            is_live = all(is_taken for is_taken, _ in open_blocks)
            is_taken = is_live and not was_taken and _holds(directive, match[2], known)
            open_blocks.append((is_taken, was_taken or is_taken))
    return "".join(kept)


def _holds(directive: str, text: str, known: Known) -> bool:
    condition = parse(re.sub(r"defined\((\w+)\)", lambda match: str(int(match[1] in known)), text))
    if directive in ("ifdef", "ifndef"):
        return (condition[0].text in known) == (directive == "ifdef")
    value = 1 if directive == "else" else evaluate(condition, known)
    if value is None:
        raise ValueError(f"cannot tell whether #{directive} {text.strip()} holds")
    return bool(value)
