"""The cache's winners, held in memory so that a call need not read the database."""

import os
from collections.abc import Hashable

from kgen import cache
from kgen.cache import Winner
from kgen.problems import Layer

MAX_LAYERS = 4096

_winners: dict[Layer, tuple[Hashable, list[Winner]]] = {}


def load_winners(layer: Layer) -> None:
    """Reads the winners of a layer and its gradients into memory. Live modules see any that are new."""
    found = cache.winners(layer)
    layers = {layer, *(winner.problem.layer for winner in found)}
    grouped = {each: [winner for winner in found if winner.problem.layer == each] for each in layers}
    if any(_in_memory(each) not in (None, winners) for each, winners in grouped.items()):
        refresh()
    if len(_winners) > MAX_LAYERS:
        _winners.clear()
    _winners.update((each, (version(), winners)) for each, winners in grouped.items())


def winners_of(layer: Layer) -> list[Winner]:
    """For every dtype, layout and GPU. They are read from the cache once."""
    while (winners := _in_memory(layer)) is None:
        load_winners(layer)
    return winners


def refresh() -> None:
    """Makes live modules read the cache again. Needed only for winners that another process stored."""
    cache.store.advance_generation()


def version() -> Hashable:
    """Changes whenever the winners may have."""
    return (cache.generation(), os.environ.get("KGEN_CACHE_DIR"), os.environ.get("KGEN_SHIPPED"))


def _in_memory(layer: Layer) -> list[Winner] | None:
    loaded_at, winners = _winners.get(layer, (None, None))
    return winners if loaded_at == version() else None
