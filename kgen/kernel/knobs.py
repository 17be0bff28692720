"""A template's knobs. A config holds whole numbers, so a knob with other values is stored as a position among them."""

from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from kgen.generator.strategy import Space
from kgen.kernel.template import RESERVED
from kgen.ops.template import NAME, KernelError

MAX_KNOBS, MAX_VALUES = 32, 1024
NO_KNOBS = {"only_config": [0]}  # to the generator, an empty space means that there is no kernel


class Knobs:
    def __init__(self, given: Mapping[str, Iterable[Any]]) -> None:
        if not isinstance(given, Mapping) or len(given) > MAX_KNOBS:
            raise KernelError(f"`knobs` must be a dict from at most {MAX_KNOBS} names to lists of values")
        self.values = {name: _checked(name, values) for name, values in (given or NO_KNOBS).items()}
        self._by_number = {
            name: dict(zip(_numbers(values), values, strict=True)) for name, values in self.values.items()
        }
        self.listed: Space = {
            name: tuple(numbers) for name, numbers in self._by_number.items()
        }  # in the author's order
        self.space: Space = {name: tuple(sorted(numbers)) for name, numbers in self.listed.items()}

    def decode(self, numbers: Mapping[str, int]) -> dict[str, Any]:
        """The values that a config's numbers stand for."""
        return {name: self._by_number[name][number] for name, number in numbers.items()}


def _checked(name: object, values: object) -> tuple[Any, ...]:
    if not isinstance(name, str) or not NAME.fullmatch(name) or name in RESERVED:
        rule = f"at most 40 letters, digits and underscores, and none of {', '.join(RESERVED)}"
        raise KernelError(f"{name!r:.50} cannot name a knob: a name is {rule}")
    if isinstance(values, str | set | frozenset) or not isinstance(values, Iterable):
        raise KernelError(f"the knob {name} needs a list of values, not {values!r:.40}")
    plain = tuple(dict.fromkeys(_plain(name, value) for value, _ in zip(values, range(MAX_VALUES + 1), strict=False)))
    if not 1 <= len(plain) <= MAX_VALUES:
        raise KernelError(f"the knob {name} needs 1 to {MAX_VALUES} values")
    return plain


def _plain(name: str, value: object) -> Any:
    if isinstance(value, bool | str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, tuple | list):
        return tuple(_plain(name, each) for each in value)
    raise KernelError(f"the knob {name} takes numbers, bools, text and tuples of them, not {value!r:.40}")


def _numbers(values: tuple[Any, ...]) -> Iterable[int]:
    are_numbers = all(isinstance(value, int) and abs(value) < 2**31 for value in values)
    return map(int, values) if are_numbers else range(len(values))
