"""Ranks configs without running them, and picks the default kernel for a call."""

import math
from dataclasses import replace
from functools import cache, lru_cache
from itertools import chain, islice
from typing import Any

from kgen.generator.fitted import term_weights
from kgen.generator.plans import instantiate, legal_strategy, spaces, with_knobs
from kgen.generator.registry import ALL_STRATEGIES
from kgen.generator.strategy import Config, Cost, Strategy
from kgen.generator.targets import Ceilings, Target
from kgen.problems import Call, Conv, Layer, LayerError, Problem, Shape, make_layer

MOST_DEFAULTS = 4
# Ranking every guess for every typical shape would delay a layer's first call. So they are ranked for the first two,
# and for those whose floors are nearest to these.
GUESSED_FLOORS_US, GUESSES_PER_SHAPE = (2, 10, 100), 3
SHORT_WINDOW = 64  # positions: its halo is a small part of a tile
SAMPLE_STEP, LEAST_SAMPLE = 5, 4  # a sample is every fifth guess, and says nothing if it has fewer legal ones
HOPELESS = 2.0  # a sample's best time, over the slowest of the best guesses so far
RARE_US, RARE_WEIGHT = 2000, 0.2  # few layers meet an input with a floor this long
TINY_US, TINY_WEIGHT = 1.5, 0.5  # and little is gained on one this short
HOST_US = 30  # what a layer's call takes on the host inside a model. The GPU finishes a shorter pass early, and waits.
LAUNCH_PENALTY = 1.05


def weigh(cost: Cost, weights: list[float]) -> float:
    """Memory and compute overlap, though not perfectly; latency adds."""
    return math.hypot(cost.memory * weights[0], cost.compute * weights[1]) + cost.latency * weights[2]


def predicted_us(problem: Problem, config: Config, target: Target, shape: Shape) -> float:
    """The cost model's figure: for ranking, never for showing. Infinite for an illegal config."""
    strategy = instantiate(problem, config, target)
    return math.inf if strategy is None else _time_us(strategy, _checked_call(problem, shape))


def _checked_call(problem: Problem, shape: Shape) -> Call:
    problem.layer.output_shape(shape)  # raises if the layer cannot take it, which schedules do not check
    return Call(shape)


def _time_us(strategy: Strategy[Any], call: Call) -> float:
    return weigh(strategy.cost(call), term_weights(strategy.name))


def ranked_guesses(problem: Problem, target: Target, shape: Shape) -> list[Config]:
    """Every strategy's legal guesses for this shape, the most promising first."""
    return [strategy.config for strategy in _Ranking(problem, target).rank(shape)]


class _Ranking:
    """Ranks one problem's guesses. It builds each strategy once, since most guesses come up at several shapes."""

    def __init__(self, problem: Problem, target: Target) -> None:
        self._problem, self._target = problem, target
        self._built: dict[tuple[Any, ...], Strategy[Any] | None] = {}

    def rank(self, shape: Shape) -> list[Strategy[Any]]:
        call, families = _checked_call(self._problem, shape), self._guesses(shape)
        times = {each: _time_us(each, call) for name, knobs in families.items() for each in self._legal(name, knobs)}
        return sorted(times, key=times.__getitem__)

    def best(self, shape: Shape, count: int) -> list[Strategy[Any]]:
        """The first of `rank`, sooner: a strategy is dropped if a sample of its guesses is far behind."""
        call, families = _checked_call(self._problem, shape), self._guesses(shape)
        time_us = cache(lambda strategy: _time_us(strategy, call))
        hopes = {}
        for name, knobs in families.items():
            sample = self._legal(name, knobs[::SAMPLE_STEP])
            hopes[name] = min(map(time_us, sample)) if len(sample) >= LEAST_SAMPLE else 0.0
        kept: dict[str, list[Strategy[Any]]] = {}
        to_beat = math.inf
        for name in sorted(hopes, key=hopes.__getitem__):
            if hopes[name] <= HOPELESS * to_beat:
                kept[name] = self._legal(name, families[name])
                times = sorted(map(time_us, chain.from_iterable(kept.values())))
                to_beat = times[count - 1] if len(times) >= count else math.inf
        return sorted((each for name in families for each in kept.get(name, ())), key=time_us)[:count]

    def _guesses(self, shape: Shape) -> dict[str, list[Any]]:
        problem, target = self._problem, self._target
        kinds = {name: ALL_STRATEGIES[name] for name in spaces(problem, target)}
        return {name: list(dict.fromkeys(kind.guesses(problem, target, shape))) for name, kind in kinds.items()}

    def _legal(self, name: str, guesses: list[Any]) -> list[Strategy[Any]]:
        found = []
        for knobs in guesses:
            if (key := (name, *vars(knobs).values())) not in self._built:
                self._built[key] = with_knobs(ALL_STRATEGIES[name], self._problem, self._target, knobs)
            if strategy := self._built[key]:
                found.append(strategy)
        return found


def default_config(problem: Problem, target: Target, shape: Shape) -> Config:
    """The best of `default_configs`, which do not depend on the shape, so changing sizes compile nothing new.

    Billions of short rows may need too large a grid for it, and then get the best guess that can be launched.
    """
    defaults, call = _defaults(problem, target), _checked_call(problem, shape)
    best = min(defaults, key=lambda each: _eager_us(each, call)) if len(defaults) > 1 else defaults[0]
    if problem.layer.has_formulas and not _can_launch(best, call):  # a user's launch is judged only when it runs
        best = next((each for each in _Ranking(problem, target).rank(shape) if _can_launch(each, call)), best)
    return best.config


