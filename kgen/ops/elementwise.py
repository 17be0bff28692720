"""The elementwise ops that a fused expression may use. Every value is a float32, and a truth value is 0 or 1."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Elementwise:
    arity: int
    cuda: str  # a C expression of {0}, {1} and {2}; the functions that it calls are in lib/math.cuh
    instructions: int = 1  # roughly, for the cost model


ELEMENTWISE = {
    "add": Elementwise(2, "{0} + {1}"),
    "sub": Elementwise(2, "{0} - {1}"),
    "mul": Elementwise(2, "{0} * {1}"),
    "neg": Elementwise(1, "-{0}", 0),
    "gt": Elementwise(2, "(float)({0} > {1})"),
    "where": Elementwise(3, "{0} != 0.0f ? {1} : {2}"),
}
