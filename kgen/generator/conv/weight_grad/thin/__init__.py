"""Weight gradients of depthwise layers and small groups. `Sliding` also serves every other layer."""

from typing import Any

from kgen.generator.conv.weight_grad.thin.channels import Channels
from kgen.generator.conv.weight_grad.thin.diagonals import Diagonals
from kgen.generator.conv.weight_grad.thin.long import Long
from kgen.generator.conv.weight_grad.thin.rolling import Rolling
from kgen.generator.conv.weight_grad.thin.sliding import Sliding
from kgen.generator.strategy import Strategy

STRATEGIES: tuple[type[Strategy[Any]], ...] = (Sliding, Rolling, Channels, Diagonals, Long)
