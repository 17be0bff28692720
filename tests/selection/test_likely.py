"""The guesses at a model's calls, against the calls that it makes."""

import pytest
import torch
from torch import nn

import kgen
from kgen.nn.inspection import layer_calls
from kgen.ops import Conv
from kgen.selection import likely


class Residual(nn.Module):
    def __init__(self, ins, outs):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(ins, 6, 1), nn.Conv2d(6, 6, 3, 2, 1, groups=6), nn.Conv2d(6, outs, 1))
        self.shortcut = nn.Conv2d(ins, outs, 3, 2, 1)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(outs, 2, 1), nn.Conv2d(2, outs, 1))

    def forward(self, x):
        y = self.body(x) + self.shortcut(x)
        return y * self.gate(y)


def model():
    stem = nn.Conv2d(3, 8, 7, 2, 3), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, Residual(8, 16), Residual(16, 24), nn.ConvTranspose2d(24, 4, 2, 2))


def convolutions(entries):
    return [(entry.problem, entry.shape) for entry in entries if isinstance(entry.problem.layer, Conv)]


@pytest.fixture(autouse=True)
def no_other_models(monkeypatch):
    for name in ("_modules", "_forward_calls"):
        monkeypatch.setattr(likely, name, type(getattr(likely, name))())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_first_call_foretells_the_others(device, layout):
    network = kgen.convert(model().to(device, memory_format=layout))
    x = torch.randn(2, 3, 64, 48, device=device)
    first, *others = convolutions(layer_calls(network, x))
    assert likely.likely_calls(*first, x.device) == others


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv1d(5, 16, 7, padding=3)
        self.ups = nn.ModuleList(nn.ConvTranspose1d(2 * each, each, 8, 4, 2) for each in (8, 4))
        self.blocks = nn.ModuleList(nn.Conv1d(each, each, 3, padding=1) for each in (8, 4))

    def forward(self, x):
        x = self.first(x.mT)
        for up, block in zip(self.ups, self.blocks, strict=True):
            x = block(up(x))
        return x


def test_lengths_are_followed_through_layers_that_are_listed_out_of_order(device):
    network, x = kgen.convert(Vocoder().to(device)), torch.randn(2, 30, 5, device=device)
    first, *others = convolutions(layer_calls(network, x))
    assert set(likely.likely_calls(*first, x.device)) == set(others)


def test_the_first_gradient_foretells_the_others(device):
    network, x = kgen.convert(model().to(device)), torch.randn(2, 3, 64, 48, device=device, requires_grad=True)
    gradients = [call for call in convolutions(layer_calls(network, x, backward=True)) if call[0].pass_ != "forward"]
    guessed = likely.likely_calls(*gradients[0], x.device)
    assert guessed[0] == gradients[0] and set(guessed) == set(gradients)
