"""Turns connected elementwise nodes around a layer into an Expression."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from kgen.compile.elementwise import filled_with, is_elementwise, translate
from kgen.compile.frames import Frame, frame_of_argument, is_rearrangement, rearranged
from kgen.compile.nodes import CAST, aten, dtype_name, emit, fake
from kgen.compile.readers import is_in_memory, is_view
from kgen.ops import Expression, FusedOperand, LayerError, simplify
from kgen.ops.elementwise import ELEMENTWISE
from kgen.ops.fusion import FUSED_DTYPES

MAX_DEPTH = 64  # of the nodes that are followed from a result


@dataclass(frozen=True)
class Source:
    """A tensor that an expression reads."""

    node: Node
    frame: Frame


class Chain:
    """Follows results back to the tensors that they must read.

    `full` is the frame of a full-size tensor. It always stops at `stops`, and goes through the rest of `inside`. It
    goes through other elementwise nodes where that saves a kernel, unless `follows_operands` is false.
    """

    def __init__(
        self,
        full: Frame,
        stops: Collection[Node] = (),
        inside: Collection[Node] = (),
        follows_operands: bool = True,
    ) -> None:
        self.full, self._stops, self._inside, self._follows_operands = full, stops, inside, follows_operands
        self._sources: dict[Source, str] = {}
        self._steps: dict[tuple[str, ...], str] = {}
        self._values: dict[Source, str] = {}

    @property
    def full_sources(self) -> list[Source]:
        return [source for source in self._sources if len(source.frame) == len(self.full)]

    @property
    def instructions(self) -> int:
        """Roughly how many its steps take for each element. Nearly every power is a square."""
        varying, count = {self._sources[source] for source in self.full_sources}, 0
        for (op, *args), name in self._steps.items():
            if varying.intersection(args):
                varying.add(name)
                count += 1 if op == "pow" else ELEMENTWISE[op].instructions
        return count

    def value(self, node: Node, frame: Frame, depth: int = 0) -> str:
        """Nodes that compute the same get the same name."""
        source = Source(node, frame)
        if source not in self._values:
            self._values[source] = self._new_value(source, depth)
        return self._values[source]

    def alias(self, node: Node, frame: Frame, value: str) -> None:
        self._values[Source(node, frame)] = value

    def expression(self, x: Source, results: Sequence[tuple[str, str]]) -> tuple[Expression, list[Source]]:
        """With its operands in order. `results` are values and dtypes. Raises LayerError if no kernel takes it."""
        sources = [source for source in self._sources if source != x]
        names = {self._sources[source]: f"a{index}" for index, source in enumerate(sources)} | {self._sources[x]: "x"}
        operands = tuple(self._operand(source) for source in sources)
        steps = tuple(tuple(names.get(word, word) for word in step) for step in self._steps)
        named_results = tuple((names.get(value, value), dtype) for value, dtype in results)
        return simplify(Expression(operands, steps, named_results)), sources

    def _operand(self, source: Source) -> FusedOperand:
        spatial, all_spatial = ({axis for axis in frame if axis >= 2} for frame in (source.frame, self.full))
        if spatial and spatial != all_spatial:
            raise LayerError("fusion", "an operand varies along every spatial axis, or along none")
        letters = {"ncl"[min(axis, 2)] for axis in source.frame}
        axes = "".join(each for each in "ncl" if each in letters or len(source.frame) == len(self.full))
        return FusedOperand(axes, _operand_dtype(source.node))

    def _new_value(self, source: Source, depth: int) -> str:
        node, frame = source.node, source.frame

        def value_of(argument: Node) -> str:
            return self.value(argument, frame_of_argument(node, frame, argument), depth + 1)

        if node not in self._stops:
            if is_rearrangement(node):
                return value_of(node.all_input_nodes[0])
            if (number := filled_with(node)) is not None:
                return number
            if node in self._inside or (depth < MAX_DEPTH and self._should_compute(source)):
                return translate(node, self._step, value_of)
        return self._sources.setdefault(source, f"s{len(self._sources)}")

    def _should_compute(self, source: Source) -> bool:
        if not self._follows_operands or not is_elementwise(source.node):
            return False
        if len(source.frame) == len(self.full):
            return not is_in_memory(source.node)
        # Otherwise a kernel of Inductor's, such as a norm's reduction, does this work once and at no cost.
        return _is_made_of_inputs(source.node)

    def _step(self, *step: str) -> str:
        return self._steps.setdefault(step, f"v{len(self._steps)}")


def as_operand(site: Node, source: Source, like: torch.Tensor) -> Node:
    """The tensor as a kernel takes it: with the layer's axes, of a type that it can read, and on its device.

    `like` is the layer's input or result.
    """
    node, device = source.node, like.device
    dtype = getattr(torch, _operand_dtype(node))
    if fake(node).dtype != dtype:
        node = emit(site, CAST, node, dtype)
    if fake(node).device != device:  # PyTorch lets a CPU scalar take part in any op
        node = emit(site, aten.mul.Tensor, emit(site, aten.full.default, [], 1, dtype=dtype, device=device), node)
    return rearranged(site, node, source.frame, like.ndim, {axis: axis for axis in range(like.ndim)})


def _operand_dtype(node: Node) -> str:
    return dtype_name(node) if dtype_name(node) in FUSED_DTYPES else "float32"


def _is_made_of_inputs(node: Node) -> bool:
    """Whether only elementwise ops and views lie between the graph's inputs and this node."""
    pending, seen = [node], {node}
    while pending and len(seen) <= MAX_DEPTH:
        each = pending.pop()
        if each.op == "call_function" and not (is_view(each) or is_elementwise(each) or filled_with(each)):
            return False
        new = [argument for argument in each.all_input_nodes if argument not in seen]
        seen.update(new)
        pending += new
    return not pending
