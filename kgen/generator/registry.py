"""Every strategy. A new one is a template, a module and a line in its family's STRATEGIES; the tests pick it up."""

from typing import Any

from kgen.generator.conv import chain, direct, tensor, weight_grad
from kgen.generator.pool import adaptive, backward, forward
from kgen.generator.strategy import Strategy
from kgen.generator.template import Template
from kgen.ops.template import TEMPLATE_OP
from kgen.problems import Layer

STRATEGIES: dict[str, type[Strategy[Any]]] = {
    strategy.name: strategy
    for family in (tensor, direct, weight_grad, chain, forward, backward, adaptive)
    for strategy in family.STRATEGIES
}
ALL_STRATEGIES = STRATEGIES | {Template.name: Template}  # with the one that runs users' own templates


def strategies_for(layer: Layer) -> dict[str, type[Strategy[Any]]]:
    return {Template.name: Template} if layer.op == TEMPLATE_OP.name else STRATEGIES
