"""A wgmma uses its registers until its wait. Before CUDA 13.3, ptxas can reuse those of an operand sooner.

The result is then silently wrong, and only the machine code shows it. The kernels at risk take an operand from
registers, and leave products running while they load the next.
"""

import math
import random
import re

import pytest

from kgen.generator import H100, plan
from kgen.problems import Call
from kgen.runtime import compile_cubin
from tests.generator.machine_code import control_flow
from tests.support import SCALE, random_case

AT_RISK = {"wgmma": "convolve", "wgrad_tensor": "correlate", "wgrad_patches": "correlate"}
TAKES_REGISTERS = re.compile(r"void wgmma\(.*const u32 \(&a\)")
WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)")  # and how many groups of products may still run
MOST_GROUPS = 4  # older ones are merged


def early_uses(instructions, start):
    """The instructions that, on some path, touch a running product's sums or overwrite its operand."""
    waiting, seen, found = [(start, (frozenset(),))], set(), set()
    while waiting:
        if (state := waiting.pop()) in seen:
            continue
        seen.add(state)
        place, groups = state  # the places of the running products, by group. The last is not yet committed.
        each = instructions[place]
        if each.opcode == "HGMMA":
            groups = (*groups[:-1], groups[-1] | {place}, *[frozenset()] * each.text.endswith("gsb0"))
            if len(groups) > MOST_GROUPS:
                groups = (groups[0] | groups[1], *groups[2:])
        elif wait := WAIT.fullmatch(each.text):
            groups = groups[-int(wait[1], 16) - 1 :]
        else:
            running = [instructions[product] for group in groups for product in group]
            if any(each.writes & (it.reads | it.writes) or each.reads & it.writes for it in running):
                found.add(each.text)
        waiting += [(successor, groups) for successor in each.successors]
    return found


def compiled_at_risk(strategy, rng):
    while True:
        problem, config, shape = random_case(rng, strategy, H100)
        source = plan(problem, config, H100, Call(shape)).source
        if TAKES_REGISTERS.search(source):
            instructions, starts = control_flow(compile_cubin(source, H100).cubin)
            return f"{problem}: {config}", instructions, starts[AT_RISK[strategy]]


@pytest.mark.parametrize("strategy", AT_RISK)
def test_no_register_is_touched_while_a_product_uses_it(strategy):
    rng = random.Random(0)
    for _ in range(math.ceil(4 * SCALE)):
        name, instructions, start = compiled_at_risk(strategy, rng)
        assert not early_uses(instructions, start), name


@pytest.mark.parametrize("wait", ["gsb0, 0x1", "gsb0, 0x0"], ids=["operand", "sums"])
def test_a_wait_that_leaves_one_more_group_running_is_found(wait):
    _, instructions, start = compiled_at_risk("wgrad_patches", random.Random(0))
    later = f"{wait[:-1]}{int(wait[-1]) + 1}"
    assert early_uses([each._replace(text=each.text.replace(wait, later)) for each in instructions], start)
