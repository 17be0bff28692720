from dataclasses import replace
from random import Random

import pytest

from kgen import cache
from kgen.cache import Winner
from kgen.generator import H100, PYTORCH, TARGETS, Config, default_config, predicted_us, ranked_guesses
from kgen.ops import Expression, Fusion
from kgen.problems import LayerError, Problem, make_layer
from kgen.selection import choice
from kgen.selection.buckets import bucket, neighbours, size_distance
from kgen.selection.choice import Selector, choose
from kgen.selection.winners import refresh
from tests.support import random_call

PROBLEM = Problem(make_layer("conv1d", {"in_channels": 48, "out_channels": 80, "kernel_size": 3}), "float16")
SHAPE = (8, 48, 1000)


@pytest.fixture(scope="module")
def configs():
    return [each for each in ranked_guesses(PROBLEM, H100, SHAPE) if each != default_config(PROBLEM, H100, SHAPE)]


def save(config, shape=SHAPE, time_us=1.0, problem=PROBLEM, gpu=H100.name, **fields):
    cache.save_winner(Winner(problem, gpu, shape, config, time_us, **fields))


def chosen(shape=SHAPE, **options):
    found = choose(PROBLEM, shape, H100, **options)
    return found.origin, found.config


def test_the_order_of_preference(configs, monkeypatch):
    assert chosen() == ("default", default_config(PROBLEM, H100, SHAPE))
    save(configs[0], time_us=None)
    assert chosen() == ("estimate", configs[0])
    save(configs[1], (8, 48, 4000))
    assert chosen() == ("nearby", configs[1])
    save(configs[2], (8, 48, 700))
    assert chosen() == ("nearby", configs[2])
    shipped = Winner(PROBLEM, H100.name, SHAPE, configs[3], 0.1, shipped=True)
    monkeypatch.setattr(cache.store, "shipped_winners", lambda key: (shipped,))
    refresh()
    assert chosen() == ("shipped", configs[3])
    save(configs[4])
    assert chosen() == ("tuned", configs[4])


def test_winners_of_other_problems_and_illegal_ones_are_passed_over(configs):
    save(configs[0], gpu=TARGETS["A100"].name)
    save(configs[0], problem=replace(PROBLEM, dtype="bfloat16"))
    save(Config.of(configs[0].strategy, {"removed_knob": 1}))
    save(Config("removed_strategy"), (8, 48, 999))
    assert chosen()[0] == "default"


def test_a_distant_winner_must_rival_the_default(configs):
    save(ranked_guesses(PROBLEM, H100, (64, 48, 100_000))[-1], (1, 48, 4))
    assert chosen((64, 48, 100_000))[0] == "default"
    assert chosen((1, 48, 8))[0] == "nearby"


def test_an_exact_winner_serves_only_its_size(configs):
    save(replace(configs[0], exact=True))
    assert chosen() == ("tuned", replace(configs[0], exact=True))
    assert chosen((8, 48, 1001)) == ("nearby", configs[0])


def test_pytorchs_win_carries_only_a_short_way(configs):
    save(PYTORCH, runner_up=configs[0])
    assert chosen() == ("tuned", PYTORCH)
    assert chosen(allow_pytorch=False) == ("tuned", configs[0])
    assert chosen((8, 48, 1100)) == ("nearby", PYTORCH)
    assert chosen((8, 48, 2000)) == ("nearby", configs[0])


def test_a_winner_of_the_same_architecture_serves_until_the_gpu_has_its_own(configs):
    h200 = TARGETS["H200"]
    save(configs[0], time_us=None)
    assert choose(PROBLEM, SHAPE, h200).origin == "default"
    save(configs[0])
    found = choose(PROBLEM, SHAPE, h200)
    assert (found.origin, found.config) == ("borrowed", configs[0])
    assert found.provenance == f"tuned for 8x48x1000 on {H100.name}, a GPU of the same architecture"
    save(configs[1], (8, 48, 2000), gpu=h200.name)
    assert choose(PROBLEM, SHAPE, h200).config == configs[1]
    assert chosen() == ("tuned", configs[0])


