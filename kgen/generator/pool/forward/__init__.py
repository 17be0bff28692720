"""Pooling, forward."""

from typing import Any

from kgen.generator.pool.forward.direct import Direct
from kgen.generator.pool.forward.separable import Separable
from kgen.generator.pool.forward.split import Split
from kgen.generator.pool.forward.staged import Staged
from kgen.generator.strategy import Strategy

STRATEGIES: tuple[type[Strategy[Any]], ...] = (Direct, Staged, Separable, Split)
