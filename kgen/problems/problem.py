"""One pass of a layer at one dtype and layout: the tensors that it reads and writes, and the work that it takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any

from kgen.ops import (
    DTYPES,
    ITEM_SIZE,
    LAYOUTS,
    Conv,
    Fusion,
    Layer,
    LayerError,
    Operand,
    Shape,
    label,
    make_layer,
    one_of,
    op_of,
)
from kgen.ops.precision import at_precision

# "forward_train" is a max pool's forward that also saves, for "grad_input", which tap of each window won.
PASSES = ("forward", "forward_train", "grad_input", "grad_weight")


@dataclass(frozen=True)
class Call:
    """What is known only at run time. Operands are dense, at any alignment, but for the strides given here.

    Each of those, but for the stride of the batch, is at most MAX_EXTENT.
    """

    shape: Shape  # of the layer's batched input, in every pass
    x_strides: Shape | None = None  # a convolution's `x` may be a slice with any batch stride and pitch
    weight_stride: int | None = None  # of the first axis of `w`: 0 for expanded weights
    packed: int | None = None  # 1 if `w` is not the weight but its copy from `kgen.generator.conv.tensor.packing`
    starts_early: int | None = None  # 1 if a weight gradient follows kgen's input gradient, so x and dy are complete


@dataclass(frozen=True)
class Problem:
    """Everything that a kernel is specialised on, but for its config. Equal work makes equal problems."""

    layer: Layer
    dtype: str = "float32"
    layout: str = "contiguous"  # of the layer's input, but of dy in a convolution's "grad_input"
    tf32: bool = False  # cleared where it cannot apply
    pass_: str = "forward"
    output_layout: str = ""  # of y or dx, and of dy in "grad_weight"; left empty, it becomes PyTorch's
    fusion: Fusion = field(default_factory=Fusion)  # false if nothing is fused
    weight_layout: str = ""  # of w and dw. Only a 2D convolution has a choice; left empty, it becomes `layout`

    def __post_init__(self) -> None:
        layer = self.layer
        one_of("dtype", self.dtype, DTYPES)
        one_of("layout", self.layout, LAYOUTS)
        one_of("output_layout", self.output_layout or self.layout, LAYOUTS)
        one_of("weight_layout", self.weight_layout or self.layout, LAYOUTS)
        one_of("pass", self.pass_, list(dict.fromkeys(("forward", *op_of(layer).training_passes))))
        probe = (1,) * (layer.rank + 2)
        layer, shape = layer.for_pass(self.pass_, probe)
        if shape != probe:
            raise LayerError("padding_mode", "an input gradient is that of the padded input: use for_pass")
        if self.fusion:
            layer.check_fusion(self.pass_, self.fusion)
        if self.fusion.prologue and self.fusion.prologue.results[0][1] != self.dtype:
            raise LayerError("fusion", f"the prologue must give {self.dtype}")
        if self.pass_ == "grad_weight" and (epilogue := self.fusion.epilogue):
            if len(epilogue.results) > 1 or epilogue.results[0][1] not in DTYPES:
                raise LayerError("fusion", "a weight gradient's epilogue has one floating-point result")
            if any(operand.layout != "contiguous" for operand in epilogue.operands):
                raise LayerError("fusion", "the operands of a weight gradient's epilogue must be contiguous")
        layout, output_layout = layer.layouts(self.pass_, self.layout, self.output_layout)
        tf32 = bool(self.tf32) and self.dtype == "float32" and layer.can_use_tf32
        if self.fusion:
            object.__setattr__(self, "fusion", at_precision(self.fusion, tf32 or self.dtype != "float32"))
        object.__setattr__(self, "weight_layout", layer.weight_layout(layout, self.weight_layout))
        for name, value in {"layer": layer, "layout": layout, "output_layout": output_layout, "tf32": tf32}.items():
            object.__setattr__(self, name, value)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Problems are the keys of many caches, and hashing a fusion is slow."""
        return hash(self.__reduce__()[1])

    def __reduce__(self) -> tuple[type["Problem"], tuple[Any, ...]]:
        """Leaves the hash behind, because that of a string differs between processes."""
        return Problem, tuple(getattr(self, each.name) for each in fields(self))

    @property
    def item_size(self) -> int:
        return ITEM_SIZE[self.dtype]

    @property
    def channels_last(self) -> bool:
        return self.layout == "channels_last"

    @property
    def plain(self) -> "Problem":
        """The same pass with nothing fused, and the layouts that follow from `layout` alone."""
        return replace(self, output_layout="", weight_layout="", fusion=Fusion())

    @property
    def is_conv2d(self) -> bool:
        return isinstance(self.layer, Conv) and self.layer.rank == 2

    def for_pass(self, pass_: str, shape: Shape) -> tuple["Problem", Shape]:
        """Another pass of this forward problem, and the input shape to run it at. Only the same pass stays fused.

        As in PyTorch, all the gradients of a 2D convolution have the layout of its output.
        """
        layer, shape = self.layer.for_pass(pass_, shape)
        if pass_ == self.pass_ or not self.is_conv2d:
            return replace(self if pass_ == self.pass_ else self.plain, layer=layer, pass_=pass_), shape
        gradients = self.output_layout
        read, weight = (gradients, self.weight_layout) if pass_ == "grad_input" else (self.layout, gradients)
        return Problem(layer, self.dtype, read, self.tf32, pass_, gradients, weight_layout=weight), shape

    def training_passes(self, shape: Shape) -> list[tuple["Problem", Shape]]:
        """The passes of one training step through this forward problem."""
        return [self.for_pass(pass_, shape) for pass_ in op_of(self.layer).training_passes]

    def operands(self, shape: Shape) -> tuple[Operand | None, ...]:
        """The kernels' pointer arguments, in order, inputs first. None is passed as a null pointer."""
        x = Operand("x", shape, self.dtype, self.layout)
        y = Operand("y", self.layer.output_shape(shape), self.dtype, self.output_layout)
        operands = self.layer.operands(self.pass_, x, y)
        if self.weight_layout != "contiguous":
            operands = tuple(
                replace(each, layout=self.weight_layout) if each and each.name in ("w", "dw") else each
                for each in operands
            )
        if not self.fusion:
            return operands
        self.layer.check_fused_input(shape)
        return self.fusion.extend(operands)

    def nbytes(self, shape: Shape) -> int:
        """The least traffic: each operand once. Saved offsets are kgen's own choice, so they do not count."""
        return _least_traffic(self, shape)

    def flops(self, shape: Shape) -> int:
        return self.layer.flops(shape)

    def to_json(self) -> dict[str, Any]:
        data = {"op": self.layer.op, "args": self.layer.args(), "dtype": self.dtype, "layout": self.layout}
        return data | {"tf32": self.tf32, "pass": self.pass_} | self.variant_json()

    def variant_json(self) -> dict[str, Any]:
        """The fields in which it differs from `plain`: none for most problems."""
        plain, names = self.plain, ("output_layout", "weight_layout")
        layouts = {name: getattr(self, name) for name in names if getattr(self, name) != getattr(plain, name)}
        return layouts | ({"fusion": self.fusion.to_json()} if self.fusion else {})

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Problem":
        layer, fusion = make_layer(data["op"], data["args"]), Fusion.from_json(data.get("fusion", {}))
        output_layout, weight_layout = data.get("output_layout", ""), data.get("weight_layout", "")
        return cls(
            layer, data["dtype"], data["layout"], data["tf32"], data["pass"], output_layout, fusion, weight_layout
        )

    def __str__(self) -> str:
        notes = [self.dtype, "TF32" * self.tf32, "channels_last" * self.channels_last, self.pass_]
        variant, side = self.variant_json(), "dy" if self.pass_ == "grad_weight" else "to"
        notes += [f"{side} {self.output_layout}"] * ("output_layout" in variant)
        notes += [f"{self.weight_layout} weight"] * ("weight_layout" in variant)
        notes += [f"fused {self.fusion}"] * bool(self.fusion)
        return ", ".join([label(self.layer), *(note for note in notes if note and note != "forward")])


@lru_cache(maxsize=256)  # the cost model asks once for each config
def _least_traffic(problem: Problem, shape: Shape) -> int:
    return sum(operand.nbytes for operand in problem.operands(shape) if operand and operand.name != "offsets")
