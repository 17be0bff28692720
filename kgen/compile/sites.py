"""A pass of a layer as a node of the graph."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from kgen.compile import inductor
from kgen.compile.nodes import constant_size, erase_unused, example_shape, fake
from kgen.nn.settings import allows_tf32
from kgen.ops import Conv, Expression, Fusion, Layer, LayerError, Shape, label, op_of
from kgen.problems import Problem


@dataclass
class Site:
    """Its node's arguments are the tensors that the kernel reads, in the order of `Problem.operands`.

    The node's value is the list of the tensors that the kernel writes, with None for absent ones. Their fake values
    keep the strides of the nodes that they replace. The real strides are chosen in lowering, and Inductor copies a
    result for any reader that insists on the fake ones.
    """

    layer: Layer
    pass_: str
    dtype: str
    shape: Sequence[Any]  # of the layer's input; sizes may be symbolic
    fusion: Fusion = field(default_factory=Fusion)
    # A 2D layer's are planned ahead, as `Problem.layout`, `output_layout` and `weight_layout`. Any other layer takes
    # its input as it lies, and has a wanted layout if the readers of its results prefer one.
    layout: str = ""
    wanted_layout: str = ""
    weight_layout: str = ""
    output_layout: str = ""  # planned for a 1D layer whose results only other layers read
    awaits_fusion: bool = False
    hides_sums: bool = False  # whether they must reach the work after it unrounded: see statistics.py
    shares_packing: bool = False  # whether one launch may pack its weights with those of other layers
    name: str | None = None  # of the module, for KGEN_RECORD, `explain` and `tune`

    @property
    def example_shape(self) -> Shape:
        return example_shape(self.shape)

    @property
    def is_dynamic(self) -> bool:
        return any(constant_size(size) is None for size in self.shape)

    @property
    def has_weights(self) -> bool:
        return op_of(self.layer).has_weights

    @property
    def is_conv2d(self) -> bool:
        return isinstance(self.layer, Conv) and self.layer.rank == 2

    @property
    def keeps_layout(self) -> bool:
        """Whether its quick kernels write the layout that they read."""
        return not isinstance(self.layer, Conv) or (self.layer.groups > 1 and self.layer.family == "thin")

    @property
    def can_fuse(self) -> bool:
        """Whether its kernels take a Fusion."""
        try:
            self.layer.check_fusion(self.pass_, Fusion())
            self.layer.check_fused_input(self.example_shape)
        except LayerError:
            return False
        return True

    @property
    def takes_prologue(self) -> bool:
        return self.can_fuse and self.layer.takes_prologue(self.pass_)

    @property
    def like_input(self) -> list[int]:
        """Among its node's arguments: the first input and the prologue's full-size operands, which share strides."""
        # They follow a pool's input, or x and dy, or the input, the weight and the bias.
        first = 1 if not self.has_weights else 2 if self.pass_ == "grad_weight" else 3
        return [0, *_full_size(self.fusion.prologue, first)]

    def like_result(self, argument_count: int) -> list[int]:
        """The same for the epilogue's full-size operands. Its operands come last."""
        epilogue = self.fusion.epilogue
        return _full_size(epilogue, argument_count - len(epilogue.operands)) if epilogue else []

    def problem(self, layout: str, output_layout: str = "", fusion: Fusion | None = None) -> Problem:
        """Its pass in those layouts, with nothing fused unless that is given."""
        fused = fusion or Fusion()
        return Problem(
            self.layer, self.dtype, layout, allows_tf32(), self.pass_, output_layout, fused, self.weight_layout
        )

    def __str__(self) -> str:
        return f"{label(self.layer)} {self.pass_}" + f": {self.fusion}" * bool(self.fusion)


def _full_size(expression: Expression | None, first: int) -> list[int]:
    return [index for index, operand in enumerate(expression.operands if expression else (), first) if operand.is_full]


@inductor.lowering
def kgen_layer(*tensors: inductor.Buffer | None) -> Any:
    """The target of a site's node. The pass that makes the sites also says how each is lowered."""
    node = inductor.node_being_lowered()
    return node.meta["kgen_lowering"](node, tensors)


def site_of(node: Node) -> Site | None:
    return node.meta["kgen_site"] if node.target is kgen_layer else None


def declined_site(node: Node) -> Site | None:
    """What a 2D `convolution` node would have become, if kgen has left it to PyTorch because that is quicker."""
    return node.meta.get("kgen_declined")


def sites_in(graph: torch.fx.Graph) -> list[tuple[Node, Site]]:
    return [(node, site) for node in graph.nodes if (site := site_of(node))]


def add_site(before: Node, site: Site, inputs: Sequence[Node | None], results: Sequence[Any]) -> Node:
    """`results` are fake tensors."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(kgen_layer, tuple(inputs))
    node.meta.update({key: before.meta[key] for key in ("stack_trace", "nn_module_stack") if key in before.meta})
    site.name = _module_name(before)
    node.meta.update(kgen_site=site, val=list(results))
    return node


def _module_name(node: Node) -> str | None:
    """Dynamo writes "blocks.0.conv" as "L['self'].blocks.0.conv". A gradient's node has that of its forward pass."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    return re.sub(r"^[LG]\['\w+'\]\.?", "", list(stack.values())[-1][0]) if stack else None


def result(node: Node, index: int) -> Node:
    """A new node for one of a site's results."""
    with node.graph.inserting_after(node):
        item = node.graph.call_function(operator.getitem, (node, index))
    item.meta["val"] = fake(node)[index]
    return item


def items(node: Node) -> dict[int, Node]:
    """The users of a node that gives several tensors, by index."""
    found: dict[int, Node] = {}
    for user in list(node.users):
        index: Any = user.args[1]
        if found.setdefault(index, user) is not user:
            replace(user, found[index])
    return found


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    erase_unused(old)


def set_input(node: Node, index: int, tensor: Node) -> None:
    old = node.args[index]
    node.update_arg(index, tensor)
    assert isinstance(old, Node)
    erase_unused(old)
