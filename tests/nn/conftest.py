import copy
import threading

import pytest
import torch

from kgen.nn.passes import PreparedPass
from kgen.nn.resizing import ResizedPass
from kgen.problems import Call
from kgen.problems.pytorch import tf32_allowed


@pytest.fixture(autouse=True)
def full_precision():
    with tf32_allowed(False):
        yield


@pytest.fixture
def launched(monkeypatch):
    """Each launch of a generated kernel, in order."""
    calls, load, resize, resizing = [], PreparedPass._load, ResizedPass.shortcut, threading.Lock()

    def load_logged(prepared):
        load(twin := copy.copy(prepared))  # so that no other thread finds the kernel before it is logged
        prepared.fallback_reason = twin.fallback_reason
        if launch := twin._launch:
            prepared._launch = lambda *operands: (calls.append(prepared.observed()), launch(*operands))

    def resize_logged(resized, shape, output):
        with resizing:
            known = {choice for choice, *_ in resized._loaded.values()}
            shortcut = resize(resized, shape, output)
        prepared = resized._pass.prepare(Call(shape, None, resized._weight_stride))
        if prepared.choice not in known:  # it went through `_load`
            return shortcut
        return lambda *args: (calls.append(prepared.observed()), shortcut(*args))[1]

    monkeypatch.setattr(PreparedPass, "_load", load_logged)
    monkeypatch.setattr(ResizedPass, "shortcut", resize_logged)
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
