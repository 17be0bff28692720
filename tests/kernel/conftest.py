import pytest


@pytest.fixture(autouse=True)
def strict(cache_dir, monkeypatch):
    """So that the reference cannot stand in for a kernel where it was faster."""
    monkeypatch.setenv("KGEN_STRICT", "1")
