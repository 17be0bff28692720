"""Turns a strategy into CUDA source."""

import re
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import jinja2

from kgen.generator.sizes import Sizes

TEMPLATES = Path(__file__).parent.parent / "templates"
C_TYPES = {"float32": "float", "float16": "f16", "bfloat16": "bf16", "uint8": "u8", "int16": "short", "int32": "int"}

_INCLUDE = re.compile(r'^#include "([\w/]+\.cuh)"\n', re.MULTILINE)


def c_literal(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value!r}f"
    if isinstance(value, tuple | list):
        return "{" + ", ".join(map(c_literal, value)) + "}"
    if isinstance(value, int | str | jinja2.Undefined):
        return str(value)
    raise TypeError(f"{value!r} has no C literal")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        finalize=c_literal,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals["c_types"] = C_TYPES
    return environment


@cache
def headers() -> dict[str, str]:
    """The text of every header, by the name that sources include it under."""
    return {
        path.relative_to(TEMPLATES).as_posix(): path.read_text("utf-8") for path in sorted(TEMPLATES.rglob("*.cuh"))
    }


@lru_cache(maxsize=1024)
def render(strategy: Any, exact_sizes: Sizes | None = None) -> str:
    """A strategy's template, filled in."""
    return _environment().get_template(strategy.template).render(s=strategy, exact_sizes=exact_sizes)


def standalone(source: str, keep: tuple[str, ...] = ()) -> str:
    """`source` with each header but those in `keep` pasted where it is first included."""
    seen: set[str] = set()

    def paste(match: re.Match[str]) -> str:
        name = match[1]
        if name in seen:
            return ""
        seen.add(name)
        return match[0] if name in keep else _INCLUDE.sub(paste, headers()[name].replace("#pragma once\n", "")) + "\n"

    return _INCLUDE.sub(paste, source)
