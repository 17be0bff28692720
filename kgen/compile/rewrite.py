"""The pass that Inductor runs on each forward and backward graph, after it has decomposed PyTorch's ops."""

import hashlib
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from kgen.compile import inductor
from kgen.compile.adaptive_pools import find_adaptive_pools
from kgen.compile.convolutions import find_convolutions
from kgen.compile.depthwise import join_depthwise_chains
from kgen.compile.eligibility import decisions_key
from kgen.compile.epilogue import fuse_epilogue
from kgen.compile.layout_plan import enforce_layouts, plan_layouts
from kgen.compile.linear import find_linear_layers
from kgen.compile.lowering import lower
from kgen.compile.nodes import aten, emit, erase_unused, fake, is_ordinary
from kgen.compile.norms import fold_batch_norm, split_group_norms
from kgen.compile.padding import fold_margins
from kgen.compile.pools import find_pools
from kgen.compile.prologue import fuse_bias_cast, fuse_prologue
from kgen.compile.readers import is_inlined, is_view
from kgen.compile.row_layouts import plan_row_layouts
from kgen.compile.saved import save_inputs_unpadded
from kgen.compile.sites import replace, sites_in
from kgen.compile.sizes import detach_sizes
from kgen.compile.statistics import take_statistics_from_input
from kgen.compile.summed_gradients import prepare_summed_gradients
from kgen.compile.weight_gradients import fuse_result_casts, join_norm_gradients
from kgen.compile.weights import derive_weights, share_packing


class KgenPass(inductor.CustomGraphPass):
    """`earlier` is the user's own pass or passes, if any. They see the graph first."""

    def __init__(self, own: Callable[[torch.fx.Graph], None], earlier: Any = None) -> None:
        self._own = own
        self._earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier] if earlier else []

    def __call__(self, graph: torch.fx.Graph) -> None:
        for earlier in self._earlier:
            earlier(graph)
        self._own(graph)

    def uuid(self) -> str | None:
        """For Inductor's cache. None turns that off, as Inductor itself does for a pass that has no such key."""
        keys = [each.uuid() if isinstance(each, inductor.CustomGraphPass) else None for each in self._earlier]
        return None if None in keys else repr((_code_digest(), decisions_key(), keys))


def with_passes(patches: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's options, with kgen's passes after any that the user has set."""
    hooks = {"joint_custom_post_pass": save_inputs_unpadded, "post_grad_custom_post_pass": rewrite}
    passes = {name: KgenPass(own, patches.get(name, getattr(inductor.config, name))) for name, own in hooks.items()}
    return {**patches, **passes}


def rewrite(graph: torch.fx.Graph) -> None:
    inductor.stable_topological_sort(graph)
    find_convolutions(graph)
    find_linear_layers(graph)
    find_pools(graph)
    find_adaptive_pools(graph)
    inductor.stable_topological_sort(graph)
    if not sites_in(graph):
        return
    detach_sizes(graph)
    erase_unused(*(node for node in graph.nodes if is_view(node) or is_inlined(node)))  # they would count as readers
    sites = sites_in(graph)
    # Work must not move across a write to a tensor that it reads. Writes nearly always come last in the graph.
    barrier = next(node for node in graph.nodes if node.op == "output" or inductor.is_mutation(node))
    for node, site in sites:
        if node < barrier:
            fold_margins(node, site)
    # That option asks for eager mode's rounding after every op, and expressions stay in float32.
    may_fuse = not inductor.config.emulate_precision_casts
    if may_fuse:
        join_depthwise_chains(graph, barrier)
    sites = sites_in(graph)
    for node, site in sites:
        node.meta["kgen_lowering"] = lower
        site.awaits_fusion = site.can_fuse and node < barrier and may_fuse
        if site.awaits_fusion and site.has_weights and site.pass_ == "forward":
            fold_batch_norm(node, barrier)
    _split_gates(graph)
    channels_last = plan_layouts(graph)
    if may_fuse:
        split_group_norms(graph, channels_last, barrier)
    for node, site in sites:
        if site.awaits_fusion:
            take_statistics_from_input(node, site, barrier)
    for node, site in sites_in(graph):  # without any layer that only its statistics needed
        if site.awaits_fusion and site.pass_ == "grad_weight":
            fuse_prologue(node, site)
            site.awaits_fusion = False
            fuse_result_casts(node, site)
        elif site.awaits_fusion:
            fuse_bias_cast(node, site)
            fuse_prologue(node, site)
            site.awaits_fusion = False
            if site.pass_ == "grad_input":
                prepare_summed_gradients(node, site, barrier)
            fuse_epilogue(node, site, barrier)
    plan_row_layouts(graph)
    if inductor.writes_python():
        derive_weights(graph, barrier)
        join_norm_gradients(graph, barrier)
        share_packing(graph, barrier)
    enforce_layouts(graph)
    inductor.link_lowerings(graph)
    graph.lint()


def _split_gates(graph: torch.fx.Graph) -> None:
    """Inductor keeps `glu` whole until it lowers it."""
    for node in graph.find_nodes(op="call_function", target=aten.glu.default):
        source, dim = node.args[0], node.args[1] if len(node.args) > 1 else -1
        if is_ordinary(node) and isinstance(half := fake(node).shape[dim], int):
            value, gate = (emit(node, aten.slice.Tensor, source, dim, start, start + half) for start in (0, half))
            product = emit(node, aten.mul.Tensor, value, emit(node, aten.sigmoid.default, gate))
            replace(node, product)


@cache
def _code_digest() -> str:
    """Of kgen's Python code and data. Kernels are looked up when a program runs, so templates do not matter."""
    root = Path(__file__).parents[1]
    paths = sorted([*root.rglob("*.py"), *root.rglob("*.json")])
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()
