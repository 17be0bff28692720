import random
import runpy
from pathlib import Path

import pytest
import torch

from kgen import cache
from kgen.generator import H100, plan, ranked_guesses
from kgen.problems import Call
from kgen.runtime import compile_cubin
from kgen.tuner.check import check

EXAMPLES = Path(__file__).parents[2] / "examples"
CALLS = {
    "scale": ([[(3, 701)]], {"factor": 3.0}),
    "softmax": ([[(5, 1)], [(2, 3, 77)], [(3, 9001)]], {}),
    "matmul": ([[(1, 1), (1, 1)], [(70, 37), (37, 131)]], {}),
}


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_default_and_random_configs_are_right_and_compile(name, dtype):
    kernel, (calls, keywords) = example(name), CALLS[name]
    entries = [kernel.entry(*(torch.empty(shape, dtype=dtype) for shape in shapes), **keywords) for shapes in calls]
    default, *others = ranked_guesses(entries[0].problem, H100, entries[0].shape)
    for config in [default, *random.Random(str(dtype)).sample(others, 3)]:
        for entry in entries:
            check(entry.problem, config, entry.shape, fills=["normal"])
    assert compile_cubin(plan(entry.problem, config, H100, Call(entry.shape)).source, H100).cubin[:4] == b"\x7fELF"


def test_softmax_takes_masked_and_huge_values(device):
    x = torch.randn(4, 3000, device=device) * 1000
    x[0, :2500], x[1], x[2, 7] = -torch.inf, -torch.inf, torch.nan
    torch.testing.assert_close(example("softmax")(x), x.softmax(-1), equal_nan=True)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.filterwarnings("ignore:kgen found no GPU")
def test_the_script_tunes_its_kernel_and_checks_the_result(name, device, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    (winner,) = cache.all_winners()
    assert winner.problem.layer.name == name and name in capsys.readouterr().out
