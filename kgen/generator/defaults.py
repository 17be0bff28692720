"""Ranks configs without running them, and picks the default kernel for a call."""

import json
import math
from functools import cache, lru_cache
from itertools import chain, combinations
from operator import mul
from pathlib import Path

from kgen.generator.plans import instantiate, spaces
from kgen.generator.registry import STRATEGIES
from kgen.generator.sizes import ceil_div
from kgen.generator.strategy import Config, Cost
from kgen.generator.targets import Ceilings, Target
from kgen.ops import RowConv
from kgen.problems import Call, Conv, Layer, LayerError, Problem, Shape

COST_WEIGHTS = Path(__file__).with_name("cost_weights.json")

MOST_DEFAULTS = 3
GUESSED_SHAPES, GUESSES_PER_SHAPE = 4, 5  # ranking every guess for every shape would delay a layer's first call
RARE_US, RARE_WEIGHT = 2000, 0.2  # few layers meet an input with a floor this long
# Batch and positions.
CONV_SIZES = ((32, 8), (1, 900), (16, 256), (16, 16000), (1, 4), (2, 60), (32, 50), (4, 2001), (64, 700), (1, 30000))


@cache
def _weights() -> dict[str, list[float]]:
    return json.loads(COST_WEIGHTS.read_bytes())


def weigh(cost: Cost, weights: list[float]) -> float:
    """Memory and compute overlap, though not perfectly; latency adds."""
    memory, compute, latency = (term * weight for term, weight in zip(vars(cost).values(), weights, strict=True))
    return math.hypot(memory, compute) + latency


def predicted_us(problem: Problem, config: Config, target: Target, shape: Shape) -> float:
    """The cost model's figure: for ranking, never for showing. Infinite for an illegal config."""
    strategy = instantiate(problem, config, target)
    if strategy is None:
        return math.inf
    return weigh(strategy.cost(Call(shape)), _weights().get(config.strategy, [1.0, 1.0, 1.0]))


def ranked_guesses(problem: Problem, target: Target, shape: Shape) -> list[Config]:
    """Every strategy's legal guesses for this shape, the most promising first."""
    kinds = (STRATEGIES[name] for name in spaces(problem, target))
    configs = (kind(problem, target, knobs).config for kind in kinds for knobs in kind.guesses(problem, target, shape))
    times = {config: predicted_us(problem, config, target, shape) for config in configs}
    return sorted((config for config in times if times[config] < math.inf), key=times.__getitem__)


def default_config(problem: Problem, target: Target, shape: Shape) -> Config:
    """The best of at most three configs that do not depend on the shape, so changing sizes compile nothing new.

    Billions of short rows may need too large a grid for it, and then get the best guess that can be launched.
    """

    def can_launch(config: Config) -> bool:
        strategy = instantiate(problem, config, target)
        return strategy is not None and all(each.blocks < 2**31 for each in strategy.schedule(Call(shape)).launches)

    best = min(_defaults(problem, target), key=lambda config: predicted_us(problem, config, target, shape))
    return best if can_launch(best) else next(filter(can_launch, ranked_guesses(problem, target, shape)), best)


@lru_cache(maxsize=1024)
def _defaults(problem: Problem, target: Target) -> tuple[Config, ...]:
    """Of the best guesses for a few shapes, the three that together lose the least over all the typical ones."""
    shapes = [_within_limits(problem.layer, shape) for shape in _typical_shapes(problem)]
    guesses = (ranked_guesses(problem, target, shape)[:GUESSES_PER_SHAPE] for shape in shapes[:GUESSED_SHAPES])
    candidates = list(dict.fromkeys(chain.from_iterable(guesses)))
    times = [[predicted_us(problem, config, target, shape) for shape in shapes] for config in candidates]
    scales = [
        (RARE_WEIGHT if Ceilings().floor_us(problem, shape) > RARE_US else 1) / min(column)
        for shape, column in zip(shapes, zip(*times, strict=True), strict=True)
    ]

    def loss(chosen: tuple[int, ...]) -> float:
        return sum(map(mul, scales, map(min, zip(*(times[index] for index in chosen), strict=True))))

    best = min(combinations(range(len(candidates)), min(MOST_DEFAULTS, len(candidates))), key=loss)
    return tuple(candidates[index] for index in best)


def _typical_shapes(problem: Problem) -> list[Shape]:
    """Inputs from a streaming step to a long batch. The first ones span that range by themselves."""
    layer = problem.layer
    if isinstance(layer, Conv):
        row = layer.row
        least, step = (max(_least_length(row), 2), 1) if row.transposed else (_least_length(row), row.stride)
        return [(batch, layer.in_channels, least + min((count - 1) * step, 2**18)) for batch, count in CONV_SIZES]
    outputs = {1: (48, 1000, 30000), 2: (7, 28, 200), 3: (3, 14, 48)}[layer.rank]
    axes = list(zip(layer.window, layer.stride, strict=True))
    shapes = [(16, 128, *(window + (count - 1) * min(stride, 8) for window, stride in axes)) for count in outputs]
    if layer.taps >= 16 and not any(layer.padding):  # such a window often covers the whole plane
        shapes[0] = (16, 1024, *layer.window)
    return shapes


def _within_limits(layer: Layer, shape: Shape) -> Shape:
    """`shape` or, if a huge stride or window makes its rows or planes too large, the same with the smallest ones."""
    try:
        layer.output_shape(shape)
    except LayerError:
        if not isinstance(layer, Conv):
            return (
                *shape[:2],
                *(max(size - 2 * pad, 1) for size, pad in zip(layer.window, layer.padding, strict=True)),
            )
        return (*shape[:2], _least_length(layer.row))
    return shape


def _least_length(layer: RowConv) -> int:
    padding = sum(layer.padding)
    if layer.transposed:
        return max(ceil_div(padding + 1 - layer.window - layer.output_padding, layer.stride), 0) + 1
    return max(layer.window - padding, 1 if layer.padding_mode == "zeros" else max(layer.padding) + 1)
