"""The two kernels that prepare the weights of a whole graph."""

from dataclasses import replace

import pytest
import torch

from kgen.check.checker import default_backend
from kgen.check.operands import Operands
from kgen.generator import plan
from kgen.generator.conv.derived_weights import DerivedWeight, DeriveWeights
from kgen.generator.conv.tensor.packing import PackLayers, packed_weights
from kgen.generator.conv.tensor.tiling import Weights
from tests.generator.test_dense import config, layer
from tests.generator.test_dense_planes import CASES as PLANAR_CASES


def assert_packed_alike(cases):
    """Each problem's kernel gives the same bits with the shared packing as with its own. Says which were packed."""
    backend = default_backend()
    configs = [config(problem, **knobs) for problem, knobs in cases]
    data = [Operands(each, (1, each.layer.in_channels, *[20] * each.layer.rank), backend.device) for each, _ in cases]
    layouts = [
        packed_weights(each.problem, chosen, backend.plan_target) for each, chosen in zip(data, configs, strict=True)
    ]
    copies = [each and torch.full((each.nbytes,), 255, dtype=torch.uint8, device=backend.device) for each in layouts]
    pointers = []
    for operands, copy in zip(data, copies, strict=True):
        operands.fill("normal")
        pointers += [operands.tensors["w"], copy]
    kernel = PackLayers(layouts[0].dtype, layouts[0].parts, len(cases) + 1)
    backend.load(kernel.source, kernel.launches)(kernel.geometry(layouts), *pointers, None, None)

    for operands, chosen, copy in zip(data, configs, copies, strict=True):
        if copy is not None:
            x, _, bias, y = operands.arguments
            backend.bind(plan(operands.problem, chosen, backend.plan_target, operands.call))(*operands.arguments)
            planned = plan(operands.problem, chosen, backend.plan_target, replace(operands.call, packed=1))
            assert "pack_weights" not in [launch.kernel for launch in planned.schedule.launches]
            backend.bind(planned)(x, copy, bias, again := torch.full_like(y, torch.nan))
            assert torch.equal(again, y), operands.problem
    return [each is not None for each in layouts]


@pytest.mark.parametrize(("dtype", "tf32"), [("bfloat16", True), ("float32", False)])
def test_layers_packed_together_give_the_same_bits(dtype, tf32):
    cases = [
        (layer("conv1d", 7, dtype, tf32=tf32, out_channels=150, groups=2), {"taps": 4, "splits": 2}),
        (layer("conv1d", 3, dtype, tf32=tf32), {"weights": Weights.RESIDENT}),
        (layer("conv_transpose1d", 16, dtype, tf32=tf32, stride=8, padding=4), {}),
        (replace(layer("conv1d", 1, dtype, tf32=tf32, out_channels=21), output_layout="channels_last"), {"depth": 2}),
    ]
    assert assert_packed_alike(cases) == [True, False, True, True]


def test_planes_packed_together_give_the_same_bits():
    names = ["a short last chunk of lines", "phases of both axes in rows", "vertical phases with unequal taps"]
    names += ["vertical phases without taps", "a stem", "a stem with contiguous weights"]
    wide = layer("conv2d", 3, "float16", "channels_last", in_channels=72, out_channels=150)  # more than a block of it
    assert all(assert_packed_alike([(wide, {"row_warps": 8, "depth": 2}), *(PLANAR_CASES[name] for name in names)]))


@pytest.mark.parametrize(
    ("source", "target"), [("float32", "bfloat16"), ("float32", "float32"), ("float16", "float16")]
)
def test_weights_are_normalised_and_cast(source, target):
    backend = default_backend()
    weights = tuple(DerivedWeight(*each) for each in (((5, 70, 7), True), ((3, 911, 3), False), ((2, 1, 1), True)))
    pointers = []
    for weight in weights:
        direction = torch.randn(weight.shape, device=backend.device).to(getattr(torch, source))
        gain, norm = torch.randn_like(direction[:, 0, 0]), torch.empty(weight.shape[0], device=backend.device)
        result = torch.full_like(direction, torch.nan, dtype=getattr(torch, target))
        pointers += [direction, gain, result, norm] if weight.normalised else [direction, None, result, None]
    kernel = DeriveWeights(weights, source, target)
    backend.load(kernel.source, kernel.launches)(kernel.geometry, *pointers)

    for direction, gain, result, norm in zip(*[iter(pointers)] * 4, strict=True):
        if gain is None:
            assert torch.equal(result, direction.to(result.dtype))
            continue
        exact_norm = direction.double().norm(dim=(1, 2))
        torch.testing.assert_close(norm, exact_norm.float())
        exact = direction.double() * (gain.double() / exact_norm)[:, None, None]
        torch.testing.assert_close(result, exact.to(result.dtype))
