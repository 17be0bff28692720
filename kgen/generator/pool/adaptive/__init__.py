"""Adaptive pools, forward and backward."""

from typing import Any

from kgen.generator.pool.adaptive.gather import Gather
from kgen.generator.pool.adaptive.planes import Planes
from kgen.generator.pool.adaptive.spans import Spans
from kgen.generator.pool.adaptive.vectors import Vectors
from kgen.generator.strategy import Strategy

STRATEGIES: tuple[type[Strategy[Any]], ...] = (Vectors, Planes, Gather, Spans)
