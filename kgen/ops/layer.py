"""What every op provides: a row of the op table, and a layer class that holds its arguments."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from kgen.ops.arguments import LayerError, check_extent
from kgen.ops.fusion import Fusion
from kgen.ops.operand import Operand, Shape


@dataclass(frozen=True)
class Op:
    """A row of the op table."""

    name: str  # in torch.nn.functional, on the command line and in files
    module: str  # the class in torch.nn
    kind: str  # what ops of different ranks share, such as "conv_transpose" or "max_pool"
    rank: int  # the number of spatial axes
    layer_type: type["Layer"]  # gives the sizes and the operands
    arguments: tuple[str, ...]  # of the torch.nn constructor
    required: tuple[str, ...]
    call_arguments: tuple[str, ...]  # of the function, in order, after its tensors
    training_passes: tuple[str, ...]  # of one training step, in order
    # The next two need torch, so they are named as "module:name" and loaded on first use.
    pytorch: str  # a function of (problem, shape, operands) that prepares PyTorch's own call, for any pass
    reference: str  # a subclass of `kgen.check.reference.Reference`

    @property
    def has_weights(self) -> bool:
        return "grad_weight" in self.training_passes


@dataclass(frozen=True)
class Layer(ABC):
    """An op with its fixed arguments. Build one with `make_layer`, which validates them."""

    op: str

    has_formulas: ClassVar[bool] = True  # whether its output shape and its strategies' schedules can run on symbols
    has_known_arithmetic: ClassVar[bool] = True  # whether kgen knows what it reads, and which inputs give exact sums
    has_reduced_shape: ClassVar[bool] = True  # whether kernels can be checked at a size other than the one in use

    @classmethod
    @abstractmethod
    def build(cls, op: Op, args: Mapping[str, Any]) -> Self:
        """From the constructor's arguments, whose names are already checked. Raises LayerError."""

    @property
    @abstractmethod
    def rank(self) -> int: ...

    @property
    @abstractmethod
    def family(self) -> str:
        """Under which heading benchmarks list it."""

    @abstractmethod
    def args(self) -> dict[str, Any]:
        """The torch.nn constructor's arguments."""

    @abstractmethod
    def output_shape(self, shape: Shape) -> Shape:
        """For a batched input. Raises LayerError if the layer cannot take it.

        It also runs on symbols, so it may branch on a size only to raise.
        """

    @abstractmethod
    def operands(self, pass_: str, x: Operand, y: Operand) -> tuple[Operand | None, ...]:
        """A pass's pointer arguments, inputs first, given the layer's input and output. None is a null pointer."""

    @abstractmethod
    def reduced_shape(self, shape: Shape, channels_last: bool, work: float) -> Shape:
        """An odd size to check kernels at. It takes about `work` operations, or fewer, unless no valid input does."""

    @abstractmethod
    def typical_shapes(self) -> list[Shape]:
        """Inputs from a streaming step to a long batch. The defaults always consider the first two."""

    @property
    def least_sizes(self) -> Shape:
        """Spatial sizes that the layer takes: the smallest, but for a pool's ceil_mode."""
        return (1,) * self.rank

    def summary(self) -> str:
        """What its label shows in place of its arguments, if those are too long to read."""
        return ""

    @property
    def is_defined(self) -> bool:
        """False for a user's template that this process knows only from a file or the cache."""
        return True

    def explain_error(self, message: str) -> str:
        """The message of a kernel's failure, in the terms of whoever wrote the kernel."""
        return message

    def flops(self, shape: Shape) -> int:
        return 0

    @property
    def can_use_tf32(self) -> bool:
        return False

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a plain matrix product over the channels."""
        return False

    @property
    def takes_sliced_input(self) -> bool:
        """Whether its kernels follow `Call.x_strides`."""
        return False

    def check_fusion(self, pass_: str, fusion: Fusion) -> None:
        """Raises LayerError unless that pass's kernels can run this fusion."""
        raise LayerError("fusion", f"{self.op} takes none")

    def takes_prologue(self, pass_: str) -> bool:
        """Whether a fusion of that pass may also work on its input."""
        return True

    def check_fused_input(self, shape: Shape) -> None:  # noqa: B027
        """Raises LayerError for an input that only its unfused kernels take."""

    def layouts(self, pass_: str, layout: str, output_layout: str | None) -> tuple[str, str]:
        """The layouts of a pass's input and output, given those that were asked for. None asks for PyTorch's."""
        return layout, output_layout or "contiguous"

    def weight_layout(self, layout: str, wanted: str) -> str:
        """The layout of its weight, given the input's and the one that was asked for, if any."""
        return "contiguous"

    def for_pass(self, pass_: str, shape: Shape) -> tuple[Self, Shape]:
        """The layer and the input shape that a pass is computed at, without the arguments that it ignores."""
        return self, shape

    def in_training(self, shape: Shape) -> tuple[Self, Shape]:
        """The layer and the input shape that an eager training step runs, where PyTorch first pads by a copy."""
        return self, shape

    def check_input(self, shape: Shape) -> None:
        if len(shape) != self.rank + 2:
            reason = f"{self.op} takes {self.rank + 2} sizes, batch and channels first, not {len(shape)}"
            raise LayerError("input", reason)
        if shape[0] < 0 or any(size < 1 for size in shape[1:]):
            raise LayerError("input", "every size but the batch must be at least 1")
        check_extent("input", math.prod(shape[2:]))
