from dataclasses import dataclass

import pytest

from kgen.generator import Launch, Plan, Schedule
from kgen.generator.sizes import Sizes


@dataclass(frozen=True)
class Count(Sizes):
    count: int


@pytest.fixture
def small_plan():
    """Makes a plan from the bodies of kernels that take `x`, `y`, perhaps `scratch`, and `n.count`."""

    def make(*bodies, blocks=1, threads=128, shared=0, count=0, scratch=None, dtype="float", prelude="", overlap=False):
        source = (
            f'#include "lib/common.cuh"\nusing T = {dtype};\nstruct alignas(8) Sizes {{ int count; }};\n{prelude}\n'
        )
        parameters = f"const T* x, float* y, {'' if scratch is None else 'u8* scratch, '}const Sizes n"
        for i, body in enumerate(bodies):
            source += f'extern "C" __global__ void step{i}({parameters}) {{\n'
            source += f"const int t = threadIdx.x;\nfloat* s = (float*)shared_memory();\n{body}\n}}\n"
        launches = tuple(Launch(f"step{i}", blocks, threads, shared, overlap and i > 0) for i in range(len(bodies)))
        return Plan(source, Schedule(Count(count), launches, scratch))

    return make
