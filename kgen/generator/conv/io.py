"""The tensors, the prologue and the epilogue of a forward convolution's kernel, as conv/forward.jinja needs them."""

from functools import lru_cache

from kgen.generator.expression import ExpressionCode, c_type
from kgen.problems import Problem


class ConvIo:
    def __init__(self, problem: Problem) -> None:
        fusion = problem.fusion
        self.prologue, self.epilogue = ExpressionCode(fusion.prologue, "p"), ExpressionCode(fusion.epilogue, "e")
        self.x_type = c_type(fusion.input_dtype or problem.dtype)
        self.bias_type = c_type(fusion.bias_dtype or problem.dtype)
        self.result_dtypes = [dtype for _, dtype in fusion.epilogue.results] if fusion.epilogue else [problem.dtype]
        self.results = [(f"y{index or ''}", c_type(dtype)) for index, dtype in enumerate(self.result_dtypes)]

        casts_input = self.x_type != c_type(problem.dtype)
        self.has_prologue, self.has_epilogue = bool(fusion.prologue) or casts_input, bool(fusion.epilogue)
        # Such input can be loaded in vectors as if there were no prologue, which then runs on the loaded values.
        self.reads_only_x = not (casts_input or self.prologue.streams)
        self.out_channels_last = problem.output_layout == "channels_last"

        operands = {"x": "X", "w": "T", "bias": "Bias"} | self.prologue.c_types | self.epilogue.c_types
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


conv_io = lru_cache(maxsize=1024)(ConvIo)
