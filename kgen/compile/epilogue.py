"""Moves the elementwise work after a layer into its kernel.

The kernel writes up to four of the region's tensors. Whatever follows from those stays in the graph, for a later
layer or for Inductor to compute. The cheapest set wins: for example, when a value is needed both as it is and
activated, the next layer's prologue usually costs less than a second result.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import torch
from torch.fx import Node

from kgen.compile import costs, inductor
from kgen.compile.chain import Chain, Source, as_operand
from kgen.compile.elementwise import is_elementwise
from kgen.compile.frames import long_dims, memory_order, rearranged
from kgen.compile.nodes import CAST, dtype_name, erase_unused, fake
from kgen.compile.prologue import plan_prologue
from kgen.compile.readers import Kind, base_of, has_gaps, is_exposed, is_reduction, is_view, readers
from kgen.compile.region import follows_later_layer, region_after
from kgen.compile.sites import Site, items, result, site_of
from kgen.ops import Expression, LayerError
from kgen.ops.fusion import MAX_RESULTS

MAX_CANDIDATES = 7  # every subset of them is priced
MAX_FULL_OPERANDS = 4
LEFT_NODE_US = 1e-6  # breaks ties in favour of doing the work here

Result = list[Node]  # nodes that compute the same tensor
Cut = Sequence[Result]


class _Region:
    def __init__(self, node: Node, barrier: Node) -> None:
        self.output = items(node)[0]
        self.frames = region_after(node, self.output, barrier)
        self.full = self.frames[self.output]
        self.tensors = [each for each in self.frames if not is_view(each)]
        outside = {each: [pair for pair in readers(each) if pair[0] not in self.frames] for each in self.tensors}
        self.readers: dict[Node, list[tuple[Node, Kind]]] = {each: found for each, found in outside.items() if found}
        # Inductor reads long rows once for their statistics, and again to normalise them.
        self.read_twice = {
            each
            for each, found in self.readers.items()
            if len(found) > 1 and any(is_reduction(reader) and not costs.holds_its_input(reader) for reader, _ in found)
        }
        # Elementwise readers that a later layer's epilogue will compute, with reads of its own.
        self.deferred = {
            reader
            for found in self.readers.values()
            for reader, kind in found
            if kind == "inductor"
            and is_elementwise(reader)
            and any(each not in self.frames and follows_later_layer(each, node) for each in reader.all_input_nodes)
        }

    def chain(self, stops: Sequence[Node] = (), follows_operands: bool = True) -> Chain:
        return Chain(self.full, {self.output, *stops}, self.frames, follows_operands)

    def cuts(self) -> Iterator[Cut]:
        """The sets of results to choose from, the cheapest first. The plain output alone is always one of them."""
        candidates = self._candidates()
        if len(self.readers) == 1:  # then nothing beats writing that tensor, if layers read it as it is
            ((node, found),) = self.readers.items()
            if all(site_of(reader) for reader, _ in found):
                yield from ([each] for each in candidates if node in each)
        every = (cut for count in range(1, MAX_RESULTS + 1) for cut in combinations(candidates, count))
        prices = [(self._price(cut), cut) for cut in every]
        yield from (cut for price, cut in sorted(prices, key=lambda pair: pair[0]) if price < math.inf)

    def unrounded_cuts(self) -> Iterator[Cut]:
        """Those without the plain output. Its only user is a cast to float32, which is the last resort."""
        yield from (cut for cut in self.cuts() if not any(self.output in each for each in cut))
        yield [list(self.output.users)]

    def expression(self, cut: Cut) -> tuple[Expression, list[Source]] | None:
        """None if no kernel takes it."""
        for follows_operands in (True, False):
            chain = self.chain(follows_operands=follows_operands)
            x = Source(self.output, self.full)
            chain.value(x.node, x.frame)
            results = [(chain.value(node, self.frames[node]), dtype_name(node)) for node, *_ in cut]
            # Each slice would be copied, and Inductor can combine several in one pass.
            if follows_operands and sum(has_gaps(source.node) for source in chain.full_sources) > 1:
                continue
            if len(chain.full_sources) - 1 <= MAX_FULL_OPERANDS:
                try:
                    return chain.expression(x, results)
                except LayerError:
                    continue
        return None

    def wanted_layout(self, cut: Cut) -> str:
        """What most of the results' readers would like."""
        votes: Counter[int] = Counter()
        for node in (node for each in cut for node in each):
            if is_exposed(node):
                votes.update(memory_order(node, self.frames[node])[-1:] * 2)
            views = [node, *(view for view in self.frames if is_view(view) and base_of(view) is node)]
            for view in views:
                users = [user for user in view.users if user.op != "output" and not site_of(user)]
                if any(user not in self.frames or not is_view(user) for user in users):
                    votes.update(self.frames[view][-1:])  # a kernel of Inductor's runs along its last dimension
        return "" if not votes else "channels_last" if votes[1] > votes[2] else "contiguous"

    def _candidates(self) -> list[Result]:
        chain, alike = self.chain(), dict[Hashable, Result]()
        for node in self.tensors:
            frame = self.frames[node]
            key = (chain.value(node, frame), dtype_name(node), memory_order(node, frame))
            # Two tensors that the caller sees must not become one.
            shared = is_exposed(node) and any(map(is_exposed, alike.get(key, ())))
            alike.setdefault(node if shared else key, []).append(node)
        ranks = [(min(map(self._rank, each)), each) for each in alike.values()]
        return [each for rank, each in sorted(ranks, key=lambda pair: pair[0]) if rank < math.inf][:MAX_CANDIDATES]

    def _rank(self, node: Node) -> float:
        """How likely the tensor is to be worth writing; the lowest is the likeliest."""
        kinds = {kind for _, kind in self.readers.get(node, ())}
        if node is self.output or kinds - {"inductor"}:
            return 0 if node is self.output else 1
        if node.target is CAST and fake(node).dtype.itemsize > fake(node.args[0]).dtype.itemsize:
            return math.inf
        is_narrowed = node.target is CAST
        is_read_twice = any(user.target is CAST and user in self.read_twice for user in node.users)
        return 2 if kinds or is_read_twice else 3 if len(node.users) > 1 or is_narrowed else math.inf

    def _price(self, cut: Cut) -> float:
        """The µs that the kernel's epilogue and the readers of the region take, or infinity if a tensor is missing."""
        written = [node for each in cut for node in each]
        own = self.chain()
        for node, *_ in cut:
            own.value(node, self.frames[node])
        operands = [source.node for source in own.full_sources if source.node is not self.output]
        price = costs.epilogue_us(operands, [each[0] for each in cut])
        rest = self.chain(written)  # all that Inductor computes from the results, in kernels that share their reads
        later = self.chain(written)  # and all that later layers compute from them
        for node, found in self.readers.items():
            if node in written:
                price += costs.traffic_us([node]) * sum(kind != "inductor" for _, kind in found)
                for reader, kind in found:
                    if kind == "inductor":
                        (later if reader in self.deferred else rest).value(node, self.frames[node])
            else:
                price += LEFT_NODE_US + self._price_of_computing(node, written, rest, later)
        needed, read_later = ([source.node for source in chain.full_sources] for chain in (rest, later))
        if self.output in needed + read_later and self.output not in written:
            return math.inf
        passes = 2 if self.read_twice else 1
        return price + passes * costs.inductor_us(needed, rest.instructions) + costs.traffic_us(read_later)

    def _price_of_computing(self, node: Node, written: list[Node], rest: Chain, later: Chain) -> float:
        """For a tensor that the kernel does not write. Adds what Inductor and later layers must compute."""
        found, price = self.readers[node], 0.0
        is_stored = any(kind == "memory" for _, kind in found)
        for reader, kind in found:
            if kind == "prologue" and not is_stored and (site := site_of(reader)):
                plan = plan_prologue(reader, site, {self.output, *written}, self.frames)
                if plan and (
                    self.output in written or all(each.node is not self.output for each in (plan.x, *plan.operands))
                ):
                    price += min(plan.us, costs.traffic_us(plan.full_size) + costs.own_pass_us(node))
                    continue
                is_stored = True
            (later if reader in self.deferred and not is_stored else rest).value(node, self.frames[node])
        reads = sum(kind != "inductor" or reader in self.deferred for reader, kind in found)
        return costs.own_pass_us(node) + costs.traffic_us([node]) * max(reads - 1, 0) if is_stored else price


