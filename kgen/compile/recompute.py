"""Runs a cheap layer twice where a norm follows it, as after the first layer of wav2vec 2.0.

The first run feeds the norm's statistics. The second can then normalise and activate in its epilogue, which costs less
than a kernel that reads the output back and writes it again.
"""

import copy
import math
from typing import Any

import torch
from torch.fx import Node

from kgen.compile import costs, inductor, sites
from kgen.compile.nodes import depends_on, emit, erase_unused, fake
from kgen.compile.readers import forms_of, is_inlined, is_reduction
from kgen.compile.sites import Site
from kgen.compile.statistics import sum_moments
from kgen.ops import Conv

MAX_PRODUCTS = 16  # for each output element
MIN_GROWTH = 8  # of the output's size over the input's


def split_off_statistics(node: Node, site: Site) -> bool:
    """Gives the reductions of a plain layer's output a copy of the layer. Returns whether that pays."""
    layer = site.layer
    if not isinstance(layer, Conv) or site.pass_ != "forward" or site.fusion.epilogue:
        return False
    output = sites.items(node)[0]
    is_cheap = layer.group_in * math.prod(layer.weight_shape[2:]) <= MAX_PRODUCTS
    if not is_cheap or costs.elements(output) < MIN_GROWTH * costs.elements(node.all_input_nodes[0]):
        return False
    forms, users = forms_of(output)
    reductions = [user for user in users if is_reduction(user)]
    others = [user for user in users if not is_reduction(user)]
    if not reductions or any(costs.holds_its_input(each) for each in reductions):
        return False
    normalising = [user for user in others if is_inlined(user) and any(depends_on(user, each) for each in reductions)]
    if not others or normalising != others:
        return False
    inputs: Any = node.args
    with inductor.fake_tensors():
        twin = sites.add_site(node, copy.copy(site), inputs, [torch.empty_like(fake(output))])
    twin.meta["kgen_lowering"] = node.meta["kgen_lowering"]
    twins = {output: sites.result(twin, 0)}
    for form in forms[1:]:
        target: Any = form.target
        twins[form] = emit(form, target, twins[form.all_input_nodes[0]], *form.args[1:], **form.kwargs)
    for reduction in reductions:
        source = reduction.all_input_nodes[0]
        reduction.replace_input_with(source, twins[source])
        if site.dtype != "float32":
            sum_moments(reduction)
    erase_unused(*forms, *twins.values())
    return True
