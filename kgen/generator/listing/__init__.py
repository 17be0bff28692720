"""A kernel's source for people: one file, with only the helpers and branches that its config uses."""

import re

from kgen.generator.listing.branches import simplify, visible
from kgen.generator.listing.constants import Known, learn, preprocess
from kgen.generator.listing.declarations import Declaration, declarations, empty_functions, only, used_by
from kgen.generator.listing.layout import as_macro, squeezed
from kgen.generator.listing.templates import fixed_parameters
from kgen.generator.listing.tokens import Node, parse, to_text, walk, words
from kgen.generator.render import standalone
from kgen.generator.targets import Target

__all__ = ["compact", "readable"]

_HALF_TYPES = ("f16", "bf16")
_COMPILE_NOTE = "// Compile it with nvcc -std=c++17, or with NVRTC and -std=c++17 -default-device."
_KERNEL_NOTE = "// C++ needs its helpers first, so the kernel is a macro here, and is expanded after them."
_HELPERS_NOTE = "// ======== The helpers that it uses, from the lowest level up"


def readable(source: str, target: Target) -> str:
    """The layer, its constants, the main kernel, and then its helpers. It compiles to the same code as `source`."""
    if "struct alignas(8) Sizes" not in source:  # a user's own template, which may be any C++ and is shown as written
        return standalone(source)
    opening, found = _prune(source, target)
    kernels = [each for each in found if each.is_kernel]
    main = max(kernels, key=lambda kernel: len(used_by([kernel], found)))
    macro = f"{main.names[0].upper()}_KERNEL"
    comment, main.nodes[0].before = main.nodes[0].before.strip(), ""
    definition = as_macro(macro, main.nodes)
    main.nodes = [Node(macro, "\n\n")]
    constants, helpers = (_text(part) for part in (found[:opening], found[opening:]))
    constants = constants.replace("\n\n", f"\n{_COMPILE_NOTE}\n\n", 1)
    above = "\n".join(filter(None, [comment, "//" * bool(comment), _KERNEL_NOTE]))
    return f"{constants}\n\n{above}\n{definition}\n\n{_HELPERS_NOTE}\n\n{helpers}\n"


def compact(source: str, target: Target) -> str:
    """The same parts as `readable`, to be embedded: in the order that C++ needs, and with only the opening comment."""
    nodes = [node for each in _prune(source, target)[1] for node in each.nodes]
    opening = nodes[0].before.partition("\n\n")[0]
    return f"{opening}\n{squeezed(nodes)}\n"


def _text(found: list[Declaration]) -> str:
    return re.sub(r"\n{3,}", "\n\n", to_text([node for each in found for node in each.nodes])).strip()


def _prune(source: str, target: Target) -> tuple[int, list[Declaration]]:
    """The declarations that are used. It also gives how many come before the first #include: those all stay."""
    # Blackwell needs CUDA 12.8, and kgen needs 12.0.
    version = {"__CUDACC_VER_MAJOR__": 12, "__CUDACC_VER_MINOR__": 8 if target.capability >= 100 else 0}
    macros = {"__CUDA_ARCH__": 10 * target.capability, **version}
    opening = len(declarations(parse(preprocess(source.partition('#include "')[0], macros))))
    nodes = parse(preprocess(standalone(source), macros))
    fixed: dict[str, Known] = {}
    state = None
    while state != (state := (sum(1 for _ in walk(nodes)), fixed)):  # what one round finds may leave more unused
        found = declarations(nodes)
        known, empty = _absent_types(found), empty_functions(found)
        for declaration in found:
            own = fixed.get("".join(declaration.names), {})
            simplify(declaration.nodes, visible(declaration.nodes, known) | own, empty)
            learn(declaration.nodes, known)
            for member in declaration.members if declaration.nodes[0].text != "template" else ():
                learn(member.nodes, known, f"{declaration.names[0]}::")
        found = declarations(nodes)
        roots = [*found[:opening], *(each for each in found if each.is_kernel)]
        nodes = only(found, used_by(roots, found))
        fixed = fixed_parameters(declarations(nodes), known, fixed)
    return opening, declarations(nodes)


def _absent_types(found: list[Declaration]) -> Known:
    """The half types that are only defined, tested for and converted from. No template is then used with them."""
    text = " ".join(words([node for each in found for node in each.nodes]))
    uses = re.sub(r"is_same < \w+ , \w+ >|struct \w+|\( \w+ \w+ \)", "", text).split()
    return {name: False for name in _HALF_TYPES if name not in uses}