def _eager_us(strategy: Strategy[Any], call: Call) -> float:
    """A short pass waits for the host, so there a kernel with fewer launches wins a near tie."""
    time_us = _time_us(strategy, call)
    if time_us > HOST_US:
        return time_us
    return time_us * LAUNCH_PENALTY ** sum(launch.blocks > 0 for launch in strategy.schedule(call).launches)


def best_guess(problem: Problem, target: Target, shape: Shape) -> Config:
    """The cost model's pick for this one shape, where no other will come. It is often quicker than the default."""
    best = _Ranking(problem, target).best(shape, 1)[0]
    return best.config if _can_launch(best, Call(shape)) else default_config(problem, target, shape)


def _can_launch(strategy: Strategy[Any], call: Call) -> bool:
    return all(launch.blocks < 2**31 for launch in strategy.schedule(call).launches)


def default_configs(problem: Problem, target: Target) -> list[Config]:
    """At most four, of which one runs at any size that has no winner."""
    return [strategy.config for strategy in _defaults(problem, target)] if spaces(problem, target) else []


@lru_cache(maxsize=4096)
def _defaults(problem: Problem, target: Target) -> tuple[Strategy[Any], ...]:
    """Of the best guesses for a few shapes, the four that together lose the least over all the typical ones."""
    for name in spaces(problem, target):
        if (knobs := ALL_STRATEGIES[name].default(problem, target)) is not None:
            return (legal_strategy(problem, Config.of(name, vars(knobs)), target),)
    shared = (instantiate(problem, config, target) for config in _candidates(_undilated(problem), target))
    candidates = list(filter(None, shared)) or [
        legal_strategy(problem, config, target) for config in _candidates(problem, target)
    ]
    weights = {
        Call(shape): RARE_WEIGHT if floor > RARE_US else TINY_WEIGHT if floor < TINY_US else 1
        for shape, floor in _typical_floors(problem).items()
    }
    return _cover(
        {each: [weight * math.log(_time_us(each, call)) for call, weight in weights.items()] for each in candidates}
    )


@lru_cache(maxsize=256)
def _candidates(problem: Problem, target: Target) -> tuple[Config, ...]:
    """The best guesses for a few of the typical shapes."""
    floors, ranking = _typical_floors(problem), _Ranking(problem, target)
    nearest = (min(floors, key=lambda shape: abs(math.log(floors[shape] / wanted))) for wanted in GUESSED_FLOORS_US)
    shapes = dict.fromkeys([*islice(floors, 2), *nearest])
    return tuple(dict.fromkeys(each.config for shape in shapes for each in ranking.best(shape, GUESSES_PER_SHAPE)))


def _typical_floors(problem: Problem) -> dict[Shape, float]:
    shapes = (_within_limits(problem.layer, shape) for shape in problem.layer.typical_shapes())
    return {shape: Ceilings().floor_us(problem, shape) for shape in shapes}


def _undilated(problem: Problem) -> Problem:
    """A dense 1D layer with a short window suits the same tiles at any dilation, so such layers share their guesses.

    Vocoders and codecs repeat each layer at several dilations, and their first call would wait for every ranking.
    A weight gradient ranks its own, since the dilation decides how its loads are aligned.
    """
    layer = problem.layer
    if not isinstance(layer, Conv) or layer.family != "dense" or layer.rank > 1 or layer.transposed:
        return problem
    (axis,) = layer.axes
    if axis.dilation == 1 or axis.stride > 1 or axis.window > SHORT_WINDOW or problem.pass_ == "grad_weight":
        return problem
    before, after = (size // axis.dilation for size in axis.padding)
    args = layer.args() | {"dilation": 1, "padding": [(before, after)]}
    return replace(problem, layer=make_layer(layer.op, args))


def _cover(losses: dict[Strategy[Any], list[float]]) -> tuple[Strategy[Any], ...]:
    """A few whose least loss at each shape makes a small sum. They are picked in turn, and then each once again."""

    def best_beside(others: list[Strategy[Any]]) -> Strategy[Any]:
        rows = [losses[each] for each in others]
        return min(losses, key=lambda each: sum(map(min, zip(losses[each], *rows, strict=True))))

    chosen: list[Strategy[Any]] = []
    for _ in range(MOST_DEFAULTS):
        chosen.append(best_beside(chosen))
    for _ in range(MOST_DEFAULTS):
        chosen = [*chosen[1:], best_beside(chosen[1:])]
    # One that is nowhere the best would only be one more to compile.
    shapes = range(len(losses[chosen[0]]))
    return tuple(dict.fromkeys(min(chosen, key=lambda each: losses[each][shape]) for shape in shapes))


def _within_limits(layer: Layer, shape: Shape) -> Shape:
    """`shape` or, if a huge stride or window makes its rows or planes too large, the same with the smallest ones."""
    try:
        layer.output_shape(shape)
    except LayerError:
        return (*shape[:2], *layer.least_sizes)
    return shape
