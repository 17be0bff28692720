"""Which passes kgen takes from Inductor."""

import contextlib
import json
import os
from collections.abc import Hashable
from functools import lru_cache

from torch.fx import Node

from kgen import cache
from kgen.compile.frames import layout_of
from kgen.compile.nodes import constant_size, fake
from kgen.compile.rivals import pytorch_is_quicker
from kgen.compile.sites import Site
from kgen.generator import PYTORCH, spaces
from kgen.nn.settings import Settings, allows_tf32
from kgen.ops import LayerError
from kgen.runtime import backend_for
from kgen.selection.choice import choose
from kgen.selection.winners import version, winners_of


def kgen_should_run(site: Site, x: Node, result: Node | None = None) -> bool:
    """`x` is the layer's input. If the sizes are fixed, PyTorch keeps a pass where tuning found it faster.

    Given the `result` of a 2D convolution's pass, PyTorch also keeps one where it is expected to be faster, at the
    first call's batch size.
    """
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
    if settings.strict or settings.deterministic:
        return True
    if site.is_conv2d:
        # cuDNN makes a new plan for each new size, which costs more than it could win where planes vary.
        has_fixed_planes = all(map(constant_size, site.shape[2:]))
        is_declined = result is not None and has_fixed_planes and pytorch_is_quicker(site, x, result)
        if result and is_declined and site.pass_ == "forward":
            result.meta["kgen_declined"] = site  # its layouts are still planned
        return not is_declined
    if site.is_dynamic or not any(winner.config == PYTORCH for winner in winners_of(problem.layer)):
        return True
    return choose(problem, site.example_shape, target).config != PYTORCH


def decisions_key() -> str:
    """All that `kgen_should_run` reads besides the graph, for Inductor's cache."""
    settings = Settings.current()
    flags = (settings.disabled, settings.emulate, settings.strict, settings.deterministic, allows_tf32())
    return repr((flags, os.environ.get("KGEN_SHIPPED"), _verdicts(version())))


@lru_cache(maxsize=1)
def _verdicts(winners_version: Hashable) -> list[str]:
    """The winners that decide whether kgen takes a layer."""
    winners = []
    with contextlib.suppress(cache.CacheError):  # the lookups that follow give the warning
        winners = cache.all_winners()
    deciding = (
        each for each in winners if each.config == PYTORCH or (each.problem.is_conv2d and not each.problem.fusion)
    )
    return sorted(json.dumps(cache.winner_json(winner)) for winner in deciding)
