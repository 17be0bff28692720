import pytest

from kgen.generator import H100
from kgen.tuner import executors, session


@pytest.fixture
def emulated_gpu(monkeypatch):
    """Makes the emulator stand for a GPU, with the made-up clock of planted.py."""
    monkeypatch.setenv("KGEN_SHIPPED", "0")
    monkeypatch.setattr(session, "WORKER_MODULE", "tests.tuner.planted")
    monkeypatch.setattr("kgen.tuner.executors.visible_targets", lambda: [H100])
    monkeypatch.setattr(executors, "memory_bytes", lambda index: 2**30)
