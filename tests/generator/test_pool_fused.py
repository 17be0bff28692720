"""Pools with a prologue and an epilogue, on each path that their operands can take."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from kgen.check.checker import Checker, WrongResult, check, default_backend
from kgen.check.operands import Operands
from kgen.generator import H100, default_config, default_configs, is_legal, plan
from kgen.ops import LAYOUTS, Fusion
from kgen.ops.fusion import MAX_OPERANDS, MAX_STEPS
from kgen.problems import Call, LayerError
from kgen.runtime import compile_cubin
from tests.expressions import expression
from tests.generator.test_pool import config, pool
from tests.support import POOL_OPS, random_fused_call

FILLS = ("normal", "integers", "special")
HALF = "bfloat16"
NORM = expression("mul x a0; add v0 a1; relu v1", "c", "nc", dtype=HALF)
GATED = expression("add x a0; where a1 v0 -1; add v1 a2; mul v2 a3", "ncl", "nl bool", "cl float16", "n", dtype=HALF)
STEM = {"kernel_size": 3, "stride": 2, "padding": 1}
WIDE = {"kernel_size": (4, 5), "stride": 1, "padding": (1, 2)}


def every_operand(layout):
    """Full-size operands in the result's layout and in the other, two that broadcast, and results of every size."""
    other = next(each for each in LAYOUTS if each != layout)
    operands = (f"ncl bool {layout}", f"ncl float32 {layout}", f"ncl float16 {other}", "nl", "nc")
    results = (("v4", "float32"), ("v5", "bool"), ("v1", HALF))
    steps = "where a0 x 0.5; add v0 a1; add v1 a2; add v2 a3; mul v3 a4; gt v4 0"
    return expression(steps, *operands, results=results)


def mask(layout):
    return expression("where a0 0 x", f"ncl bool {layout}", dtype=HALF)


FORWARD = [
    ("max_pool2d", STEM, "contiguous", "pool_direct", {"patch_h": 2, "patch_w": 4, "vector": 4, "hoist": 1}),
    ("avg_pool2d", STEM, "contiguous", "pool_direct", {"patch_w": 2, "vector": 2}),
    ("max_pool2d", STEM, "channels_last", "pool_direct", {"patch_w": 2, "vector": 2, "hoist": 1}),
    ("avg_pool3d", STEM, "channels_last", "pool_direct", {"patch_d": 2, "vector": 2}),
    ("max_pool1d", STEM, "contiguous", "pool_staged", {"patch_w": 3}),
    ("avg_pool3d", STEM, "contiguous", "pool_staged", {"patch_h": 2, "patch_w": 3, "bulk": 0}),
    ("avg_pool2d", WIDE, "contiguous", "pool_separable", {"vector": 4}),
    ("max_pool2d", WIDE, "channels_last", "pool_separable", {"vector": 4}),
    ("max_pool2d", {"kernel_size": (2, 16)}, "contiguous", "pool_split", {"parts": 4, "vector": 4}),
    ("avg_pool2d", WIDE, "channels_last", "pool_split", {"parts": 4, "vector": 4}),
]
BACKWARD = [
    ("max_pool2d", STEM, "contiguous", "pool_grad_direct", {"cells_w": 2}),
    ("avg_pool2d", STEM, "channels_last", "pool_grad_direct", {"vector": 4}),
    ("max_pool2d", STEM, "contiguous", "pool_grad_staged", {"cells_h": 2, "cells_w": 3}),
    ("avg_pool3d", STEM, "contiguous", "pool_grad_staged", {"bulk": 0}),
    ("max_pool2d", WIDE, "channels_last", "pool_grad_points", {"vector": 4}),
    ("avg_pool2d", WIDE, "contiguous", "pool_grad_spans", {}),
    ("max_pool2d", WIDE, "contiguous", "pool_grad_scatter", {}),
    ("max_pool2d", WIDE, "contiguous", "pool_grad_separable", {}),
    ("max_pool2d", WIDE, "channels_last", "pool_grad_separable", {}),
    ("avg_pool2d", {"kernel_size": (6, 16)}, "contiguous", "pool_grad_spans", {}),
]


def check_in_vectors_and_by_elements(problem, strategy, knobs):
    """The first shape is all aligned, until one of the further operands moves. The second has odd sizes."""
    chosen, rank = config(problem, strategy, **knobs), problem.layer.rank
    even, odd = (2, 8, *(4, 6, 16)[-rank:]), (3, 5, *(5, 7, 39)[-rank:])
    check(problem, chosen, even, fills=FILLS)
    check(problem, chosen, odd, fills=FILLS)
    for index, operand in enumerate(problem.operands(even)):
        if operand and operand.name in ("p0", "e0", "y1"):
            check(problem, chosen, even, fills=FILLS[:1], misalign=[0] * index + [1] + [0] * 20)


