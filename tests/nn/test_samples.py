"""PyTorch's own samples and error inputs, and the edge cases, with gradients, where falling back is an error.

A seeded subset runs by default. KGEN_TEST_SAMPLES=all runs all 2,900, whose 530 kernels compile on every core.
"""

import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import hypothesis
import pytest
import torch
import torch.nn.functional as F

import kgen
from kgen.nn import functional
from kgen.nn.inspection import layer_calls
from kgen.nn.passes import LayerPass
from kgen.problems import Call
from tests.nn.layers import assert_close, assert_same_training, exact, pair
from tests.support import EDGE_CASES

ALL = os.environ.get("KGEN_TEST_SAMPLES") == "all"
SUBSET = 3
PARTS = 6 if ALL else 1  # for pytest-xdist to spread: choosing an op's kernels takes one core half a minute

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@cache
def op_infos():
    """Importing them would freeze torch.backends' flags and switch hypothesis's profile, for every later test."""
    profile = hypothesis.settings.get_current_profile_name()
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_methods_invocations import op_db
    hypothesis.settings.load_profile(profile)
    return {info.name.removeprefix("nn.functional."): info for info in op_db}


def call(namespace, op, sample, convert=lambda tensor: tensor):
    """The results, then the gradient of each tensor argument."""
    args = [convert(arg) if isinstance(arg, torch.Tensor) else arg for arg in (sample.input, *sample.args)]
    found = getattr(namespace, op)(*args, **sample.kwargs)
    y, *indices = found if isinstance(found, tuple) else (found,)
    if not y.requires_grad:
        return [y]
    dy = torch.linspace(-1, 1, y.numel()).bfloat16().to(y).view(y.shape)
    return [y, *indices, *torch.autograd.grad(y, [arg for arg in args if isinstance(arg, torch.Tensor)], dy)]


def compile_in_parallel(op, samples, device):
    entries = [
        entry
        for sample in samples
        for entry in layer_calls(getattr(functional, op), sample.input, *sample.args, backward=True, **sample.kwargs)
    ]

    def load(entry):
        LayerPass(entry.problem, device).prepare(Call(entry.shape))._load()

    with ThreadPoolExecutor(os.cpu_count() if ALL else 3) as pool:
        list(pool.map(load, entries))


@pytest.mark.parametrize("op", functional.__all__)
@pytest.mark.parametrize("part", range(PARTS))
def test_samples(strict, op, part):
    samples = list(op_infos()[op].sample_inputs(strict, torch.float32, requires_grad=True))
    samples = samples if ALL else random.Random(op).sample(samples, SUBSET)
    samples = samples[len(samples) * part // PARTS : len(samples) * (part + 1) // PARTS]
    compile_in_parallel(op, samples, torch.empty(0, device=strict).device)
    for sample in samples:
        try:
            assert_close(call(functional, op, sample), call(F, op, sample, exact), 2e-4)
        except AssertionError as error:
            raise AssertionError(sample.summary()) from error


@pytest.mark.parametrize("op", functional.__all__)
def test_error_inputs(strict, op):
    info = op_infos()[op]
    for case in info.error_inputs(strict) if info.error_inputs_func else ():
        sample = case.sample_input
        with pytest.raises(case.error_type) as raised:
            getattr(functional, op)(sample.input, *sample.args, **sample.kwargs)
        assert re.search(case.error_regex, str(raised.value))


@pytest.mark.parametrize("case", [case for case in EDGE_CASES if "note" not in case], ids=lambda case: case["name"])
def test_edge_cases(strict, case):
    name = next(name for name in kgen.nn.__all__ if name.lower() == case["op"].replace("_", ""))
    layer, reference = pair(getattr(torch.nn, name)(**case["args"]), strict)
    x = torch.randn(case["input"], device=strict)
    x = {"negative": -1 - x.abs(), "-inf": x - torch.inf}.get(case.get("fill"), x)
    if case.get("layout") == "channels_last":
        x = x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
    if case["args"].get("return_indices"):
        assert_close(layer(x), reference(exact(x)))
        layer.return_indices = reference.return_indices = False
    assert_same_training(layer, reference, x)
