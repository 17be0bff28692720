"""What must hold for every registered strategy. KGEN_TEST_SCALE multiplies the number of random examples."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kgen.check.checker import USUAL_FILLS, check
from kgen.check.operands import Operands
from kgen.generator import H100, STRATEGIES, TARGETS, default_config, is_legal, plan, ranked_guesses
from kgen.problems import Call, LayerError, Problem, make_layer
from kgen.runtime import Emulator, backend_for, compile_cubin
from tests.support import EDGE_CASES, WORKLOADS, cases, examples, passes_of, placements, random_case

each_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
# Each strategy, and those that serve 2D convolutions once more. `-k "NAME and 2d"` selects the second kind.
RANKS = [pytest.param(name, False, id=name) for name in STRATEGIES]
RANKS += [pytest.param(name, True, id=f"{name}-2d") for name, kind in STRATEGIES.items() if kind.planar]


def backend_of(device, emulated=H100):
    return Emulator(emulated) if device == "cpu" else backend_for(torch.device(device))


def skip_unless_served(strategy, target, planar):
    if random_case(random.Random(0), strategy, target, planar=planar) is None:
        pytest.skip(f"{strategy} serves no such layer on {target.name}")


@pytest.mark.parametrize(
    ("gpu", "strategy", "planar"),
    [pytest.param("H100", *each.values, id=f"H100-{each.id}") for each in RANKS]
    + [pytest.param("A10", name, None, id=f"A10-{name}") for name in STRATEGIES],
)
def test_random_calls_match_float64(device, strategy, planar, gpu):
    if device != "cpu" and gpu != "H100":
        pytest.skip("only the emulator can stand for a second GPU")
    backend = backend_of(device, TARGETS[gpu])
    skip_unless_served(strategy, backend.target, planar)

    @examples(2 if gpu != "H100" else 3 if device == "cpu" else 5)
    @given(cases(strategy, backend.target, planar=planar), placements(), st.integers(0, 1000))
    def run(case, placement, seed):
        check(*case, backend, fills=(*USUAL_FILLS, "special"), seed=seed, **placement)

    run()


@pytest.mark.parametrize(("strategy", "planar"), [each for each in RANKS if STRATEGIES[each.values[0]].fuses])
def test_random_fused_calls_match_float64(device, strategy, planar):
    backend = backend_of(device)
    skip_unless_served(strategy, backend.target, planar)

    @examples(3 if device == "cpu" else 8)  # the emulator builds each kernel with g++, which takes most of the time
    @given(cases(strategy, backend.target, fused=True, planar=planar), placements(), st.integers(0, 1000))
    def run(case, placement, seed):
        check(*case, backend, fills=(*USUAL_FILLS, "special"), seed=seed, **placement)

    run()


@each_strategy
def test_results_repeat_bit_for_bit(device, strategy):
    backend = backend_of(device)
    case = random_case(random.Random(1), strategy, backend.target)
    if case is None:
        pytest.skip(f"{strategy} does not run on {backend.target.name}")
    problem, config, shape = case
    results = []
    for _ in range(2):
        operands = Operands(problem, shape, backend.device)
        operands.fill("normal")
        backend.bind(plan(problem, config, backend.plan_target, operands.call))(*operands.arguments)
        results.append(operands.tensors)
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@each_strategy
def test_source_does_not_depend_on_the_shape_and_compiles_for_each_architecture(strategy):
    compiled = []
    for target in (TARGETS["A100"], H100, TARGETS["RTX5090"]):
        if case := random_case(random.Random(target.capability), strategy, target):
            problem, config, shape = case
            config, larger = replace(config, exact=False), (shape[0] + 70, shape[1], *(3 * n + 1 for n in shape[2:]))
            source = plan(problem, config, target, Call(shape)).source
            assert plan(problem, config, replace(target, sms=7), Call(larger)).source == source
            compiled.append(compile_cubin(source, target).cubin[:4])
    assert set(compiled) == {b"\x7fELF"}, "tests/support.py draws no layer that this strategy serves"


def edge_cases():
    for entry in EDGE_CASES:
        for problem, shape in passes_of(entry):
            marks = [pytest.mark.gpu] * entry.get("note", "").startswith("GPU only")
            if shape[0]:  # empty calls never reach a kernel
                yield pytest.param(
                    problem, shape, entry.get("fill"), id=f"{entry['name']}-{problem.pass_}", marks=marks
                )


@pytest.mark.parametrize(("problem", "shape", "fill"), list(edge_cases()))
def test_edge_cases(device, problem, shape, fill):
    """On the default, and on each other strategy's best guess."""
    backend = backend_of(device)
    best_guesses = {config.strategy: config for config in reversed(ranked_guesses(problem, backend.target, shape))}
    default = default_config(problem, backend.target, shape)
    for config in (best_guesses | {default.strategy: default}).values():
        check(problem, config, shape, backend, fills=[fill] if fill else USUAL_FILLS)


@pytest.mark.parametrize("gpu", ["H100", "A100", "A10", "RTX5090"])
def test_every_listed_layer_has_a_default_that_fits_the_gpu(gpu):
    target = TARGETS[gpu]
    for entry in WORKLOADS if gpu == "H100" else random.Random(gpu).sample(WORKLOADS, 8):
        for problem, shape in passes_of(entry):
            config = default_config(problem, target, shape)
            assert is_legal(problem, config, target), problem
            for launch in plan(problem, config, target, Call(shape)).schedule.launches:
                assert 0 < launch.blocks < 2**31 and 0 < launch.threads <= 1024, (problem, launch)
                assert launch.shared_bytes <= target.shared_bytes, (problem, launch)


@pytest.mark.parametrize(
    ("op", "args", "shape"),
    [
        ("conv_transpose1d", {"in_channels": 2, "out_channels": 1, "kernel_size": 3, "stride": 40000}, (1, 2, 2)),
        ("max_pool3d", {"kernel_size": (1, 2, 1), "stride": 2, "dilation": (1, 200000, 1)}, (1, 1, 1, 200001, 1)),
    ],
)
def test_a_layer_whose_usual_inputs_would_be_too_large_has_a_default(device, op, args, shape):
    backend = backend_of(device)
    for problem, size in Problem(make_layer(op, args)).training_passes(shape):
        check(problem, default_config(problem, backend.target, size), size, backend)


def test_the_default_for_billions_of_short_rows_fits_the_grid():
    args = {"in_channels": 40, "out_channels": 110, "kernel_size": 9, "padding": 4, "groups": 10}
    problem, shape = Problem(make_layer("conv_transpose1d", args), "bfloat16"), (312_000_000, 40, 1)
    schedule = plan(problem, default_config(problem, H100, shape), H100, Call(shape)).schedule
    assert max(launch.blocks for launch in schedule.launches) < 2**31


def test_a_batch_that_would_overflow_a_kernels_count_is_refused():
    problem = Problem(
        make_layer("conv1d", {"in_channels": 1, "out_channels": 1, "kernel_size": 1}), pass_="grad_weight"
    )
    with pytest.raises(LayerError, match="batch of 2147483647"):
        default_config(problem, H100, (2**31 - 1, 1, 1))
