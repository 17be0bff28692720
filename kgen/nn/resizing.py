"""Shortcuts for a forward pass at sizes that it has not met. Models of audio and text meet one in every call."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from kgen.generator import Geometry
from kgen.nn.passes import PreparedPass, ShapeAndStrides
from kgen.problems import Call, Shape
from kgen.runtime.allocation import only_result
from kgen.runtime.backend import Program
from kgen.selection.choice import Choice


class ResizedPass:
    """Does what a pass with one result did, for dense inputs of other shapes."""

    def __init__(self, first: PreparedPass, inputs: int) -> None:
        self._pass, self._inputs, self._weight_stride = first.layer_pass, inputs, first.call.weight_stride
        (*_, self._dtype), *self._absent = first.result_kinds()
        self._choose = self._pass.kernels.chooser.choose
        # By the id of the choice, since hashing one takes as long as the rest of the work.
        self._loaded: dict[int, tuple[Choice, Program, Callable[[Call], Geometry]]] = {}

    def shortcut(self, shape: Shape, output: ShapeAndStrides) -> Callable[..., Tensor] | None:
        """As `PreparedPass.shortcut`. A choice that has run before needs only its launch worked out."""
        owner, call = self._pass, Call(shape, None, self._weight_stride)
        choice = self._choose(shape, owner.allows_pytorch)
        if loaded := self._loaded.get(id(choice)):
            _, program, geometry = loaded
            kinds = [(*output, self._dtype), *self._absent]
            return only_result(partial(program, geometry(call)), self._inputs, owner.empty, kinds)
        shortcut = owner.prepare(call, output).shortcut(self._inputs)
        if shortcut and not (choice.config.exact or owner.settings.record):
            self._loaded[id(choice)] = choice, *owner.kernels.for_any_size(choice.config, call)
        return shortcut
