"""The models that models.py times, with random weights. A name ends in how the model runs.

Inference is in eval mode under no_grad. "train" is one forward and backward pass under bfloat16 autocast.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch.nn.functional as F
from torch import nn
from written_models import PeriodDiscriminator, vae_decoder

PYTORCH_WAYS, KGEN_WAYS = ("eager", "compile"), ("enable", "convert", "kgen", "both", "package")


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of each input
    length_axis: int = 2
    inputs: int = 1
    lengths: range | None = None  # each timed call then has a length that no earlier call had
    tiny_length: int = 12  # for trying the script on a CPU
    channels_last: bool = False


def hf(name):
    return getattr(import_module("transformers"), name)


def modeling(family):
    return import_module(f"transformers.models.{family}.modeling_{family}")


class Calling(nn.Module):
    """A part of a model, called as the whole model would call it."""

    def __init__(self, part, call):
        super().__init__()
        self.part, self.call = part, call

    def forward(self, *inputs):
        return self.call(self.part, *inputs)


def hifigan():
    return hf("SpeechT5HifiGan")(hf("SpeechT5HifiGanConfig")())


def hifigan_weight_norm():
    model = hifigan()
    model.apply_weight_norm()
    return model


def dac_decoder():
    return modeling("dac").DacDecoder(hf("DacConfig")())


def wav2vec2_features():
    return hf("Wav2Vec2Model")(hf("Wav2Vec2Config")(num_hidden_layers=1)).feature_extractor


def bigvgan_blocks():
    config = import_module("transformers.models.qwen2_5_omni.configuration_qwen2_5_omni").Qwen2_5OmniBigVGANConfig()
    return nn.Sequential(*modeling("qwen2_5_omni").Qwen2_5OmniToken2WavBigVGANModel(config).resblocks[9:12])


def conformer_conv():
    block = modeling("wav2vec2_conformer").Wav2Vec2ConformerConvolutionModule
    return nn.Sequential(*(block(hf("Wav2Vec2ConformerConfig")(hidden_size=512)) for _ in range(4)))


def whisper_stem():
    """Of Whisper small: all that the encoder does before its attention layers."""
    config = hf("WhisperConfig")(d_model=768, encoder_layers=0, encoder_attention_heads=12)
    return Calling(modeling("whisper").WhisperEncoder(config), lambda encoder, x: encoder(x).last_hidden_state)


def encodec_decoder():
    """Without its LSTM, which torch.compile does not trace."""
    layers = modeling("encodec").EncodecDecoder(hf("EncodecConfig")()).layers
    return nn.Sequential(*(layer for layer in layers if "LSTM" not in type(layer).__name__))


def mimi_decoder():
    return modeling("mimi").MimiDecoder(hf("MimiConfig")())


def vits_flow():
    """WaveNet layers with gates and masks, run in reverse as they are for synthesis."""
    flow = modeling("vits").VitsResidualCouplingBlock(hf("VitsConfig")())
    return Calling(flow, lambda flow, x: flow(x, (x[:, :1] > -2).to(x.dtype), reverse=True))


def lfm2_conv():
    config = hf("Lfm2Config")(hidden_size=1024)
    return modeling("lfm2").Lfm2ShortConv(config, 0)


def ecapa():
    """The ECAPA-TDNN speaker encoder of Qwen2.5-Omni."""
    config = import_module("transformers.models.qwen2_5_omni.configuration_qwen2_5_omni").Qwen2_5OmniDiTConfig()
    return modeling("qwen2_5_omni").ECAPA_TimeDelayNet(config)


def causal_silu(channels, channels_last):
    """Mamba's convolution."""

    def call(conv, x):
        x = x.transpose(1, 2) if channels_last else x
        y = F.silu(conv(x)[..., : x.shape[2]])
        return y.transpose(1, 2).contiguous() if channels_last else y

    return Calling(nn.Conv1d(channels, channels, 4, padding=3, groups=channels), call)


def bigvgan_activation():
    return bigvgan_blocks()[0].activations[0]


def residual_leaky_relu(channels, taps):
    conv = nn.Conv1d(channels, channels, taps, padding=taps // 2)
    return Calling(conv, lambda conv, x, residual: F.leaky_relu(conv(x) + residual, 0.1))


def timm(name, batch=128):
    return Case(
        lambda: import_module("timm").create_model(name), (batch, 3, 224, 224), tiny_length=32, channels_last=True
    )


_HIFIGAN, _DAC = Case(hifigan, (8, 501, 80), 1, tiny_length=3), Case(dac_decoder, (4, 1024, 431), tiny_length=2)

GROUPS = {
    "audio": {
        "hifigan float32": _HIFIGAN,
        "hifigan bfloat16": _HIFIGAN,
        "hifigan_b1 float16": Case(hifigan, (1, 301, 80), 1, tiny_length=3),
        "dac_decoder float32": _DAC,
        "dac_decoder bfloat16": _DAC,
        "wav2vec2_features bfloat16": Case(wav2vec2_features, (8, 160001), 1, tiny_length=800),
        "bigvgan_blocks float32": Case(bigvgan_blocks, (4, 96, 30000)),
        "conformer_conv bfloat16": Case(conformer_conv, (32, 499, 512), 1),
    },
    "train": {
        "hifigan train": Case(hifigan_weight_norm, (16, 32, 80), 1, tiny_length=3),
        "dac_decoder train": Case(dac_decoder, (16, 1024, 33), tiny_length=2),
    },
    "lengths": {"hifigan_lengths float16": Case(hifigan, (1, 400, 80), 1, lengths=range(100, 701), tiny_length=3)},
    "others": {
        "whisper_stem float16": Case(whisper_stem, (16, 80, 3000), tiny_length=3000),
        "encodec_decoder float32": Case(encodec_decoder, (8, 128, 750)),
        "mimi_decoder bfloat16": Case(mimi_decoder, (8, 512, 250)),
        "vits_flow float32": Case(vits_flow, (16, 192, 800)),
        "lfm2_conv bfloat16": Case(lfm2_conv, (8, 2048, 1024), 1),
        "ecapa float16": Case(ecapa, (32, 600, 80), 1),
    },
    # Work that has hand-written fused kernels: causal-conv1d, BigVGAN's own, and cuDNN's graph API.
    "specialists": {
        "causal_silu_channels_last bfloat16": Case(lambda: causal_silu(5376, True), (4, 4096, 5376), 1),
        "causal_silu bfloat16": Case(lambda: causal_silu(4096, False), (8, 4096, 2048)),
        "bigvgan_activation float32": Case(bigvgan_activation, (4, 96, 30000)),
        "residual_128 bfloat16": Case(lambda: residual_leaky_relu(128, 7), (8, 128, 32064), inputs=2),
        "residual_32 bfloat16": Case(lambda: residual_leaky_relu(32, 3), (8, 32, 128256), inputs=2),
    },
    "images": {
        "convnext_tiny bfloat16": timm("convnext_tiny"),
        "mobilenetv2 float16": timm("mobilenetv2_100"),
        "resnet50 float16": timm("resnet50"),
        "vae_decoder float16": Case(vae_decoder, (2, 4, 64, 64), tiny_length=2),
        "period_discriminator train": Case(PeriodDiscriminator, (32, 1, 8192), tiny_length=128),
    },
    "host_bound": {"mobilenetv2_b1 float16": timm("mobilenetv2_100", 1)},
    "image_training": {
        "convnext_tiny train": timm("convnext_tiny", 64),
        "mobilenetv2 train": timm("mobilenetv2_100", 64),
        "resnet50 train": timm("resnet50", 64),
    },
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}
