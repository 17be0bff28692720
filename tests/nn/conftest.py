import pytest
import torch

from kgen.nn.passes import PreparedPass
from kgen.problems.pytorch import tf32_allowed


@pytest.fixture(autouse=True)
def full_precision():
    with tf32_allowed(False):
        yield


@pytest.fixture
def launched(monkeypatch):
    """Each launch of a generated kernel, in order."""
    calls, run_kernel = [], PreparedPass._run_kernel

    def logged(prepared, *tensors):
        calls.append(prepared.observed())
        return run_kernel(prepared, *tensors)

    monkeypatch.setattr(PreparedPass, "_run_kernel", logged)
    return calls


@pytest.fixture
def strict(device, monkeypatch):
    """`device`, where falling back to PyTorch is an error."""
    monkeypatch.setenv("KGEN_STRICT", "1")
    return device


@pytest.fixture
def x(device):
    """An input for the layers of `layers.py`."""
    return torch.randn(2, 4, 19, device=device)
