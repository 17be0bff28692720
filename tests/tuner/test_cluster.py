import importlib.util
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from kgen import cache
from kgen.generator import H100, TARGETS
from kgen.generator.targets import KNOWN_GPUS
from kgen.tuner import cluster
from kgen.tuner.errors import TuneError
from kgen.tuner.session import tune

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "CUDA_VISIBLE_DEVICES": ""}


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(TuneError, match="pip install ray"):
        tune([], ray="auto")


def test_a_node_tunes_its_own_card_of_the_model_that_is_asked_for(monkeypatch):
    pcie = KNOWN_GPUS["NVIDIA H100 PCIe"]
    monkeypatch.setattr("kgen.tuner.executors.visible_targets", lambda: [TARGETS["A100"], pcie])
    assert cluster._gpus_of_model(H100) == cluster._gpus_of_model(pcie) == {1: pcie}
    assert cluster._gpus_of_model(KNOWN_GPUS["NVIDIA H100 NVL"]) == {}


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
def test_a_cluster_survives_a_lost_worker_and_the_caller_gets_every_winner():
    """By default Ray contacts outside addresses, so it runs where there is only loopback."""
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("cannot make a network namespace")
    with tempfile.TemporaryDirectory() as folder:  # short, since Ray puts sockets there
        command = [*ISOLATED, sys.executable, Path(__file__).with_name("on_cluster.py"), folder]
        environment = os.environ | QUIET | {"TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, timeout=300).stdout
    assert json.loads(output.splitlines()[-1]) == {"killed": 1, "outcomes": ["estimated"] * 4}
    found = {(winner.problem.layer.args().get("kernel_size"), winner.gpu) for winner in cache.all_winners()}
    assert found == {(size, H100.name) for size in ((2,), (3,), (4,), None)}  # the last is a user's kernel
