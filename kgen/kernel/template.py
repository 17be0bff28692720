"""Renders a user's Jinja2 template, so that a compiler's messages point at the template's own lines."""

import math
import re
import traceback
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import jinja2
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream

from kgen.generator.render import c_literal, headers
from kgen.runtime import CompileError

RESERVED = ("T", "input_types", "output_types")  # the variables that kgen gives a template
MAX_CHARACTERS = 2**20
MOST_MESSAGE_LINES = 12

# Marks in rendered text. A line's end carries its number in the template, and a float is followed by its suffix.
_LINE, _SUFFIX = "\0", "\1"
_MARK = re.compile(rf"{_LINE}(\d+){_LINE}")
_INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+\.cuh)"')
# How NVRTC, g++ and the emulator name a line, and what they say of it.
_PLACE = re.compile(r"\btemplate(?:\((\d+)\)|:(\d+)(?::\d+)?)(?:: (?:catastrophic |fatal )?error[^:]*: (.*))?")
_MISMATCH = re.compile(r"error.*?(the kernel's signature[^\"\n]*)")


class _LineNumbers(Extension):
    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for token in stream:
            if token.type == "data":
                *lines, rest = token.value.split("\n")
                marked = (f"{line}{_LINE}{token.lineno + index}{_LINE}\n" for index, line in enumerate(lines))
                token = Token(token.lineno, "data", "".join(marked) + rest)
            yield token


def _literal(value: Any) -> str:
    if isinstance(value, float):
        special = "NAN" if math.isnan(value) else "-" * (value < 0) + "INFINITY"
        return f"{value!r}{_SUFFIX}" if math.isfinite(value) else special
    if isinstance(value, tuple | list):
        return "{" + ", ".join(map(_literal, value)) + "}"
    return c_literal(value)


class SourceTemplate:
    """`origin` is what messages call it: its file, or its kernel's name."""

    def __init__(self, text: str, origin: str) -> None:
        if len(text) > MAX_CHARACTERS or _LINE in text or _SUFFIX in text:
            raise CompileError(f"{origin} must be text of at most {MAX_CHARACTERS:,} characters")
        self.text, self.origin = text, origin
        self._compiled  # noqa: B018  (so that a syntax error shows at once)

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceTemplate, (self.text, self.origin)

    @cached_property
    def _compiled(self) -> jinja2.Template:
        environment = jinja2.Environment(
            loader=jinja2.DictLoader({}),  # another file's edits would not change the kernel's digest
            extensions=[_LineNumbers],
            undefined=jinja2.StrictUndefined,
            finalize=_literal,
            keep_trailing_newline=True,
        )
        try:
            return environment.from_string(self.text + "\n")
        except jinja2.TemplateSyntaxError as error:
            raise CompileError(self._at(error.lineno, f"Jinja: {error.message}")) from None

    def includes(self, header: str) -> bool:
        return bool(re.search(rf'^\s*#\s*include\s*[<"]{re.escape(header)}[>"]', self.text, re.MULTILINE))

    def render(self, variables: Mapping[str, Any], float_suffix: str) -> str:
        """CUDA with `#line` directives. `{{ 0.5 }}` and `{{ 0.5 }}f` both give a valid literal."""
        try:
            text = self._compiled.render(variables)
        except Exception as error:
            lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == "<template>"]
            reason = "a template cannot load another" if isinstance(error, jinja2.TemplateNotFound) else error
            raise CompileError(self._at(lines[-1] or 1 if lines else 1, f"Jinja: {reason}")) from None
        text = re.sub(rf"{_SUFFIX}(?![fF]\b)", float_suffix, text).replace(_SUFFIX, "")
        source = "".join(f"{line}\n" for line in self._numbered(text))
        if not (re.search(r'extern\s*"C"', source) and re.search(r"\bkernel\s*\(", source)):
            raise CompileError(f'{self.origin} must define extern "C" __global__ void kernel(...)')
        return source

    def _numbered(self, text: str) -> Iterator[str]:
        expected, continued = 0, False
        for marked in text.split("\n"):
            line, marks = _MARK.sub("", marked), _MARK.findall(marked)
            number = int(marks[-1]) if marks else expected
            if not line.strip() and number != expected and not continued:
                continue
            if (include := _INCLUDE.match(line)) and not continued:
                if include[1] not in headers():
                    raise CompileError(self._at(number, f"kgen has no header {include[1]}"))
                # A header may be pasted in here, and its lines are not the template's.
                yield from ('#line 1 "header"', f'#include "{include[1]}"')
                expected = 0
                continue
            if number != expected and not continued:
                yield f'#line {number} "template"'
                expected = number
            yield line
            expected, continued = expected + 1, line.endswith("\\")

    def explain_error(self, message: str) -> str:
        """A compiler's or the emulator's message, cut down to its first cause and the template's line."""
        places = list(_PLACE.finditer(message))
        if error := next((place for place in places if place[3]), None):
            return self._at(int(error[1] or error[2]), error[3])
        if mismatch := _MISMATCH.search(message):
            return f"{self.origin}: {mismatch[1]}"
        if places and "error" not in message:  # a fault on the emulator
            return self._at(int(places[0][1] or places[0][2]), message.partition("\n")[0].removeprefix("kernel: "))
        lines = message.splitlines()
        return "\n".join(lines[:MOST_MESSAGE_LINES] + ["..."] * (len(lines) > MOST_MESSAGE_LINES))

    def _at(self, number: int, message: str) -> str:
        line = "".join(self.text.split("\n")[number - 1 : number]).strip()
        return f"{self.origin}, line {number}: {message}" + f"\n    {line[:200]}" * bool(line)
