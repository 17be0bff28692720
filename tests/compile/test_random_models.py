"""Random models agree with float64: many through the rewritten graph alone, and some through the real kernels."""

import math
import random

import pytest
import torch

from kgen.compile import backend
from tests.compile.programs import Program
from tests.compile.support import assert_as_accurate_as_eager, observed_calls, results_of, rewritten
from tests.support import SCALE

pytestmark = pytest.mark.usefixtures("every_layer_is_kgens")


def program_for(seed, device, backward, **options):
    torch.manual_seed(seed)
    program = Program(random.Random(seed), device, **options)
    print(program.source, [(tuple(each.shape), each.stride()) for each in program.inputs])
    for each in program.inputs:
        each.requires_grad_(backward)
    return program


def cases(first_seed, *counts):
    """For ranks 1 and 2."""
    return [(rank, first_seed + n) for rank, count in enumerate(counts, 1) for n in range(math.ceil(count * SCALE))]


@pytest.mark.parametrize(("rank", "seed"), cases(0, 24, 15))
def test_rewriting_keeps_results_and_gradients(device, rank, seed):
    backward = seed % 3 == 0
    program = program_for(seed, device, backward, convolutions=1 + seed % 4, rank=rank)
    graphs = rewritten(program.function, *program.inputs, backward=backward, dynamic=seed % 5 == 4)
    assert graphs.sites
    assert not {"convolution", "convolution_backward"} & set(graphs.left)


@pytest.mark.parametrize(("rank", "seed"), cases(1000, 4, 3))
def test_kernels_give_eager_modes_results(device, rank, seed):
    backward, dtype = seed % 4 == 0, [torch.float32, torch.bfloat16, torch.float32, torch.float16][seed % 4]
    program = program_for(seed, device, backward, dtype=dtype, rank=rank)
    compiled = torch.compile(program.function, backend=backend, fullgraph=True, dynamic=seed % 3 == 2)
    assert_as_accurate_as_eager(compiled, program.function, *program.inputs, backward=backward)
    with observed_calls() as calls:
        results_of(compiled, None, program.inputs, backward)
    assert calls
    assert not any(call.fallback_reason for call in calls)