def fuse_epilogue(node: Node, site: Site, barrier: Node) -> None:
    region = _Region(node, barrier)
    cuts = region.unrounded_cuts() if site.hides_sums else region.cuts()
    cut, (expression, sources) = next((cut, found) for cut in cuts if (found := region.expression(cut)))
    if not site.layout:
        site.wanted_layout = region.wanted_layout(cut)
    if len(cut) == 1 and cut[0] == [region.output]:
        return
    output = fake(region.output)
    is_plain = expression.results == (("x", site.dtype),) and not sources
    site.fusion = replace(site.fusion, epilogue=None if is_plain else expression)
    node.args = (*node.args, *(as_operand(node, source, output) for source in sources))
    node.meta["val"] = [*(_fake_result(output, each[0], region) for each in cut), *fake(node)[1:]]
    for index, item in items(node).items():  # a max pool's indices and offsets follow the epilogue's results
        item.update_arg(1, index and index + len(cut) - 1)
    replaced = [(index, old) for index, each in enumerate(cut) for old in each]
    for index, old in replaced:
        dims = dict(zip(region.frames[old], long_dims(old), strict=True))
        old.replace_all_uses_with(rearranged(old, result(node, index), region.full, fake(old).ndim, dims))
    erase_unused(*(old for _, old in replaced), *(user for user in node.users))
    if any(source.node > node for source in sources):
        inductor.stable_topological_sort(node.graph)


def _fake_result(output: torch.Tensor, old: Node, region: _Region) -> torch.Tensor:
    """With the layer's axes, and in the order in memory that the replaced node had."""
    order = memory_order(old, region.frames[old])
    others = iter(order)
    physical = [next(others) if axis in order else axis for axis in range(output.ndim)]
    with inductor.fake_tensors():
        return torch.empty_permuted(output.shape, physical, dtype=fake(old).dtype, device=output.device)
