import pytest
import torch

from kgen.ops import LAYOUTS
from kgen.problems import Problem, make_layer
from kgen.problems.pytorch import pytorch_call
from kgen.tuner.worker.peers import has_matmul_peer, matmul_call, weight_matrix

CHANNELS = {"in_channels": 6, "out_channels": 4}


def assert_same_as_pytorch(problem, shape):
    assert has_matmul_peer(problem)
    generator = torch.Generator().manual_seed(0)
    operands = {
        each.name: torch.empty_strided(each.shape, each.strides).random_(-3, 4, generator=generator)
        for each in filter(None, problem.operands(shape))
    }
    expected = pytorch_call(problem, shape, operands)()
    if "dw" in expected:
        expected["dw"] = weight_matrix(problem, expected["dw"])
    torch.testing.assert_close(matmul_call(problem, operands)(), expected)


@pytest.mark.parametrize("op", ["conv1d", "conv_transpose1d"])
@pytest.mark.parametrize(("layout", "length"), [("contiguous", 7), ("contiguous", 1), ("channels_last", 7)])
@pytest.mark.parametrize("bias", [False, True])
def test_the_matrix_product_computes_every_pass_of_a_pointwise_layer(op, layout, length, bias):
    forward = Problem(make_layer(op, CHANNELS | {"kernel_size": 1, "bias": bias}), layout=layout)
    for problem, shape in forward.training_passes((3, 6, length)):
        assert_same_as_pytorch(problem, shape)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("weight_layout", LAYOUTS)
@pytest.mark.parametrize(("patch", "sizes"), [((1, 1), (3, 4)), ((2, 3), (4, 9)), ((2, 3), (5, 7)), ((4,), (9,))])
def test_the_matrix_product_computes_every_pass_of_a_patch_layer(layout, weight_layout, patch, sizes):
    layer = make_layer(f"conv{len(patch)}d", CHANNELS | {"kernel_size": patch, "stride": patch})
    for problem, shape in Problem(layer, layout=layout, weight_layout=weight_layout).training_passes((3, 6, *sizes)):
        assert_same_as_pytorch(problem, shape)


@pytest.mark.parametrize("other", [{"kernel_size": 3}, {"stride": 2}, {"padding": 1}, {"groups": 2}])
def test_other_layers_have_no_such_peer(other):
    assert not has_matmul_peer(Problem(make_layer("conv1d", CHANNELS | {"kernel_size": 1} | other)))
