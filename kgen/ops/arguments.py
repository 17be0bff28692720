"""Validates a layer's arguments as PyTorch does. Only checked numbers and names get through."""

import operator
from collections.abc import Sequence
from typing import Any

# Kernels index within one row or plane in 32 bits, with room for a tile's overhang. Whole tensors may be larger.
MAX_EXTENT = 2**30


class LayerError(ValueError):
    """An impossible layer or input. `field` names the argument at fault."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(field, reason)
        self.field, self.reason = field, reason

    def __str__(self) -> str:
        return f"{self.field}: {self.reason}"


def one_of(field: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise LayerError(field, f"{value!r:.40} is not one of {', '.join(choices)}")
    return choices[choices.index(value)]


def integer(field: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise LayerError(field, f"must be a whole number, not {value!r:.40}")
    number = operator.index(value)
    if not least <= number <= MAX_EXTENT:
        raise LayerError(field, f"must be from {least} to {MAX_EXTENT}, not {number}")
    return number


def each_axis(field: str, value: Any, rank: int) -> tuple[Any, ...]:
    """One value for each axis, from that or from one value for all of them."""
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    if len(values) not in (1, rank):
        raise LayerError(field, f"takes one number{f' or {rank}' if rank > 1 else ''}, not {len(values)}")
    return values * (rank // len(values))


def per_axis(field: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
    return tuple(integer(field, item, least) for item in each_axis(field, value, rank))


def flag(field: str, value: Any) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise LayerError(field, f"must be true or false, not {value!r:.40}")
    return bool(value)


def check_extent(field: str, extent: int, most: int = MAX_EXTENT) -> None:
    if extent > most:
        raise LayerError(field, f"gives a row or plane of {extent} elements, and kgen's limit is {most}")
