"""The cost models' constants, which benchmarks/fit_cost.py fits to trials and writes to fitted.json."""

import json
from pathlib import Path
from typing import Any, TypeVar

Rates = TypeVar("Rates")

FITTED = Path(__file__).with_name("fitted.json")

_stored = json.loads(FITTED.read_bytes())
RATES_IN_USE: dict[str, Any] = {}  # by the name of their class. The fit varies them in place.


def fitted(kind: type[Rates]) -> Rates:
    """A frozen dataclass of positive numbers, with its fitted values. A field that has none keeps its default."""
    if kind.__name__ in RATES_IN_USE:
        raise ValueError(f"two classes of fitted constants are named {kind.__name__}")
    stored = _stored["rates"].get(kind.__name__, {})
    rates = kind(**{name: stored.get(name, default) for name, default in vars(kind()).items()})
    RATES_IN_USE[kind.__name__] = rates
    return rates


def term_weights(strategy: str) -> list[float]:
    """The factors of a strategy's memory, compute and latency terms."""
    return _stored["weights"].get(strategy, [1.0, 1.0, 1.0])
