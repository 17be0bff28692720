"""Models of whole_models.py that are written out here, so that the benchmarks need no further library."""

from itertools import pairwise

import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm


def normalised(channels, layer):
    return nn.Sequential(nn.GroupNorm(32, channels, eps=1e-6), nn.SiLU(), layer)


class ResidualBlock(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.first = normalised(before, nn.Conv2d(before, after, 3, padding=1))
        self.second = normalised(after, nn.Conv2d(after, after, 3, padding=1))
        self.shortcut = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x):
        return self.second(self.first(x)) + self.shortcut(x)


class Attention(nn.Module):
    """One head, over all the positions of an image."""

    def __init__(self, channels):
        super().__init__()
        self.norm = nn.GroupNorm(32, channels, eps=1e-6)
        self.query, self.key, self.value, self.out = (nn.Linear(channels, channels) for _ in range(4))

    def forward(self, x):
        tokens = self.norm(x).flatten(2).transpose(1, 2).unsqueeze(1)
        attended = F.scaled_dot_product_attention(self.query(tokens), self.key(tokens), self.value(tokens))
        return x + self.out(attended).squeeze(1).transpose(1, 2).reshape(x.shape)


def vae_decoder():
    """The architecture of Stable Diffusion's. It makes 512x512 pixels of 64x64 latents."""
    layers = [nn.Conv2d(4, 512, 3, padding=1), ResidualBlock(512, 512), Attention(512), ResidualBlock(512, 512)]
    for level, (before, after) in enumerate(pairwise((512, 512, 512, 256, 128))):
        layers += [ResidualBlock(before, after), ResidualBlock(after, after), ResidualBlock(after, after)]
        if level < 3:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(after, after, 3, padding=1)]
    return nn.Sequential(*layers, normalised(128, nn.Conv2d(128, 3, 3, padding=1)))


class PeriodDiscriminator(nn.Module):
    """One of HiFi-GAN's. It folds a waveform into rows of `period` samples, and convolves along the columns."""

    def __init__(self, period=5):
        super().__init__()
        layers = [nn.Conv2d(*channels, (5, 1), (3, 1), (2, 0)) for channels in pairwise((1, 32, 128, 512, 1024))]
        layers.append(nn.Conv2d(1024, 1024, (5, 1), padding=(2, 0)))
        self.period, self.layers = period, nn.ModuleList(map(weight_norm, layers))
        self.score = weight_norm(nn.Conv2d(1024, 1, (3, 1), padding=(1, 0)))

    def forward(self, waveform):
        x = F.pad(waveform, (0, -waveform.shape[2] % self.period), "reflect").unflatten(2, (-1, self.period))
        for layer in self.layers:
            x = F.leaky_relu(layer(x), 0.1)
        return self.score(x).flatten(1)
