"""The tensor-core convolution, at the edges of its tiles and on the paths that random layers seldom take."""

import math
from dataclasses import replace

import pytest
import torch

from kgen.check.checker import check, default_backend
from kgen.check.operands import Operands
from kgen.generator import H100, Config, plan, ranked_guesses, spaces
from kgen.generator.conv.tensor import tiling
from kgen.generator.conv.tensor.tiling import Weights
from kgen.generator.plans import instantiate
from kgen.generator.strategy import SCRATCH_BYTES
from kgen.problems import Call, Problem, make_layer
from tests.support import WORKLOADS, passes_of

FILLS = ("integers", "special")
SMALL_TILE = {
    "row_warps": 4,
    "row_repeats": 1,
    "column_warps": 1,
    "columns": 32,
    "overlap": 0,
    "depth": 1,
    "stages": 2,
    "weights": Weights.PACKED,
    "producers": 2,
    "bulk": 0,
    "splits": 1,
    "blocks": 1,
    "waves": 1,
    "turns": 0,
    "taps_h": 1,
    "strip": 0,
    "fold": 0,
    "copies": 0,
    "paired": 0,
    "across": 0,
    "ahead": 0,
}


def layer(op, taps, dtype="float32", layout="contiguous", tf32=True, **args):
    args = {"in_channels": 20, "out_channels": 12, "kernel_size": taps} | args
    return Problem(make_layer(op, args), dtype, layout, tf32)


def config(problem, **knobs):
    """With wgmma where the GPU has it."""
    space = spaces(problem, default_backend().target)
    name = "wgmma" if "wgmma" in space else "mma"
    knobs = SMALL_TILE | {"taps": space[name]["taps"][-1]} | knobs
    return Config.of(
        name,
        knobs | ({} if name == "wgmma" else {"bulk": 0, "producers": 1, "turns": 0, "paired": 0}),
    )


CASES = {
    "aligned rows": (layer("conv1d", 3, "float16", padding=1), {"weights": Weights.RESIDENT}),
    "overlapping warps": (layer("conv1d", 3, stride=3, dilation=4), {"overlap": 8, "bulk": 1, "column_warps": 2}),
    "a short last chunk of taps": (layer("conv1d", 7, padding=5, padding_mode="reflect"), {"taps": 4}),
    "phases with unequal taps": (layer("conv_transpose1d", 9, stride=4, padding=3, output_padding=1), {"taps": 4}),
    "phases without taps": (layer("conv_transpose1d", 3, "bfloat16", stride=2, dilation=2), {"bulk": 1}),
    "phases in rows": (layer("conv_transpose1d", 16, stride=8, padding=4), {"weights": Weights.DIRECT}),
    "a long stride in rows": (layer("conv_transpose1d", 75, stride=50, padding=61, out_channels=3), {}),
    "one channel of many phases": (layer("conv_transpose1d", 256, "float16", stride=128, out_channels=1), {}),
    "two groups by turns": (layer("conv1d", 3, out_channels=70), {"row_warps": 8, "turns": 1}),
    "three groups by turns": (layer("conv1d", 2, out_channels=150), {"row_warps": 12, "turns": 1, "producers": 1}),
    "pairs of blocks": (layer("conv1d", 3, out_channels=70), {"paired": 1, "stages": 3}),
    "pairs of blocks, channels-last": (layer("conv1d", 1, "float16", "channels_last"), {"paired": 1}),
    "lanes across channels": (layer("conv1d", 3, "float16"), {"across": 1, "depth": 2}),
    "full float32": (layer("conv1d", 2, layout="channels_last", tf32=False, groups=2), {"stages": 3}),
}


@pytest.mark.parametrize("case", CASES)
def test_lengths_around_a_tile(case):
    problem, knobs = CASES[case]
    knobs = knobs | {"ahead": list(CASES).index(case) % 2}
    tile = 32 * (1 if problem.layer.transposed else problem.layer.row.stride)
    for length in (tile - 1, tile, tile + 1, 3 * tile):
        check(problem, config(problem, **knobs), (2, 20, length), fills=FILLS)


@pytest.mark.parametrize("op", ["conv1d", "conv_transpose1d"])
@pytest.mark.parametrize("ahead", [0, 1])
def test_short_rows_share_a_tile_and_their_padding(op, ahead):
    problem = layer(op, 5, padding=2)
    for length in (1, 2, 7):
        check(problem, config(problem, ahead=ahead), (19, 20, length), fills=FILLS)


@pytest.mark.parametrize(("stride", "padding"), [(8, 4), (4, 2), (2, 1)])
def test_short_upsampled_rows_leave_in_runs(stride, padding):
    problem = layer("conv_transpose1d", 2 * stride, stride=stride, padding=padding, out_channels=40)
    for misalign in (0, 1):
        check(problem, config(problem, ahead=1, row_repeats=2), (7, 20, 5), fills=FILLS, misalign=misalign)


