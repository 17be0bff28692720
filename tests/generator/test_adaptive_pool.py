"""What is particular to adaptive pools. test_strategies.py runs them on random layers, fused and not."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from kgen.check.checker import Checker, WrongResult, check, default_backend
from kgen.check.operands import Operands
from kgen.generator import H100, TARGETS, default_configs, plan, ranked_guesses
from kgen.generator.plans import instantiate
from kgen.generator.pool.adaptive.base import ratios
from kgen.ops import MAX_EXTENT, Fusion
from kgen.problems import LAYOUTS, Call
from kgen.runtime import compile_cubin
from tests.generator.test_pool import config, pool, runs_as_pytorch
from tests.generator.test_pool_fused import GATED, HALF, check_in_vectors_and_by_elements, every_operand, mask
from tests.support import examples

FILLS = ("normal", "integers", "special", "-inf")
sizes = st.integers(1, 50) | st.integers(1, MAX_EXTENT) | st.integers(MAX_EXTENT - 50, MAX_EXTENT)


def sizes_of(problem, chosen, shape):
    return plan(problem, chosen, default_backend().plan_target, Call(shape)).schedule.sizes


@examples(300)
@given(sizes, sizes, st.data())
def test_a_ratio_scales_exactly_at_any_size(size, outputs, data):
    whole, fraction = ratios((size,), (outputs,))
    step = outputs // math.gcd(size, outputs)  # at its multiples, a fraction that is too small would show
    i = data.draw(st.integers(0, outputs - 1) | st.just((outputs - 1) // step * step) | st.just(outputs - 1))
    assert fraction < 2**63 and i * whole + (i * fraction >> 63) == i * size // outputs


EVERY_MERGE = [
    ("float32", "contiguous", "adaptive_planes", (2, 3), {"planes": 2, "run": 3, "tile_kib": 8}),
    ("bfloat16", "contiguous", "adaptive_vectors", (2, 1), {"vector": 4, "loads": 2}),
    ("float16", "channels_last", "adaptive_vectors", (2, 3), {"vector": 4, "loads": 2}),
]


@pytest.mark.parametrize(("dtype", "layout", "strategy", "size", "knobs"), EVERY_MERGE)
def test_the_first_of_two_zeros_wins(dtype, layout, strategy, size, knobs):
    problem = pool("adaptive_max_pool2d", dtype, layout, output_size=size)
    x = torch.tensor([0.0, -0.0, -1.0])[torch.randint(3, (2, 8, 19, 23))].to(getattr(torch, dtype))
    assert runs_as_pytorch(problem, config(problem, strategy, **knobs), x)


@pytest.mark.parametrize("op", ["adaptive_avg_pool2d", "adaptive_max_pool2d"])
@pytest.mark.parametrize(("dtype", "layout", "strategy", "size", "knobs"), EVERY_MERGE)
def test_teams_from_one_thread_to_several_blocks(op, dtype, layout, strategy, size, knobs):
    problem = pool(op, dtype, layout, "forward_train" if "max" in op else "forward", output_size=size)
    chosen, backend, kinds = config(problem, strategy, **knobs), default_backend(), set()
    for shape in ((2, 8, 1, 1), (3, 4, 7, 9), (1, 8, 41, 45), (1, 4, 330, 401), (1, 2, 330, 401)):
        planned = plan(problem, chosen, backend.target, Call(shape))  # not the emulator's few multiprocessors
        for misalign in (0, 1):
            Checker(Operands(problem, shape, backend.device, misalign=misalign)).check(backend.bind(planned), FILLS)
        n = planned.schedule.sizes
        kinds.add("blocks" if n.splits > 1 else "warps" if n.team_bits > 5 else "lanes" if n.parts > 1 else "thread")
    assert kinds == {"thread", "lanes", "warps", "blocks"}


def test_runs_of_every_length_at_every_alignment():
    problem = pool("adaptive_max_pool1d", "float16", output_size=2, return_indices=True)
    chosen = config(problem, "adaptive_vectors", vector=8)
    for length in range(1, 52, 2):
        check(problem, chosen, (1, 9, length), fills=("integers",), misalign=length % 5)


def test_tiles_that_are_staged_and_tiles_that_do_not_fit():
    problem = pool("adaptive_avg_pool3d", "bfloat16", output_size=(2, None, 5))
    chosen, staged = config(problem, "adaptive_planes", planes=4, run=2, tile_kib=8), set()
    for shape in ((1, 1, 3, 1, 3), (3, 401, 3, 2, 7), (1, 7, 5, 9, 13), (1, 5, 6, 14, 13), (1, 9, 1, 40, 2)):
        check(problem, chosen, shape, misalign=(3, 1))
        n = sizes_of(problem, chosen, shape)
        staged.add((n.staged, n.slots > 1))
    assert staged >= {(1, False), (1, True), (0, True)}


@pytest.mark.parametrize("op", ["adaptive_avg_pool2d", "adaptive_max_pool2d"])
def test_spans_shorter_and_longer_than_a_vector_and_a_chunk(op):
    problem = pool(op, "float16", pass_="grad_input", output_size=(None, 1))
    chosen = config(problem, "adaptive_grad_spans", stores=2)
    for width in (1, 7, 8, 9, 49, 1023, 1024, 1025):
        for misalign in (0, 5):
            check(problem, chosen, (2, 3, 2 + 600 // width, width), fills=FILLS[:3], misalign=misalign)


FUSED = [
    ("adaptive_max_pool2d", "forward_train", "contiguous", (2, 5), "adaptive_planes", {"planes": 2, "tile_kib": 8}),
    ("adaptive_avg_pool2d", "forward", "contiguous", (2, 1), "adaptive_vectors", {"vector": 4}),
    ("adaptive_max_pool3d", "forward_train", "channels_last", 3, "adaptive_vectors", {"vector": 4}),
    ("adaptive_avg_pool2d", "grad_input", "channels_last", 3, "adaptive_grad_gather", {"width": 4, "run": 2}),
    ("adaptive_max_pool2d", "grad_input", "contiguous", 3, "adaptive_grad_gather", {"width": 2, "run": 4}),
]


@pytest.mark.parametrize(("op", "pass_", "layout", "size", "strategy", "knobs"), FUSED)
def test_every_kind_of_fused_operand(op, pass_, layout, size, strategy, knobs):
    problem = pool(op, HALF, layout, pass_, output_size=size)
    before = {} if pass_ == "grad_input" else {"prologue": GATED, "input_dtype": "float32"}
    fusion = Fusion(epilogue=every_operand(problem.output_layout), **before)
    check_in_vectors_and_by_elements(replace(problem, fusion=fusion), strategy, knobs)


@pytest.mark.parametrize("epilogue", [every_operand, mask])
def test_a_fused_span_may_cross_planes_unless_it_reads_its_place(epilogue):
    problem = pool("adaptive_avg_pool2d", HALF, pass_="grad_input", output_size=1)
    fused = replace(problem, fusion=Fusion(None, epilogue("contiguous")))
    check_in_vectors_and_by_elements(fused, "adaptive_grad_spans", {})


def test_the_check_refuses_windows_that_do_not_overlap():
    def even_windows(x, y, *_):
        y.copy_(F.avg_pool1d(x, 2))

    with pytest.raises(WrongResult, match=r"y\["):
        Checker(Operands(pool("adaptive_avg_pool1d", output_size=3), (1, 2, 7), torch.device("cpu"))).check(
            even_windows
        )


@pytest.mark.parametrize("gpu", ["H100", "A10"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("size", "shape"),
    [(1, (1, 1, 2**15, 2**15)), (2**15, (1, 2, 1, 1)), ((None, 1), (3, 5, 2**29, 2)), (3, (2**20, 2**11, 2, 2))],
)
def test_extreme_layers_get_launches_that_fit(size, shape, layout, gpu):
    target = TARGETS[gpu]
    for problem, _ in pool("adaptive_max_pool2d", "float16", layout, output_size=size).training_passes(shape):
        guesses = ranked_guesses(problem, target, shape)
        assert guesses
        for guess in guesses:
            schedule = instantiate(problem, guess, target).schedule(Call(shape))
            assert schedule.sizes.pack() and (schedule.scratch_bytes or 0) < 2**22
            assert all(
                0 < each.blocks < 2**31 and each.shared_bytes <= target.shared_bytes for each in schedule.launches
            )


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("op", "size"), [("adaptive_max_pool2d", 1), ("adaptive_avg_pool2d", 7)])
def test_offsets_past_32_bits(op, size, layout):
    """Every batch item is the same, so all must equal the first, which a small call gives."""
    item, batch, backend = (64, 31, 33), 2**16 + 100, default_backend()
    assert batch * math.prod(item) > 2**32
    for problem, shape in pool(op, "float16", layout, output_size=size).training_passes((batch, *item)):
        small = Operands(problem, (1, *item), backend.device)
        small.fill("integers")
        for chosen in {
            each.strategy: each for each in reversed(ranked_guesses(problem, backend.target, shape))
        }.values():
            Checker(small).check(backend.bind(plan(problem, chosen, backend.plan_target, small.call)), ["integers"])
            large = [
                each and torch.empty_strided(each.shape, each.strides, dtype=getattr(torch, each.dtype), device="cuda")
                for each in problem.operands(shape)
            ]
            pairs = [each for each in zip(small.described, small.arguments, large, strict=True) if each[0]]
            for described, one, many in pairs:
                many.fill_(-99) if described.written else many.copy_(one)
            backend.bind(plan(problem, chosen, backend.plan_target, Call(shape)))(*large)
            assert all(many.equal(one.expand_as(many)) for described, one, many in pairs if described.written), chosen
            del large, pairs, many


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_default_spills(layout):
    for problem, shape in pool("adaptive_max_pool2d", HALF, layout, output_size=1).training_passes((2, 8, 9, 9)):
        for chosen in default_configs(problem, H100):
            assert not compile_cubin(plan(problem, chosen, H100, Call(shape)).source, H100).spill_bytes, chosen
