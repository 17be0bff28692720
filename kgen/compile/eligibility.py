"""Which passes kgen takes from Inductor."""

import contextlib
import json
import os
from collections.abc import Hashable
from functools import lru_cache

from torch.fx import Node

from kgen import cache
from kgen.compile.frames import layout_of
from kgen.compile.nodes import fake
from kgen.compile.sites import Site
from kgen.generator import PYTORCH, spaces
from kgen.nn.settings import Settings, allows_tf32
from kgen.ops import LayerError
from kgen.runtime import backend_for
from kgen.selection.choice import choose
from kgen.selection.winners import version, winners_of


def kgen_should_run(site: Site, x: Node) -> bool:
    """`x` is the layer's input. PyTorch keeps a pass where tuning found it faster, if the sizes are fixed."""
    settings, device = Settings.current(), fake(x).device
    if settings.fallback_reason(device, fake(x).dtype):
        return False
    try:
        site.layer.output_shape(site.example_shape)
        problem = site.problem(layout_of(x))
    except LayerError:
        return False
    target = backend_for(device).target
    if not spaces(problem, target):
        return False
    if settings.strict or settings.deterministic or site.is_dynamic:
        return True
    if not any(winner.config == PYTORCH for winner in winners_of(problem.layer)):
        return True
    return choose(problem, site.example_shape, target).config != PYTORCH


def decisions_key() -> str:
    """All that `kgen_should_run` reads besides the graph, for Inductor's cache."""
    settings = Settings.current()
    flags = (settings.disabled, settings.emulate, settings.strict, settings.deterministic, allows_tf32())
    return repr((flags, os.environ.get("KGEN_SHIPPED"), _pytorch_wins(version())))


@lru_cache(maxsize=1)
def _pytorch_wins(winners_version: Hashable) -> list[str]:
    winners = []
    with contextlib.suppress(cache.CacheError):  # the lookups that follow give the warning
        winners = cache.all_winners()
    return sorted(json.dumps(cache.winner_json(winner)) for winner in winners if winner.config == PYTORCH)
