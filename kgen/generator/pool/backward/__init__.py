"""Input gradients of pools. Each element of dx is summed in a fixed order, with no atomics."""

from typing import Any

from kgen.generator.pool.backward.direct import Direct
from kgen.generator.pool.backward.points import Points
from kgen.generator.pool.backward.scatter import Scatter
from kgen.generator.pool.backward.separable import Separable
from kgen.generator.pool.backward.spans import Spans
from kgen.generator.pool.backward.staged import Staged
from kgen.generator.strategy import Strategy

STRATEGIES: tuple[type[Strategy[Any]], ...] = (Direct, Staged, Points, Spans, Scatter, Separable)
