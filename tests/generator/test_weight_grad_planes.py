"""Dense 2D weight gradients, on each path that their operands can take to shared memory."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kgen.check.checker import check, default_backend
from kgen.generator import H100, Config, plan, ranked_guesses
from kgen.generator.conv.weight_grad.base import Plane
from kgen.generator.conv.weight_grad.patches.shapes import WIDTHS, choose_patch, make_box
from kgen.problems import Call, Problem, make_layer
from kgen.runtime import compile_cubin
from tests.generator.test_weight_grad import short, tensor
from tests.generator.test_weight_grad_fused import EPILOGUES, affine, masked
from tests.support import examples

FILLS = ("integers", "special")
UP, LAST = "conv_transpose2d", "channels_last"


def gradient(inputs, outputs, taps, dtype="float16", layout="contiguous", op="conv2d", tf32=True, **args):
    layer = make_layer(op, {"in_channels": inputs, "out_channels": outputs, "kernel_size": taps, **args})
    return Problem(layer, dtype, layout, tf32, "grad_weight")


def patches(
    columns, warpgroups=1, repeats=1, depth=64, width=16, stages=3, helpers=128, blocks=1, unfold=0, wgmma=1, mirror=0
):
    wgmma = wgmma and default_backend().target.hopper
    return Config.of("wgrad_patches", locals())


PATHS = {
    "copied across channels": (gradient(24, 72, 3, layout=LAST, padding=1, bias=False), patches(72, 2)),
    "transposed by mma.sync": (gradient(16, 72, 3, "bfloat16", LAST, stride=2), patches(72, wgmma=0)),
    "transposed in registers": (gradient(19, 40, 3, padding=1), patches(24, repeats=2, stages=2)),
    "float32 rows": (gradient(17, 20, (3, 5), "float32", stride=(1, 2), dilation=(2, 1), padding=2), patches(24, 2)),
    "float32 channels": (gradient(16, 40, 2, "float32", LAST, UP, stride=2), patches(16, depth=32)),
    "full float32": (gradient(16, 20, (5, 1), "float32", tf32=False, stride=(3, 1), padding=(2, 0)), patches(24)),
    "a phase for each tap": (gradient(16, 8, 3, layout=LAST, dilation=20, padding=20), patches(8)),
    "mapped padding": (gradient(32, 16, 3, layout=LAST, padding=2, groups=2, padding_mode="reflect"), patches(8)),
    "a stem with fillers": (gradient(3, 16, 7, layout=LAST, stride=2, padding=3), patches(16, 3, unfold=1)),
    "a contiguous stem": (gradient(3, 16, 7, stride=2, padding=3), patches(16, 2, unfold=1, helpers=256)),
    "bias between windows": (gradient(8, 3, 3, "bfloat16", op=UP, stride=4, output_padding=3), patches(8, unfold=1)),
    "mixed layouts": (replace(gradient(16, 16, 3, padding=1), output_layout=LAST, weight_layout=LAST), patches(16)),
    "a patch embedding": (gradient(1, 16, 16, "bfloat16", stride=(2, 16)), patches(16, 2, unfold=1)),
    "raw rows": (gradient(19, 40, 3, padding=1), tensor(24, pieces=2)),
    "raw rows in pairs": (gradient(9, 8, 4, op=UP, stride=2, padding=1, bias=False), tensor(16, pieces=8, paired=1)),
    "a raw box for each tap": (gradient(9, 8, 2, "float32", dilation=(2, 50), padding=(3, 60)), tensor(8, pieces=2)),
    "a plane as one row": (gradient(70, 8, 1, op=UP), tensor(72)),
    "bias from the boxes": (gradient(72, 24, 4, "bfloat16", LAST, UP, stride=2, padding=1), patches(32, 3)),
    "swizzled blocks": (gradient(128, 16, 1, layout=LAST, stride=2), patches(16, 2)),
    "whole octets in order": (gradient(32, 20, 3, padding=1), patches(24, 3)),
    "a pair of phases": (gradient(16, 16, 3, "bfloat16", stride=2, padding=1), patches(16)),
    "pairs with a dilation": (gradient(16, 16, 3, dilation=2, padding=2), patches(16)),
    "mirrored": (gradient(40, 3, (3, 4), padding=(0, 2)), patches(40, unfold=1, mirror=1)),
    "mirrored groups": (gradient(48, 16, 3, layout=LAST, padding=1, groups=2), patches(24, mirror=1)),
    "mirrored raw rows": (gradient(20, 3, 3, "float32", padding=(2, 1), bias=False), tensor(24, mirror=1)),
    "one contiguous axis": (gradient(16, 16, 3, op="conv1d", padding=1), patches(16, width=64)),
    "small planes": (gradient(9, 20, (3, 4), "float32", LAST, stride=(2, 1), padding=2), short(64, 24)),
    "small planes, transposed": (gradient(12, 7, 2, "bfloat16", op=UP, stride=2), short(16, 16, 8, 4)),
    "one axis": (gradient(16, 16, 5, "bfloat16", LAST, "conv1d", stride=2, padding=3), patches(16, width=64)),
}


def shape_for(problem, batch, *plain):
    """An input whose plain side has these sizes."""
    layer, sizes = problem.layer, plain[-problem.layer.rank :]
    if not layer.transposed:
        axes = zip(layer.axes, sizes, strict=True)
        sizes = [axis.stride * size + axis.window - 1 - sum(axis.padding) for axis, size in axes]
    return (batch, layer.in_channels, *map(max, sizes, layer.least_sizes))


@pytest.mark.parametrize(("problem", "config"), PATHS.values(), ids=PATHS)
def test_planes_around_a_patch(problem, config):
    """Several planes in a patch, whole rows, strips, and rows that allow each size of copy."""
    for sizes, misalign in (((5, 4, 4), 0), ((2, 14, 14), 0), ((1, 5, 72), 0), ((2, 3, 70), 2), ((3, 7, 7), (1, 3, 1))):
        check(problem, config, shape_for(problem, *sizes), fills=FILLS, misalign=misalign)


SIZES = st.integers(1, 20) | st.integers(1, 30_000)


@examples(400)
@given(st.sampled_from([*PATHS]), st.sampled_from(WIDTHS), st.sampled_from([1, 4, 8]), SIZES, SIZES, SIZES)
def test_a_patch_fits_its_box_at_any_size(path, width, grain, batch, rows, columns):
    box = make_box(PATHS[path][0].layer.row, max(width, 64), width, False, grain == 8)
    patch = choose_patch(box, batch, Plane(rows, columns), 16, grain, True)
    assert 1 <= patch.items <= batch and 1 <= patch.rows <= rows and 1 <= patch.columns <= columns
    assert patch.items == 1 or patch[1:] == (rows, columns)
    assert patch.items * patch.rows * patch.columns <= box.depth
    assert patch.items * box.slots(patch.rows, patch.columns) <= box.phase_slots


FUSED = ("copied across channels", "float32 rows", "float32 channels", "a stem with fillers", "bias between windows")
FUSED += ("raw rows", "transposed in registers")


@pytest.mark.parametrize("fusion", [affine, masked])
@pytest.mark.parametrize("path", FUSED)
def test_prologues(path, fusion):
    problem, config = PATHS[path]
    problem = replace(problem, fusion=fusion(problem.dtype))
    for sizes, misalign, sliced in (((5, 4, 4), 0, False), ((2, 5, 19), (1, 3, 2), False), ((2, 6, 16), 0, True)):
        check(problem, config, shape_for(problem, *sizes), fills=FILLS, misalign=misalign, sliced=sliced)


def test_an_operand_follows_each_batch_item_of_a_patch():
    """A thread takes slots of several items, whose origins it gets from other lanes."""
    problem = replace(gradient(8, 8, 3, "float32", LAST), fusion=masked("float32"))
    check(problem, patches(8, depth=256), (9, 8, 5, 5), fills=FILLS)


@pytest.mark.parametrize("layout", ["contiguous", LAST])
def test_an_epilogue_with_and_without_splits(layout):
    problem = replace(gradient(20, 11, 3, "bfloat16", layout), fusion=EPILOGUES["scaled and accumulated"])
    config, target, shapes = patches(16), default_backend().plan_target, ((1, 20, 6, 6), (8, 20, 30, 30))
    assert [plan(problem, config, target, Call(shape)).schedule.sizes.splits > 1 for shape in shapes] == [False, True]
    for shape in shapes:
        check(problem, config, shape, fills=FILLS)


@pytest.mark.parametrize(
    ("problem", "shape"),
    [
        (gradient(64, 64, 3, layout=LAST, padding=1), (128, 64, 56, 56)),
        (gradient(256, 256, 3, "float32", padding=1), (128, 256, 14, 14)),
    ],
    ids=["float16", "TF32"],
)
def test_products_overlap_and_nothing_spills(problem, shape):
    config = next(each for each in ranked_guesses(problem, H100, shape) if each.strategy == "wgrad_patches")
    binary = compile_cubin(plan(problem, config, H100, Call(shape)).source, H100)
    assert binary.spill_bytes == 0
    assert "serialized" not in binary.log


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["contiguous", LAST])
def test_offsets_past_four_billion_elements(layout):
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of GPU memory")
    problem = gradient(64, 8, 1, "bfloat16", layout, stride=4)
    check(problem, patches(8), (68, 64, 1001, 1001), fills=["integers"])
