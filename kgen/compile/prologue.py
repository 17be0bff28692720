"""Moves the elementwise work before a layer into its kernel."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from torch.fx import Node

from kgen.compile import costs
from kgen.compile.chain import Chain, Source, as_operand
from kgen.compile.frames import long_dims, memory_order
from kgen.compile.nodes import CAST, dtype_name, erase_unused, example_shape, fake
from kgen.compile.readers import has_gaps, is_in_memory, is_reduction, is_view, readers
from kgen.compile.sites import Site, set_input
from kgen.ops import DTYPES, Expression, LayerError


@dataclass(frozen=True)
class Prologue:
    expression: Expression
    x: Source
    operands: list[Source]
    full_size: list[Node]  # x too
    us: float  # for reading those, and for the arithmetic


def plan_prologue(
    node: Node, site: Site, in_memory: Collection[Node] = (), computed: Collection[Node] = ()
) -> Prologue | None:
    """How the site would compute its input, if it can. An earlier layer may say which of its nodes it will write."""
    input_ = node.all_input_nodes[0]
    chain = Chain(long_dims(input_), in_memory, computed)
    value = chain.value(input_, chain.full)
    sources = chain.full_sources
    x = next((source for source in sources if dtype_name(source.node) in DTYPES), None)
    # Where Inductor must write a tensor first, it does the rest of the chain on the way at no cost.
    if x is None or not all(source.node in in_memory or is_in_memory(source.node) for source in sources):
        return None
    if len({memory_order(source.node, source.frame) for source in sources}) > 1:
        return None
    try:
        expression, operands = chain.expression(x, [(value, site.dtype)])
    except LayerError:
        return None
    full_size = [source.node for source in sources]
    us = costs.traffic_us(full_size) + costs.prologue_us(site, input_, expression, dtype_name(x.node))
    return Prologue(expression, x, operands, full_size, us + _copies_us(full_size))


def _copies_us(sources: list[Node]) -> float:
    """A kernel reads all these with one set of strides. If theirs differ, the slices among them are copied."""
    is_alike = len({example_shape(fake(each).stride()) for each in sources}) == 1
    return 0 if is_alike else sum(map(costs.own_pass_us, filter(has_gaps, sources)))


def fuse_prologue(node: Node, site: Site) -> None:
    input_ = node.all_input_nodes[0]
    plan = plan_prologue(node, site) if site.takes_prologue else None
    if plan is None:
        return
    # A norm's kernel runs anyway. Where it holds its input in registers, it would only have to write.
    unread = [each for each in plan.full_size if not _is_held_by_norm(each)]
    pass_us = costs.traffic_us(unread) + costs.own_pass_us(input_) - costs.LAUNCH_US * (not unread)
    # Another reader would have to read all the sources too. Along a stream of residual sums, those grow without end.
    shared = _shared_form(input_)
    rereads_us = max(costs.traffic_us(plan.full_size) - costs.traffic_us([shared]), 0) if shared else 0
    if plan.us + rereads_us > pass_us:
        return
    x, *operands = (as_operand(node, source, fake(input_)) for source in (plan.x, *plan.operands))
    is_cast = plan.expression.results[0][0] == "x" and not operands
    input_dtype = dtype_name(x) if dtype_name(x) != site.dtype else None
    site.fusion = replace(site.fusion, prologue=None if is_cast else plan.expression, input_dtype=input_dtype)
    node.args = (x, *node.args[1:], *operands)
    erase_unused(input_)


def fuse_bias_cast(node: Node, site: Site) -> None:
    """Under autocast, the kernel reads the float32 bias itself."""
    bias = node.args[2] if site.has_weights else None
    if isinstance(bias, Node) and bias.target is CAST and dtype_name(source := bias.all_input_nodes[0]) in DTYPES:
        site.fusion = replace(site.fusion, bias_dtype=dtype_name(source) if dtype_name(source) != site.dtype else None)
        set_input(node, 2, source)


def _shared_form(input_: Node) -> Node | None:
    """The layer's input, or what that is a cast or a view of, if Inductor's kernels compute it too."""
    node, path = input_, set()
    while not any(kind == "inductor" and reader not in path for reader, kind in readers(node)):
        if node.target is not CAST and not is_view(node):
            return None
        path.add(node)
        node = node.all_input_nodes[0]
    return node


def _is_held_by_norm(node: Node) -> bool:
    return any(
        costs.holds_its_input(reader) if is_reduction(reader) else reader.target is CAST and _is_held_by_norm(reader)
        for reader, _ in readers(node)
    )
