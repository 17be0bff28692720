import pytest

from kgen.generator import H100, default_config, default_configs, defaults, is_legal, predicted_us
from kgen.generator.defaults import best_guess
from kgen.problems import Problem, make_layer


def conv(in_channels, out_channels, kernel_size, pass_="forward", **args):
    sizes = {"in_channels": in_channels, "out_channels": out_channels, "kernel_size": kernel_size}
    return Problem(make_layer("conv1d", sizes | {"padding": "same"} | args), "bfloat16", pass_=pass_)


@pytest.mark.parametrize(
    ("problem", "shape"),
    [(conv(8, 80, 15, "grad_input"), (1024, 8, 13)), (conv(64, 128, 31, "grad_input", groups=8), (213, 64, 11))],
)
def test_a_large_batch_of_short_rows_has_a_default_that_suits_it(problem, shape):
    default, best = (choose(problem, H100, shape) for choose in (default_config, best_guess))
    assert predicted_us(problem, default, H100, shape) < 1.5 * predicted_us(problem, best, H100, shape)


@pytest.mark.parametrize(("pass_", "dilations", "rankings"), [("forward", (1, 3, 5), 1), ("grad_weight", (1, 3), 2)])
def test_layers_that_differ_only_in_dilation_share_their_ranking(pass_, dilations, rankings):
    defaults._candidates.cache_clear()
    for dilation in dilations:
        problem = conv(136, 72, 7, pass_, dilation=dilation)
        assert {is_legal(problem, config, H100) for config in default_configs(problem, H100)} == {True}
    assert defaults._candidates.cache_info().misses == rankings
