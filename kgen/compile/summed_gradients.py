"""Prepares the gradient of an activation's parameter, such as snake's alpha, for the input gradient's epilogue.

Autograd sums a tensor for each use of the parameter, and then combines the sums. Combining first leaves one tensor.
The epilogue can write that in place of its plain result, and Inductor then only has to add it up.
"""

from itertools import pairwise
from typing import Any

import torch
from torch.fx import Node

from kgen.compile import costs, sites
from kgen.compile.elementwise import is_elementwise
from kgen.compile.nodes import CAST, arguments_of, aten, depends_on, dtype_name, emit, fake, has_shape, only_user
from kgen.compile.readers import is_reduction
from kgen.compile.region import region_after

SUM = aten.sum.dim_IntList


def prepare_summed_gradients(node: Node, site: sites.Site, barrier: Node) -> None:
    region = region_after(node, sites.items(node)[0], barrier)
    reductions = dict.fromkeys(user for each in region for user in each.users if is_reduction(user))
    sums = [each for each in reductions if dtype_name(each.all_input_nodes[0]) == "float32"]  # not a bias's gradient
    if not all(map(_is_plain_sum, sums)):  # as in a norm's gradient, for which Inductor reads the plain result anyway
        return
    if len(sums) == 2 and (merged := _merged(sums[0], sums[1], barrier)):
        sums = [merged]
    # Each term is proportional to the gradient, which eager mode rounds alike. Float16 could overflow.
    if len(sums) == 1 and site.dtype == "bfloat16" and is_elementwise(terms := sums[0].all_input_nodes[0]):
        given = arguments_of(sums[0])
        narrow = emit(sums[0], CAST, terms, torch.bfloat16)
        sites.replace(sums[0], emit(sums[0], SUM, narrow, given["dim"], given["keepdim"], dtype=torch.float32))


def _is_plain_sum(node: Node) -> bool:
    """Of float32 terms that nothing else needs, and many for each result."""
    terms = node.all_input_nodes[0]
    is_float32 = node.target is SUM and dtype_name(node) == dtype_name(terms) == "float32"
    return is_float32 and len(terms.users) == 1 and costs.elements(terms) > costs.elements(node)


def _merged(first: Node, second: Node, barrier: Node) -> Node | None:
    """Rewrites a * sum(u) + b * sum(v) as sum(a * u + b * v), and gives that sum."""
    paths = [_scalings(each) for each in (first, second)]
    total = only_user(paths[0][-1], aten.add.Tensor)
    if not total or total is not only_user(paths[1][-1], aten.add.Tensor) or total.kwargs or not total < barrier:
        return None
    terms = [each.all_input_nodes[0] for each in (first, second)]
    if first.args[1:] != second.args[1:] or not arguments_of(first)["keepdim"]:
        return None
    factors = [each for path in paths for step in path[1:] for each in step.all_input_nodes if each not in path]
    if not has_shape(terms[0], fake(terms[1]).shape) or any(depends_on(a, b) for a in factors for b in (first, second)):
        return None
    for index, path in enumerate(paths):
        for old, step in pairwise(path):
            target: Any = step.target
            terms[index] = emit(total, target, *(terms[index] if each is old else each for each in step.args))
    merged = emit(total, SUM, emit(total, aten.add.Tensor, *terms), *first.args[1:])
    sites.replace(total, merged)
    return merged


def _scalings(total: Node) -> list[Node]:
    """The sum, and the steps after it that only multiply it."""
    path = [total]
    while step := only_user(path[-1], aten.mul.Tensor) or only_user(path[-1], aten.neg.default):
        if step.args.count(path[-1]) > 1 or dtype_name(step) != "float32" or not has_shape(step, fake(total).shape):
            break
        path.append(step)
    return path
