"""Joins depthwise convolutions that follow each other, and the elementwise work around them, into one site."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch.fx import Graph, Node

from kgen.compile import costs, sites
from kgen.compile.chain import Chain, Source, as_operand
from kgen.compile.elementwise import is_elementwise
from kgen.compile.eligibility import kgen_should_run
from kgen.compile.frames import layout_of, long_dims
from kgen.compile.margins import padding_of
from kgen.compile.nodes import CAST, aten, dtype_name, emit, example_shape, fake, is_ordinary, same_size
from kgen.compile.sites import Site
from kgen.generator import default_config, predicted_us
from kgen.ops import DTYPES, Conv, Expression, LayerError, make_layer
from kgen.ops.chain import MAX_STAGES, Stage
from kgen.problems import Problem
from kgen.runtime import backend_for

MAX_PADDING_NODES = 16  # circular padding takes the most
SEPARATE_SLOWDOWN = 1.4  # of a depthwise kernel with fused neighbours, over the time of its traffic


@dataclass(frozen=True)
class _Link:
    """A depthwise site, as a stage."""

    node: Node
    site: Site
    stage: Stage
    source: Node  # its input before any padding


@dataclass(frozen=True)
class _Span:
    """Elementwise nodes that lead from one full-size tensor to another. Nothing else reads those on the way."""

    first: Node
    last: Node
    inside: frozenset[Node] = frozenset()  # with `last`, and without `first`

    def expression(self, dtype: str) -> tuple[Expression | None, list[Source]]:
        """Raises LayerError if it is too large."""
        if not self.inside:
            return None, []
        chain = Chain(long_dims(self.last), [self.first], self.inside)
        return chain.expression(Source(self.first, chain.full), [(chain.value(self.last, chain.full), dtype)])


def join_depthwise_chains(graph: Graph, barrier: Node) -> None:
    """Only where nothing else reads the values in between, so not where a backward pass needs them."""
    pending = [node for node, _ in sites.sites_in(graph)]
    while pending:
        links = [link for link in [_link(pending.pop(0))] if link]
        while 0 < len(links) < MAX_STAGES and (following := _next_link(links[-1], pending, barrier)):
            links.append(following)
        while len(links) > 1 and not _join(links, barrier):
            links.pop()
        pending = [node for node in pending if all(node is not link.node for link in links)]


def _link(node: Node) -> _Link | None:
    site = sites.site_of(node)
    if not site or not isinstance(site.layer, Conv) or site.layer.rank != 1 or site.pass_ != "forward":
        return None
    row, source = site.layer.row, node.all_input_nodes[0]
    if not row.group_in == row.group_out == 1 or not node.users:
        return None
    shared = row.groups > 1 and same_size(fake(node.args[1]).stride(0), 0)
    stage = Stage(row.kernel_size, row.stride, row.dilation, row.transposed, bias=row.bias, shared_filter=shared)
    if not row.transposed:
        return _Link(node, site, replace(stage, padding=row.padding, padding_mode=row.padding_mode), source)
    stage, padded = replace(stage, crop=row.padding, output_padding=row.output_padding), source
    while padded.target is CAST and dtype_name(padded.all_input_nodes[0]) in DTYPES:
        padded = padded.all_input_nodes[0]
    if (margins := padding_of(padded)) and is_ordinary(margins.source) and (sides := margins.for_axes(1)):
        stage = replace(stage, padding=sides[0], padding_mode=margins.mode)
        source = margins.source
    return _Link(node, site, stage, source)


def _next_link(link: _Link, candidates: Sequence[Node], barrier: Node) -> _Link | None:
    """The depthwise site that alone reads what becomes of this one's result."""
    last = _span_after(link, barrier).last
    reached, node = {last}, last
    while users := _readers_outside(reached):  # through any padding, to the first site
        node = min(users)
        if node in candidates or len(reached) > MAX_PADDING_NODES:
            break
        reached.add(node)
    following = _link(node) if users == {node} and node in candidates else None
    if not following or following.source is not last or any(each in reached for each in node.args[1:]):
        return None
    return following if following.site.dtype == link.site.dtype else None


