"""The compiler may move a load of read-only memory past anything. Only the machine code shows that a kernel waits."""

import random
import re

import pytest

from kgen.generator import H100, STRATEGIES, plan, standalone
from kgen.problems import Call
from kgen.runtime import compile_cubin
from tests.generator.machine_code import control_flow
from tests.support import random_case

WAIT = "ACQBULK"  # await_previous_launch()
STARTS_EARLY = "n.starts_early"  # a weight gradient may then read at once, but not write
WRITE = re.compile(r"\b(STG|ATOMG|REDG|UTMASTG|UBLKCP\.G\.S)\b")
GLOBAL_ACCESSES = ("LDG", "STG", "LDGSTS", "UBLKCP", "UTMALDG", "UTMASTG", "ATOMG", "REDG")


def accesses_before_the_wait(source, kernel):
    """The accesses to global memory that some path from the kernel's start reaches without waiting."""
    instructions, starts = control_flow(compile_cubin(source, H100).cubin)
    waiting, seen, found = [starts[kernel]], set(), []
    while waiting:
        if (place := waiting.pop()) not in seen and (each := instructions[place]).text != WAIT:
            seen.add(place)
            found += [each.text] * (each.opcode in GLOBAL_ACCESSES)
            waiting += each.successors
    return found


def test_a_load_that_one_branch_reaches_early_is_found():
    source = """#include "lib/overlap.cuh"
    extern "C" __global__ void copy(const float* x, float* y, int early) {
      const float first = EARLY ? x[early] : 0;
      take_turn();
      y[threadIdx.x] = x[threadIdx.x] + first;
    }"""
    assert len(accesses_before_the_wait(source.replace("EARLY", "early"), "copy")) == 1
    assert not accesses_before_the_wait(source.replace("EARLY", "false"), "copy")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_call_that_starts_early_touches_no_memory_until_the_kernel_before_it_has_ended(strategy):
    for seed in range(8):
        problem, config, shape = random_case(random.Random(seed), strategy, H100)
        planned = plan(problem, config, H100, Call(shape))
        if (first := planned.schedule.launches[0]).overlaps:
            source = standalone(planned.source)
            in_turn = source.replace(STARTS_EARLY, "false")
            assert not accesses_before_the_wait(in_turn, first.kernel), f"{problem}: {config}"
            if STARTS_EARLY in source:
                early = accesses_before_the_wait(source.replace(STARTS_EARLY, "true"), first.kernel)
                assert early and not [text for text in early if WRITE.search(text)], f"{problem}: {config}"
            return
    pytest.skip("its first launch does not overlap")
