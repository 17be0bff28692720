"""From a problem and a config to source and launches."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from kgen.generator.registry import ALL_STRATEGIES, strategies_for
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
    return {
        name: space
        for name, kind in strategies_for(problem.layer).items()
        if (is_plain or kind.fuses)
        and (kind.planar or not problem.is_conv2d)
        and (space := kind.space(problem, target))
    }


@lru_cache(maxsize=4096)
def instantiate(problem: Problem, config: Config, target: Target) -> Strategy[Any] | None:
    """The strategy with these knobs, or None if they are not legal here. Safe on a config from any file."""
    space, knobs = spaces(problem, target).get(config.strategy), {name: int(value) for name, value in config.knobs}
    if space is None or knobs.keys() != space.keys():
        return None
    kind = ALL_STRATEGIES[config.strategy]
    return with_knobs(kind, problem, target, kind.knobs_type(**knobs))


def with_knobs(kind: type[Strategy[Any]], problem: Problem, target: Target, knobs: Any) -> Strategy[Any] | None:
    """`instantiate`, for a strategy that serves the problem and an instance of its `knobs_type`."""
    space, given = spaces(problem, target)[kind.name], vars(knobs)
    if not all(given[name] in values for name, values in space.items()):
        return None
    strategy = kind(problem, target, knobs)
    return strategy if strategy.legal() else None


def is_legal(problem: Problem, config: Config, target: Target) -> bool:
    return instantiate(problem, config, target) is not None


def legal_strategy(problem: Problem, config: Config, target: Target) -> Strategy[Any]:
    strategy = instantiate(problem, config, target)
    if strategy is None:
        raise ValueError(f"{config} is not legal for {problem} on {target.name}")
    return strategy


def plan(problem: Problem, config: Config, target: Target, call: Call) -> Plan:
    """The source depends on `call` only if the config is exact."""
    strategy = legal_strategy(problem, config, target)
    problem.layer.output_shape(call.shape)  # raises if the layer cannot take it
    return Plan(strategy.source(call, config.exact), strategy.schedule(call))


def migrate(config: Config) -> Config:
    """A stored config, with its strategy's present knobs. It is unchanged if it has them, or has no such strategy."""
    kind, knobs = ALL_STRATEGIES.get(config.strategy), dict(config.knobs)
    for change in kind.knob_changes if kind else ():
        knobs = change.apply(knobs)
    return Config.of(config.strategy, knobs, config.exact)
