import pytest
import torch
from torch._dynamo.utils import counters

from kgen.nn import aten
from kgen.problems.pytorch import tf32_allowed


@pytest.fixture(autouse=True)
def fresh_graphs():
    """Every test compiles its own graphs, and convolves float32 in full precision.

    It starts as a new process does, with no graph break so far and nothing of kgen's in the dispatcher.
    """
    torch.compiler.reset()
    counters.clear()
    aten.uninstall()
    caches_off = {"fx_graph_cache": False, "compile_threads": 1}
    with torch._inductor.config.patch(caches_off), tf32_allowed(False):
        yield
    torch.compiler.reset()


@pytest.fixture
def every_layer_is_kgens(device, monkeypatch):
    """No estimate leaves one to PyTorch."""
    monkeypatch.setenv("KGEN_STRICT", "1")
