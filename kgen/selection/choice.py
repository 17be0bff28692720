"""Which config serves a problem at a size, and where it came from. No torch here."""

import math
import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from kgen import cache
from kgen.cache import Winner
from kgen.generator import PYTORCH, Config, Target, default_config, is_legal, predicted_us, spaces
from kgen.problems import Call, Layer, Problem, Shape
from kgen.problems.files import shape_text

# Distances between sizes, in doublings. Beyond NEAR, the cost model must also find a winner no worse than the default.
NEAR = 3.0
NEAR_FOR_PYTORCH = 0.25  # its lead is narrow, and it picks another algorithm at another size
MAX_LAYERS = 4096  # whose winners are held in memory

_winners: dict[Layer, tuple[Hashable, list[Winner]]] = {}


@dataclass(frozen=True)
class Choice:
    config: Config  # PYTORCH where its op was faster, or where kgen has no kernel
    origin: str  # "tuned", "shipped", "nearby", "estimate", "default" or "unsupported"
    winner: Winner | None = None

    def for_call(self, call: Call) -> "Choice":
        """An exact config has dense strides built in."""
        return self if call == Call(call.shape) else replace(self, config=replace(self.config, exact=False))

    @property
    def provenance(self) -> str:
        """Where the config came from, in words."""
        if self.winner is None:
            return "default, not tuned" if self.origin == "default" else "kgen has no kernel for it on this GPU"
        size = shape_text(self.winner.shape)
        where = {
            "tuned": "tuned for this size",
            "shipped": "shipped winner for this size",
            "nearby": f"{'shipped winner' if self.winner.shipped else 'tuned'} for the nearby size {size}",
            "estimate": f"estimate for {size}, not measured",
        }[self.origin]
        return f"{where}; PyTorch was faster" if self.winner.config == PYTORCH else where


def choose(problem: Problem, shape: Shape, target: Target, allow_pytorch: bool = True) -> Choice:
    """The measured winner for this size (the user's, then shipped), one for a nearby size, an estimate, or a default.

    The config is exact only for the size that it was tuned at, and then serves only dense operands.
    """
    for winner, distance in _candidates(problem, shape, target):
        config: Config | None = winner.config
        if config == PYTORCH:
            if allow_pytorch and distance <= NEAR_FOR_PYTORCH:
                return Choice(PYTORCH, _origin(winner, shape), winner)
            config = winner.runner_up
        if config is None or not is_legal(problem, config, target):
            continue
        if winner.shape != shape:
            config = replace(config, exact=False)
        if distance <= NEAR or _rivals_default(problem, config, target, shape):
            return Choice(config, _origin(winner, shape), winner)
    if not spaces(problem, target):
        return Choice(PYTORCH, "unsupported")
    return Choice(default_config(problem, target, shape), "default")


def load_winners(layer: Layer) -> None:
    """Reads the winners of a layer and its gradients into memory. Live modules see any that are new."""
    found = cache.winners(layer)
    layers = {layer, *(winner.problem.layer for winner in found)}
    grouped = {each: [winner for winner in found if winner.problem.layer == each] for each in layers}
    if any(_in_memory(each) not in (None, winners) for each, winners in grouped.items()):
        refresh()
    if len(_winners) > MAX_LAYERS:
        _winners.clear()
    _winners.update((each, (_version(), winners)) for each, winners in grouped.items())


def winners_of(layer: Layer) -> list[Winner]:
    """For every dtype, layout and GPU. They are read from the cache once."""
    while (winners := _in_memory(layer)) is None:
        load_winners(layer)
    return winners


def refresh() -> None:
    """Makes live modules read the cache again. Needed only for winners that another process stored."""
    cache.store.advance_generation()


def _version() -> Hashable:
    return (cache.generation(), os.environ.get("KGEN_CACHE_DIR"), os.environ.get("KGEN_SHIPPED"))


def _in_memory(layer: Layer) -> list[Winner] | None:
    version, winners = _winners.get(layer, (None, None))
    return winners if version == _version() else None


def _candidates(problem: Problem, shape: Shape, target: Target) -> Iterator[tuple[Winner, float]]:
    """This problem's winners in the order of preference, each with its distance from `shape`."""
    matching = [each for each in winners_of(problem.layer) if each.gpu == target.name and each.problem == problem]
    ranked = [(winner, size_distance(winner.shape, shape)) for winner in matching]
    return iter(
        sorted(ranked, key=lambda pair: (not pair[0].measured, pair[0].shape != shape, pair[1], pair[0].shipped))
    )


def size_distance(a: Shape, b: Shape) -> float:
    return sum(abs(math.log2(max(m, 1) / max(n, 1))) for m, n in zip(a, b, strict=True))


def _origin(winner: Winner, shape: Shape) -> str:
    if not winner.measured:
        return "estimate"
    return "nearby" if winner.shape != shape else "shipped" if winner.shipped else "tuned"


def _rivals_default(problem: Problem, config: Config, target: Target, shape: Shape) -> bool:
    default = default_config(problem, target, shape)
    return predicted_us(problem, config, target, shape) <= 1.1 * predicted_us(problem, default, target, shape)