def _span_after(link: _Link, barrier: Node) -> _Span:
    """The longest one that starts at the site's result."""
    first = sites.items(link.node)[0]
    best, reached = _Span(first, first), {first}
    while users := _readers_outside(reached):
        node = min(users)
        if not (node < barrier and _is_step(node, first) and reached.issuperset(_along_rows(node))):
            break
        reached.add(node)
        if dtype_name(node) in DTYPES and all(reached.issuperset(each.users) for each in reached - {node}):
            best = _Span(first, node, frozenset(reached - {first}))
    return best


def _span_before(link: _Link) -> _Span:
    """The longest one that ends at the site's unpadded input."""
    last = link.source
    best, inside, sources = _Span(last, last), set[Node](), {last}
    while sources and _is_step(node := max(sources), last):
        if len(node.users) > 1 if node is last else not inside.issuperset(node.users):
            break
        inside.add(node)
        sources = sources - {node} | set(_along_rows(node))
        first = min(sources, default=None)
        if first and len(sources) == 1 and dtype_name(first) in DTYPES and _has_shape_of(first, last):
            best = _Span(first, last, frozenset(inside))
    return best


def _readers_outside(nodes: set[Node]) -> set[Node]:
    return {user for node in nodes for user in node.users} - nodes


def _is_step(node: Node, full: Node) -> bool:
    return is_elementwise(node) and _has_shape_of(node, full)


def _has_shape_of(node: Node, full: Node) -> bool:
    return example_shape(fake(node).shape) == example_shape(fake(full).shape)


def _along_rows(node: Node) -> list[Node]:
    """Its arguments that vary with the position."""
    return [each for each in node.all_input_nodes if example_shape(fake(each).shape[-1:]) not in ((), (1,))]


def _join(links: Sequence[_Link], barrier: Node) -> bool:
    """Replaces the sites by one, unless the chain is beyond kgen's limits or would be slower."""
    spans = [_span_before(links[0]), *(_span_after(link, barrier) for link in links)]
    x, y, dtype = spans[0].first, spans[-1].last, links[0].site.dtype
    if not y < barrier or "channels_last" in (layout_of(x), layout_of(y)):
        return False
    try:
        found = [span.expression(dtype_name(y) if span is spans[-1] else "float32") for span in spans]
        args = {
            "in_channels": example_shape(fake(x).shape)[1],
            "stages": [link.stage.to_json() for link in links],
            "expressions": [expression and expression.to_json() for expression, _ in found],
            "input_dtype": dtype_name(x) if dtype_name(x) != dtype else None,
        }
        site = Site(make_layer("depthwise_chain1d", args), "forward", dtype, fake(x).shape)
    except LayerError:
        return False
    if not kgen_should_run(site, x) or not _is_quicker(site, links, x):
        return False
    inputs: list[Node | None] = [x]
    for link in links:
        _, weight, bias = link.node.args
        assert isinstance(weight, Node) and isinstance(bias, Node | None)
        inputs += [emit(y, aten.slice.Tensor, weight, 0, 0, 1) if link.stage.shared_filter else weight, bias]
    inputs += [as_operand(y, source, fake(x)) for _, sources in found for source in sources]
    node = sites.add_site(y, site, inputs, [fake(y)])
    site.name = links[0].site.name
    sites.replace(y, sites.result(node, 0))
    return True


def _is_quicker(site: Site, links: Sequence[_Link], x: Node) -> bool:
    """It is not on rows of a few elements, which leave most of a warp idle, and are nearly all padding."""
    problem, shape, target = Problem(site.layer, site.dtype), site.example_shape, backend_for(fake(x).device).target
    tensors = [each for link in links for each in (link.source, sites.items(link.node)[0])]
    separate = len(links) * costs.LAUNCH_US + SEPARATE_SLOWDOWN * costs.traffic_us(tensors)
    return predicted_us(problem, default_config(problem, target, shape), target, shape) < separate
