"""Decides whether a 2D layer's pass stays with cuDNN or cuBLAS, which are near the hardware's limits on some layers."""

from torch.fx import Node

from kgen.compile import costs
from kgen.compile.elementwise import is_elementwise
from kgen.compile.frames import layout_of
from kgen.compile.nodes import CAST, fake, only_user
from kgen.compile.readers import forms_of, is_reduction, readers
from kgen.compile.sites import Site
from kgen.generator import PYTORCH
from kgen.generator.defaults import HOST_US
from kgen.ops import Conv
from kgen.runtime import backend_for
from kgen.selection.choice import LEAD_OVER_PYTORCH, choose
from kgen.selection.winners import winners_of


def pytorch_is_quicker(site: Site, x: Node, result: Node) -> bool:
    """Even with a pass for the elementwise work that kgen would fuse, and in each layout that may be planned."""
    assert isinstance(site.layer, Conv)
    if site.pass_ == "grad_weight":
        saved_us = costs.own_pass_us(result) if only_user(result, CAST) else 0
    else:  # PyTorch's time holds a pass that adds the bias, and Inductor does the other work in that one
        saved_us = 0 if site.layer.bias else fusion_saves_us(result)
    return all(_loses(site, x, layout, saved_us) for layout in dict.fromkeys((layout_of(x), "channels_last")))


def fusion_saves_us(result: Node) -> float:
    """The pass over a layer's result that elementwise work takes, unless a reduction must read the result anyway."""
    forms, users = forms_of(result)
    is_reduced = any(is_reduction(reader) for form in forms for reader, _ in readers(form))
    return costs.own_pass_us(result) if any(map(is_elementwise, users)) and not is_reduced else 0


def _loses(site: Site, x: Node, layout: str, saved_us: float) -> bool:
    """Tuning's verdict on the plain layer counts before the estimates."""
    if winners_of(site.layer):
        choice = choose(site.problem(layout), site.example_shape, backend_for(fake(x).device).target)
        if choice.winner and choice.winner.time_us and choice.origin in ("tuned", "shipped"):
            is_won_back = saved_us and costs.kernel_us(site, layout, layout) < choice.winner.time_us + saved_us
            return choice.config == PYTORCH and not is_won_back
    theirs = LEAD_OVER_PYTORCH * costs.pytorch_us(site, layout, layout) + saved_us
    return costs.kernel_us(site, layout, layout) > max(theirs, HOST_US)
