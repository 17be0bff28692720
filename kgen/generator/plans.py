"""From a problem and a config to source and launches."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from kgen.generator.registry import STRATEGIES
from kgen.generator.render import render
from kgen.generator.sizes import Sizes
from kgen.generator.strategy import Config, Schedule, Space, Strategy
from kgen.generator.targets import Target
from kgen.problems import Call, Problem


@dataclass(frozen=True)
class Plan:
    source: str  # includes kgen's headers by name
    schedule: Schedule


@lru_cache(maxsize=1024)
def spaces(problem: Problem, target: Target) -> dict[str, Space]:
    """The search space of each strategy that serves this problem."""
    is_plain = problem == problem.plain
    offered = {name: strategy for name, strategy in STRATEGIES.items() if is_plain or strategy.fuses}
    return {name: space for name, strategy in offered.items() if (space := strategy.space(problem, target))}


@lru_cache(maxsize=4096)
def instantiate(problem: Problem, config: Config, target: Target) -> Strategy[Any] | None:
    """The strategy with these knobs, or None if they are not legal here. Safe on a config from any file."""
    space, knobs = spaces(problem, target).get(config.strategy), dict(config.knobs)
    if space is None or knobs.keys() != space.keys() or any(knobs[name] not in space[name] for name in space):
        return None
    kind = STRATEGIES[config.strategy]
    strategy = kind(problem, target, kind.knobs_type(**knobs))
    return strategy if strategy.legal() else None


def is_legal(problem: Problem, config: Config, target: Target) -> bool:
    return instantiate(problem, config, target) is not None


def plan(problem: Problem, config: Config, target: Target, call: Call) -> Plan:
    """The source depends on `call` only if the config is exact."""
    strategy = instantiate(problem, config, target)
    if strategy is None:
        raise ValueError(f"{config} is not legal for {problem} on {target.name}")
    problem.layer.output_shape(call.shape)  # raises if the layer cannot take it
    schedule = strategy.schedule(call)
    return Plan(_source(strategy, schedule.sizes if config.exact else None), schedule)


@lru_cache(maxsize=1024)
def _source(strategy: Strategy[Any], exact_sizes: Sizes | None) -> str:
    return render(strategy, exact_sizes)
