import inspect
import runpy

import pytest
import torch

from kgen.export import ExportError, export_kernelbench, read_kernelbench
from kgen.generator import H100
from kgen.problems.files import read_layers
from tests.support import ROOT

PROBLEM = '''from __future__ import annotations
import torch
import torch.nn as nn

class Model(nn.Module):
    """Its arguments are not in torch.nn's order, and it draws other numbers first."""
    def __init__(self, taps, channels, dilation=2, bias=True):
        super(Model, self).__init__()
        self.scale = nn.Parameter(torch.rand(1))
        self.body = nn.Sequential(nn.Conv1d(channels, 5, taps, padding="same", dilation=dilation, bias=bias))

    def forward(self, x):
        return self.body(x) * self.scale

length = 10**9

def get_inputs():
    return [torch.randn(64, 4, length)]

def get_init_inputs():
    return [3, 4]
'''


def test_the_headline_problems_are_the_headline_layers():
    for entry in read_layers(ROOT / "benchmarks/workloads/headline.json"):
        found = read_kernelbench(ROOT / f"benchmarks/kernelbench/{entry.name}.py").entry
        assert (found.problem, found.shape) == (entry.problem, entry.shape)


def test_model_new_stands_in_for_model(load, tmp_path):
    path = tmp_path / "problem.py"
    path.write_text(PROBLEM, "utf-8-sig", newline="\r\n")
    exported = load(export_kernelbench(read_kernelbench(path, tf32=False), H100), emulated=True)
    kinds, models = (runpy.run_path(str(path))["Model"], exported.ModelNew), []
    for kind in kinds:
        torch.manual_seed(7)
        models.append(kind(3, 4))
    assert inspect.signature(kinds[0]) == inspect.signature(kinds[1])
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)
    assert type(models[1].body[0]) is exported.GeneratedLayer
    x = torch.randn(2, 4, 33)
    torch.testing.assert_close(models[1](x), models[0](x))
    with pytest.raises(ValueError, match="dilation"):
        exported.ModelNew(3, 4, 1)


def test_the_layer_is_called_as_the_problem_calls_it(load, tmp_path):
    path = tmp_path / "problem.py"
    source = PROBLEM.replace("nn.Conv1d", "nn.ConvTranspose1d").replace('padding="same"', "stride=2")
    path.write_text(source.replace("10**9", "9").replace("self.body(x)", "self.body[0](input=x, output_size=[22])"))
    exported = load(export_kernelbench(read_kernelbench(path, tf32=False), H100), emulated=True)
    theirs, ours, x = runpy.run_path(str(path))["Model"](3, 4), exported.ModelNew(3, 4), torch.randn(2, 4, 9)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x), theirs(x))
    with pytest.raises(ValueError, match="output_size"):
        ours.body[0](x, [21])


def test_an_adaptive_pool_keeps_its_own_output_size(load, tmp_path):
    """Its call cannot show that the first size is fixed, where that equals the input's."""
    path, layer = tmp_path / "problem.py", PROBLEM[PROBLEM.index("nn.Conv1d") : PROBLEM.index(")\n\n    def forward")]
    path.write_text(PROBLEM.replace(layer, "nn.AdaptiveMaxPool2d((5, 2))").replace("4, length", "4, 5, 9"))
    model, x = (
        load(export_kernelbench(read_kernelbench(path), H100), emulated=True).ModelNew(3, 4),
        torch.randn(2, 3, 8, 7),
    )
    assert model.body(x).equal(torch.nn.functional.adaptive_max_pool2d(x, (5, 2)))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("def get_inputs", "def inputs", "does not define get_inputs"),
        ("length = 10**9", "length = (", "SyntaxError"),
        ("length = 10**9", "length = 1 // 0", "ZeroDivisionError"),
        ("length = 10**9", "raise SystemExit(0)", "SystemExit"),
        ("self.body(x)", "x", "makes 0 calls"),
        ("self.body(x)", "self.body(x) + self.body(x)", "makes 2 calls"),
        ("self.body(x)", "nn.functional.max_pool1d(x, 2)", "plain torch.nn.MaxPool1d"),
        ("bias=bias))", "bias=bias))\n        return", "no return statement"),
        ("length = 10**9", "length = check_layer = 9", "defines check_layer"),
        ("length = 10**9", "#" * 2**20, "larger than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_problem_is_named(tmp_path, old, new, cause):
    path = tmp_path / "problem.py"
    path.write_text(PROBLEM.replace(old, new))
    with pytest.raises(ExportError, match=cause):
        export_kernelbench(read_kernelbench(path), H100)
