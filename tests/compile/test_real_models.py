"""Small copies of real models give eager mode's outputs and gradients."""

import pytest
import torch
from torch import nn

from kgen.compile import backend
from tests.compile.support import assert_as_accurate_as_eager, observed_calls, results_of, rewritten

transformers = pytest.importorskip("transformers")


def hifigan():
    sizes = {"resblock_kernel_sizes": [3, 5], "resblock_dilation_sizes": [[1], [3]], "model_in_dim": 8}
    config = transformers.SpeechT5HifiGanConfig(
        upsample_initial_channel=32, upsample_rates=[4], upsample_kernel_sizes=[8], **sizes
    )
    model = transformers.SpeechT5HifiGan(config)
    model.apply_weight_norm()
    return model, (2, 9, 8)


def dac():
    from transformers.models.dac.modeling_dac import DacResidualUnit

    return nn.Sequential(nn.ConvTranspose1d(8, 16, 4, 2, 1), DacResidualUnit(16, 3)), (2, 8, 20)


def conformer():
    from transformers.models.wav2vec2_conformer.modeling_wav2vec2_conformer import Wav2Vec2ConformerConvolutionModule

    config = transformers.Wav2Vec2ConformerConfig(hidden_size=16, conformer_conv_dropout=0.0)
    return Wav2Vec2ConformerConvolutionModule(config), (2, 33, 16)


def build(model_type, device):
    model, shape = model_type()
    for parameter in model.parameters():  # their own initial weights would let the signal die out
        parameter.data.uniform_(0.3, 1).mul_(torch.randn_like(parameter).sign() * parameter[0].numel() ** -0.5)
    return model.to(device), torch.randn(shape, device=device)


@pytest.mark.parametrize("model_type", [hifigan, dac, conformer])
def test_the_rewritten_graphs_train_under_autocast(device, model_type):
    model, x = build(model_type, device)
    with torch.autocast(device, torch.bfloat16):
        graphs = rewritten(model, x, backward=True)
    assert not {"convolution", "convolution_backward"} & set(graphs.left)


def test_hifigan_leaves_inductor_nothing_to_compute(device):
    assert rewritten(*build(hifigan, device), dynamic=True).left == []


@pytest.mark.parametrize(
    "model_type", [dac, *(pytest.param(each, marks=pytest.mark.gpu) for each in (hifigan, conformer))]
)
def test_the_kernels_give_the_gradients(device, model_type):
    model, x = build(model_type, device)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert_as_accurate_as_eager(compiled, model, x, backward=True)
    with observed_calls() as calls:
        results_of(compiled, model, [x], backward=True)
    assert {call.problem.pass_ for call in calls} == {"forward", "grad_input", "grad_weight"}
    assert not any(call.fallback_reason for call in calls)
