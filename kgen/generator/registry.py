"""Every strategy. A new one is a template, a module and a line in its family's STRATEGIES; the tests pick it up."""

from typing import Any

from kgen.generator.conv import chain, direct, tensor, weight_grad
from kgen.generator.pool import backward, forward
from kgen.generator.strategy import Strategy

STRATEGIES: dict[str, type[Strategy[Any]]] = {
    strategy.name: strategy
    for family in (tensor, direct, weight_grad, chain, forward, backward)
    for strategy in family.STRATEGIES
}
