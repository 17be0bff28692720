"""The tensors, the prologue and the epilogue of a weight gradient, as weight_grad/base.cu.jinja needs them."""

from functools import lru_cache

from kgen.generator.expression import c_type
from kgen.generator.io import FusedIo
from kgen.ops import ITEM_SIZE
from kgen.problems import Problem


class WeightGradIo(FusedIo):
    def __init__(self, problem: Problem) -> None:
        fusion = problem.fusion
        super().__init__(fusion, problem.dtype, {"x": "X", "dy": "T"}, "dw")
        self.x_size = ITEM_SIZE[fusion.input_dtype or problem.dtype]
        self.bias_type = c_type(fusion.bias_dtype or problem.dtype)
        self.pointers.append(("dbias", "Dbias"))


weight_grad_io = lru_cache(maxsize=1024)(WeightGradIo)
