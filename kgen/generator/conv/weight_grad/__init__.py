"""Weight and bias gradients of convolutions."""

from typing import Any

from kgen.generator.conv.weight_grad import thin
from kgen.generator.conv.weight_grad.patches.strategy import Patches
from kgen.generator.conv.weight_grad.short import Short
from kgen.generator.conv.weight_grad.tensor.strategy import Tensor
from kgen.generator.strategy import Strategy

STRATEGIES: tuple[type[Strategy[Any]], ...] = (Tensor, Patches, Short, *thin.STRATEGIES)