@pytest.mark.parametrize(("op", "args", "layout", "strategy", "knobs"), FORWARD)
def test_forward(op, args, layout, strategy, knobs):
    problem = pool(op, HALF, layout, "forward_train" if "max" in op else "forward", **args)
    before = {"prologue": NORM} if strategy == "pool_staged" else {"prologue": GATED, "input_dtype": "float32"}
    fusion = Fusion(epilogue=every_operand(problem.output_layout), **before)
    check_in_vectors_and_by_elements(replace(problem, fusion=fusion), strategy, knobs)


@pytest.mark.parametrize(("op", "args", "layout", "strategy", "knobs"), BACKWARD)
def test_input_gradient(op, args, layout, strategy, knobs):
    problem = pool(op, HALF, layout, "grad_input", **args)
    for epilogue in (every_operand, mask) if strategy == "pool_grad_spans" else (every_operand,):
        check_in_vectors_and_by_elements(replace(problem, fusion=Fusion(None, epilogue(layout))), strategy, knobs)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ties_are_those_of_the_rounded_prologue(layout):
    """Rounding to bfloat16 makes many of these sums equal, and PyTorch's indices then name the first."""
    plain, backend = pool("max_pool2d", HALF, layout, return_indices=True, **STEM), default_backend()
    problem, shape = replace(plain, fusion=Fusion(expression("add x 200", dtype=HALF))), (2, 8, 9, 12)
    operands = Operands(problem, shape, backend.device)
    operands.fill("normal")
    chosen = default_config(problem, backend.plan_target, shape)
    backend.bind(plan(problem, chosen, backend.plan_target, operands.call))(*operands.arguments)
    x = operands.tensors["x"].cpu()
    rounded, unrounded = (F.max_pool2d(each + 200, return_indices=True, **STEM)[1] for each in (x, x.float()))
    assert operands.tensors["indices"].cpu().equal(rounded) and not rounded.equal(unrounded)


def unrounded_maximum(x, y, indices, _):
    values, found = F.max_pool2d(x.float() + 200, return_indices=True, **STEM)
    y.copy_(values), indices.copy_(found)


def padding_first(x, y, *_):
    y.copy_(F.avg_pool2d(F.pad(x, (1, 1, 1, 1)) + 200, 3, 2))


@pytest.mark.parametrize(
    ("problem", "kernel", "output"),
    [
        (pool("max_pool2d", HALF, return_indices=True, **STEM), unrounded_maximum, "indices"),
        (pool("avg_pool2d", HALF, **STEM), padding_first, r"y\[0, 0, 0, 0\]"),
    ],
)
def test_the_check_refuses_a_prologue_in_the_wrong_place(problem, kernel, output):
    problem = replace(problem, fusion=Fusion(expression("add x 200", dtype=HALF)))
    with pytest.raises(WrongResult, match=output):
        Checker(Operands(problem, (2, 8, 9, 12), torch.device("cpu"))).check(kernel)


def test_every_fused_pool_has_a_default_even_with_the_largest_expressions():
    steps = [f"pow {f'v{i - 1}' if i else 'x'} a{i % MAX_OPERANDS}" for i in range(MAX_STEPS)]
    rng, seen = random.Random(0), 0
    while seen < 12:
        problem, _ = random_fused_call(rng)
        if problem.layer.op in POOL_OPS:
            seen += 1
            largest = expression("; ".join(steps), *[("ncl", "c")[seen % 2]] * MAX_OPERANDS, dtype=problem.dtype)
            problem = replace(problem, fusion=Fusion(None if problem.pass_ == "grad_input" else largest, largest))
            configs = default_configs(problem, H100)
            assert configs and all(is_legal(problem, each, H100) for each in configs), problem


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("pass_", ["forward_train", "grad_input"])
def test_the_defaults_of_a_fused_stem_do_not_spill(layout, pass_):
    fusion = Fusion(None if pass_ == "grad_input" else NORM, mask(layout))
    problem = replace(pool("max_pool2d", HALF, layout, pass_, **STEM), fusion=fusion)
    for chosen in default_configs(problem, H100):
        assert not compile_cubin(plan(problem, chosen, H100, Call((2, 8, 9, 12))).source, H100).spill_bytes, chosen


@pytest.mark.parametrize(
    ("pass_", "fusion", "message"),
    [
        ("grad_input", Fusion(NORM), "no prologue"),
        ("grad_input", Fusion(input_dtype="float32"), "no prologue or input_dtype"),
        ("forward", Fusion(bias_dtype="float32"), "has no bias"),
    ],
)
def test_what_no_pool_takes_is_refused(pass_, fusion, message):
    with pytest.raises(LayerError, match=message):
        replace(pool("avg_pool2d", HALF, pass_=pass_, **STEM), fusion=fusion)


def test_more_planes_than_a_fused_kernel_counts_are_refused():
    problem, shape = pool("avg_pool1d", HALF, kernel_size=1), (2**16, 2**15, 1)
    assert problem.operands(shape)
    with pytest.raises(LayerError, match="2147483648 planes"):
        replace(problem, fusion=Fusion(NORM)).operands(shape)