def test_shipped_winners_serve_every_hopper_card(monkeypatch):
    monkeypatch.delenv("KGEN_SHIPPED", raising=False)
    layer = make_layer("conv1d", {"in_channels": 64, "out_channels": 128, "kernel_size": 3, "bias": False})
    call = Problem(layer, tf32=True), (32, 64, 131072)
    shipped = choose(*call, H100)
    assert shipped.origin == "shipped"
    for name, sms in (("NVIDIA H100 PCIe", 114), ("NVIDIA GH200 480GB", 132)):
        found = choose(*call, replace(H100, name=name, sms=sms))
        assert (found.origin, found.config) == ("borrowed", shipped.config)
    assert choose(*call, TARGETS["B200"]).origin == "default"


FUSED = replace(PROBLEM, fusion=Fusion(epilogue=Expression((), (("mul", "x", "x"),), (("v0", "float16"),))))


def test_a_fused_problem_starts_from_a_plain_winner():
    first, second, third, *_, worst = ranked_guesses(FUSED, H100, SHAPE)
    unbiased = Problem(make_layer("conv1d", PROBLEM.layer.args() | {"bias": False}), "float16")

    def fused():
        found = choose(FUSED, SHAPE, H100)
        return found.origin, found.config

    save(worst)
    assert predicted_us(FUSED, worst, H100, SHAPE) > 2 * predicted_us(FUSED, first, H100, SHAPE)
    assert fused()[0] == "default"
    save(first, problem=unbiased)
    assert fused() == ("unfused", first)
    save(PYTORCH, runner_up=second)  # PyTorch's op has no fused form
    assert fused() == ("unfused", second)
    assert choose(FUSED, SHAPE, H100).provenance == f"tuned for the unfused layer at 8x48x1000 on {H100.name}"
    save(third, (8, 48, 3000), problem=FUSED)
    assert fused() == ("nearby", third)


def test_a_plain_problem_does_not_borrow_from_its_relatives(configs):
    save(configs[0], problem=FUSED)
    save(configs[0], problem=Problem(make_layer("conv1d", PROBLEM.layer.args() | {"bias": False}), "float16"))
    assert chosen()[0] == "default"


def test_a_choice_does_not_depend_on_the_calls_before_it(configs):
    winners = [
        Winner(PROBLEM, H100.name, (8, 48, 1024), replace(configs[0], exact=True), 1.0),
        Winner(PROBLEM, H100.name, (2, 48, 90), PYTORCH, 1.0, runner_up=configs[1]),
    ]
    random = Random(0)
    shapes = [(random.choice([2, 8, 300]), 48, 2 + int(2 ** random.uniform(0, 14))) for _ in range(300)]
    shapes += [(8, 48, 1024), (8, 48, 1016), (8, 48, 1032)]
    forwards, backwards = Selector(PROBLEM, H100, winners), Selector(PROBLEM, H100, winners[::-1])
    found = [forwards.choose(shape) for shape in shapes]
    assert found == [backwards.choose(shape) for shape in reversed(shapes)][::-1]
    assert [shape for shape, each in zip(shapes, found, strict=True) if each.config.exact] == [(8, 48, 1024)]
    assert {each.config for each in found} - {PYTORCH} <= forwards.configs().keys()


def test_the_cost_model_runs_once_for_each_bucket(monkeypatch):
    asked = []
    monkeypatch.setattr(choice, "default_config", lambda *call: asked.append(call) or default_config(*call))
    selector = Selector(PROBLEM, H100, [])
    for shape in neighbours(SHAPE, 2):
        selector.choose(shape)
    before = len(asked)
    for length in range(256, 4000):
        selector.choose((8, 48, length))
    assert len(asked) == before <= 4 * 18  # each size has a bucket for each alignment


def test_a_bucket_is_valid_near_and_aligned_alike():
    random = Random(0)
    for _ in range(500):
        problem, shape = random_call(random)
        shape = (
            random.randint(1, 999),
            shape[1],
            *(size + random.choice([0, 64, random.randint(0, 500)]) for size in shape[2:]),
        )
        typical = bucket(shape, problem.layer.least_sizes)
        assert problem.layer.output_shape(typical)[1] == problem.layer.output_shape(shape)[1]
        assert all(size_distance([a], [b]) < 0.3 for a, b in zip(shape, typical, strict=True))
        assert all((a % n == 0) == (b % n == 0) for a, b in zip(shape[1:], typical[1:], strict=True) for n in (2, 4, 8))