@pytest.mark.parametrize("misalign", [0, 1])
@pytest.mark.parametrize("weights", [Weights.RESIDENT, Weights.PACKED, Weights.DIRECT])
def test_pointwise_rows_of_length_one(weights, misalign):
    problem = layer("conv1d", 1, "float16", in_channels=24, padding=1)
    check(problem, config(problem, weights=weights), (21, 24, 1), fills=FILLS, misalign=misalign)


@pytest.mark.parametrize(("taps", "stride"), [(6, 4), (18, 9)])
def test_a_split_reduction(taps, stride):
    problem, shape = layer("conv_transpose1d", taps, stride=stride, in_channels=72, out_channels=7), (1, 72, 9)
    split = config(problem, splits=4)
    launches = plan(problem, split, default_backend().plan_target, Call(shape)).schedule.launches
    assert [launch.kernel for launch in launches] == ["pack_weights", "convolve", "add_splits"]
    check(problem, split, shape, fills=FILLS)


@pytest.mark.parametrize(
    ("dtype", "weights"), [("float16", Weights.RESIDENT), ("float16", Weights.PACKED), ("float32", Weights.PACKED)]
)
def test_many_filters_are_loaded_in_vectors(dtype, weights, monkeypatch):
    monkeypatch.setattr(tiling, "LONG_PACKING_BYTES", 1000)
    problem = layer("conv1d", 3, dtype, in_channels=56, out_channels=70)
    chosen = config(problem, weights=weights, depth=2)
    assert instantiate(problem, chosen, default_backend().target).tiling.loads_filters
    for misalign in (0, 1):
        check(problem, chosen, (2, 56, 20), fills=FILLS, misalign=misalign)


def run(problem, chosen, operands):
    backend = default_backend()
    backend.bind(plan(problem, chosen, backend.plan_target, operands.call))(*operands.arguments)
    return operands.tensors


def test_full_float32_is_as_accurate_as_pytorchs_and_keeps_infinities():
    problem = layer("conv1d", 3, tf32=False, in_channels=64, bias=False)
    operands = Operands(problem, (1, 64, 200), default_backend().device)
    operands.fill("normal")
    operands.tensors["x"][0, 0, 0] = math.inf
    x, w, y = (tensor.cpu() for tensor in run(problem, config(problem), operands).values())
    exact, theirs = torch.conv1d(x.double(), w.double()), torch.conv1d(x, w)
    assert torch.equal(y[..., 0], exact[..., 0].float())
    assert (y - exact)[..., 1:].norm() < 2 * (theirs - exact)[..., 1:].norm()


def test_offsets_past_32_bits():
    """Only two short rows of the large tensor are touched."""
    problem, shape = layer("conv1d", 3, "float16", padding=1), (2, 20, 70)
    operands = Operands(problem, shape, default_backend().device)
    operands.fill("normal")
    expected = run(problem, config(problem), operands)["y"].clone()
    x, strides = operands.tensors["x"], (2**32 + 2, 70, 1)
    far = torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device).copy_(x)
    operands.call, operands.arguments = replace(operands.call, x_strides=strides), (far, *operands.arguments[1:])
    operands.poison()
    assert torch.equal(run(problem, config(problem), operands)["y"], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["conv1d", "conv_transpose1d"])
def test_more_than_2_32_elements_in_and_out(op):
    problem, shape = layer(op, 3, "float16", in_channels=32, out_channels=32), (3, 32, 2**26 - 9)
    if torch.cuda.mem_get_info()[0] < 1.5 * problem.nbytes(shape):
        pytest.skip("needs 40 GB of GPU memory")
    check(problem, config(problem, columns=128), shape, fills=["integers"])


@pytest.mark.parametrize("name", ["borzoi_human_head", "mimi_stream_down_s8", "stable_audio_up0"])
def test_scratch_stays_within_the_weights_and_64_mib(name):
    for problem, shape in passes_of(next(entry for entry in WORKLOADS if entry["name"] == name), tf32=False):
        limit = math.prod(problem.layer.weight_shape) * problem.item_size + SCRATCH_BYTES
        schedules = [plan(problem, guess, H100, Call(shape)).schedule for guess in ranked_guesses(problem, H100, shape)]
        assert max(schedule.scratch_bytes or 0 for schedule in schedules) <= limit


@pytest.mark.parametrize(("x", "w"), [(math.inf, 1.0), (-1.0001, math.inf), (math.inf, -math.inf), (1.0001, 3.0003)])
def test_three_tf32_products_stand_for_a_float32_one(x, w):
    problem, backend = layer("conv1d", 1, tf32=False, bias=False), default_backend()
    operands = Operands(problem, (1, 20, 4), backend.device)
    operands.tensors["x"].fill_(x)
    operands.tensors["w"].fill_(w)
    backend.bind(plan(problem, config(problem), backend.plan_target, operands.call))(*operands.arguments)
    y = operands.tensors["y"]
    torch.testing.assert_close(y, torch.full_like(y, 20 * x * w), rtol=2**-19, atol=0)
