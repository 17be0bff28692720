"""What is particular to the input gradients of pools: the edges of tiles, boxes and chunks, and very large windows."""

import pytest
import torch

from kgen.check.checker import check
from kgen.generator import H100, TARGETS, Config, default_config, plan, spaces
from kgen.problems import LAYOUTS, Call, Problem, make_layer
from kgen.runtime import backend_for, compile_cubin


def gradient(op, dtype="float32", layout="contiguous", **args):
    return Problem(make_layer(op, args), dtype, layout, pass_="grad_input")


@pytest.fixture
def run(device):
    """Checks a strategy on several shapes. The knobs that are not given take their least values."""
    backend = backend_for(torch.device(device))

    def run(problem, strategy, shapes, misalign=0, **knobs):
        space = spaces(problem, backend.target)[f"pool_grad_{strategy}"]
        knobs = {name: min(knobs.get(name, 0), values[-1]) or values[0] for name, values in space.items()}
        config = Config.of(f"pool_grad_{strategy}", knobs)
        for shape in shapes:
            check(problem, config, shape, backend, fills=("integers", "special"), misalign=misalign)

    return run


@pytest.mark.parametrize("op", ["avg_pool2d", "max_pool2d"])
@pytest.mark.parametrize(
    ("strategy", "layout"), [("direct", LAYOUTS[0]), ("direct", LAYOUTS[1]), ("staged", LAYOUTS[0])]
)
def test_sizes_below_at_and_above_a_tile(run, op, strategy, layout):
    problem = gradient(op, "bfloat16", layout, kernel_size=3, stride=2, padding=1, ceil_mode=True)
    shapes = [(2, 8, height, width) for height, width in ((1, 1), (3, 5), (4, 4), (5, 3), (8, 9), (9, 8))]
    run(problem, strategy, shapes, cells_h=2, cells_w=2, vector=8, one_hot=1)


@pytest.mark.parametrize("bulk", [0, 1])
def test_boxes_of_planes_slices_rows_and_parts_of_rows(run, bulk):
    problem = gradient("max_pool3d", "float16", kernel_size=(2, 3, 3), stride=(1, 2, 1), padding=1, dilation=(1, 1, 2))
    shapes = [(3, 37, 2, 2, 5), (1, 2, 31, 3, 7), (1, 1, 5, 67, 9), (1, 1, 3, 5, 411)]
    run(problem, "staged", shapes, misalign=(1, 5, 3), cells_w=3, bulk=bulk)


@pytest.mark.parametrize("stride", [1, (2, 1)])
def test_scattered_tiles_of_planes_rows_and_parts_of_rows(run, stride):
    problem = gradient("max_pool2d", "float16", kernel_size=(7, 5), stride=stride, padding=(3, 1), ceil_mode=True)
    shapes = [(3, 301, 5, 6), (1, 2, 14, 22), (1, 2, 15, 20), (1, 1, 37, 23), (1, 2, 9, 64)]
    for misalign in (0, (1, 5, 3)):
        run(problem, "scatter", shapes, misalign=misalign, cells_h=2, cells_w=4, overlap=1)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(("stride", "cells"), [(1, 8), ((1, 2), 4)])
def test_separable_tiles_of_planes_rows_and_parts_of_rows(run, layout, stride, cells):
    """The integers come with arbitrary offsets, and the special values with those of a forward pass."""
    window = {"kernel_size": (7, 5), "stride": stride, "padding": (3, 1), "ceil_mode": True}
    problem = gradient("max_pool2d", "float16", layout, **window)
    shapes = [(301, 3, 5, 6), (1, 9, 14, 22), (1, 2, 15, 20), (1, 1, 37, 23), (1, 2, 9, 164), (1, 2, 8, 131)]
    for misalign in (0, (1, 5, 3)):
        run(problem, "separable", shapes, misalign=misalign, cells=cells, channels=8, overlap=1)


