"""The tensors, the prologue and the epilogue of a forward convolution's kernel, as conv/forward.jinja needs them."""

from functools import lru_cache

from kgen.generator.expression import c_type
from kgen.generator.io import FusedIo
from kgen.problems import Problem


class ConvIo(FusedIo):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.fusion, problem.dtype, {"x": "X", "w": "T", "bias": "Bias"})
        self.bias_type = c_type(problem.fusion.bias_dtype or problem.dtype)
        self.out_channels_last = problem.output_layout == "channels_last"


conv_io = lru_cache(maxsize=1024)(ConvIo)
