"""Convolutions and their input gradients on tensor cores."""

from typing import Any

from kgen.generator.conv.tensor.strategy import Mma, Wgmma
from kgen.generator.strategy import Strategy

STRATEGIES: tuple[type[Strategy[Any]], ...] = (Wgmma, Mma)