@pytest.mark.parametrize("strategy", ["direct", "staged", "spans"])
def test_what_no_window_holds_gets_zero(run, strategy):
    run(gradient("avg_pool1d", kernel_size=2, stride=9), strategy, [(2, 3, 10), (1, 2, 9 * 64 + 1), (1, 2, 9 * 64 + 8)])


@pytest.mark.parametrize(("kernel_size", "cells"), [(3, 7), (7, 7), (25, 9)])
def test_shared_partial_sums_keep_an_infinity_in_its_own_windows(run, kernel_size, cells):
    problem = gradient("avg_pool1d", kernel_size=kernel_size, stride=1, padding=1, count_include_pad=False)
    run(problem, "staged", [(2, 3, 701)], cells_w=cells)


@pytest.mark.parametrize(("strategy", "layout"), list(zip(("staged", "direct"), LAYOUTS, strict=True)))
def test_averages_too_large_to_unroll(run, strategy, layout):
    wide = gradient("avg_pool1d", layout=layout, kernel_size=301, stride=1, padding=150, count_include_pad=False)
    run(wide, strategy, [(1, 2, 1), (1, 2, 1100)], cells_w=1 if layout == "channels_last" else 9, vector=2)
    cube = gradient("avg_pool3d", layout=layout, kernel_size=(4, 5, 19), stride=1, padding=(1, 2, 4))
    run(cube, strategy, [(1, 2, 5, 9, 41)], cells_d=2, cells_h=2, cells_w=2, vector=2)


def test_a_mask_of_more_than_one_word(run):
    run(gradient("max_pool2d", kernel_size=9, stride=1, padding=4), "direct", [(1, 2, 19, 20)], one_hot=1)


@pytest.mark.parametrize("strategy", ["direct", "points"])
@pytest.mark.parametrize("misalign", [0, (1, 0, 0), (0, 1, 0), (0, 0, 1)])
def test_channels_that_do_not_make_aligned_vectors(run, strategy, misalign):
    problem = gradient("max_pool1d", "float16", "channels_last", kernel_size=3, stride=2)
    run(problem, strategy, [(2, channels, 9) for channels in (1, 7, 8, 9, 24)], misalign=misalign, vector=8)


@pytest.mark.parametrize("op", ["avg_pool3d", "max_pool3d"])
def test_windows_that_cover_rows_slices_and_whole_planes(run, op):
    problem = gradient(op, "float16", kernel_size=(2, 3, 5), stride=1)
    shapes = [(3, 23, *size) for size in ((2, 3, 5), (4, 3, 5), (2, 4, 5), (2, 3, 6))]
    run(problem, "spans", shapes, misalign=(0, 0, 3))


@pytest.mark.parametrize("length", [511, 512, 513])
def test_sizes_below_at_and_above_a_chunk(run, length):
    for misalign in (0, 15):
        run(gradient("avg_pool1d", "float16", kernel_size=4), "spans", [(1, 1, length)], misalign=misalign)


@pytest.mark.parametrize("taps", [257, 2**15 + 1])
@pytest.mark.parametrize(("strategy", "layout"), list(zip(("spans", "points"), LAYOUTS, strict=True)))
def test_offsets_wider_than_a_byte(run, taps, strategy, layout):
    problem = gradient("max_pool1d", layout=layout, kernel_size=taps, stride=200)
    run(problem, strategy, [(1, 4, taps), (1, 4, taps + 200)], vector=4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_huge_window_compiles_to_a_small_kernel(layout):
    problem, shape = gradient("max_pool2d", layout=layout, kernel_size=1000, stride=3, dilation=7), (1, 4, 8000, 8000)
    target = TARGETS["A10"]
    source = plan(problem, default_config(problem, target, shape), target, Call(shape)).source
    assert len(compile_cubin(source, target).cubin) < 50_000


def test_a_plane_under_one_window_is_gathered_once():
    problem, shape = gradient("avg_pool2d", kernel_size=28), (512, 128, 28, 28)
    assert plan(problem, default_config(problem, H100, shape), H100, Call(shape)).schedule.sizes.span == 28 * 28