def test_sizes_at_the_limit_are_chosen_for_and_impossible_ones_refused():
    assert chosen((1, 48, 2**30 - 1)) == ("default", default_config(PROBLEM, H100, (1, 48, 2**30 - 1)))
    with pytest.raises(LayerError, match="wider than the padded input"):
        chosen((1, 48, 2))


def test_a_fixed_size_gets_its_own_guess_until_there_is_a_winner(configs):
    shape = (1, 48, 37)
    found = choice.selector(PROBLEM, H100).choose_for_fixed_size(shape)
    assert (found.origin, found.config) == ("default", ranked_guesses(PROBLEM, H100, shape)[0])
    save(configs[3], shape)
    assert choice.selector(PROBLEM, H100).choose_for_fixed_size(shape).config == configs[3]


POINTWISE = Problem(
    make_layer("conv2d", {"in_channels": 64, "out_channels": 248, "kernel_size": 1}), "float16", "channels_last"
)
PLANES = (32, 64, 224, 224)


@pytest.fixture
def rate_pytorch(monkeypatch):
    """Sets the estimate of PyTorch's time to a multiple of the default kernel's, by a function of the batch."""

    def rate(multiple):
        def pytorch_us(problem, shape, target):
            return multiple(shape[0]) * predicted_us(problem, default_config(problem, target, shape), target, shape)

        monkeypatch.setattr(choice, "pytorch_us", pytorch_us)

    return rate


def test_an_untuned_2d_pass_goes_to_pytorch_at_the_sizes_where_it_has_no_clear_lead(rate_pytorch):
    rate_pytorch(lambda batch: 1.0 if batch > 8 else 2.0)
    assert choose(POINTWISE, PLANES, H100) == choice.Choice(PYTORCH, "expected")
    assert choose(POINTWISE, (4, *PLANES[1:]), H100).origin == "default"


def test_an_untuned_1d_pass_goes_to_pytorch_where_it_is_behind(rate_pytorch):
    rate_pytorch(lambda batch: 0.95 if batch > 8 else 2.0)
    assert [choose(PROBLEM, (batch, *SHAPE[1:]), H100).origin for batch in (32, 4)] == ["expected", "default"]


def test_a_short_2d_pass_needs_no_lead_since_passing_it_on_costs_the_host_more(rate_pytorch):
    rate_pytorch(lambda batch: 0.5 if batch < 8 else 0.1)
    shapes = (4, 64, 14, 14), (16, 64, 56, 56)  # of about 4 and 15 us
    assert [choose(POINTWISE, shape, H100).origin for shape in shapes] == ["default", "expected"]


def test_the_estimate_decides_nothing_where_pytorch_is_barred_or_a_compiled_graph_has_decided(rate_pytorch):
    rate_pytorch(lambda _: 0.5)
    fused = replace(POINTWISE, fusion=Fusion(input_dtype="float32"))
    assert choose(POINTWISE, PLANES, H100, allow_pytorch=False).origin == "default"
    assert choose(fused, PLANES, H100).origin == "default"
    assert Selector(POINTWISE, H100, []).choose_for_fixed_size(PLANES).origin == "default"


def test_a_measured_lead_overrules_the_estimate_as_far_as_it_reaches(rate_pytorch):
    rate_pytorch(lambda batch: 0.8 if batch <= 64 else 0.2)
    save(default_config(POINTWISE, H100, PLANES), PLANES, 10.0, POINTWISE, torch_us=15.0)
    origins = [choose(POINTWISE, (batch, *PLANES[1:]), H100).origin for batch in (32, 48, 128)]
    assert origins == ["tuned", "nearby", "expected"]


def test_a_measured_loss_overrules_the_estimate_until_that_improves(rate_pytorch):
    rate_pytorch(lambda batch: 1.5 if batch >= 16 else 3.0)
    save(PYTORCH, PLANES, 10.0, POINTWISE, runner_up=default_config(POINTWISE, H100, PLANES))
    choices = [choose(POINTWISE, (batch, *PLANES[1:]), H100) for batch in (32, 16, 8)]
    assert [(each.origin, each.config == PYTORCH) for each in choices] == [
        ("tuned", True),
        ("expected", True),
        ("nearby", False),
    ]
