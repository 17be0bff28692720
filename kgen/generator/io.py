"""A kernel's tensors, with its prologue and its epilogue, as lib/expression.jinja needs them."""

from kgen.generator.expression import ExpressionCode, c_type
from kgen.ops import Fusion


class FusedIo:
    """`inputs` are the layer's own pointers, with their C types. `result` names the first result."""

    def __init__(self, fusion: Fusion, dtype: str, inputs: dict[str, str], result: str = "y") -> None:
        self.prologue, self.epilogue = ExpressionCode(fusion.prologue, "p"), ExpressionCode(fusion.epilogue, "e")
        self.x_type = c_type(fusion.input_dtype or dtype)
        self.result_dtypes = [each for _, each in fusion.epilogue.results] if fusion.epilogue else [dtype]
        self.results = [(f"y{i}" if i else result, c_type(each)) for i, each in enumerate(self.result_dtypes)]

        casts_input = self.x_type != c_type(dtype)
        self.has_prologue, self.has_epilogue = bool(fusion.prologue) or casts_input, bool(fusion.epilogue)
        # Such input can be loaded in vectors as if there were no prologue, which then runs on the loaded values.
        self.reads_only_x = not (casts_input or self.prologue.streams)

        operands = inputs | self.prologue.c_types | self.epilogue.c_types
        self.pointers = [(name, f"const {element}") for name, element in operands.items()] + self.results

    @property
    def parameters(self) -> str:
        """A kernel's pointer parameters, in the order of `Problem.operands`."""
        return ", ".join(f"{element}* __restrict__ {name}" for name, element in self.pointers)

    @property
    def tensors(self) -> str:
        """Those parameters as a `Tensors`."""
        return "{" + ", ".join(name for name, _ in self.pointers) + "}"

    @property
    def input_instructions(self) -> int:
        """What the prologue adds for each input element. Like the next, it is for the cost model."""
        return self.prologue.instructions + 2 * self.has_prologue

    @property
    def output_instructions(self) -> int:
        return self.epilogue.instructions + 2 * (len(self.results) - 1)
