"""The name of the module that is running, read from Python's stack so that no model needs a hook."""

import sys
from types import FrameType

from torch import nn

from kgen.private import COMPILED_CHILD
from kgen.problems.files import MAX_NAME


def running_modules() -> list[nn.Module]:
    """The modules that this thread is inside a method of, innermost first."""
    modules = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        has_self = frame.f_code.co_varnames[:1] == ("self",) or "self" in frame.f_code.co_freevars
        if has_self and isinstance(owner := frame.f_locals.get("self"), nn.Module):
            modules.append(owner)
        frame = frame.f_back
    return modules


def running_module_name() -> str:
    """The innermost running module's name in the outermost one that holds it."""
    modules = running_modules()
    for root in reversed(modules):
        for name, module in root.named_modules():
            if module is modules[0]:
                return short_name(name)
    return ""


def short_name(name: str) -> str:
    """Without the level that torch.compile adds, and no longer than a layer file allows."""
    return ".".join(part for part in name.split(".") if part != COMPILED_CHILD)[-MAX_NAME:]
