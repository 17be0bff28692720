"""The tensor-core strategies: one kernel, multiplied by wgmma on Hopper or by mma.sync anywhere."""

from collections.abc import Iterator

from kgen.generator.conv.tensor import search
from kgen.generator.conv.tensor.cost import tensor_cost
from kgen.generator.conv.tensor.kernel import TensorKernel
from kgen.generator.conv.tensor.tiling import Knobs
from kgen.generator.strategy import Cost, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape


class TensorStrategy(TensorKernel):
    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        return search.space(problem, cls.wgmma) if target.hopper or not cls.wgmma else {}

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[Knobs]:
        return search.guesses(problem, target, shape, cls.wgmma)

    def cost(self, call: Call) -> Cost:
        return tensor_cost(self, call)


class Wgmma(TensorStrategy):
    name = "wgmma"
    wgmma = True


class Mma(TensorStrategy):
    name = "mma"
    wgmma = False
