"""Deployment through torch.export and AOTInductor."""

import os
import subprocess
import sys
import zipfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kgen
from kgen import cache
from kgen.compile import backend
from kgen.generator.conv.tensor.tiling import Weights
from kgen.runtime import backend_for
from tests.compile.support import Model, assert_as_accurate_as_eager, observed_calls, rewritten
from tests.generator.test_dense import config as dense_config

# The emulator runs source, so there the script also asks for the binary that a GPU would have loaded.
SERVING = """
import sys, torch, kgen
from kgen.runtime import emulator
from kgen.selection import binaries

def forbidden(*_):
    raise SystemExit("it needed a kernel that the package lacks")

def load_with_binary(self, source, launches, cubin, load=emulator.Emulator.load):
    cubin()
    return load(self, source, launches)

binaries.cubin = binaries.compile_cubin = forbidden
emulator.Emulator.load = load_with_binary
kgen.runtime.backend_for(torch.device("cpu")).plan_target = kgen.runtime.backend_for(torch.device("cpu")).target
model = kgen.aoti_load_package(sys.argv[1])
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
    for x, expected in torch.load(sys.argv[2]):
        torch.testing.assert_close(model(x).float(), expected, atol=0.03, rtol=0.03)
names = [event.name for event in profiler.events()]
print(sum(name.startswith("kgen::Conv1d") for name in names), names.count("kgen::pack_layers"))
"""


def gated_block(device):
    def block(x, first, second):
        return second(F.glu(first(F.leaky_relu(x, 0.1)), 1)) + x

    layers = nn.Conv1d(128, 256, 5, padding=2), nn.Conv1d(128, 128, 3, padding=1, groups=128)
    return Model(block, *layers).to(device, torch.bfloat16).eval()


@torch.no_grad()
def test_a_new_process_runs_any_size_with_no_compiler_and_no_cache(device, tmp_path):
    model, path = gated_block(device), tmp_path / "model.pt2"
    inputs = [torch.randn(batch, 128, length, device=device).bfloat16() for batch, length in ((2, 20), (1, 7), (2, 20))]
    dense = rewritten(model, inputs[0]).sites[0]
    problem, gpu = dense.problem("contiguous", fusion=dense.fusion), backend_for(inputs[0].device).target.name
    cache.save_winner(cache.Winner(problem, gpu, (2, 128, 10), dense_config(problem, weights=Weights.PACKED), 1.0, 1.0))
    sizes = ({0: torch.export.Dim("batch", max=64), 2: torch.export.Dim("length", min=4, max=100_000)},)
    program = torch.export.export(model, (inputs[0],), dynamic_shapes=(sizes,))
    assert "kgen" not in program.graph_module.code
    assert kgen.aoti_compile_and_package(program, package_path=path) == str(path)
    torch.save([(x, model.float()(x.float())) for x in inputs], tmp_path / "cases.pt")

    environment = {**os.environ, "KGEN_CACHE_DIR": str(tmp_path / "cache"), "KGEN_STRICT": "1"}
    command = [sys.executable, "-c", SERVING, path, tmp_path / "cases.pt"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    layers, packings = map(int, run.stdout.split())
    assert layers == 6
    assert packings == 1  # the winner serves all three calls
    assert not (tmp_path / "cache").exists()


@torch.no_grad()
@pytest.mark.usefixtures("every_layer_is_kgens")
def test_an_image_model_serves_planes_of_any_size(device, tmp_path):
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.SiLU()
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)).to(device).eval()
    inputs = [torch.randn(2, 3, *plane, device=device) for plane in ((12, 15), (21, 8))]
    program = torch.export.export(
        model, (inputs[0],), dynamic_shapes=(dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC),)
    )
    packaged = kgen.aoti_load_package(kgen.aoti_compile_and_package(program, package_path=tmp_path / "model.pt2"))
    for x in inputs:
        with observed_calls() as calls:
            assert_as_accurate_as_eager(packaged, model, x)
        assert [call.fallback_reason for call in calls] == [""] * 3


def test_other_files_are_refused(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "model.pt2", "w") as archive:
        archive.writestr("model/version", "6")
    with pytest.raises(ValueError, match=r"was not written by kgen\.aoti_compile_and_package"):
        kgen.aoti_load_package(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("model/data/kgen/contents.json", '{"format": 99}')
    with pytest.raises(ValueError, match="has format 99"):
        kgen.aoti_load_package(path)


@pytest.mark.gpu
def test_torch_compile_may_write_its_program_in_cpp():
    model, x = gated_block("cuda"), torch.randn(2, 128, 50, device="cuda").bfloat16()
    with observed_calls() as calls:
        assert_as_accurate_as_eager(torch.compile(model, backend=backend, options={"cpp_wrapper": True}), model, x)
    assert calls
    assert not any(call.fallback_reason for call in calls)
