"""Run-time sizes: one dataclass in Python, and the same struct in CUDA."""

import struct
from dataclasses import dataclass, fields
from functools import cache
from typing import Annotated, get_type_hints

from kgen.generator.formula import equals

Long = Annotated[int, "i64"]
# A positive int that kernels divide by. `i / n.width` and `i % n.width` then cost a multiply, for 0 <= i < 2**31.
Divisor = Annotated[int, "Divisor"]
# 0 or 1. An exact config takes it at run time too. That reads only the struct's start, so it must be the first field.
Flag = Annotated[int, "u32"]

_FORMATS = {"int": "i", "u32": "I", "i64": "q", "Divisor": "iIi"}


@dataclass(frozen=True)
class Sizes:
    """Base of a strategy's run-time sizes. Annotate each field as `int`, `Long`, `Divisor` or `Flag`."""

    @classmethod
    @cache
    def c_types(cls) -> dict[str, str]:
        hints = get_type_hints(cls, include_extras=True)
        return {field.name: getattr(hints[field.name], "__metadata__", ("int",))[0] for field in fields(cls)}

    @classmethod
    @cache
    def struct_format(cls) -> str:
        return "".join(_FORMATS[c_type] for c_type in cls.c_types().values()) + "0q"

    def numbers(self) -> tuple[int, ...]:
        """The struct's members in order. A `Divisor` has three."""
        values: list[int] = []
        for name, c_type in self.c_types().items():
            value = getattr(self, name)
            values += _divisor(value) if c_type == "Divisor" else [value]
        return tuple(values)

    def pack(self) -> bytes:
        """The struct as a kernel argument."""
        return struct.pack(self.struct_format(), *self.numbers())


def _divisor(value: int) -> list[int]:
    shift = 31 + (value - 1).bit_length()
    return [value, ceil_div(1 << shift, value), shift]


def ceil_div(a: int, b: int) -> int:
    """For a positive `b`."""
    return (a + (b - 1)) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def even_size(total: int, limit: int) -> int:
    """The smallest size that cuts `total` into as few pieces as `limit` does."""
    return 1 if equals(total, 1) else ceil_div(total, ceil_div(total, limit))
