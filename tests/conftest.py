import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import kgen

settings.register_profile(
    "kgen", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("kgen")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU, and is skipped without one")
    config.addinivalue_line("filterwarnings", "error:.*an autograd kernel was not registered")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def cache_dir(monkeypatch, tmp_path_factory):
    """Every test starts with an empty cache, none of the user's KGEN_ settings, and the same random state.

    It ends with kgen off.
    """
    for name in [name for name in os.environ if name.startswith("KGEN_")]:
        monkeypatch.delenv(name)
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("KGEN_CACHE_DIR", str(folder))
    torch.manual_seed(0)
    yield folder
    kgen.disable()


@pytest.fixture
def device(cache_dir, monkeypatch):
    """Where kernels run: the GPU if there is one, and otherwise the CPU, emulated."""
    if torch.cuda.is_available():
        return "cuda"
    monkeypatch.setenv("KGEN_EMULATE", "1")
    return "cpu"
