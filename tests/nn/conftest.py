import pytest
import torch

from kgen.nn.steps import Step
from kgen.ops.pytorch import tf32_allowed


@pytest.fixture(autouse=True)
def full_precision():
    with tf32_allowed(False):
        yield


@pytest.fixture
def launched(monkeypatch):
    """The step behind each launch of a generated kernel, in order."""
    steps, allocating = [], Step._allocating

    def logging(step, launch):
        def logged(*operands):
            steps.append(step)
            launch(*operands)

        return allocating(step, logged)

    monkeypatch.setattr(Step, "_allocating", logging)
    return steps


@pytest.fixture
def strict(device, monkeypatch):
    """`device`, where falling back to PyTorch is an error."""
    monkeypatch.setenv("KGEN_STRICT", "1")
    return device


@pytest.fixture
def x(device):
    """An input for the layers of `layers.py`."""
    return torch.randn(2, 4, 19, device=device)
