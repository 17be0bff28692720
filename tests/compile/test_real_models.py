"""Small copies of real models give eager mode's outputs and gradients."""

import pytest
import torch
from torch import nn

from kgen.compile import backend
from tests.compile.support import Model, assert_as_accurate_as_eager, observed_calls, results_of, rewritten

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("every_layer_is_kgens")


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


def image_model(name, **config):
    """Its backbone alone, for 4 input channels."""
    model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(num_channels=4, **config))
    return Model(lambda x, backbone: backbone(x).pooler_output, model), (2, 4, 20, 18)


def resnet():
    """With ReLU, later norms would cancel the stem's bias, and leave its gradient little but rounding errors."""
    return image_model("ResNet", embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1], hidden_act="silu")


def mobilenet_block():
    """With TensorFlow's uneven padding."""
    from transformers.models.mobilenet_v2.modeling_mobilenet_v2 import MobileNetV2InvertedResidual

    config = transformers.MobileNetV2Config(expand_ratio=2)
    return nn.Sequential(*(MobileNetV2InvertedResidual(config, 8, 8, stride) for stride in (2, 1))), (2, 8, 10, 12)


def convnext():
    return image_model("ConvNext", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])


def build(model_type, device):
    model, shape = model_type()
    for parameter in model.parameters():  # their own initial weights would let the signal die out
        parameter.data.uniform_(0.3, 1).mul_(torch.randn_like(parameter).sign() * parameter[0].numel() ** -0.5)
    return model.to(device), torch.randn(shape, device=device)


@pytest.mark.parametrize("model_type", [hifigan, dac, conformer, resnet, mobilenet_block, convnext])
def test_the_rewritten_graphs_train_under_autocast(device, model_type):
    model, x = build(model_type, device)
    with torch.autocast(device, torch.bfloat16):
        graphs = rewritten(model, x, backward=True)
    assert not {"convolution", "convolution_backward"} & set(graphs.left)


def test_hifigan_leaves_inductor_nothing_to_compute(device):
    assert rewritten(*build(hifigan, device), dynamic=True).left == []


@pytest.mark.parametrize("model_type", [resnet, mobilenet_block])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_image_models_leave_inductor_nothing_to_compute(device, model_type, memory_format):
    model, x = build(model_type, device)
    assert rewritten(model.to(memory_format=memory_format).eval(), x.to(memory_format=memory_format)).left == []


ON_A_GPU = [pytest.param(each, marks=pytest.mark.gpu) for each in (hifigan, conformer, mobilenet_block, convnext)]


@pytest.mark.parametrize("model_type", [dac, resnet, *ON_A_GPU])
def test_the_kernels_give_the_gradients(device, model_type):
    model, x = build(model_type, device)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert_as_accurate_as_eager(compiled, model, x, backward=True)
    with observed_calls() as calls:
        results_of(compiled, model, [x], backward=True)
    assert {call.problem.pass_ for call in calls} >= {"forward", "grad_input", "grad_weight"}
    assert not any(call.fallback_reason for call in calls)
